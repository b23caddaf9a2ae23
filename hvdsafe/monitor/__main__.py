"""Entry point of a monitor. The rank starts it with its own pid and the number of their socket."""

from __future__ import annotations

import sys

from hvdsafe.util import linux

linux.become_helper()

from hvdsafe.monitor.monitor import main  # noqa: E402 - it takes long, and a signal may come meanwhile

main(rank_pid=int(sys.argv[1]), socket_number=int(sys.argv[2]))
