"""Work out which process is which rank, and which processes show signs of real work."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from vllm_supervisor.model.launch import Topology, node_of
from vllm_supervisor.model.observations import ProcessSample
from vllm_supervisor.model.states import Role
from vllm_supervisor.policy.grammar import Processes
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.vllm.lines import Source


@dataclass(frozen=True)
class Clues:
    """What a process's title and log lines have shown of its role and rank so far."""

    role: Role | None = None
    dp: int | None = None
    pp: int | None = None
    pcp: int | None = None
    tp: int | None = None
    rank: int | None = None
    parent_is_rank_0: bool = False

    def with_numbers(self, groups: Mapping[str, str]) -> "Clues":
        def number(name: str) -> int | None:
            found = whole_number(groups.get(name))
            return getattr(self, name) if found is None else found

        dp, pp, pcp, tp, rank = map(number, ("dp", "pp", "pcp", "tp", "rank"))
        return replace(self, dp=dp, pp=pp, pcp=pcp, tp=tp, rank=rank)

    def with_name(self, name: str, grammar: Processes) -> "Clues":
        for known, groups in grammar.named.search(name)[:1]:
            named = replace(self, role=known.role, parent_is_rank_0=known.parent_is_rank_0)
            return named.with_numbers(groups)
        return self


@dataclass(frozen=True)
class ServerProcess:
    """A process of the server. A helper has the engine and rank of the process above it."""

    source: Source
    role: Role
    engine: int | None = None
    rank: int | None = None  # across all engines
    pipeline_stage: int = 0
    essential: bool = False  # the server cannot work once it has ended

    @property
    def pid(self) -> int:
        return self.source.pid

    @property
    def node(self) -> int:
        return node_of(self.pid)

    @property
    def is_rank(self) -> bool:
        return self.rank is not None and self.role is not Role.HELPER

    @property
    def label(self) -> str:
        if self.rank is not None and self.role is not Role.ENGINE:
            return f"rank {self.rank}"
        if self.role is Role.WORKER:
            return "a worker"
        return "the API server" if self.engine is None else f"engine {self.engine}"


def identify(
    top: int | None,
    processes: Mapping[int, ProcessSample],
    clues: Mapping[Source, Clues],
    topology: Topology,
    grammar: Processes,
) -> dict[Source, ServerProcess]:
    """Give a role and rank to each process in the tree, and to others that the log has named."""
    tree = _Tree(top, processes, clues, topology, grammar)
    return {source: tree.member(source) for source in tree.sources}


def signs_of_work(
    before: Mapping[int, ProcessSample],
    after: Mapping[int, ProcessSample],
    seconds: float,
    members: Mapping[Source, ServerProcess],
    peak_memory: Mapping[int, int],
    policy: Policy,
    *,
    starting: bool,
) -> Iterator[tuple[ServerProcess, str]]:
    """Compare two samples, and yield each process that worked with a description of its work.

    CPU use alone is no sign of work. The most telling signs come last.
    """
    least = policy.work
    compiling = []
    for pid, now in after.items():
        member = members[Source(pid)]
        then = before.get(pid) or ProcessSample(pid, now.parent, now.started, now.command)
        # Each shard of the weights is mapped and then released, so a later one sets no new peak.
        base = then.resident_bytes if starting and pid in before else peak_memory.get(pid)
        growth = 0 if base is None else now.resident_bytes - base
        if growth >= least.memory_growth * seconds and not _only_queues(member, members):
            yield member, f"memory is growing in {member.label}"
        if now.read_bytes - then.read_bytes >= least.read_rate * seconds:
            yield member, f"{member.label} is reading files"
        # Writes to tmpfs or FUSE do not count as storage, but no start-up logs this fast.
        downloads = starting and now.output_bytes - then.output_bytes >= least.read_rate * seconds
        if downloads or now.written_bytes - then.written_bytes >= least.write_rate * seconds:
            yield member, f"{member.label} is writing files"
        if now.cpu_seconds - then.cpu_seconds >= least.compiler_cpu * seconds:
            compiling += [(member, name) for name in _compilers(pid, after, members, policy)][-1:]
    for member, compiler in compiling:
        yield member, f"{compiler} is busy under {member.label}"


def whole_number(text: str | None) -> int | None:
    """Parse up to ten digits. Return None for anything else."""
    return int(text) if text and text.isdecimal() and len(text) <= 10 else None


class _Tree:
    def __init__(
        self,
        top: int | None,
        processes: Mapping[int, ProcessSample],
        clues: Mapping[Source, Clues],
        topology: Topology,
        grammar: Processes,
    ) -> None:
        self._top, self._processes, self._topology = top, processes, topology
        by_age = sorted(processes.values(), key=lambda p: (node_of(p.pid), p.started, p.pid))
        named = [source for source, known in clues.items() if known.role]
        self.sources = list(dict.fromkeys([*(Source(p.pid) for p in by_age), *named]))
        self._clues = {source: clues.get(source, Clues()) for source in self.sources}
        self._roles = {source: self._role(source, grammar) for source in self.sources}
        self._workers = [source for source in self.sources if self._roles[source] is Role.WORKER]
        self._workers_of: dict[int, list[Source]] = {}
        for worker in self._workers:
            self._workers_of.setdefault(self._engine(worker), []).append(worker)
        under_rank_0 = (w for w in self._workers if self._clues[w].parent_is_rank_0)
        self._computing_engines = set(map(self._engine, under_rank_0))

        # A script may hide the sizes, so believe what the workers' names show as well.
        def size(declared: int, axis: str) -> int:
            seen = (getattr(self._clues[worker], axis) or 0 for worker in self._workers)
            return max([declared, *(index + 1 for index in seen)])

        self._tensor = size(topology.tensor, "tp")
        self._per_stage = self._tensor * size(topology.context, "pcp")
        self._per_engine = self._per_stage * size(topology.pipeline, "pp")

    def member(self, source: Source) -> ServerProcess:
        role = self._roles[source]
        if role is Role.HELPER:
            owner = next((s for s in self._above(source) if self._roles[s] is not role), None)
            above = self.member(owner) if owner else ServerProcess(source, role)
            return ServerProcess(source, role, above.engine, above.rank)
        named = self._clues[source].role is role
        if role is Role.FRONTEND:
            return ServerProcess(source, role, essential=named)
        engine = self._engine(source)
        local = self._local_rank(source, engine)
        if local is None:
            return ServerProcess(source, role, engine, essential=named and role is Role.ENGINE)
        parent = next(iter(self._above(source)), None)
        own_child = role is Role.ENGINE or (parent and self._roles[parent] is Role.ENGINE)
        # Under Ray, or on another node, a rank has another parent.
        essential = named and bool(own_child or not self._topology.all_local)
        rank, stage = engine * self._per_engine + local, local // self._per_stage
        return ServerProcess(source, role, engine, rank, stage, essential)

    def _above(self, source: Source) -> list[Source]:
        if source.host or source.pid not in self._processes:
            return []
        return [Source(process.pid) for process in _ancestry(source.pid, self._processes)][1:]

    def _role(self, source: Source, grammar: Processes) -> Role:
        role = self._clues[source].role
        above = [self._clues[ancestor].role for ancestor in self._above(source)]
        if Role.WORKER in above or (role is Role.ENGINE and role in above):
            return Role.HELPER  # a fork keeps its parent's title
        children = [
            self._clues[Source(p.pid)] for p in self._processes.values() if p.parent == source.pid
        ]
        if any(child.parent_is_rank_0 for child in children):
            return Role.ENGINE
        if role:
            return role
        if source.pid == self._top or any(child.role is Role.ENGINE for child in children):
            return Role.HELPER if node_of(source.pid) else Role.FRONTEND
        unnamed = grammar.unnamed_child.matches(self._processes[source.pid].command)
        if unnamed and above[:1] == [Role.ENGINE] and self._topology.ranks_per_engine > 1:
            is_early = not any(known.tp or known.pp for known in self._clues.values())
            return Role.WORKER if is_early else Role.HELPER
        return Role.HELPER

    def _engine(self, source: Source) -> int:
        indexes = (self._clues[each].dp for each in (source, *self._above(source)))
        return next((index for index in indexes if index is not None), self._topology.engines[0])

    def _local_rank(self, source: Source, engine: int) -> int | None:
        known, workers = self._clues[source], self._workers_of.get(engine, [])
        engine_computes = engine in self._computing_engines
        if self._roles[source] is Role.ENGINE:
            workers_would_show = self._topology.sizes_known or source.pid in self._processes
            alone = workers_would_show and not workers and self._per_engine == 1
            return 0 if engine_computes or alone else None
        if (known.tp, known.pp, known.pcp) != (None, None, None):
            within_stage = (known.pcp or 0) * self._tensor + (known.tp or 0)
            return (known.pp or 0) * self._per_stage + within_stage
        if known.rank is not None:  # global in some layouts, per engine in others
            return known.rank % self._per_engine if self._topology.data > 1 else known.rank
        # vLLM starts its own workers in rank order, and node by node.
        are_its_own = self._topology.all_local or self._topology.nodes > 1
        in_order = are_its_own and all(self._above(worker) for worker in workers)
        if in_order and len(workers) + engine_computes == self._per_engine:
            return workers.index(source) + engine_computes
        return None


def _ancestry(pid: int, processes: Mapping[int, ProcessSample]) -> Iterable[ProcessSample]:
    """Yield the process itself, then its parent, and so on up the sampled tree."""
    for _ in processes:  # bounded, as pids that were reused mid-sample could form a loop
        if pid not in processes:
            return
        yield processes[pid]
        pid = processes[pid].parent


def _only_queues(member: ServerProcess, members: Mapping[Source, ServerProcess]) -> bool:
    """Whether it is an engine with workers, whose memory grows as requests queue behind a hang."""
    return member.role is Role.ENGINE and any(
        other.role is Role.WORKER and other.engine == member.engine for other in members.values()
    )


def _compilers(
    pid: int,
    processes: Mapping[int, ProcessSample],
    members: Mapping[Source, ServerProcess],
    policy: Policy,
) -> Iterator[str]:
    """Yield the compilers among a process and its ancestors.

    The search stops at the server's own processes: a `make` that runs the server compiles nothing.
    """
    for process in _ancestry(pid, processes):
        if members[Source(process.pid)].role is not Role.HELPER:
            return
        for kind, groups in policy.processes.compiling.search(process.command)[:1]:
            yield groups.get("name", kind)
