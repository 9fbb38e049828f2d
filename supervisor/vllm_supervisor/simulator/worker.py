"""A simulated rank. Its functions have vLLM's names, so that its stacks read like the real ones."""

import time
import traceback
from multiprocessing.connection import Connection
from multiprocessing.shared_memory import SharedMemory
from multiprocessing.synchronize import Barrier

from vllm_supervisor.simulator import faults
from vllm_supervisor.simulator.process import become, log

STEP_SECONDS = 0.01


class Worker:
    def __init__(self, rank: int, peers: Barrier) -> None:
        self._rank, self._peers = rank, peers
        self._local_rank = rank % peers.parties
        self._first = True

    def init_device(self) -> None:
        faults.reached("init", self._rank)
        size, rank = self._peers.parties, self._local_rank
        log(f"world_size={size} rank={rank} local_rank={rank} backend=simulated")
        self.all_reduce()

    def load_model(self) -> None:
        log("Starting to load model...")
        self.all_reduce()
        faults.reached("load", self._rank)
        self.all_reduce()
        if self._local_rank == 0:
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


def worker_main(rank: int, peers: Barrier, engine: Connection, queue_name: str) -> None:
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
    while dequeue(engine):
        try:
            worker.execute_model()
        except RuntimeError:  # like vLLM's, it stays alive and sends no reply
            log(f"WorkerProc hit an exception.\n{traceback.format_exc()}", "ERROR")
        else:
            engine.send(None)
    log("Parent process exited, terminating worker")
    queue.close()


def dequeue(engine: Connection) -> bool:
    try:
        return bool(engine.recv())
    except (EOFError, OSError):
        return False
