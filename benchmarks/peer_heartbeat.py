"""nvidia-resiliency-ext's heartbeat and monitor. Runs in the peer's own environment and prints JSON."""

import json
import multiprocessing
import os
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
            samples = []
            for _ in range(15):
                began = time.perf_counter()
                for _ in range(500):
                    client.send_heartbeat()
                samples.append((time.perf_counter() - began) / 500 * 1e6)
            print(
                "RESULT",
                json.dumps({"heartbeat": samples, "monitor_mb": psutil.Process(server.pid).memory_info().rss / 1e6}),
            )
            client.shutdown_workload_monitoring()
        finally:
            server.kill()
