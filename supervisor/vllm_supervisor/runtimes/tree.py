"""Track the processes of one launch, and free all that it holds when it ends.

Only processes that provably belong to the server are ever signalled.
"""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from signal import SIGCONT, SIGKILL, SIGTERM

from vllm_supervisor.model.history import ResourceRecord
from vllm_supervisor.model.observations import ProcessesSampled, ProcessSample
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.host import GpuReader, oom_kills, wait_for_gpu_memory
from vllm_supervisor.runtimes.shm import ShmFiles
from vllm_supervisor.system import procfs
from vllm_supervisor.system.procfs import Stat
from vllm_supervisor.system.waiting import BlockingCalls, wait_until

PROC_STUCK = "a read of /proc hangs; a process is stuck in the kernel"


async def sample_in_time(
    blocking: BlockingCalls, read: Callable[[], ProcessesSampled], seconds: float
) -> ProcessesSampled:
    """Return what `read` finds in /proc, or a sample that says that it hangs."""
    try:
        return await blocking.run(read, seconds)
    except TimeoutError:
        return ProcessesSampled((), PROC_STUCK)


class Snapshot:
    """The machine's processes at one moment. Targets share one, as it is the same for them all."""

    def __init__(self) -> None:
        self.pids = procfs.all_pids()

    @cached_property
    def oom_kills(self) -> int | None:
        return oom_kills()


@lru_cache(1)
def _shared_snapshot(_moment: float) -> Snapshot:
    """It may be a little stale, as it only finds new processes."""
    return Snapshot()


@lru_cache(8)
def _newcomers(before: Snapshot | None, now: Snapshot) -> list[Stat]:
    pids = now.pids - before.pids if before else now.pids
    return [stat for pid in pids if (stat := procfs.stat(pid))]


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
        self._seen: Snapshot | None = None

    def scan(self, *, thorough: bool = False, among: Snapshot | None = None) -> list[Stat]:
        """Return the live members. Only a thorough scan rereads processes rejected earlier."""
        before, self._seen = None if thorough else self._seen, among or Snapshot()
        stats = [stat for pid in self.known if (stat := procfs.stat(pid))]
        stats += (stat for stat in _newcomers(before, self._seen) if stat.pid not in self.known)
        members = {s.pid: s for s in stats if self.known.get(s.pid) == s.started}
        others = [stat for stat in stats if stat.pid not in members]
        members |= {stat.pid: stat for stat in others if self._is_our_orphan(stat)}
        while others:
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


_TRACKER_GRACE = 5  # seconds


_REREAD_AFTER_TICKS = 10  # of CPU time, usually 10 ms each
_REREAD_AFTER_SAMPLES = 10


class Commands:
    """Remembers the command lines of processes at rest.

    Reading one can block, so it needs a thread, which costs more than the rest of a sample.
    """

    def __init__(self) -> None:
        self._last: list[tuple[Stat, str]] = []
        self._uses_left = 0

    def remember(self, stats: Sequence[Stat], samples: Sequence[ProcessSample]) -> None:
        self._last = [(stat, sample.command) for stat, sample in zip(stats, samples, strict=True)]
        self._uses_left = _REREAD_AFTER_SAMPLES

    def recall(self, stats: Sequence[Stat]) -> list[str] | None:
        """Return the command of each process, or None if they have to be read again."""
        self._uses_left -= 1
        if self._uses_left < 0 or len(stats) != len(self._last):
            return None
        for now, (then, _) in zip(stats, self._last, strict=True):
            is_same = (now.pid, now.started, now.name) == (then.pid, then.started, then.name)
            has_worked = now.cpu_ticks - then.cpu_ticks >= _REREAD_AFTER_TICKS
            # One that is exiting has no memory, and no command any more.
            if not is_same or has_worked or now.state not in "SR" or not now.resident_pages:
                return None
        return [command for _, command in self._last]


class Resources:
    def __init__(
        self,
        policy: Policy,
        gpus: GpuReader,
        remember: Callable[[ResourceRecord], None],
        leftovers: ResourceRecord | None = None,
    ) -> None:
        """Create it before the launch, or from the record that an earlier supervisor left."""
        self._policy, self._gpus = policy, gpus
        self._remember, self._remembered = remember, leftovers
        self._boot_id, self._owner = procfs.boot_id(), procfs.identity(os.getpid())
        if leftovers is None or leftovers.boot_id != self._boot_id or self._has_owner(leftovers):
            leftovers = ResourceRecord()
        self._launcher = leftovers.launcher
        self.tree = ProcessTree(leftovers.session, leftovers.processes, leftovers.marker)
        self._shm = ShmFiles(
            policy.processes.shm_files, leftovers.shm_files, leftovers.older_shm_files
        )
        self._trackers: set[int] = set()
        self._blocking, self._commands = BlockingCalls(), Commands()

    def expect(self, marker: str) -> None:
        """Save the marker before the launch, so that the server is found even if we die."""
        self.tree = ProcessTree(None, {}, marker)
        self._save(is_expected=True)

    def note_launcher(self, pid: int) -> None:
        """Remember a launcher that is for this launch alone."""
        self._launcher = procfs.identity(pid)
        self._save(is_expected=True)

    def own(self, top: tuple[int, int], launcher: tuple[int, int]) -> None:
        """Track the server that our launcher has started, for us or for an earlier supervisor."""
        known, self._launcher = self.tree.known | dict([top]), launcher
        self.tree = ProcessTree(top[0], known, self.tree.marker, reaper=launcher[0])
        self._save()

    async def end_launcher(self) -> None:
        """Call it once the server has gone."""
        if launcher := self._launcher:
            ProcessTree(None, dict([launcher])).send(SIGKILL, launcher[:1])
            await wait_until(lambda: not procfs.is_alive(*launcher), _TRACKER_GRACE)
        self._launcher = None
        self._save()

    def adopt(self, top: tuple[int, int], marker: str, reaper: int) -> None:
        """Track a server that the process `reaper` started for us, perhaps long ago."""
        self.tree = ProcessTree(top[0], dict([top]), marker, reaper)
        self._shm.count_older_files()

    async def find_leftovers(self) -> list[int]:
        """Return the pids of an earlier supervisor's server, even those that it never saw."""
        with suppress(TimeoutError):
            self.tree.known |= await self._blocking.run(
                self.tree.marked, self._policy.probes.timeout
            )
        return sorted(self.tree.pids(thorough=True))

    async def sample(self) -> ProcessesSampled:
        machine = _shared_snapshot(time.monotonic() // (self._policy.probes.interval / 2))
        stats = self.tree.scan(among=machine)
        if self._shm.is_settled and (commands := self._commands.recall(stats)):
            samples = tuple(map(procfs.sample, stats, commands))
            return ProcessesSampled(samples, oom_kills=machine.oom_kills)

        def read() -> ProcessesSampled:
            self._shm.claim(stat.pid for stat in stats)
            return ProcessesSampled(tuple(map(procfs.sample, stats)), oom_kills=oom_kills())

        sampled = await sample_in_time(self._blocking, read, self._policy.probes.timeout)
        if not sampled.problem:
            self._commands.remember(stats, sampled.processes)
            tracker = self._policy.processes.resource_tracker
            self._trackers = {p.pid for p in sampled.processes if tracker.matches(p.command)}
            self._save()
        return sampled

    def signal_top(self, signal: int) -> None:
        self.tree.send(signal, [self.tree.session] if self.tree.session else [])

    async def release(self, signal: int, grace: float) -> tuple[int, ...]:
        """End all processes and free what they held. Returns the pids that survive SIGKILL."""
        deadline = time.monotonic() + grace
        pids = set(self.tree.pids(thorough=True))
        await self.sample()
        if signal != SIGKILL:
            await self._ask_to_end(signal, deadline)
        survivors = await self._kill()
        if not survivors:
            with suppress(TimeoutError):
                await self._blocking.run(self._shm.remove, self._policy.probes.timeout)
            if pids:
                await wait_for_gpu_memory(self._gpus, pids, self._policy.stop.release_timeout)
        self._save()
        return survivors

    def _all_but_trackers(self) -> list[int]:
        return [pid for pid in self.tree.pids() if pid not in self._trackers]

    async def _ask_to_end(self, signal: int, deadline: float) -> None:
        """Let the top process shut the others down in order, then send SIGTERM to the rest."""
        tree, remaining = self.tree, self._all_but_trackers
        if signal == SIGTERM:
            self.signal_top(signal)
        else:  # to all processes, as a terminal does, since a shell would not pass it on
            tree.send(signal, remaining())
        tree.send(SIGCONT, tree.known)
        await wait_until(lambda: tree.session not in remaining(), deadline - time.monotonic())
        tree.send(SIGTERM, remaining())
        await wait_until(lambda: not remaining(), deadline - time.monotonic())

    async def _kill(self) -> tuple[int, ...]:
        """Kill all processes. The resource tracker goes last, so that it can clean /dev/shm."""

        def kill(pids: list[int]) -> bool:
            self.tree.send(SIGKILL, pids)
            return not pids

        if await wait_until(lambda: kill(self._all_but_trackers()), self._policy.stop.kill_timeout):
            await wait_until(lambda: not self.tree.scan(), _TRACKER_GRACE)
            await wait_until(lambda: kill(self.tree.pids(thorough=True)), _TRACKER_GRACE)
        return tuple(sorted(self._all_but_trackers() or self.tree.known))

    def _save(self, *, is_expected: bool = False) -> None:
        tree, files = self.tree, self._shm.owned
        record = ResourceRecord()
        if tree.known or files or self._launcher or is_expected:
            record = ResourceRecord(
                self._boot_id,
                self._owner,
                tree.session,
                tree.marker,
                dict(tree.known),
                files,
                self._shm.older,
                self._launcher,
            )
        if record != self._remembered:
            self._remembered = record
            self._remember(record)

    def _has_owner(self, record: ResourceRecord) -> bool:
        """Whether its supervisor is alive, so that our state directory is a copy of its own.

        After an upgrade, we are that process.
        """
        owner = record.owner
        return owner is not None and owner != self._owner and procfs.is_alive(*owner)
