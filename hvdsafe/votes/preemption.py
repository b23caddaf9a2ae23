"""Stops a toolkit's loop at the stop signal, where the program has no vote of its own."""

from __future__ import annotations

from typing import NoReturn

from hvdsafe.util.text import say
from hvdsafe.votes import channel, voting
from hvdsafe.votes.stop_request import stop_request


def is_agreed() -> bool:
    """Returns whether any rank has had the signal. It votes only in a job that has a stop signal."""
    return bool(stop_request.number) and not voting.agree(True)


def leave() -> NoReturn:
    """Exits once all ranks have saved. A program that went on would take its model for a finished one."""
    voting.barrier("saved after the stop signal")
    if channel.require("stop_signal").world.rank == 0:
        say(f"stopping for the stop_signal, with status {stop_request.status}. Start the job again to resume.")
    raise SystemExit(stop_request.status)
