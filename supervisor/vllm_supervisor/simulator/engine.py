"""A simulated engine core. With one rank it runs the model itself, as vLLM's does."""

import math
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.shared_memory import SharedMemory

from vllm_supervisor.simulator import dump, gpu
from vllm_supervisor.simulator.faults import Crash, Damage
from vllm_supervisor.simulator.lockstep import Lockstep
from vllm_supervisor.simulator.scheduler import Batch, Request, Scheduler
from vllm_supervisor.simulator.worker import Links, Network, Nodes, Worker, become, log, worker_main

VERSION = os.environ.get("SIMULATED_VERSION", "0.32.0")
SPAWN = multiprocessing.get_context("spawn")
# As in vLLM for CPUs, which gives even a lone rank a process of its own.
_WORKER_PROCESS = os.environ.get("SIMULATED_WORKER_PROCESS") == "1"
_ending = threading.RLock()  # so that a worker killed at shutdown is not reported as a death


Pending = Callable[[], list[Damage]]  # waits for the result of a step


@dataclass(frozen=True)
class Layout:
    ranks: int  # of each engine
    nodes: Nodes
    async_scheduling: bool = False
    lockstep: Lockstep | None = None


class WorkerFailed(Exception):
    """Rank 0 has crashed, or has lost a rank of another node."""


class StepTimedOut(Exception):
    """vLLM's own limit on a step. It is on the wait for workers, so one rank alone has none."""


class Executor:
    def __init__(self, first_rank: int, layout: Layout) -> None:
        size, nodes, lockstep = layout.ranks, layout.nodes, layout.lockstep
        gpus = (lockstep.gpus if lockstep else gpu.Gpus(size)) if gpu.IN_USE else None
        groups = lockstep.groups if lockstep else [None] * size
        self._links = [Links(gpus, group, layout.async_scheduling) for group in groups]
        self._peers = SPAWN.Barrier(size)
        self._workers: list[Connection] = []
        is_alone = size == 1 and not _WORKER_PROCESS
        self._own = Worker(first_rank, self._peers, self._links[0]) if is_alone else None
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
            arguments = rank, peers, self._links[rank % size], theirs, self._queue.name
            name = f"VllmWorker-{rank % size}"
            self._processes.append(SPAWN.Process(target=worker_main, args=arguments, name=name))
            self._processes[-1].start()
            self._workers.append(ours)
        threading.Thread(target=self._monitor_workers, daemon=True).start()
        self.dequeue(self._workers)

    def collective_rpc(self, method: str, *arguments: int) -> Pending:
        if self._own:
            output = getattr(self._own, method)(*arguments)
            return lambda: [output.get_output()]
        for worker in self._workers:
            worker.send(" ".join([method, *map(str, arguments)]))
        timeout = int(os.environ.get("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "300"))
        return partial(self.dequeue, self._workers[:1] if gpu.IN_USE else self._workers, timeout)

    def dequeue(self, workers: list[Connection], timeout: float = math.inf) -> list[Damage]:
        interval = int(os.environ.get("VLLM_RINGBUFFER_WARNING_INTERVAL", "60"))
        pending, deadline = list(workers), time.monotonic() + timeout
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
        Executor(0, Layout(ranks, nodes))
    except RuntimeError:
        traceback.print_exc()
        _shut_down(1)
    threading.Event().wait()


def engine_main(
    index: int | None, layout: Layout, scheduler: Scheduler, frontend: Connection
) -> None:
    become("EngineCore" if index is None else f"EngineCore_DP{index}")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # nor does vLLM's heed it while it hangs
    log(f"Initializing a V1 LLM engine (v{VERSION}) with config: simulated")
    try:
        executor = Executor((index or 0) * layout.ranks, layout)
    except RuntimeError:
        log(f"EngineCore failed to start.\n{traceback.format_exc()}", "ERROR")
        os._exit(1)
    log("init engine (profile, create kv cache, warmup model) took 0.01 s")
    frontend.send(None)
    try:
        with suppress(EOFError, OSError):
            EngineCore(index or 0, layout, executor, scheduler, frontend).run_busy_loop()
    except (WorkerFailed, Crash) as error:
        log(f"EngineCore encountered a fatal error.\nRuntimeError: {error}", "ERROR")
        os._exit(1)
    except StepTimedOut as error:
        log(f"EngineCore encountered a fatal error.\nTimeoutError: {error}", "ERROR")
        _shut_down(1)
    while True:  # vLLM's engine does not notice that its API server has gone
        time.sleep(3600)


@contextmanager
def log_error_detail(batch: Batch) -> Iterator[None]:
    try:
        yield
    except (WorkerFailed, StepTimedOut, Crash):
        opening = f"Dumping input data for V1 LLM engine (v{VERSION}) with config: simulated, "
        log(opening, "ERROR", "dump_input.py:72")
        log(dump.MESSAGE + dump.scheduler_output(batch), "ERROR", "dump_input.py:79")
        raise


@dataclass
class EngineCore:
    index: int
    layout: Layout
    executor: Executor
    scheduler: Scheduler
    frontend: Connection
    paused: bool = False

    def __post_init__(self) -> None:
        self._under_way = deque[tuple[Batch, Pending]]()

    def run_busy_loop(self) -> None:
        lockstep = self.layout.lockstep
        while True:
            self._process_input_queue()
            if lockstep:
                lockstep.start_wave()
            executed = self._step()
            if lockstep:
                if not executed:
                    self._execute_dummy_batch()
                lockstep.sync_dp_state(self.index, has_unfinished=self._has_work())

    def _has_work(self) -> bool:
        return bool(self._under_way or (self.scheduler.requests and not self.paused))

    def _process_input_queue(self) -> None:
        lockstep = self.layout.lockstep
        while not (self._has_work() or (lockstep and lockstep.is_running)) or self.frontend.poll():
            if lockstep and not self.frontend.poll(0.01):
                continue  # another engine may have started a wave
            match self.frontend.recv():
                case "add", int(number), Request() as request:
                    self.scheduler.requests[number] = request
                case "pause", bool(paused):
                    self.paused = paused
                    log(f"setting pause state to {'PAUSED_ALL' if paused else 'UNPAUSED'}")

    def _step(self) -> bool:
        """With async scheduling, a second step is launched before the first is waited for."""
        batch = {} if self.paused else self.scheduler.schedule()
        if batch:
            new = (share.request.prompt_tokens for share in batch.values() if not share.computed)
            with log_error_detail(batch):
                pending = self.executor.collective_rpc("execute_model", *new)
            self._under_way.append((batch, pending))
        if len(self._under_way) > (self.layout.async_scheduling and bool(batch)):
            self._report_oldest_step()
        return bool(batch)

    def _execute_dummy_batch(self) -> None:
        result = self.executor.collective_rpc("execute_dummy_batch")
        while self._under_way:  # replies come in order
            self._report_oldest_step()
        result()

    def _report_oldest_step(self) -> None:
        batch, result = self._under_way.popleft()
        with log_error_detail(batch):
            outputs = result()
        self.frontend.send(self.scheduler.update_from_output(batch, outputs))
