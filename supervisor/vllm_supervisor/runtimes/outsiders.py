"""The workers of a Ray cluster that somebody else has started. They are only ever read."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_supervisor.model.observations import ProcessesSampled, ProcessSample
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.runtimes.tree import STUCK, Tree
from vllm_supervisor.system import procfs
from vllm_supervisor.system.waiting import Errand


class Outsiders:
    """Those of one launch, with their children."""

    def __init__(self) -> None:
        self.pids: set[int] = set()
        self._tree, self._errand = Tree(None, {}), Errand()

    async def added_to(
        self, own: ProcessesSampled, pids: Sequence[int], policy: Policy
    ) -> ProcessesSampled:
        if not own.processes or not (pids or self.pids):
            return own
        try:
            found = await self._errand.run(lambda: self._read(pids, policy), policy.probes.timeout)
        except TimeoutError:  # to leave them out would say that they have ended
            return ProcessesSampled((), STUCK)
        self.pids = {process.pid for process in found} - {process.pid for process in own.processes}
        return replace(own, processes=(*own.processes, *(p for p in found if p.pid in self.pids)))

    def _read(self, pids: Sequence[int], policy: Policy) -> list[ProcessSample]:
        """The title must agree with the log, whose pid may be of another container."""
        stats = filter(None, map(procfs.stat, set(pids) - self._tree.known.keys()))
        title = policy.processes.ray_worker
        new = {stat.pid: stat.started for stat in stats if title.matches(procfs.command(stat.pid))}
        self._tree.known |= new
        # An earlier scan may have put a newcomer down as a stranger.
        return [procfs.sample(stat) for stat in self._tree.scan(thorough=bool(new))]
