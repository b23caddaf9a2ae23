"""Prints the stacks of all threads of a process as JSON: `python -m hvdsafe.monitor.native PID`.

It runs apart from the monitor, because attaching to a process in a wedged driver may never return.
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from pystack.engine import NativeReportingMode, get_process_threads


def stacks_of(pid: int) -> list[dict[str, Any]]:
    return [
        {
            "id": thread.tid,
            "name": thread.name or str(thread.tid),
            "python": [[f.code.filename, f.code.location.lineno, f.code.scope] for f in thread.frames],
            "native": [
                [frame.symbol[:240], os.path.basename(frame.library).replace(f": {pid}]", "]")]
                for frame in thread.native_frames
                if not frame.symbol.endswith("(inlined)") or "::" in frame.symbol
            ],
        }
        for thread in get_process_threads(pid, native_mode=NativeReportingMode.ALL, locals=False)
    ]


if __name__ == "__main__":
    json.dump(stacks_of(int(sys.argv[1])), sys.stdout)
