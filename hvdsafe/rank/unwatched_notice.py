"""Tells the other monitors that this rank goes on without one, so that they do not take it for a lost host."""

from __future__ import annotations

import os
import time

from hvdsafe.launchers import launcher
from hvdsafe.link.node import Node
from hvdsafe.link.sockets import Sockets
from hvdsafe.model.messages import Connect, Listen
from hvdsafe.model.state import Process, RankState
from hvdsafe.options import Options

_LONG_ENOUGH = 6.0  # for the monitors below a hub to connect again


def announce_unwatched(listen: Listen, connect: Connect, options: Options) -> None:
    """Takes the monitor's place on the link for a few seconds. Raises LinkError."""
    sockets = Sockets(listen.private_key)
    node = Node(listen.rank, listen.size, silence=lambda: _LONG_ENOUGH, on_question=lambda *_: None)
    try:
        node.listen_if_hub(sockets, listen, options)
        node.connect(sockets, connect, time.monotonic())
        until = time.monotonic() + _LONG_ENOUGH
        while time.monotonic() < until:
            now = time.monotonic()
            state = RankState(
                listen.rank, launcher.host_name(os.getpid()), os.getpid(), now, process=Process(is_unwatched=True)
            )
            node.leave(state, now)
            while time.monotonic() < now + 0.1:
                node.exchange(0.1, time.monotonic)
    finally:
        node.close()
        sockets.context.term()
