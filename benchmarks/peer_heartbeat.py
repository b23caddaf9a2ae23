"""nvidia-resiliency-ext's heartbeat and monitor. Runs in the peer's own environment.

Each line on its input gets one round of heartbeats, and a line with their microseconds and the monitor's megabytes.
"""

import multiprocessing
import os
import sys
import tempfile
import time

import psutil
from nvidia_resiliency_ext import fault_tolerance

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(RANK="0", WORLD_SIZE="1", FT_RANK_MONITOR_IPC_SOCKET=f"{folder}/socket")
        server = fault_tolerance.RankMonitorServer.run_in_subprocess(
            cfg=fault_tolerance.FaultToleranceConfig(),
            ipc_socket_path=f"{folder}/socket",
            is_restarter_logger=False,
            mp_ctx=multiprocessing.get_context("spawn"),
        )
        try:
            client = fault_tolerance.RankMonitorClient()
            client.init_workload_monitoring()
            for _ in sys.stdin:
                began = time.perf_counter()
                for _ in range(200):
                    client.send_heartbeat()
                microseconds = (time.perf_counter() - began) / 200 * 1e6
                print("ROUND", microseconds, psutil.Process(server.pid).memory_info().rss / 1e6, flush=True)
            client.shutdown_workload_monitoring()
        finally:
            server.kill()
