"""Reading the frames of all threads."""

import gc
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from hvdsafe.util import threads

# Each read makes the frames of new threads, with garbage at hand whose end needs the lock that the read holds.
DEADLOCK = """
import gc, threading
from hvdsafe.util import threads

class Client:
    def __init__(self):
        self.me, self.local = self, threading.local()

for _ in range(50):
    release = threading.Event()
    for _ in range(8):
        threading.Thread(target=release.wait).start()
    for read in (threads.native_ids, threads.innermost_frames):
        for due in range(1, 30):
            gc.collect(0)
            Client()
            gc.set_threshold(gc.get_count()[0] + due)
            read()
    release.set()
"""


def test_a_collection_cannot_deadlock_the_read():
    assert subprocess.run([sys.executable, "-c", DEADLOCK], timeout=60).returncode == 0


@pytest.mark.parametrize("is_on", [True, False])
def test_the_collector_stays_as_the_program_has_set_it(is_on):
    try:
        gc.enable() if is_on else gc.disable()
        assert threading.get_ident() in threads.innermost_frames() and gc.isenabled() == is_on
    finally:
        gc.enable()


def test_no_other_module_reads_them_unguarded():
    package = Path(threads.__file__).parents[1]
    assert [path.name for path in package.rglob("*.py") if re.search("_current_frames", path.read_text())] == [
        "threads.py"
    ]
