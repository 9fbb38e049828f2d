"""Replicas whose every byte a test decides, with supervisors that say what they are told to."""

import select
import socket
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Queue
from threading import Event

from tests.e2e.balancer.haproxy import balancer
from tests.harness import free_port, in_background

# As vLLM 0.32 sends them.
TOKEN = b'data: {"choices":[{"index":0,"text":" token"}]}\n\n'
ENGINE_DEAD = (
    b'data: {"error": {"message": "EngineCore encountered an issue. See stack trace (above) for '
    b'the root cause.", "type": "InternalServerError", "param": null, "code": 500}}\n\n'
)


class Call:
    """A request that has reached a replica, and waits for the test."""

    def __init__(self, replica, connection, body):
        self.replica, self.body, self._connection, self.is_over = replica, body, connection, Event()

    def reply(self, status=200, text=b"fine"):
        head = b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n" % (status, len(text))
        self._connection.sendall(head + text)

    def begin_stream(self):
        self._connection.sendall(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
            b"transfer-encoding: chunked\r\n\r\n"
        )

    def send(self, chunk):
        """An empty one ends the stream."""
        self._connection.sendall(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def close(self):
        self._connection.shutdown(socket.SHUT_RDWR)

    def is_cut(self, within=0):
        return bool(select.select([self._connection], [], [], within)[0])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, text = self.server.replica.answer(self.path)
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        call = Call(self.server.replica, self.connection, body)
        self.server.replica.calls.put(call)
        call.is_over.wait()

    def log_message(self, *_):
        pass


class Replica:
    def __init__(self, name, calls, stack):
        self.name, self.calls, self.state, self.is_healthy = name, calls, "serving", True
        self.server, self.supervisor = self._serve(stack), self._serve(stack)
        self.ports = self.server.server_port, self.supervisor.server_port

    def answer(self, path):
        if path == "/ready":
            return 200 if self.state == "serving" else 503, f"vllm: {self.state}\n"
        return 503 if path == "/health" and not self.is_healthy else 200, ""

    def _serve(self, stack):
        server = ThreadingHTTPServer(("127.0.0.1", free_port()), Handler)
        server.replica = self
        in_background(server.serve_forever, 0.1)
        stack.callback(end, server)
        return server


def end(server):
    server.shutdown()
    server.server_close()


class Fleet:
    def __init__(self, names, stack):
        self.calls, self._stack = Queue(), stack
        self.replicas = [Replica(name, self.calls, stack) for name in names]

    def next_call(self):
        call = self.calls.get(timeout=60)
        self._stack.callback(call.is_over.set)
        return call


@contextmanager
def stand_ins(folder, names="ab", **options):
    with ExitStack() as stack:
        fleet = Fleet(names, stack)
        ports = {replica.name: replica.ports for replica in fleet.replicas}
        proxy = stack.enter_context(balancer(folder, ports, **options))
        proxy.wait_until("ready", names)
        yield proxy, fleet
