"""The pure core in virtual time, against a model of vLLM as it looks from outside.

A test changes the model (`world.server.freeze(1)`), lets time pass, and reads what was decided.
"""

import shlex
import tempfile
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from vllm_supervisor.control.machine import step
from vllm_supervisor.control.phases import Done, GaveUp
from vllm_supervisor.control.status import status_of
from vllm_supervisor.control.target import Target
from vllm_supervisor.model import actions as do
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.history import History
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.observations import Frame, ProcessSample, Reach, Reply
from vllm_supervisor.model.states import State
from vllm_supervisor.policy.loading import load_policy
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.settings import topology_of

TICK = 0.5
HOOK_SECONDS = 20
API, ENGINE, WORKER = 100, 200, 300  # pids; an engine's index or a rank is added
SHM_WARNING = "No available shared memory broadcast block found in 60 seconds."


def stack(*frames):
    return tuple(Frame(*frame.split(":"), 1) for frame in frames)


_LOOP = ("vllm/v1/worker/gpu_worker.py:execute_model", "multiproc_executor.py:worker_busy_loop")
IDLE = stack("zmq/poll.py:poll", "shm_broadcast.py:dequeue", _LOOP[1])
COLLECTIVE = stack("torch/distributed/distributed_c10d.py:all_reduce", "gpt2.py:forward", *_LOOP)
DEVICE_WAIT = stack("torch/cuda/streams.py:synchronize", *_LOOP)
KERNEL = stack("attention.py:launch_kernel", *_LOOP)
COMPILING = stack("torch/_inductor/compile_fx.py:compile_fx", *_LOOP)


@cache
def policy(text="default"):
    if ":" not in text:
        return load_policy(text)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "p.yaml").write_text(f"version: 1\n{text}")
        return load_policy(f"{folder}/p.yaml")


def command(text, env=None, config=None, version=None):
    launch = Launch(tuple(shlex.split(text)), env or {}, config or {})
    return Command(launch, policy().command_line, version)


@dataclass
class EngineModel:
    stalled: bool = False
    requests: int = 0  # clients' requests; canaries queue behind them
    prefilling: bool = False
    metrics: seen.EngineMetrics = field(default_factory=seen.EngineMetrics)


class Server:
    def __init__(self, world, launch):
        self.world, self.launch = world, launch
        topology = topology_of(Command(launch, world.target.policy.command_line))
        self.size = topology.ranks_per_engine
        self.engines = {index: EngineModel() for index in topology.engines}
        self.up_at = world.now + 30
        self.stats = "--disable-log-stats" not in launch.argv
        self.ptrace, self.reach, self.paused, self.turns_away = True, Reach.ANSWERED, False, None
        self.stacks, self.each_second = {}, []
        self.fails_with = None  # the status of a canary's answer, which comes after its tokens
        self.other_threads, self.hidden = {}, False
        self.processes = {API: ProcessSample(API, 1, 0, "vllm serve")}
        for index in self.engines:
            self.add(ENGINE + index, API, f"VLLM::EngineCore_DP{index}")
            for local in range(self.size if self.size > 1 else 0):
                stage, shard = divmod(local, topology.tensor)
                title = f"VLLM::Worker_PP{stage}_TP{shard}"
                self.add(WORKER + index * self.size + local, ENGINE + index, title)

    def add(self, pid, parent, title):
        self.processes[pid] = ProcessSample(pid, parent, pid, title)

    def say(self, text, pid=ENGINE, level="INFO"):
        name = self.processes[pid].command.partition("::")[2] or "APIServer"
        line = f"({name} pid={pid}) {level} 01-01 00:00:00 [file.py:1] {text}"
        self.world.feed(seen.Printed((line,)))

    def stall(self, engine=0):
        self.engines[engine].stalled = True

    def hang(self, rank, at=KERNEL, peers_at=COLLECTIVE):
        engine = rank // self.size
        self.stall(engine)
        peers = range(engine * self.size, (engine + 1) * self.size)
        self.stacks |= {WORKER + peer: at if peer == rank else peers_at for peer in peers}

    def freeze(self, pid):
        self.processes[pid] = replace(self.processes[pid], status="stopped")
        self.stall()
        if pid == API:
            self.reach = Reach.SILENT

    def cure(self):
        self.stacks, self.each_second, self.reach = {}, [], Reach.ANSWERED
        self.processes = {pid: replace(p, status="sleeping") for pid, p in self.processes.items()}
        for engine in self.engines.values():
            engine.stalled = False

    def keep_using(self, pid, **rates):
        def use():
            now = self.processes[pid]
            self.processes[pid] = replace(now, **{k: getattr(now, k) + v for k, v in rates.items()})

        self.each_second.append(use)

    def compile(self, rank, cpu=1.0):
        self.add(900 + rank, WORKER + rank, "/usr/bin/ninja -v")
        self.keep_using(900 + rank, cpu_seconds=cpu)

    def every(self, seconds, action):
        start = self.world.now
        self.each_second.append(lambda: int(self.world.now - start + 0.5) % seconds or action())

    def exit(self, code):
        self.world.feed(seen.Exited(code))

    def advance(self):
        if self.world.now % 1 == 0:
            for action in self.each_second:
                action()
        for engine in self.engines.values():
            if engine.stalled or self.paused:
                continue  # gauges change only after a step
            old = engine.metrics
            tokens = old.tokens + bool(engine.requests and not engine.prefilling)
            usage = old.cache_usage + 1e-4 if engine.prefilling else 0
            running = engine.requests
            engine.metrics = seen.EngineMetrics(tokens, usage, engine.requests, running=running)

    def threads(self, pids):
        return {pid: (self.stacks.get(pid, IDLE), *self.other_threads.get(pid, ())) for pid in pids}

    def answer(self, action, age):
        """What a probe returns `age` seconds after it was sent; None while it waits."""
        match action:
            case do.SampleProcesses() if self.hidden:
                return seen.ProcessesSampled((), "they are in another pid namespace")
            case do.SampleProcesses():
                return seen.ProcessesSampled(tuple(self.processes.values()))
            case do.SampleStacks(pids) if self.ptrace:
                return seen.StacksSampled(self.threads(pids))
            case do.SampleStacks(pids):
                return seen.StacksSampled({}, dict.fromkeys(pids, "permission denied"))
            case do.SampleGpus():
                return seen.GpusSampled((), "no driver")
            case do.CheckPaused() if self.processes[ENGINE].stopped:
                return seen.PauseChecked(None, silent=True) if age >= 5 else None
            case do.CheckPaused():
                return seen.PauseChecked(self.paused)
            case do.Scrape():
                return self._scraped(age)
            case do.SendCanary():
                return self._canary(action, age)

    def _scraped(self, age):
        if self.world.now < self.up_at or self.reach is Reach.REFUSED:
            return seen.Scraped(Reach.REFUSED, problem="refused")
        if self.reach is Reach.SILENT:
            return seen.Scraped(Reach.SILENT, problem="timed out") if age >= 5 else None
        engines = {index: e.metrics for index, e in self.engines.items() if self.stats}
        return seen.Scraped(Reach.ANSWERED, engines, None if engines else "no series", "0.32.0")

    def _canary(self, order, age):
        engine = self.engines[order.engine]
        if self.paused and not engine.stalled:
            return seen.CanaryReturned(order.engine, Reply.HELD)
        if self.turns_away and age == 0:
            return seen.CanaryReturned(order.engine, Reply.UNAVAILABLE, self.turns_away)
        if engine.stalled or engine.requests or self.reach is not Reach.ANSWERED:
            timed_out = seen.CanaryReturned(order.engine, Reply.UNANSWERED)
            return timed_out if age >= order.timeout else None
        engine.metrics = replace(engine.metrics, tokens=engine.metrics.tokens + 3)
        if self.fails_with:
            reply = Reply.FAILED if order.answered else Reply.UNAVAILABLE
            detail = f"/v1/completions answers {self.fails_with}"
            return seen.CanaryReturned(order.engine, reply, detail, self.fails_with)
        return seen.CanaryReturned(order.engine, Reply.ANSWERED, canary="digest")


class World:
    """Plays the daemon. `on_launch` plants whatever each new server is to suffer from."""

    server_type = Server

    def __init__(self, flags="-tp 2", rules="default", on_launch=None, history=None, **target):
        launch = command(f"vllm serve model {flags}", target.pop("env", None)).launch
        self.target = Target("test", policy(rules), launch, history or History(), **target)
        self.on_launch = on_launch or (lambda server: None)
        self.now, self.server, self.survivors, self.finished = 1000.0, None, (), None
        self.launches, self.launched_at, self.announced, self.stops = [], [], [], []
        self.observations, self.actions, self.recordings = [], [], []
        self._incidents, self._pending = {}, []
        self._loses, self._fates = (), []

    @property
    def status(self):
        return status_of(self.target, self.now)

    @property
    def incidents(self):
        return list(self._incidents.values())

    @property
    def states(self):
        return [event.details["state"] for event in self.announced if event.event == "state"]

    def count(self, kind):
        return sum(isinstance(action, kind) for action in self.actions)

    def run(self, seconds):
        end = self.now + seconds
        while self.now + TICK <= end:
            hurry = end - self.now > 300 and self.now % 1 == 0  # long waits, in whole seconds
            self._tick(1 if hurry else TICK)
        return self

    def until(self, condition, limit=4 * 3600, hurry=lambda: False):
        """The seconds that it took."""
        began = self.now
        while not condition():
            assert self.now - began < limit, f"not within {limit} s: {self.status}"
            assert self.finished is None, f"supervision has ended: {self.status}"
            self._tick(1 if hurry() and self.now % 1 == 0 else TICK)
        return self.now - began

    def serving(self):
        """Nearly every timeline begins with this, so the server's start passes in whole seconds."""
        self.until(
            lambda: self.target.published.state is State.SERVING and self.status.ready,
            hurry=lambda: self.server and self.now < self.server.up_at - 2,
        )
        return self

    def given_up(self):
        """Until it has called for help and stopped the server."""
        self.until(lambda: isinstance(self.target.phase, GaveUp | Done))
        return self

    def verdict(self):
        """The next incident, and the seconds until it."""
        count = len(self.incidents)
        seconds = self.until(lambda: len(self.incidents) > count)
        return self.incidents[count], seconds

    def lose(self, kind, *, skip=0, times=1, raises=False):
        """The next actions of that kind are not carried out, or raise as the driver reports it."""
        self._loses, self._fates = kind, [None] * skip + ["raises" if raises else "lost"] * times

    def feed(self, event, generation=None):
        generation = self.target.generation if generation is None else generation
        self.observations.append(seen.Observation(self.now, generation, event))
        for action in step(self.target, self.observations[-1]):
            self.actions.append(action)
            fate = self._fates.pop(0) if self._fates and isinstance(action, self._loses) else None
            if fate is None:
                self._carry_out(action)
            elif fate == "raises" and (answer := do.answer_if_it_raises(action)):
                self._pending.append((answer, self.now, self.target.generation))

    def _carry_out(self, action):
        match action:
            case do.Announce():
                self.announced.append(action)
            case do.SaveIncident(incident):
                self._incidents[incident.at, incident.cause] = incident
            case do.Finish(ending):
                self.finished = {0: "stopped", 1: "ended", 3: "gave up"}[ending]
            case do.SaveRecording():
                self.recordings.append(action)
            case do.SaveHistory() | do.RunHooks() | do.Notify():
                pass
            case _:
                self._pending.append((action, self.now, self.target.generation))

    def _tick(self, seconds=TICK):
        self.now += seconds
        if self.server:
            self.server.advance()
        self.feed(seen.Tick())
        pending, self._pending = self._pending, []
        for action, sent_at, generation in pending:
            if (result := self._result(action, self.now - sent_at)) is None:
                self._pending.append((action, sent_at, generation))
                continue
            self.feed(result, generation)
            if isinstance(result, seen.Launched):
                self.on_launch(self.server)

    def _result(self, action, age):
        if not isinstance(action, do.Action):
            return action  # the answer to one that has raised
        match action:
            case do.StartServer(launch):
                if self.survivors and self.server:
                    return seen.LaunchFailed("unkillable-process", "it is still there")
                assert self.server is None or self.server.survived, "two servers at once"
                self.server = self.server_type(self, launch)
                self.server.survived = False
                self.launches.append(launch)
                self.launched_at.append(self.now)
                return seen.Launched(API)
            case do.PrepareRelaunch():
                return seen.HooksRan() if age >= HOOK_SECONDS else None
            case do.GatherEvidence(pids):
                return seen.EvidenceGathered(self.server.threads(pids))
            case do.StopServer(_, grace):
                if age < grace:
                    return None
                self.stops.append(action)
                if self.survivors:
                    self.server.survived = True
                else:
                    self.server = None
                return seen.ServerStopped(self.survivors)
        return self.server.answer(action, age) if self.server else seen.PauseChecked(None)


SETTINGS = {"image": "sha256:new", "shm_size": str(64 * 2**20), "ipc": "private"}
LAUNCH = replace(
    command("vllm serve model -tp 2 --api-key sesame-street").launch, container=SETTINGS
)


class Attached(World):
    def __init__(self, launch=LAUNCH, running=None, **options):
        super().__init__(attached=True, stays_alive=True, **options)
        self.find(launch, running)

    def find(self, launch, running=None, is_new=False):
        self.server = None
        self.feed(seen.Discovered(launch, running or launch, is_new))
        return self.run(0.5)

    def _result(self, action, age):
        if isinstance(action, do.StartServer):
            self.server = None  # the runtime ends whatever is in the way
        as_start = do.StartServer(action.launch) if isinstance(action, do.AttachServer) else action
        return super()._result(as_start, age)
