"""Samples of one second, each with the kind of waiting that it must give."""

from hvdsafe.diagnosis.waiting import StallJudge
from hvdsafe.model.samples import Awaited, Counters, Kind, PythonState, Sample, Sensor, Sleep, Use, Worker
from hvdsafe.model.state import Waiting

_, BLOCKED, ADVANCING, OPAQUE, POLLING = Waiting
SPINNING = "to be examined"
MAIN, OTHER = 1, 2
COMPUTES = {"cpu": 1.0, "user_ticks": 100}
WRITES = {"cpu": 0.001, "wakeups": 10, "written": 41_000, "write_calls": 10, "storage_written": 41_000}
TRICKLES = {"cpu": 0.0001, "wakeups": 5, "read": 320, "read_calls": 5}
LOGS = {"sleep": Sleep.TIMER, "cpu": 0.002, "wakeups": 100, "written": 12_000, "write_calls": 100}
SAMPLES = {"is_steady": True, "cpu": 0.01, "wakeups": 4, "read": 30_000, "read_calls": 40}
NEW_DAEMON = {"is_steady": True, "is_new": True, "python": {"is_daemon": True}}
UNSEEN = {"sleep": Sleep.UNKNOWN, "cpu": 0.001, "wakeups": 20}


def worker(number, kind=Kind.PYTHON, is_steady=False, ran_python=False, python=None, **fields):
    counts = {name: fields.pop(name) for name in Counters._fields if name in fields}
    done = Counters(**{"runnable": counts.get("cpu", 0.0), **counts})
    usual = Use(done.cpu, done.read + done.written) if is_steady else Use()
    state = PythonState(number, "worker", has_moved=ran_python, **(python or {}))
    common = {"name": "worker", "done": done, "done_in_stall": done, "usual": usual, "python": state}
    return Worker(number, kind, **{**common, **fields})


def main(**fields):
    return worker(MAIN, is_training=True, **{"sleep": Sleep.LOCK, **fields})


def sample(*workers, **fields):
    return Sample(1.0, workers if any(found.is_training for found in workers) else (main(), *workers), **fields)


def awaited(other):
    return sample(other, awaited=Awaited((MAIN, OTHER)))


def in_python_wait(other):
    return sample(other, awaited=Awaited((MAIN,), is_python_wait=True))


def under_load(found, load):
    """A thread gets its share of a core when it wants one, and waits for a time slice after each sleep."""
    done = found.done
    cpu = done.cpu / load if done.runnable >= 0.9 else done.cpu
    runnable = min(done.runnable * load + done.wakeups * 0.001 * (load - 1), 1.0)
    return found._replace(done=done._replace(cpu=cpu, runnable=runnable))


def strongest(*samples, examination=None):
    """The strongest kind of waiting, where the last sample is repeated."""
    judge, kinds = StallJudge(), set()
    for at, seen in enumerate([*samples, *samples[-1:] * 30]):
        kinds.update(finding.waiting for _, finding in judge.judge(at, seen))
        if judge.spins:
            kinds.add(SPINNING if examination is None else judge.judge_spin(examination).waiting)
    return next(kind for kind in (ADVANCING, OPAQUE, POLLING, SPINNING, BLOCKED) if kind in kinds)


CASES = {
    "on a lock": (sample(), BLOCKED),
    "polls in silence": (sample(main(sleep=Sleep.TIMER, cpu=0.001, wakeups=20)), BLOCKED),
    "waits for a socket": (sample(main(sleep=Sleep.SOCKET)), BLOCKED),
    "waits for an idle child": (awaited(worker(OTHER, Kind.CHILD)), BLOCKED),
    "sleeps while a tracker sends": (sample(main(sleep=Sleep.POLL, sent=600)), BLOCKED),
    "a timer's handler reads": (
        sample(main(wakeups=9, read=900, read_calls=10, write_calls=5), was_interrupted=True),
        BLOCKED,
    ),
    "waits for a fork server's worker": (
        sample(worker(OTHER, Kind.CHILD, family=(OTHER, 3), is_steady=True, **TRICKLES), awaited=Awaited((MAIN, 3))),
        OPAQUE,
    ),
    "an idle thread begins to upload": (
        sample(worker(OTHER, sleep=Sleep.SOCKET, cpu=0.002, wakeups=9, sent=5e5)),
        ADVANCING,
    ),
    "prints and sleeps": (sample(main(sleep=Sleep.TIMER, wakeups=1, written=80, write_calls=1)), POLLING),
    "prints flat out": (sample(main(**COMPUTES, ran_python=True, written=4e6, write_calls=50_000)), OPAQUE),
    "loops in Python": (sample(main(**COMPUTES, ran_python=True)), OPAQUE),
    "rereads cached files": (sample(main(**COMPUTES, ran_python=True, read=1e9, read_calls=1e4)), OPAQUE),
    "gets small messages": (sample(main(sleep=Sleep.SOCKET, wakeups=3)), POLLING),
    "reads a trickle": (sample(main(**TRICKLES)), OPAQUE),
    "waits for a trickle": (awaited(worker(OTHER, is_steady=True, **TRICKLES)), OPAQUE),
    "hands out short work": (sample(awaits_another=True), OPAQUE),
    "starts short threads": (sample(main(cpu=0.004, wakeups=60), awaited=Awaited((MAIN,), is_changing=True)), OPAQUE),
    "starts a thread that never begins": (sample(awaited=Awaited((MAIN,), is_changing=True)), BLOCKED),
    "forty threads compute by turns": (
        sample(
            *(worker(n, cpu=0.025, wakeups=200, ran_python=True) for n in range(20, 60)), awaited=Awaited((MAIN, 20))
        ),
        OPAQUE,
    ),
    "a child computes": (sample(worker(OTHER, Kind.CHILD, is_steady=True, **COMPUTES)), OPAQUE),
    "a sensor has failed": (sample(error="no /proc"), POLLING),
    "a long native call": (sample(main(**COMPUTES)), SPINNING),
    "a pool computes": (sample(worker(OTHER, Kind.NATIVE, is_steady=True, **COMPUTES), in_framework=True), SPINNING),
    "a filter reads flat out": (
        sample(worker(OTHER, Kind.NATIVE, **COMPUTES, read=1e8, read_calls=400, storage_read=1e8), in_framework=True),
        SPINNING,
    ),
    "writes a checkpoint": (sample(main(**WRITES)), ADVANCING),
    "waits for a steady writer": (awaited(worker(OTHER, is_steady=True, **WRITES)), ADVANCING),
    "an idle thread begins to write": (sample(worker(OTHER, **WRITES)), ADVANCING),
    "downloads": (sample(main(sleep=Sleep.SOCKET, wakeups=50, received=1e6, page_faults=280)), ADVANCING),
    "the kernel drains an upload": (sample(main(sleep=Sleep.POLL, sent=1e5)), ADVANCING),
    "parses files from the disk": (sample(main(**COMPUTES, read=1e7, storage_read=1e7)), ADVANCING),
    "slow storage in a pipeline": (
        sample(worker(OTHER, Kind.NATIVE, usual=Use(0.1, 1e8), read=262_144, read_calls=1), in_framework=True),
        ADVANCING,
    ),
    "refills a buffer": (
        sample(worker(OTHER, Kind.NATIVE, **COMPUTES, page_faults=23_541, memory=9e7), in_framework=True),
        ADVANCING,
    ),
    "logs a shuffle buffer's count": (sample(in_framework=True, shuffle_buffer_grew=True), ADVANCING),
    "logs long lines beside a tracker's file": (
        sample(main(wakeups=5, written=15_000, write_calls=5, file_growth=300)),
        POLLING,
    ),
    "prints dots": (sample(main(sleep=Sleep.TIMER, wakeups=5, written=5, write_calls=5)), POLLING),
    "logs to a file at any rate": (sample(main(**LOGS, storage_written=16_384, log_growth=12_000)), POLLING),
    "logs long lines to a pipe": (sample(main(sleep=Sleep.TIMER, wakeups=5, written=15_000, write_calls=5)), POLLING),
    "writes short records to a data file": (sample(main(**LOGS, storage_written=16_384)), ADVANCING),
    "reads a memory map": (sample(main(cpu=0.002, wakeups=48, page_faults=1500, storage_read=196_608)), ADVANCING),
    "is woken on a silent socket": (sample(main(sleep=Sleep.SOCKET, wakeups=3, has_silent_socket=True)), BLOCKED),
    "gets small messages in poll": (sample(main(sleep=Sleep.POLL, wakeups=20, got_messages=True)), POLLING),
    "gets small messages without wchan": (sample(main(**UNSEEN, messages=20), missing=(Sensor.SLEEPS,)), POLLING),
    "polls in silence without wchan": (sample(main(**UNSEEN), missing=(Sensor.SLEEPS,)), BLOCKED),
    "sleeps without any sensor": (sample(main(sleep=Sleep.UNKNOWN), missing=tuple(Sensor)), BLOCKED),
    "wakes up without sock_diag": (sample(main(**UNSEEN), missing=(Sensor.SOCKETS, Sensor.SLEEPS)), POLLING),
    "waits for a server that works": (
        sample(worker(OTHER, Kind.SERVER, is_steady=True, is_peer=True, cpu=0.1)),
        OPAQUE,
    ),
    "waits for a tracker's idle service": (sample(worker(OTHER, Kind.CHILD, **SAMPLES, is_peer=True)), BLOCKED),
    "a new daemon reads blocks": (in_python_wait(worker(OTHER, **NEW_DAEMON, read=8192, read_calls=2)), ADVANCING),
    "a new sampler reads /proc": (in_python_wait(worker(OTHER, **{**SAMPLES, **NEW_DAEMON})), BLOCKED),
    "a new sampler was idle when first seen": (
        in_python_wait(worker(OTHER, **{**SAMPLES, **NEW_DAEMON, "is_steady": False})),
        BLOCKED,
    ),
    "a new tracker that writes was idle when first seen": (
        in_python_wait(worker(OTHER, **{**LOGS, **NEW_DAEMON, "is_steady": False}, storage_written=16_384)),
        BLOCKED,
    ),
    "a new daemon writes blocks": (in_python_wait(worker(OTHER, **NEW_DAEMON, **WRITES)), ADVANCING),
    "a new daemon downloads slowly": (
        in_python_wait(worker(OTHER, Kind.NATIVE, is_new=True, sleep=Sleep.POLL, cpu=0.002, wakeups=9, received=5e4)),
        ADVANCING,
    ),
    "an old child reads smaps": (
        in_python_wait(worker(OTHER, Kind.CHILD, is_steady=True, read=2e5, read_calls=70)),
        BLOCKED,
    ),
    "a server serves others": (sample(worker(OTHER, Kind.SERVER, is_peer=True, sent=5e6)), OPAQUE),
    "a steady uploader sends 2 MB": (
        sample(worker(OTHER, sleep=Sleep.SOCKET, is_steady=True, cpu=0.01, wakeups=9, sent=2e6)),
        ADVANCING,
    ),
    "a tracker sends 400 KB": (
        sample(worker(OTHER, sleep=Sleep.SOCKET, is_steady=True, cpu=0.01, wakeups=9, sent=4e5)),
        BLOCKED,
    ),
    "a thread reads ten times its usual": (
        sample(worker(OTHER, usual=Use(0, 5000), read=50_000, read_calls=99)),
        ADVANCING,
    ),
    "a thread reads twice its usual": (sample(worker(OTHER, usual=Use(0, 5000), read=10_000, read_calls=99)), BLOCKED),
    "a new thread reads 1.5 KB": (sample(worker(OTHER, is_new=True, read=1500, read_calls=9)), BLOCKED),
    "a new thread uses 2% of a core": (sample(worker(OTHER, is_new=True, cpu=0.02, ran_python=True)), BLOCKED),
    "computes in short turns": (sample(main(cpu=0.1, wakeups=1000, ran_python=True)), OPAQUE),
    "polls very often": (sample(main(sleep=Sleep.TIMER, cpu=0.1, wakeups=5000, ran_python=True)), BLOCKED),
    "keeps 300 KB": (sample(main(cpu=0.001, wakeups=3, page_faults=75, memory=3e5)), ADVANCING),
    "keeps 40 KB": (sample(main(cpu=0.001, wakeups=3, page_faults=10, memory=4e4)), BLOCKED),
}
COMPANY = [
    worker(10, is_steady=True, cpu=0.01, wakeups=100, written=50_000, write_calls=100, storage_written=50_000),
    worker(11, is_steady=True, cpu=0.08, wakeups=10, read=2e6, read_calls=3000, page_faults=50),
    worker(12, Kind.CHILD, is_steady=True, cpu=0.02, wakeups=20, read=80_000, read_calls=100),
    worker(13, Kind.CHILD, is_new=True, cpu=0.002, wakeups=9, read=1500, written=40, read_calls=5, write_calls=1),
    worker(14, Kind.CHILD, is_new=True, is_newborn=True, started_by=11, cpu=0.3, read=1e5),
    worker(15, Kind.NATIVE, is_steady=True, cpu=0.01, wakeups=500, read=128_000, read_calls=500),
    worker(16, Kind.NATIVE, is_new=True, cpu=1.0, user_ticks=20, system_ticks=80),
    worker(17, Kind.NATIVE, is_new=True, name="cuda-EvtHandlr", **COMPUTES, read=1e6, read_calls=10),
]


_BURST, _SPIN = sample(worker(OTHER, is_new=True, read=15_000, read_calls=30)), sample(main(**COMPUTES))
# These depend on what came before, or are as a loaded host shows them.
SEQUENCES = {
    "writes where no storage is counted": ([sample(main(**LOGS, file_growth=12_000))], ADVANCING),
    "prints while another thread writes a file": (
        [
            sample(
                main(**LOGS, file_growth=5e4),
                worker(OTHER, is_steady=True, written=5e4, write_calls=99, file_growth=5e4),
            )
        ],
        POLLING,
    ),
    "a tracker reads 15 KB at once": ([_BURST, sample()], BLOCKED),
    "a new thread reads 60 KB at once": ([*[_BURST] * 4, sample()], ADVANCING),
    "a spinning wait misses two samples": ([_SPIN, sample(), sample(), _SPIN], SPINNING),
    "native code computes, pauses and computes": ([_SPIN, *[sample()] * 8, _SPIN], OPAQUE),
    "a sampler waits for a core": (
        [sample(worker(OTHER, is_steady=True, ran_python=True, cpu=0.08, runnable=0.7))],
        BLOCKED,
    ),
    "a poll waits for a core": ([sample(main(cpu=0.004, runnable=0.6, wakeups=10, ran_python=True))], BLOCKED),
    "a poll waits for a core at times": ([sample(main(cpu=0.01, runnable=0.2, wakeups=2, ran_python=True))], BLOCKED),
    "a computation gets 3% of a core": ([sample(main(cpu=0.03, runnable=0.6, wakeups=10, ran_python=True))], OPAQUE),
    "a steady thread never rests": ([sample(worker(OTHER, is_steady=True, ran_python=True, **COMPUTES))], OPAQUE),
}
