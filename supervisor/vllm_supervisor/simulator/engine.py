"""A simulated engine core. With one rank it runs the model itself, as vLLM's does."""

import math
import multiprocessing
import os
import signal
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.shared_memory import SharedMemory

from vllm_supervisor.simulator.faults import Damage
from vllm_supervisor.simulator.scheduler import Request, Scheduler
from vllm_supervisor.simulator.worker import Network, Nodes, Worker, become, log, worker_main

VERSION = os.environ.get("SIMULATED_VERSION", "0.32.0")
SPAWN = multiprocessing.get_context("spawn")
_ending = threading.RLock()  # so that a worker killed at shutdown is not reported as a death


class WorkerFailed(Exception):
    """Rank 0 has lost a rank of another node."""


class StepTimedOut(Exception):
    """vLLM's own limit on a step. It is on the wait for workers, so one rank alone has none."""


class Executor:
    def __init__(self, first_rank: int, size: int, nodes: Nodes) -> None:
        self._peers = SPAWN.Barrier(size)
        self._workers: list[Connection] = []
        self._own = Worker(first_rank, self._peers) if size == 1 else None
        if self._own:
            self._own.init_device()
            self._own.load_model()
            return
        self._queue = SharedMemory(create=True, size=4096)
        self._processes = []
        self._headless, share = nodes.rank > 0, size // nodes.count
        first_rank += nodes.rank * share
        for rank in range(first_rank, first_rank + share):
            ours, theirs = SPAWN.Pipe()
            peers = Network(rank, size, nodes) if nodes.count > 1 else self._peers
            arguments, name = (rank, peers, theirs, self._queue.name), f"VllmWorker-{rank % size}"
            self._processes.append(SPAWN.Process(target=worker_main, args=arguments, name=name))
            self._processes[-1].start()
            self._workers.append(ours)
        threading.Thread(target=self._monitor_workers, daemon=True).start()
        self.dequeue()

    def step(self) -> list[Damage]:
        if self._own:
            return [self._own.execute_model()]
        for worker in self._workers:
            worker.send(True)
        return self.dequeue(int(os.environ.get("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "300")))

    def dequeue(self, timeout: float = math.inf) -> list[Damage]:
        interval = int(os.environ.get("VLLM_RINGBUFFER_WARNING_INTERVAL", "60"))
        pending, deadline = list(self._workers), time.monotonic() + timeout
        results = []
        while pending:
            if not wait(pending, min(interval, deadline - time.monotonic())):
                if time.monotonic() >= deadline:
                    raise StepTimedOut("RPC call to execute_model timed out.")
                log(f"No available shared memory broadcast block found in {interval} seconds.")
            for worker in [worker for worker in pending if worker.poll()]:
                pending.remove(worker)
                try:
                    if (reply := worker.recv()) == "failed":
                        self._fail_to_start(pending)
                    if isinstance(reply, Damage):
                        results.append(reply)
                    elif reply:
                        raise WorkerFailed(f"Worker failed with error '{reply}'")
                except (EOFError, OSError):
                    threading.Event().wait()  # the monitor reports it
        return results

    def _fail_to_start(self, others: list[Connection]) -> None:
        for worker in others:  # vLLM, too, gives them a moment to end by themselves
            worker.poll(1)
        raise RuntimeError("WorkerProc initialization failed. See stack trace for root cause.")

    def _monitor_workers(self) -> None:
        ended = wait([process.sentinel for process in self._processes])
        name = next(process.name for process in self._processes if process.sentinel in ended)
        _ending.acquire()
        log(f"Worker proc {name} died unexpectedly, shutting down executor.", "ERROR")
        for process in self._processes:
            process.kill()
        os._exit(0 if self._headless else 1)


def _shut_down(code: int) -> None:
    _ending.acquire()
    for process in multiprocessing.active_children():
        process.kill()
    os._exit(code)


def run_headless(ranks: int, nodes: Nodes) -> None:
    """A further node has no engine: its top process only starts workers and watches them."""
    become("MainProcess", titled=False)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: _shut_down(0))
    log(
        f"Launching vLLM (v{VERSION}) headless multiproc executor, with head node address "
        f"{nodes.master[0]}:{nodes.master[1]} for torch.distributed process group."
    )
    try:
        Executor(0, ranks, nodes)
    except RuntimeError:
        traceback.print_exc()
        _shut_down(1)
    threading.Event().wait()


def engine_main(
    index: int | None, ranks: int, nodes: Nodes, scheduler: Scheduler, frontend: Connection
) -> None:
    become("EngineCore" if index is None else f"EngineCore_DP{index}")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # nor does vLLM's heed it while it hangs
    log(f"Initializing a V1 LLM engine (v{VERSION}) with config: simulated")
    try:
        executor = Executor((index or 0) * ranks, ranks, nodes)
    except RuntimeError:
        log(f"EngineCore failed to start.\n{traceback.format_exc()}", "ERROR")
        os._exit(1)
    log("init engine (profile, create kv cache, warmup model) took 0.01 s")
    frontend.send(None)
    try:
        with suppress(EOFError, OSError):
            _run_busy_loop(executor, scheduler, frontend)
    except WorkerFailed as error:
        log(f"EngineCore encountered a fatal error.\nRuntimeError: {error}", "ERROR")
        os._exit(1)
    except StepTimedOut as error:
        log(f"EngineCore encountered a fatal error.\nTimeoutError: {error}", "ERROR")
        _shut_down(1)
    while True:  # vLLM's engine does not notice that its API server has gone
        time.sleep(3600)


def _run_busy_loop(executor: Executor, scheduler: Scheduler, frontend: Connection) -> None:
    paused = False
    while True:
        while paused or not scheduler.requests or frontend.poll():
            match _process_input_queue(frontend):
                case "add", int(number), Request() as request:
                    scheduler.requests[number] = request
                case "pause", bool(paused):
                    log(f"setting pause state to {'PAUSED_ALL' if paused else 'UNPAUSED'}")
        batch = scheduler.schedule()
        frontend.send(scheduler.update_from_output(batch, executor.step()))


def _process_input_queue(frontend: Connection) -> object:
    return frontend.recv()
