"""A server on loopback, outside the job: `python server.py`. It prints its port, and ends when its input closes.

A request is a line with the seconds to compute before the answer. With "idle", no answer comes.
"""

import os
import socketserver
import sys
import threading

from hvdsafe.drill.faults import compute


class _Request(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            if line.strip() != b"idle":
                compute(float(line))
                self.wfile.write(b".")


if __name__ == "__main__":
    with socketserver.ForkingTCPServer(("127.0.0.1", 0), _Request) as server:
        print(server.server_address[1], flush=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        sys.stdin.read()
        os._exit(0)
