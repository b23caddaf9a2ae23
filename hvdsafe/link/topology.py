"""Who reports to whom.

Ranks form groups of GROUP_SIZE. The first rank of a group is its hub, and the last, which most likely runs on another
host, is its standby. Members report to both; the hubs of later groups report to those of the first. No monitor has more
than a few hundred connections, and whichever hears no superior leads.
"""

from __future__ import annotations

GROUP_SIZE = 256
MAX_RANKS = 65536


def hubs_of(rank: int, size: int) -> tuple[int, int]:
    first = rank - rank % GROUP_SIZE
    return first, min(first + GROUP_SIZE, size) - 1


def is_hub(rank: int, size: int) -> bool:
    return size > 1 and rank in hubs_of(rank, size)


def superiors(rank: int, size: int) -> list[int]:
    hub, standby = hubs_of(rank, size)
    if rank not in (hub, standby):
        return [hub, standby]
    return ([hub] if rank != hub else []) + (list(hubs_of(0, size)) if hub else [])


def subordinates(rank: int, size: int) -> list[int]:
    return [other for other in range(size) if rank in superiors(other, size)] if is_hub(rank, size) else []


def heartbeat_interval(timeout: float, size: int) -> float:
    """Returns a pause that is rare enough that the leader sees about 500 states a second, often enough to be well
    within `timeout`.
    """
    return max(0.1, min(timeout / 10, max(4.0, size / 500)))
