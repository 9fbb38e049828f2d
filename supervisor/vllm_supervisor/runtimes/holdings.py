"""All that one launch holds on the host, and how to take it away."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from signal import SIGCONT, SIGKILL, SIGTERM

from vllm_supervisor.model.footprint import Footprint
from vllm_supervisor.model.observations import ProcessesSampled
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.gpus import GpuReader
from vllm_supervisor.probes.host import oom_kills
from vllm_supervisor.runtimes.gpu_memory import wait_for_gpu_memory
from vllm_supervisor.runtimes.shm import ShmFiles
from vllm_supervisor.runtimes.tree import STUCK, Tree
from vllm_supervisor.system import procfs
from vllm_supervisor.system.waiting import Errand, wait_until

_TRACKER_GRACE = 5


class Holdings:
    def __init__(
        self,
        policy: Policy,
        gpus: GpuReader,
        remember: Callable[[Footprint], None],
        leftovers: Footprint | None = None,
    ) -> None:
        """Make it before the launch, or from the footprint that an earlier supervisor left."""
        self._policy, self._gpus = policy, gpus
        self._remember, self._remembered = remember, leftovers
        self._boot_id, own = procfs.boot_id(), procfs.stat(os.getpid())
        self._owner = (own.pid, own.started) if own else None
        if leftovers is None or leftovers.boot_id != self._boot_id or _has_owner(leftovers):
            leftovers = Footprint()
        self.tree = Tree(leftovers.session, leftovers.processes, leftovers.marker)
        self._shm = ShmFiles(
            policy.processes.shm_files, leftovers.shm_files, leftovers.older_shm_files
        )
        self._trackers: set[int] = set()
        self._errand = Errand()

    def expect(self, marker: str) -> None:
        """Before the launch, so that the server can be found even if we die as it starts."""
        self.tree = Tree(None, {}, marker)
        self._save(is_expected=True)

    def own(self, pid: int) -> None:
        root = procfs.stat(pid)
        self.tree = Tree(pid, {root.pid: root.started} if root else {}, self.tree.marker)
        self._save()

    def adopt(self, top: tuple[int, int], marker: str, reaper: int) -> None:
        """A server that `reaper` has started for us, perhaps long ago."""
        self.tree = Tree(top[0], dict([top]), marker, reaper)
        self._shm.count_older_files()

    async def find_leftovers(self) -> list[int]:
        """Also those that were started after the earlier supervisor's last look."""
        with suppress(TimeoutError):
            self.tree.known |= await self._errand.run(self.tree.marked, self._policy.probes.timeout)
        return sorted(stat.pid for stat in self.tree.scan(thorough=True))

    async def sample(self) -> ProcessesSampled:
        moment = time.monotonic() // (self._policy.probes.interval / 4)
        stats = self.tree.scan(among=_recent_pids(moment))

        def read() -> ProcessesSampled:
            self._shm.claim(stat.pid for stat in stats)
            return ProcessesSampled(tuple(map(procfs.sample, stats)), oom_kills=oom_kills())

        try:
            sampled = await self._errand.run(read, self._policy.probes.timeout)
        except TimeoutError:
            return ProcessesSampled((), STUCK)
        tracker = self._policy.processes.resource_tracker
        self._trackers = {p.pid for p in sampled.processes if tracker.matches(p.command)}
        self._save()
        return sampled

    def signal_top(self, signal: int) -> None:
        self.tree.send(signal, [self.tree.session] if self.tree.session else [])

    async def release(self, signal: int, grace: float) -> tuple[int, ...]:
        """Returns the pids that survive SIGKILL."""
        deadline = time.monotonic() + grace
        pids = {stat.pid for stat in self.tree.scan(thorough=True)}
        await self.sample()
        if signal != SIGKILL:
            await self._ask_to_end(signal, deadline)
        survivors = await self._kill()
        if not survivors:
            with suppress(TimeoutError):
                await self._errand.run(self._shm.remove, self._policy.probes.timeout)
            if pids:
                await wait_for_gpu_memory(self._gpus, pids, self._policy.stop.release_timeout)
        self._save()
        return survivors

    def _all_but_trackers(self) -> list[int]:
        return [stat.pid for stat in self.tree.scan() if stat.pid not in self._trackers]

    async def _ask_to_end(self, signal: int, deadline: float) -> None:
        """The top process may shut the rest down in good order. What it leaves is ours to end."""
        tree, remaining = self.tree, self._all_but_trackers
        if signal == SIGTERM:
            self.signal_top(signal)
        else:  # to all, as from a terminal: a shell would sit on it
            tree.send(signal, remaining())
        tree.send(SIGCONT, tree.known)
        await wait_until(lambda: tree.session not in remaining(), deadline - time.monotonic())
        tree.send(SIGTERM, remaining())
        await wait_until(lambda: not remaining(), deadline - time.monotonic())

    async def _kill(self) -> tuple[int, ...]:
        """The resource tracker goes last: it unlinks /dev/shm once the others have ended."""

        def kill(pids: list[int]) -> bool:
            self.tree.send(SIGKILL, pids)
            return not pids

        def everyone() -> list[int]:
            return [stat.pid for stat in self.tree.scan(thorough=True)]

        if await wait_until(lambda: kill(self._all_but_trackers()), self._policy.stop.kill_timeout):
            await wait_until(lambda: not self.tree.scan(), _TRACKER_GRACE)
            await wait_until(lambda: kill(everyone()), _TRACKER_GRACE)
        return tuple(sorted(self._all_but_trackers() or self.tree.known))

    def _save(self, *, is_expected: bool = False) -> None:
        tree, files = self.tree, self._shm.owned
        footprint = Footprint()
        if tree.known or files or is_expected:
            known = dict(tree.known)
            footprint = Footprint(
                self._boot_id, self._owner, tree.session, tree.marker, known, files, self._shm.older
            )
        if footprint != self._remembered:
            self._remembered = footprint
            self._remember(footprint)


@lru_cache(1)
def _recent_pids(_moment: float) -> set[int]:
    """One listing serves all targets: it is only for finding new processes."""
    return procfs.all_pids()


def _has_owner(footprint: Footprint) -> bool:
    """Then the state directory is a copy, and the server is not ours."""
    return footprint.owner is not None and procfs.is_alive(*footprint.owner)
