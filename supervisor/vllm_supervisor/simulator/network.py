"""The ranks of a server that spans nodes. Each has one TCP link, to rank 0."""

import socket
import time
from contextlib import suppress
from dataclasses import dataclass

PEER_LOST = "[gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:9637."


@dataclass(frozen=True)
class Nodes:
    count: int
    rank: int
    master: tuple[str, int]


class Network:
    """Stands in for the barrier of one node, and carries the engine's orders to the others."""

    def __init__(self, rank: int, parties: int, nodes: Nodes) -> None:
        self.rank, self.parties, self.nodes = rank, parties, nodes
        self.links: dict[int, socket.socket] = {}

    def wait(self) -> None:
        try:
            if not self.links:
                self._rendezvous()
            if self.rank:
                self.links[0].sendall(b".")
            for link in self.links.values():
                if not link.recv(1):
                    raise ConnectionResetError
            if not self.rank:
                for link in self.links.values():
                    link.sendall(b".")
        except ConnectionError:
            raise RuntimeError(PEER_LOST) from None

    def pass_on_step(self) -> None:
        for rank, link in self.links.items():
            if rank >= self.parties // self.nodes.count:
                with suppress(ConnectionError):  # the step's collective reports it
                    link.sendall(b".")

    def _rendezvous(self) -> None:
        if not self.rank:
            self._store = socket.create_server(self.nodes.master)  # vLLM, too, keeps the port
            while len(self.links) < self.parties - 1:
                link = self._store.accept()[0]
                if rank := link.recv(1):
                    self.links[rank[0]] = link
        while not self.links:
            try:
                self.links[0] = socket.create_connection(self.nodes.master)
            except OSError:
                time.sleep(0.05)
            else:
                self.links[0].sendall(bytes([self.rank]))
        for link in self.links.values():
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
