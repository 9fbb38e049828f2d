"""Signs of real work in two samples of the process tree. CPU use alone is not one."""

from collections.abc import Iterator, Mapping

from vllm_supervisor.detect.roster import Member, ancestry
from vllm_supervisor.model.observations import ProcessSample
from vllm_supervisor.model.states import Role
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.vllm.lines import Source


def signs_of_work(
    before: Mapping[int, ProcessSample],
    after: Mapping[int, ProcessSample],
    seconds: float,
    members: Mapping[Source, Member],
    peak_memory: Mapping[int, int],
    policy: Policy,
    *,
    starting: bool,
) -> Iterator[tuple[Member, str]]:
    """Who worked, and at what. The most telling signs come last."""
    least = policy.work
    compiling = []
    for pid, now in after.items():
        member = members[Source(pid)]
        then = before.get(pid) or ProcessSample(pid, now.parent, now.started, now.command)
        # Each shard of the weights is mapped and let go, so a later one sets no new peak.
        base = then.resident_bytes if starting and pid in before else peak_memory.get(pid)
        growth = 0 if base is None else now.resident_bytes - base
        if growth >= least.memory_growth * seconds and not _only_queues(member, members):
            yield member, f"memory is growing in {member.label}"
        if now.read_bytes - then.read_bytes >= least.read_rate * seconds:
            yield member, f"{member.label} is reading files"
        # Writes to tmpfs or FUSE do not count as storage, but no log of a start is this fast.
        downloads = starting and now.output_bytes - then.output_bytes >= least.read_rate * seconds
        if downloads or now.written_bytes - then.written_bytes >= least.write_rate * seconds:
            yield member, f"{member.label} is writing files"
        if now.cpu_seconds - then.cpu_seconds >= least.compiler_cpu * seconds:
            compiling += [(member, name) for name in _compilers(pid, after, members, policy)][-1:]
    for member, compiler in compiling:
        yield member, f"{compiler} is busy under {member.label}"


def _only_queues(member: Member, members: Mapping[Source, Member]) -> bool:
    """An engine with workers grows as requests pile up behind a hang."""
    return member.role is Role.ENGINE and any(
        other.role is Role.WORKER and other.engine == member.engine for other in members.values()
    )


def _compilers(
    pid: int,
    processes: Mapping[int, ProcessSample],
    members: Mapping[Source, Member],
    policy: Policy,
) -> Iterator[str]:
    """From the process up to the server's own: a `make` that runs the server compiles nothing."""
    for process in ancestry(pid, processes):
        if members[Source(process.pid)].role is not Role.HELPER:
            return
        for kind, groups in policy.processes.compiling.search(process.command)[:1]:
            yield groups.get("name", kind)
