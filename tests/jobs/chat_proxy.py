"""A proxy on loopback that answers in the place of chat services, over TLS and under their own host names."""

import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _certificate(folder, hosts):
    certificate, key = folder / "chat.crt", folder / "chat.key"
    names = "subjectAltName=" + ",".join(f"DNS:{host}" for host in hosts)
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", "/CN=chat", "-addext", names, "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True, timeout=60)
    return certificate, key


class ChatProxy:
    """It passes nothing on. `refusals` are the statuses and headers of its first answers, and 200 follows them."""

    def __init__(self, folder, hosts):
        self.posts, self.refusals = [], []
        certificate, key = _certificate(folder, hosts)
        context, proxy = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self
        context.load_cert_chain(certificate, key)

        class Handler(BaseHTTPRequestHandler):
            def do_CONNECT(self):
                self.send_response(200)
                self.end_headers()
                with context.wrap_socket(self.connection, server_side=True) as secured:
                    Handler(secured, self.client_address, self.server)

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                proxy.posts.append((f"{self.headers['Host']}{self.path}", body))
                status, headers = proxy.refusals.pop(0) if proxy.refusals else (200, {})
                self.send_response(status)
                for name, value in {**headers, "Content-Length": "2"}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"ok")

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        address = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {
            "https_proxy": address,
            "no_proxy": "",
            "NO_PROXY": "",
            "REQUESTS_CA_BUNDLE": str(certificate),
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
