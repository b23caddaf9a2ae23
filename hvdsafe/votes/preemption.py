"""Stops a toolkit's loop at the stop signal, unless the program has a vote of its own, and so its own way to stop."""

from __future__ import annotations

from typing import NoReturn

from hvdsafe.util.text import say
from hvdsafe.votes import channel, voting
from hvdsafe.votes.stop_request import stop_request

_HAS_OWN_VOTE = voting.OUT_OF_DATA  # this vote has no other use for that flag


def is_due() -> bool:
    """Returns whether this rank has had the signal, and will vote to stop."""
    return bool(stop_request.toolkit_signal) and stop_request.is_made and not stop_request.has_reader


def is_agreed() -> bool:
    """Returns whether any rank has had the signal. It votes only in a job that has a stop signal."""
    if not stop_request.toolkit_signal:
        return False
    stop_request.has_toolkit = True
    current = channel.require("stop_signal")
    flags = (voting.STOP if stop_request.is_made else 0) | (_HAS_OWN_VOTE if stop_request.has_reader else 0)
    have_own_vote, _, stops, _ = voting.cast(current, current.lane(), "the vote on the stop_signal", flags, None)
    if have_own_vote:
        stop_request.toolkit_signal = 0
    return bool(stops) and not have_own_vote


def leave() -> NoReturn:
    """Exits once all ranks have saved. A program that went on would take its model for a finished one."""
    status = 128 + stop_request.toolkit_signal  # as a shell shows that signal
    stop_request.on_heed()
    voting.barrier("saved after the stop signal")
    if channel.require("stop_signal").world.rank == 0:
        say(f"stopping for the stop_signal, with status {status}. Start the job again to resume.")
    raise SystemExit(status)
