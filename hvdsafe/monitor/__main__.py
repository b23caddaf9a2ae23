"""Entry point of a monitor. The rank starts it with its own pid and the number of their socket."""

from __future__ import annotations

import os
import sys

# Leaving the rank's family first keeps the monitor out of the user's os.wait() and list of children.
if os.fork():
    os._exit(0)

from hvdsafe.monitor.monitor import main

main(rank_pid=int(sys.argv[1]), socket_number=int(sys.argv[2]))
