"""Read the policy and the config file again, on request or change. A bad file changes nothing."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from vllm_supervisor.daemon.fleet import Fleet
from vllm_supervisor.daemon.settings import Settings
from vllm_supervisor.daemon.watched_policy import WatchedPolicy
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.report.events import Log
from vllm_supervisor.system.waiting import BlockingCalls

_READ_TIMEOUT = 30  # seconds
_POLL_INTERVAL = 1  # seconds between checks of a watched policy
_FIXED = ("listen", "state_dir", "docker_host")


class Reloader:
    def __init__(self, fleet: Fleet, reread: Callable[[], Settings], log: Log) -> None:
        self._fleet, self._reread, self._log = fleet, reread, log
        self.wanted = asyncio.Event()
        self.problem = fleet.settings.problem  # of the last reload
        self.results: Counter[str] = Counter()

    async def run(self) -> None:
        blocking = BlockingCalls()  # the files may be on a mount that hangs
        if self.problem:
            self._log.error("reload", reason=f"{self.problem}; going on with the last good policy")
        while True:
            if watched := self._fleet.settings.watched_policy:
                await self._watch(watched, blocking)
            await self.wanted.wait()
            self.wanted.clear()
            try:
                self._adopt(await blocking.run(self._reread, _READ_TIMEOUT))
                self.problem = None
            except (UsageError, TimeoutError) as error:
                self.problem = str(error) or "the files cannot be read in time"
                self._log.error("reload", reason=f"{self.problem}; going on as before")
            except Exception:
                self.problem = "see the supervisor's log"
                self._log.exception("internal-error", reason="while reloading")
            self.results["failure" if self.problem else "success"] += 1

    async def _watch(self, policy: WatchedPolicy, blocking: BlockingCalls) -> None:
        """Poll the policy's files until a reload is wanted."""
        try:
            await blocking.run(policy.save_if_valid, _READ_TIMEOUT)
        except OSError as error:
            why = error.strerror or "the disk does not answer"
            self._log.warning("reload", reason=f"cannot keep a copy of the policy: {why}")
        while not self.wanted.is_set():
            await asyncio.sleep(_POLL_INTERVAL)
            with suppress(TimeoutError):
                if await blocking.run(policy.has_changed, _READ_TIMEOUT):
                    self.wanted.set()

    def _adopt(self, new: Settings) -> None:
        fleet = self._fleet
        if fleet.is_stopping:
            return
        fixed = {key: getattr(fleet.settings, key) for key in _FIXED}
        # Refuse loudly, or an operator who asked for observing would think that we no longer act.
        if new.observe != fleet.settings.observe:
            raise UsageError("observe can change only at a restart of the supervisor")
        if changed := [key for key, value in fixed.items() if getattr(new, key) != value]:
            self._log.warning("reload", reason=f"{', '.join(changed)} can change only at a restart")
        fleet.configure(replace(new, **fixed))
        fleet.tend()
        self._log.info("reload", reason="the policy and the targets have been read again")
