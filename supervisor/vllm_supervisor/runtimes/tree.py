"""Find the processes that provably belong to one server. No others are ever signalled."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from vllm_supervisor.model.observations import ProcessesSampled
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.system import procfs
from vllm_supervisor.system.procfs import Stat
from vllm_supervisor.system.waiting import BlockingCalls

PROC_STUCK = "a read of /proc hangs; a process is stuck in the kernel"


async def sample_in_time(
    blocking: BlockingCalls, read: Callable[[], ProcessesSampled], seconds: float
) -> ProcessesSampled:
    """Return what `read` finds in /proc, or a sample that says that it hangs."""
    try:
        return await blocking.run(read, seconds)
    except TimeoutError:
        return ProcessesSampled((), PROC_STUCK)


class ProcessTree:
    """The processes of one server.

    A process belongs if its pid and start time are known, its parent belongs, or it shares the
    server's session with one that belongs.
    """

    def __init__(
        self, session: int | None, known: Mapping[int, int], marker: str = "", reaper: int = 0
    ) -> None:
        """`reaper` is the process that inherits the server's orphans, if it is not us."""
        self.session = session
        self.known = dict(known)
        self.marker, self._reaper = marker, reaper or os.getpid()
        self._seen: set[int] = set()

    def scan(self, *, thorough: bool = False, among: set[int] | None = None) -> list[Stat]:
        """Return the live members. Only a thorough scan rereads processes rejected earlier."""
        pids = among or procfs.all_pids()
        unseen = pids if thorough else pids - self._seen
        self._seen = pids
        stats = [stat for pid in unseen | self.known.keys() if (stat := procfs.stat(pid))]
        members = {s.pid: s for s in stats if self.known.get(s.pid) == s.started}
        others = [stat for stat in stats if stat.pid not in members]
        members |= {stat.pid: stat for stat in others if self._is_our_orphan(stat)}
        while True:
            # A session's id is not given out again while one process is in it.
            session_is_ours = any(stat.session == self.session for stat in members.values())
            joining = [
                stat
                for stat in others
                if stat.pid not in members
                and (stat.parent in members or (session_is_ours and stat.session == self.session))
            ]
            if not joining:
                break
            members |= {stat.pid: stat for stat in joining}
        self.known = {pid: stat.started for pid, stat in members.items()}
        return list(members.values())

    def pids(self, *, thorough: bool = False) -> list[int]:
        return [stat.pid for stat in self.scan(thorough=thorough)]

    def marked(self) -> dict[int, int]:
        """Return the pid and start time of each process that inherited the launch's marker."""
        pids = procfs.all_pids() - {os.getpid()} if self.marker else ()
        stats = (procfs.stat(pid) for pid in pids if procfs.has_variable(pid, self.marker))
        return {stat.pid: stat.started for stat in stats if stat}

    def send(self, signal: int, pids: Iterable[int]) -> None:
        for pid in pids:
            if pid in self.known and procfs.is_alive(pid, self.known[pid]):
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal)

    def _is_our_orphan(self, stat: Stat) -> bool:
        """Whether its parent ended between two scans, so that the reaper inherited it."""
        if not self.marker or stat.parent != self._reaper:
            return False
        return stat.session == self.session or procfs.has_variable(stat.pid, self.marker)


class RayWorkers:
    """A launch's workers in a Ray cluster that someone else started. We never signal them."""

    def __init__(self) -> None:
        self.pids: set[int] = set()
        self._tree, self._blocking = ProcessTree(None, {}), BlockingCalls()

    async def added_to(
        self, own: ProcessesSampled, pids: Sequence[int], policy: Policy
    ) -> ProcessesSampled:
        if not own.processes or not (pids or self.pids):
            return own
        sample = await sample_in_time(
            self._blocking, lambda: self._read(pids, policy), policy.probes.timeout
        )
        if sample.problem:  # to leave them out would say that they have ended
            return sample
        self.pids = {p.pid for p in sample.processes} - {p.pid for p in own.processes}
        workers = (process for process in sample.processes if process.pid in self.pids)
        return replace(own, processes=(*own.processes, *workers))

    def _read(self, pids: Sequence[int], policy: Policy) -> ProcessesSampled:
        """Sample the workers. Titles are checked, as a logged pid may be another container's."""
        stats = filter(None, map(procfs.stat, set(pids) - self._tree.known.keys()))
        title = policy.processes.ray_worker
        new = {stat.pid: stat.started for stat in stats if title.matches(procfs.command(stat.pid))}
        self._tree.known |= new
        # An earlier scan may have rejected a process that is now known to belong.
        return ProcessesSampled(tuple(map(procfs.sample, self._tree.scan(thorough=bool(new)))))
