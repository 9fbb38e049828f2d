"""A simulated rank. Its functions have vLLM's names, so that its stacks read like the real ones."""

import os
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.shared_memory import SharedMemory
from multiprocessing.synchronize import Barrier

from vllm_supervisor.simulator import faults
from vllm_supervisor.simulator.network import PEER_LOST, Network
from vllm_supervisor.simulator.process import become, log

STEP_SECONDS = float(os.environ.get("SIMULATED_STEP_SECONDS", "0.01"))


class Worker:
    def __init__(self, rank: int, peers: Barrier | Network) -> None:
        self._rank, self._peers = rank, peers
        self._tp_rank = rank % peers.parties
        self._first = True

    def init_device(self) -> None:
        faults.reached("init", self._rank)
        size, rank = self._peers.parties, self._tp_rank
        nodes = self._peers.nodes.count if isinstance(self._peers, Network) else 1
        log(f"world_size={size} rank={rank} local_rank={rank % (size // nodes)} backend=simulated")
        self.all_reduce()

    def load_model(self) -> None:
        log("Starting to load model...")
        self.all_reduce()
        faults.reached("load", self._rank)
        self.all_reduce()
        if self._tp_rank == 0:
            log("Dynamo bytecode transform time: 0.01 s")
        faults.reached("warm-up", self._rank)
        self.all_reduce()

    def execute_model(self) -> None:
        first, self._first = self._first, False
        faults.reached("first-request" if first else "step", self._rank)
        time.sleep(STEP_SECONDS)
        self.all_reduce()

    def all_reduce(self) -> None:
        self._peers.wait()


def worker_main(rank: int, peers: Barrier | Network, engine: Connection, queue_name: str) -> None:
    become("Worker")
    queue = SharedMemory(queue_name)
    worker = Worker(rank, peers)
    try:
        worker.init_device()
        become(f"Worker_TP{rank % peers.parties}")
        worker.load_model()
    except RuntimeError:
        log(f"WorkerProc failed to start.\n{traceback.format_exc()}", "ERROR")
        engine.send("failed")
        dequeue(engine)
        return
    engine.send(None)
    network = peers if isinstance(peers, Network) else None
    remote = network if network and network.nodes.rank else None
    while dequeue(engine, remote):
        if network and rank == 0:
            network.pass_on_step()
        try:
            worker.execute_model()
        except RuntimeError as error:  # like vLLM's, it stays alive and sends no reply
            log(f"WorkerProc hit an exception.\n{traceback.format_exc()}", "ERROR")
            if rank == 0 and str(error) == PEER_LOST:
                engine.send(PEER_LOST)
        else:
            if not remote:
                engine.send(None)
    log("Parent process exited, terminating worker")
    queue.close()


def dequeue(engine: Connection, remote: Network | None = None) -> bool:
    # Like vLLM's, a rank on another node waits on when node 0 has gone, until its parent goes.
    with suppress(ConnectionError):
        if remote and engine not in wait([engine, remote.links[0]]) and remote.links[0].recv(1):
            return True
    try:
        return bool(engine.recv())
    except (EOFError, OSError):
        return False
