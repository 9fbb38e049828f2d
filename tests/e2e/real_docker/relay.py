"""A socket between the supervisor and the real engine, to break connections and time a SIGKILL."""

import socket
from contextlib import suppress
from threading import Lock, Thread


class Relay:
    """`before` and `after` hear of each request that changes something, as "POST /path".

    If `before` returns true, the request is dropped.
    """

    def __init__(self, engine, before=lambda _: None, after=lambda _: None):
        self._engine, self._before, self._after = engine, before, after
        self._path = engine.folder / "relay.sock"
        self.url = f"unix://{self._path}"
        self.requests, self._open, self._lock = [], {}, Lock()

    def __enter__(self):
        self._listener = socket.create_server(str(self._path), family=socket.AF_UNIX)
        Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._path.unlink()
        self.cut()

    def open(self, part=""):
        with self._lock:
            return [client for client, request in self._open.items() if part in request]

    def cut(self, part=""):
        for client in self.open(part):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        unanswered = []

        def downstream():
            with suppress(OSError):
                while chunk := upstream.recv(2**16):
                    if unanswered:
                        self._after(unanswered.pop())
                    client.sendall(chunk)
                client.shutdown(socket.SHUT_RDWR)

        with suppress(OSError), client, socket.socket(socket.AF_UNIX) as upstream:
            upstream.connect(str(self._engine.socket))
            Thread(target=downstream, daemon=True).start()
            try:
                while chunk := client.recv(2**16):
                    if chunk.startswith((b"GET /", b"POST /", b"DELETE /")):
                        request = chunk.partition(b" HTTP/")[0].decode()
                        with self._lock:
                            self._open[client] = request
                        self.requests.append(request)
                        if not request.startswith("GET"):
                            if self._before(request):
                                break
                            unanswered.append(request)
                    upstream.sendall(chunk)
            finally:
                with self._lock:
                    self._open.pop(client, None)
                upstream.shutdown(socket.SHUT_RDWR)
