"""The real leader, link, diagnosis and report, with simulated ranks on loopback: python -m benchmarks.scale SIZE

Every monitor that the leader talks to has real sockets: the 255 others of its group, and each hub and standby. The
members of the other groups hand their messages to their hub inside its process. Stacks are canned, so the time that
pystack takes is not included. The leader may open 1,024 files.
"""

import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import psutil
import zmq

from hvdsafe.jobdir import store
from hvdsafe.link import topology, wire
from hvdsafe.link.node import Node
from hvdsafe.link.sockets import Sockets
from hvdsafe.model.evidence import NO_EVIDENCE, Evidence, PythonFrame, PythonThread
from hvdsafe.model.messages import About, Collect, Configure, Connect, Depth, Hub, Listen, Poll
from hvdsafe.model.state import Doing, Limit, Pace, RankState, Work
from hvdsafe.monitor.assignment import Assignment
from hvdsafe.monitor.lead.leader import Leader
from hvdsafe.monitor.lead.output import Output
from hvdsafe.options import Options
from hvdsafe.util.text import pack_ranks

TIMEOUT, SETTLE, STEADY = 600.0, 5.0, 8.0
clock = time.monotonic


def stack(place):
    frames = [
        PythonFrame(f"/site-packages/framework/module{depth}.py", depth, f"function{depth}") for depth in range(30)
    ]
    return Evidence(python=(PythonThread("MainThread", True, 1, (PythonFrame("train.py", 10, place), *frames)),))


class Simulation:
    """All ranks have waited for one since TIMEOUT before `deadline`."""

    def __init__(self, size, deadline):
        self.size, self.deadline, self.culprit = size, deadline, size * 2 // 3
        self.heartbeat = topology.heartbeat_interval(TIMEOUT, size)
        self.silence = 3 * self.heartbeat + 2.25
        self._stacks = {False: stack("allreduce"), True: stack("hang")}

    def state(self, rank):
        began = self.deadline - TIMEOUT
        work = Work(since=began) if rank == self.culprit else Work(Doing.COLLECTIVE, "allreduce", True, since=began)
        pace = Pace(step=1000, step_time=1.0, progress_at=began, synced_at=began)
        limit = Limit(TIMEOUT, "timeout is 10m00s")
        return RankState(rank, f"node{rank // 8}", 1000 + rank, clock(), work=work, pace=pace, limit=limit)

    def members(self, node):
        first, last = topology.hubs_of(node.rank, self.size)
        return range(first + 1, last) if first and node.rank == first else range(0)

    def feed(self, node, answers=(), with_states=True):
        members = self.members(node)
        if members:
            states = [wire.pack_state(self.state(rank), clock()) for rank in members] if with_states else []
            node.take_news(b"members", wire.decode(wire.encode(wire.News(tuple(states), tuple(answers)))), clock())

    def answer(self, node, question, asked):
        is_poll = isinstance(question, Poll)
        wants_stacks = isinstance(question, Collect) and question.depth is Depth.ALL_RANKS

        def answer_of(rank):
            return self._stacks[rank == self.culprit] if wants_stacks else NO_EVIDENCE

        node.answer(asked, answer_of(node.rank), clock(), self.state(node.rank) if is_poll else None)
        members = set(self.members(node))
        groups = filter(None, (members - {self.culprit}, members & {self.culprit}))
        self.feed(node, [wire.Answer(asked, pack_ranks(ranks), answer_of(min(ranks))) for ranks in groups], is_poll)

    def node(self, rank):
        node = Node(rank, self.size, lambda: self.silence, lambda question, asked: self.answer(node, question, asked))
        return node


KEY = "01" * 32  # the simulated monitors share one


def listen(node, sockets):
    sockets.admit([sockets.public_key])
    return node.listen_if_hub(sockets, Listen(node.rank, node.size, KEY, one_host=True), Options())


def run_others(simulation, root_endpoint):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sockets, size = Sockets(KEY), simulation.size
    sockets.context.set(zmq.MAX_SOCKETS, 4096)
    nodes = [
        simulation.node(rank) for rank in range(1, size) if rank < topology.GROUP_SIZE or topology.is_hub(rank, size)
    ]
    endpoints = {0: root_endpoint, **{node.rank: listen(node, sockets) for node in nodes}}
    for node in nodes:
        hubs = [Hub(hub, "host", True, endpoints[hub]) for hub in topology.superiors(node.rank, size)]
        node.connect(sockets, Connect("job", tuple(hubs), (sockets.public_key,)), clock())
    due = {node: clock() + 2.0 for node in nodes}
    is_first = set(nodes)
    owners = {socket: node for node in nodes for socket, _ in node.poller.sockets}
    poller = zmq.Poller()
    for socket in owners:
        poller.register(socket, zmq.POLLIN)
    while clock() < simulation.deadline + 60:
        ready = {owners[socket] for socket, _ in poller.poll(10)}
        for index, node in enumerate(nodes):
            if clock() >= due[node]:
                # After the first, the heartbeats are spread over their interval, as those of real hosts are.
                due[node] += simulation.heartbeat * (index * 0.618 % 1 if node in is_first else 1)
                is_first.discard(node)
                node.publish(simulation.state(node.rank), clock())
                simulation.feed(node)
            if node in ready or node._flush_at is not None:
                node.exchange(0, clock)


def main(size):
    simulation = Simulation(size, deadline=clock() + SETTLE + STEADY + 0.5)
    node, me = simulation.node(0), psutil.Process()
    others = multiprocessing.get_context("spawn").Process(
        target=run_others, args=(simulation, listen(node, Sockets(KEY))), daemon=True
    )
    others.start()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    with tempfile.TemporaryDirectory() as base, tempfile.TemporaryFile() as log:
        settings = Configure(Options(warn_after=float("inf"), dir=base), About(), None)
        assignment = Assignment(0, size, "job", settings, is_linked=True)
        folder = store.JobFolder(Path(base), "job")
        output = Output(lambda: assignment, list, lambda: node.post(bool))
        leader = Leader(node, output, lambda: assignment, clock)
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)

        def serve_until(condition):
            while not condition() and clock() < simulation.deadline + 60:
                node.roster.update(simulation.state(0))
                node.exchange(min(leader.advance() - clock(), 0.25), clock)

        serve_until(lambda: clock() > simulation.deadline - STEADY - 0.5)
        began, cpu = clock(), time.process_time()
        serve_until(lambda: clock() > simulation.deadline - 0.5)
        load = (time.process_time() - cpu) / (clock() - began)
        serve_until(lambda: os.fstat(log.fileno()).st_size > 0)
        seconds = clock() - simulation.deadline
        os.dup2(stderr, 2)
        assert (folder.path / store.REPORT).exists(), os.pread(log.fileno(), 4000, 0)
        report = store.read_report(folder.path / store.REPORT)
        assert report["culprits"] == [simulation.culprit], report["summary"]
        assert sum(len(group["ranks"]) for group in report["stacks"]) == size
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        lines = os.pread(log.fileno(), 1 << 20, 0).count(b"\n")
        found = {"ranks": size, "seconds": seconds, "load": load, "mb": peak, "files": me.num_fds(), "lines": lines}
        print("RESULT", json.dumps(found), flush=True)
        others.kill()
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
