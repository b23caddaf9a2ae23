"""States for tests of the diagnosis. The job last moved at time 0."""

from hypothesis import strategies as st

from hvdsafe.diagnosis.roles import Job
from hvdsafe.diagnosis.rules import diagnose
from hvdsafe.model.state import Doing, Failure, Held, Limits, Phase, RankState, Waiting
from hvdsafe.model.verdict import Verdict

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
    "stopped": {"held": Held.STOPPED},
    "disk sleep": {"held": Held.DISK_SLEEP},
    "lost": {"seen_at": 0.0},
    "exiting": {"phase": Phase.EXITING},
    "finished": {"phase": Phase.FINALIZING, "left_at": 0.0},
    "crashed": {"died_at": 0.0, "status": -11},
    "vanished": {"died_at": 0.0, "status": 0},
    "terminated": {"died_at": 0.0, "status": -15},
    "raised": {"failure": Failure.EXCEPTION, "failure_text": "ValueError", "failed_at": 0.0},
    "echoed": {"failure": Failure.PEER_ERROR, "failure_text": "shut down", "failed_at": 0.0},
    "retrying": {"retrying": True},
}


def changed(state, **fields):
    """Sets each field in whichever part of the state has it."""
    for name, part in state._asdict().items():
        own = {field: fields.pop(field) for field in getattr(part, "_fields", ()) if field in fields}
        if own:
            state = state._replace(**{name: part._replace(**own)})
    return state._replace(**fields)


def state(rank, now, place="python", trouble=None, **fields):
    common = {"seen_at": now, "since": 0.0, "progress_at": 0.0, "synced_at": 0.0, "allowance": LIMITS.timeout}
    given = {**common, **PLACES[place], **TROUBLES.get(trouble, {}), **fields}
    return changed(RankState(rank, "host", 100 + rank), **given)


def job(now, *places):
    return [state(rank, now, *((place,) if isinstance(place, str) else place)) for rank, place in enumerate(places)]


def verdict_on(now, states):
    decision = diagnose(Job(now, states, LIMITS))
    assert decision.why if isinstance(decision, Verdict) else decision.reason
    return decision if isinstance(decision, Verdict) else None


def at_work(now, reason="it is computing in Python", waiting=Waiting.OPAQUE):
    """The fields of a rank that was seen to work at that time."""
    return {"alive_at": now, "waiting": waiting, "reason": reason}


places = st.sampled_from(list(PLACES))
situations = st.lists(st.tuples(places, st.none() | st.sampled_from(list(TROUBLES))), min_size=1, max_size=6)
