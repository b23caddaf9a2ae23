"""Each way of training that `rescue` supports, with a fault at any point of a step.

`fails STYLE FOLDER KIND RANK STEP POINT` trains with a regular checkpoint and a rescue in FOLDER.
`checks STYLE FOLDERS...` trains without a fault, and says which of its steps the checkpoint in each folder equals.
"""

import os
import pickle
import signal
import threading

import numpy as np
from common import main, rank, tell

import hvdsafe
from hvdsafe.drill.faults import block_for_ever

STEPS, REGULAR = 12, 2


class Faults:
    def __init__(self, kind="", victim=-1, step=-1, point=0):
        self.kind, self.is_victim, self.fails_in, self.fails_at = kind, int(victim) == rank, int(step), int(point)
        self.step = self.points = 0

    def begin(self, step):
        self.step, self.points = step, 0

    def point(self, value=None):
        """Returns `value`. A point beyond the last of its step is taken in the next step."""
        is_due = self.step > self.fails_in or (self.step == self.fails_in and self.points == self.fails_at)
        self.points += 1
        if self.is_victim and is_due:
            if self.kind == "hang":
                block_for_ever()
            kill = (os.getpid(), signal.SIGKILL)
            os.kill(*kill) if self.kind == "kill" else threading.Timer(0.001, os.kill, kill).start()
            self.is_victim = False
        if self.kind == "kill_soon" and self.step == STEPS - 1 and int(self.fails_in) >= 0:
            block_for_ever()  # the job must not finish before the kill
        return value


def batch(step):
    chance = np.random.RandomState([rank, step])
    return chance.rand(8, 4).astype("float32"), chance.rand(8, 1).astype("float32")


class Style:
    def __init__(self, folder, faults):
        self.folder, self.faults, self.done = folder, faults, 0
        self.start()

    def train(self, after_step):
        for step in range(STEPS):
            self.faults.begin(step)
            self.faults.point()
            self.step(*batch(step))
            self.done += 1
            self.faults.point()
            after_step()

    def save(self):
        self.saver()(hvdsafe.Rescue("", (), "", None, 0, True, False))


class Mpi(Style):
    """It updates each layer as soon as it has that gradient."""

    def start(self):
        from mpi4py import MPI

        hvdsafe.init(backend="mpi")
        self.world, self.weights = MPI.COMM_WORLD, [np.zeros(4), np.zeros(4)]

    def step(self, inputs, _):
        for weights in self.weights:
            weights += self.world.allreduce(self.faults.point(inputs.sum(0)))

    def train(self, after_step):
        super().train(lambda: (after_step(), hvdsafe.step(), self.faults.point(), hvdsafe.barrier()))

    def state(self):
        return [self.done, *self.weights]

    def save(self):
        with open(f"{self.folder}/state", "wb") as file:
            pickle.dump(self.state(), file)

    def saver(self):
        return self.save

    def load(self, folder):
        with open(f"{folder}/state", "rb") as file:
            self.done, *self.weights = pickle.load(file)


class Ddp(Style):
    def start(self):
        import torch

        self.torch = torch
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
        self.layers[0].register_forward_hook(self.fail_within)
        self.optimizer = torch.optim.Adam(self.layers.parameters(), 0.01)
        self.distribute()

    def distribute(self):
        self.torch.distributed.init_process_group("gloo")
        self.model = self.torch.nn.parallel.DistributedDataParallel(self.layers, bucket_cap_mb=1e-6)

    def fail_within(self, _, __, hidden):
        self.faults.point(hidden).register_hook(self.faults.point)

    def step(self, inputs, targets):
        self.optimizer.zero_grad()
        (self.model(self.torch.tensor(inputs)) - self.torch.tensor(targets)).square().mean().backward()
        self.faults.point()
        self.optimizer.step()

    def state(self):
        moments = [part for state in self.optimizer.state.values() for part in state.values()]
        return [self.done, *(part.detach().numpy() for part in (*self.layers.parameters(), *moments))]

    def saver(self):
        def state():
            return {"model": self.layers, "optimizer": self.optimizer, "done": self.done}

        return hvdsafe.savers.torch(state, f"{self.folder}/state.pt")

    def load(self, folder):
        saved = self.torch.load(f"{folder}/state.pt")
        self.layers.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        self.done = saved["done"]


class HorovodTorch(Ddp):
    def distribute(self):
        import horovod.torch as hvd

        hvd.init()
        self.model = self.layers
        self.optimizer = hvd.DistributedOptimizer(self.optimizer, self.layers.named_parameters())


class Tape(Style):
    def start(self):
        import horovod.tensorflow as hvd
        import tensorflow as tf

        self.tf, self.hvd = tf, hvd
        hvd.init()
        tf.keras.utils.set_random_seed(0)
        layers = tf.keras.layers
        self.model = tf.keras.Sequential(
            [layers.Dense(4, "tanh", input_shape=[4]), layers.Lambda(self.fail_within), layers.Dense(1)]
        )
        self.optimizer = self.new_optimizer()
        self.optimizer._create_all_weights(self.model.trainable_variables)
        self.checkpoint = tf.train.Checkpoint(model=self.model, optimizer=self.optimizer)

    def new_optimizer(self):
        return self.tf.keras.optimizers.legacy.Adam(0.01)

    def fail_within(self, hidden):
        def through_python(tensor):
            return self.tf.reshape(self.tf.numpy_function(self.faults.point, [tensor], tensor.dtype), (-1, 4))

        return self.tf.custom_gradient(lambda tensor: (through_python(tensor), through_python))(hidden)

    def step(self, inputs, targets):
        with self.hvd.DistributedGradientTape(self.tf.GradientTape()) as tape:
            loss = self.tf.reduce_mean((self.model(inputs) - targets) ** 2)
        variables = self.model.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    def state(self):
        return [*self.optimizer.get_weights(), *self.model.get_weights()]

    def saver(self):
        return hvdsafe.savers.checkpoint(self.checkpoint, self.folder)

    def load(self, folder):
        self.checkpoint.restore(self.tf.train.latest_checkpoint(folder))


class Function(Tape):
    def start(self):
        super().start()
        self.step = self.tf.function(self.step, autograph=False)


class Keras(Tape):
    def new_optimizer(self):
        import horovod.tensorflow.keras as hvd

        return hvd.DistributedOptimizer(super().new_optimizer())

    def train(self, after_step):
        listener = self.tf.keras.callbacks.LambdaCallback(
            on_batch_begin=lambda step, logs: (self.faults.begin(step), self.faults.point()),
            on_batch_end=lambda step, logs: (self.faults.point(), after_step()),
        )
        inputs, targets = map(np.concatenate, zip(*map(batch, range(STEPS))))
        self.model.compile(self.optimizer, "mse")
        self.model.fit(inputs, targets, batch_size=8, shuffle=False, verbose=0, callbacks=[listener])


class Session(Style):
    def start(self):
        import horovod.tensorflow as hvd
        import tensorflow as tf

        self.tf = tf = tf.compat.v1
        tf.disable_eager_execution()
        hvd.init()
        self.batch = tf.placeholder(tf.float32, [8, 4]), tf.placeholder(tf.float32, [8, 1])
        first, second = tf.Variable(np.eye(4, dtype="float32")), tf.Variable(tf.ones([4, 1]))
        hidden = Tape.fail_within(self, tf.tanh(self.batch[0] @ first))
        loss = tf.reduce_mean((hidden @ second - self.batch[1]) ** 2)
        self.update = hvd.DistributedOptimizer(tf.train.AdamOptimizer(0.01)).minimize(loss)
        self.session, self.files = tf.Session(), tf.train.Saver()
        self.session.run(tf.global_variables_initializer())
        self.variables = tf.global_variables()

    def step(self, *arrays):
        self.session.run(self.update, dict(zip(self.batch, arrays)))

    def state(self):
        return self.session.run(self.variables)

    def save(self):
        self.files.save(self.session, f"{self.folder}/state", self.done, write_meta_graph=False)

    def saver(self):
        return self.save

    def load(self, folder):
        self.files.restore(self.session, self.tf.train.latest_checkpoint(folder))


def fails(style, folder, *fault):
    def save_regularly():
        steps.append(None)
        if len(steps) == REGULAR and rank == 0:
            job.save()

    os.makedirs(folder, exist_ok=True)
    job, steps = globals()[style](folder, Faults(*fault)), []
    hvdsafe.rescue(job.saver(), timeout=20)
    job.train(save_regularly)


def checks(style, *folders):
    job, states = globals()[style]("", Faults()), []
    job.train(lambda: states.append([np.array(part) for part in job.state()]))
    for folder in folders if rank == 0 else ():
        job.load(folder)
        found = job.state()
        same = [step for step, state in enumerate(states, 1) if all(map(np.array_equal, state, found))]
        tell(f"{folder} equals steps {same}")


if __name__ == "__main__":
    main()
