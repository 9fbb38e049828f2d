"""A webhook on loopback that keeps what it gets."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

from tests.harness import free_port

SECRET = "T0/B0/kept-in-a-safe"
NO_PROXY = {"no_proxy": "*"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.messages.append(json.loads(body))
        self.do_GET()

    def do_GET(self):
        self.server.requests.append(f"{self.command} {self.path}")
        self.server.may_answer.wait()
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.send_header("Location", self.server.url)
        self.end_headers()
        self.wfile.write(self.path.encode())  # as many services do in their errors

    def log_message(self, *_):
        pass


@contextmanager
def webhook(port=None):
    """It gives its `statuses` in turn and then 200, and stalls while `may_answer` is clear."""
    with ThreadingHTTPServer(("127.0.0.1", port or free_port()), Handler) as server:
        server.messages, server.requests, server.statuses = [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}/{SECRET}"
        server.may_answer, server.handle_error = Event(), lambda *_: None
        server.may_answer.set()
        Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.may_answer.set()
            server.shutdown()
