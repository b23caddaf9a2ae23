"""Programs for libraries on top of PyTorch. Each file `hang*` makes rank 1 hang once, in step 25."""

import glob
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

HANGS_AT = 25
STEPS = 40


def hang_if_due(step):
    if dist.get_rank() == 1 and step == HANGS_AT and glob.glob("hang*"):
        os.remove(glob.glob("hang*")[0])
        time.sleep(9999)  # the hang
    while step == HANGS_AT and os.path.exists("linger"):
        tell("lingering")
        time.sleep(0.5)


def tell(text):
    os.write(1, f"\n{text}\n".encode())


def tell_result(parameters):
    total = sum(weights.double().sum().item() for weights in parameters)
    if dist.get_rank() == 0:
        tell(f"result: {total:.12f}")


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))


def examples(count):
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True))


def loss_of(model, batch):
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])


def own_batches():
    """Two for each step."""
    return list(DataLoader(examples(4 * STEPS * 4), 4))[dist.get_rank() :: 2]


def hugging_face(own_vote=""):
    from transformers import Trainer, TrainerCallback, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    class Regression(Trainer):
        def compute_loss(self, model, inputs, *_, **__):
            hang_if_due(self.state.global_step)
            return loss_of(model, (inputs["x"], inputs["y"]))

    class OwnVote(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= not sys.modules["hvdsafe"].agree(True)

    settings = TrainingArguments(
        "out", use_cpu=True, ddp_backend="gloo", max_steps=STEPS, per_device_train_batch_size=4,
        gradient_accumulation_steps=4, save_steps=10, report_to=[], remove_unused_columns=False, disable_tqdm=True,
    )  # fmt: skip
    trainer = Regression(network(), settings, train_dataset=[{"x": x, "y": y} for x, y in examples(512)])
    if own_vote:
        trainer.add_callback(OwnVote())
    last = get_last_checkpoint("out") if os.path.isdir("out") else None
    tell(f"resuming from {last}")
    trainer.train(resume_from_checkpoint=last)
    tell_result(trainer.model.parameters())


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(examples(4 * STEPS * 4), 4))
    for index, batch in enumerate(loader):
        with accelerator.accumulate(model):
            hang_if_due(index // 2)
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
    tell_result(model.parameters())
    accelerator.end_training()


def fsdp2():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    for index, batch in enumerate(own_batches()):
        hang_if_due(index // 2)
        loss_of(model, batch).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    tell_result([weights.full_tensor() for weights in model.parameters()])
    dist.destroy_process_group()


def deepspeed():
    import deepspeed

    model = network()
    optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in model[::2]])
    config = {"train_batch_size": 16, "gradient_accumulation_steps": 2, "zero_optimization": {"stage": 2}}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=True)[0]
    for batch in own_batches():
        hang_if_due(engine.global_steps)
        engine.backward(loss_of(engine, batch))
        engine.step()
    tell_result(model.parameters())


def resumes(name, marks=""):
    """It has made 20 steps in an earlier run."""
    model = network()
    settings = {"momentum": 0.1} if name == "SGD" else {}
    earlier, optimizer = (getattr(torch.optim, name)(model.parameters(), 0.01, **settings) for _ in range(2))
    for batch in list(DataLoader(examples(80), 4)):
        loss_of(model, batch).backward()
        earlier.step()
    dist.init_process_group("gloo")
    optimizer.load_state_dict(earlier.state_dict())
    model = torch.nn.parallel.DistributedDataParallel(model)
    for step, batch in enumerate(own_batches(), 20):
        hang_if_due(step)
        loss_of(model, batch).backward()
        optimizer.step()
        if marks:
            sys.modules["hvdsafe"].step(global_step=1001 + step, shard="a")


if "lightning" in sys.argv:  # at the top level, where a spawned worker finds it
    import lightning as L

    class Regression(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch, _):
            hang_if_due(self.global_step)
            return loss_of(self.network, batch)

        def validation_step(self, batch, _):
            self.log("loss", loss_of(self.network, batch), sync_dist=True)

        def on_train_end(self):
            tell_result(self.parameters())

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())


def lightning(strategy="ddp"):
    trainer = L.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=4, accumulate_grad_batches=2, logger=False,
        enable_progress_bar=False, enable_checkpointing=False,
    )  # fmt: skip
    trainer.fit(Regression(), DataLoader(examples(160), 4), DataLoader(examples(16), 4))


if __name__ == "__main__":
    name, *arguments = [word for word in sys.argv[1:] if not word.startswith("--local_rank")] or ["hugging_face"]
    globals()[name](*arguments)
