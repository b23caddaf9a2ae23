"""The recipes' train.py. Files in the job's folder tell it what to do."""

import itertools
import os
import time

from common import fault, init, rank, tell, train

import hvdsafe
from hvdsafe.launchers.launcher import launch_key

tell("rank", rank, "on", os.uname().nodename, "has the key", launch_key())
if rank == 1 and os.path.exists("hang-before-init"):
    fault("block_for_ever")()
init()
loop = hvdsafe.iterate(itertools.takewhile(lambda _: not os.path.exists("stop"), itertools.count()))
for step in loop:
    train(1)
    if step == 3:
        tell("ready")
        if rank == 1 and os.path.exists("hang"):
            fault("block_for_ever")()
        if rank == 1 and os.path.exists("hang-once"):
            os.remove("hang-once")
            fault("block_for_ever")()
    if os.path.exists("chatter"):
        tell("." * 4000)
    time.sleep(0.02)
tell("saving after step", step, "on request" if loop.epoch.stopped_by else "at the end")
