"""States for tests of the diagnosis. The job last moved at time 0."""

from hypothesis import strategies as st

from hvdsafe.diagnosis.state import Limits, RankState
from hvdsafe.record.layout import Doing, Phase

LIMITS = Limits(timeout=600, busy_timeout=7200, exit_timeout=300, silence=5)
PLACES = {
    "python": {},
    "local call": {"doing": Doing.CALL, "name": "Session.run"},
    "step": {"doing": Doing.CALL, "name": "tf.function step", "collective": True},
    "allreduce": {"doing": Doing.COLLECTIVE, "name": "allreduce", "collective": True},
    "barrier": {"doing": Doing.VOTE, "name": "barrier", "collective": True, "votes": 1},
    "input": {"doing": Doing.INPUT, "name": "next()"},
}
TROUBLES = {
    "stopped": {"held": "stopped"},
    "disk sleep": {"held": "disk sleep"},
    "lost": {"seen_at": 0.0},
    "exiting": {"phase": Phase.EXITING},
    "finished": {"phase": Phase.FINALIZING, "left_at": 0.0},
    "crashed": {"died_at": 0.0, "status": -11},
    "vanished": {"died_at": 0.0, "status": 0},
    "terminated": {"died_at": 0.0, "status": -15},
    "raised": {"failure": "exception", "failure_text": "ValueError", "failed_at": 0.0},
    "echoed": {"failure": "echo", "failure_text": "shut down", "failed_at": 0.0},
    "retrying": {"retrying": True},
}


def state(rank, now, place="python", trouble=None, **fields):
    common = {"seen_at": now, "since": 0.0, "progress_at": 0.0, "synced_at": 0.0, "allowance": LIMITS.timeout}
    return RankState(rank, "host", 100 + rank, **{**common, **PLACES[place], **TROUBLES.get(trouble, {}), **fields})


def job(now, *places):
    return [state(rank, now, *((place,) if isinstance(place, str) else place)) for rank, place in enumerate(places)]


places = st.sampled_from(list(PLACES))
situations = st.lists(st.tuples(places, st.none() | st.sampled_from(list(TROUBLES))), min_size=1, max_size=6)
