"""A simulated rank, its links to other nodes, and the title and log format of every process.

Its functions have vLLM's names, so that its stacks read like the real ones.
"""

import ctypes
import os
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points
from multiprocessing.connection import Connection, wait
from multiprocessing.shared_memory import SharedMemory
from multiprocessing.synchronize import Barrier
from queue import SimpleQueue

from setproctitle import setproctitle

from vllm_supervisor.simulator import faults
from vllm_supervisor.simulator.gpu import Gpus

_PR_SET_PTRACER, _ANYONE = 0x59616D61, ctypes.c_ulong(-1)
_name = "MainProcess"


def become(name: str, *, titled: bool = True) -> None:
    global _name
    _name = name
    if titled:
        setproctitle(f"VLLM::{name}")
    allow_stack_reading()
    load_general_plugins()


@cache
def load_general_plugins() -> None:
    allowed = os.environ.get("VLLM_PLUGINS")
    for plugin in entry_points(group="vllm.general_plugins"):
        if allowed is None or plugin.name in allowed.split(","):
            plugin.load()()


def allow_stack_reading() -> None:
    """Where Yama lets only ancestors read a process, py-spy would otherwise need root."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, _ANYONE, 0, 0, 0)


def log(text: str, level: str = "INFO", place: str = "sim.py:1") -> None:
    header = f"({_name} pid={os.getpid()}) {level} {time.strftime('%m-%d %H:%M:%S')} [{place}]"
    sys.stdout.write("".join(f"{header} {line}\n" for line in text.splitlines()))
    sys.stdout.flush()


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


STEP_SECONDS = float(os.environ.get("SIMULATED_STEP_SECONDS", "0.01"))


@dataclass(frozen=True)
class Links:
    """What ties a rank to others, beyond its engine's collectives on the host."""

    gpus: Gpus | None = None
    other_engines: Barrier | None = None  # if they step together
    async_scheduling: bool = False


@dataclass(frozen=True)
class Output:
    """That of a step, which a GPU may still be running."""

    damage: faults.Damage
    gpus: Gpus | None
    step: int

    def get_output(self) -> faults.Damage:
        if self.gpus:
            self.gpus.synchronize(self.step)
        return self.damage


class Worker:
    def __init__(self, rank: int, peers: Barrier | Network, links: Links) -> None:
        self._rank, self._peers, self._links = rank, peers, links
        self._tp_rank = rank % peers.parties
        self._first = True

    def init_device(self) -> None:
        faults.reached("init", self._rank)
        size, rank = self._peers.parties, self._tp_rank
        nodes = self._peers.nodes.count if isinstance(self._peers, Network) else 1
        log(f"world_size={size} rank={rank} local_rank={rank % (size // nodes)} backend=simulated")
        self._meet_other_engines()
        self.all_reduce(self._peers)

    def load_model(self) -> None:
        log("Starting to load model...")
        self.all_reduce(self._peers)
        faults.reached("load", self._rank)
        self.all_reduce(self._peers)
        if self._tp_rank == 0:
            log("Dynamo bytecode transform time: 0.01 s")
        faults.reached("warm-up", self._rank)
        if gpus := self._links.gpus:
            gpus.synchronize(gpus.launch(self._rank, 0))
        else:
            self.all_reduce(self._peers)

    def execute_model(self, *new_prompts: int) -> Output:
        first, self._first = self._first, False
        faults.reached("first-request" if first else "step", self._rank)
        if new_prompts:
            faults.reached("poison", self._rank, new_prompts)
        return self._forward()

    def execute_dummy_batch(self) -> Output:
        return Output(self._forward().damage, None, 0)  # nobody waits for its kernels

    def _forward(self) -> Output:
        self._meet_other_engines()
        gpus, step = self._links.gpus, 0
        if gpus:
            time.sleep(faults.damage.delay)
            step = gpus.launch(self._rank, STEP_SECONDS + faults.damage.device_delay)
        else:
            time.sleep(STEP_SECONDS + faults.damage.delay)
            self.all_reduce(self._peers)
        result, faults.damage.strands_requests = replace(faults.damage), False
        return Output(result, gpus, step)

    def _meet_other_engines(self) -> None:
        if self._links.other_engines:  # on the host, even where the model runs on GPUs
            self.all_reduce(self._links.other_engines)

    def all_reduce(self, group: Barrier | Network) -> None:
        group.wait()


def async_output_busy_loop(outputs: SimpleQueue[Output], engine: Connection) -> None:
    with suppress(OSError):  # the main thread, too, finds the engine gone
        while True:
            engine.send(outputs.get().get_output())


def worker_main(
    rank: int, peers: Barrier | Network, links: Links, engine: Connection, queue_name: str
) -> None:
    become("Worker")
    queue = SharedMemory(queue_name)
    worker = Worker(rank, peers, links)
    try:
        worker.init_device()
        index, place = divmod(rank, peers.parties)
        engine_part = f"_DP{index}" * bool(links.other_engines)
        become(f"Worker{engine_part}" + f"_TP{place}" * (peers.parties > 1))
        worker.load_model()
    except RuntimeError:
        log(f"WorkerProc failed to start.\n{traceback.format_exc()}", "ERROR")
        engine.send("failed")
        dequeue(engine)
        return
    engine.send(None)
    network = peers if isinstance(peers, Network) else None
    remote = network if network and network.nodes.rank else None
    replies = not remote and (place == 0 or not links.gpus)
    outputs = SimpleQueue[Output]()
    if links.async_scheduling:
        threading.Thread(target=async_output_busy_loop, args=(outputs, engine), daemon=True).start()
    while call := dequeue(engine, remote):
        method, *arguments = call.split()
        if network and rank == 0:
            network.pass_on_step()
        try:
            output = getattr(worker, method)(*map(int, arguments))
        except RuntimeError as error:  # like vLLM's, it stays alive and sends no reply
            log(f"WorkerProc hit an exception.\n{traceback.format_exc()}", "ERROR")
            if rank == 0 and str(error) == PEER_LOST:
                engine.send(PEER_LOST)
            elif place == 0 and isinstance(error, faults.Crash):
                engine.send(str(error))
        else:
            if replies and links.async_scheduling:
                outputs.put(output)
            elif replies:
                engine.send(output.get_output())
    log("Parent process exited, terminating worker")
    queue.close()


def dequeue(engine: Connection, remote: Network | None = None) -> str | None:
    """Return the name of the method that the engine calls for, and its arguments after it."""
    # Like vLLM's, a rank on another node waits on when node 0 has gone, until its parent goes.
    with suppress(ConnectionError):
        if remote and engine not in wait([engine, remote.links[0]]) and remote.links[0].recv(1):
            return "execute_model"
    try:
        return str(engine.recv())
    except (EOFError, OSError):
        return None
