"""A slow store on loopback, outside the job. A connection's first byte asks it to take, to give, to answer short
messages, or to say nothing.
"""

import contextlib
import socketserver
import threading
import time

_BLOCK, _PAUSE = 20_000, 0.1


class _Transfer(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            request = self.request.recv(1)
            while request == b"M" and self.request.recv(1):
                time.sleep(_PAUSE / 2)
                self.request.send(b".")
            while self.request.send(bytes(_BLOCK)) if request == b"G" else self.request.recv(_BLOCK):
                time.sleep(_PAUSE)


@contextlib.contextmanager
def slow_store():
    """Gives its port."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Transfer) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
