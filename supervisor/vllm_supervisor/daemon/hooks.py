"""Run the user's hooks. They belong to no target's driver, as the last ones outlive it."""

import asyncio
import json
import os
import shutil
import signal
from collections import Counter, defaultdict
from collections.abc import Coroutine
from dataclasses import asdict
from typing import IO

from vllm_supervisor.control.target import Target
from vllm_supervisor.model.actions import PrepareRelaunch, RunHooks
from vllm_supervisor.model.incident import Incident
from vllm_supervisor.model.launch import MASK
from vllm_supervisor.model.observations import HooksRan
from vllm_supervisor.model.states import HookEvent, duration
from vllm_supervisor.model.status import HookResult
from vllm_supervisor.policy.schema import Hook
from vllm_supervisor.report.events import Log
from vllm_supervisor.store.store import Store
from vllm_supervisor.system.children import Children, open_reader, without_our_variables

MAX_WAITING = 16  # runs for one hook and target
_LAST_WORDS = 0.2  # seconds; what a hook leaves running may keep its output open
_TAIL = 4096  # bytes
_SHORTEST_SECRET = 8

Lane = tuple[str, str]  # a target and a hook


class Hooks:
    def __init__(self, children: Children, store: Store, log: Log) -> None:
        self._children, self._store, self._log = children, store, log
        self._turns: defaultdict[Lane, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._queued: Counter[Lane] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def are_busy(self) -> bool:
        return bool(self._queued.total())

    def warn_of_missing(self, target: Target) -> None:
        """Warn of hooks that cannot run now, rather than when they are needed."""
        for name, hook in ({} if target.observing else target.policy.hooks).items():
            if not shutil.which(hook.command[0], path=hook.env.get("PATH")):
                reason = "its command is not found, or is not executable"
                self._log.warning("hook", reason=reason, hook=name, target=target.name)

    def start(self, target: Target, order: RunHooks) -> None:
        for name in order.hooks:
            lane = target.name, name
            if self._queued[lane] > MAX_WAITING:
                self._note(target, name, order.event, HookResult.DROPPED, "too many runs wait")
            else:
                self._queued[lane] += 1
                self._begin(self._in_turn(target, name, target.policy.hooks[name], order))

    async def prepare(self, target: Target, order: PrepareRelaunch) -> HooksRan:
        for name in order.hooks:
            if hook := target.policy.hooks.get(name):  # a reload may have removed it
                await self._run(target, name, hook, HookEvent.BEFORE_RELAUNCH, order.incident)
        return HooksRan()

    async def close(self) -> None:
        if left := self._queued.total():
            self._log.warning("hook", reason=f"stopping with {left} runs not done")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _begin(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _in_turn(self, target: Target, name: str, hook: Hook, order: RunHooks) -> None:
        """Run hooks in order, so that a recovery is never reported before its verdict."""
        lane = target.name, name
        try:
            async with self._turns[lane]:
                await self._run(target, name, hook, order.event, order.incident)
        finally:
            self._queued[lane] -= 1
            if not self._queued[lane]:
                del self._queued[lane], self._turns[lane]

    async def _run(
        self, target: Target, name: str, hook: Hook, event: HookEvent, incident: Incident | None
    ) -> None:
        about: dict[str, object] = {"id": None, "target": target.name, "cause": None}
        if incident:
            about |= {"id": await self._store.number_of(incident), **asdict(incident)}
        document = json.dumps({"event": event, **about})
        try:
            result, reason = await self._execute(hook, f"{document}\n".encode())
        except OSError as error:
            result, reason = HookResult.FAILED, f"cannot run its command: {error.strerror}"
        self._note(target, name, event, result, reason)

    async def _execute(self, hook: Hook, given: bytes) -> tuple[HookResult, str]:
        env = {**without_our_variables(os.environ), **hook.env}
        child = self._children.spawn(hook.command, env, given)
        tails = bytearray(), bytearray()
        pipes = zip((child.stdout, child.stderr), tails, strict=True)
        readers = [self._begin(_keep_tail(*each)) for each in pipes]
        try:
            async with asyncio.timeout(hook.timeout):
                code = await child.exit_code
        except TimeoutError:
            return HookResult.TIMED_OUT, f"killed after {duration(hook.timeout)}"
        finally:
            self._children.kill(child)
        if code == 0:
            return HookResult.OK, "done"
        await asyncio.wait(readers, timeout=_LAST_WORDS)
        output = (tails[1].strip() or tails[0].strip()).decode(errors="replace")
        ending = f"exit code {code}" if code > 0 else f"{signal.strsignal(-code)}"
        return HookResult.FAILED, ": ".join([ending, *_masked(output, hook).splitlines()[-1:]])

    def _note(
        self, target: Target, name: str, event: HookEvent, result: HookResult, reason: str
    ) -> None:
        target.counters.hook_runs[name, result] += 1
        say = self._log.info if result is HookResult.OK else self._log.warning
        reason = target.server.clean(reason) if target.server else reason
        say("hook", reason=reason, hook=name, on=event, result=result, target=target.name)


def _masked(output: str, hook: Hook) -> str:
    """Mask a webhook's URL, which is its password. Errors often quote just the path."""
    values = [*(word for word in hook.command if "://" in word), *hook.env.values()]
    paths = [value.partition("://")[2].partition("/")[2] for value in values]
    for secret in (*values, *paths):
        if len(secret) >= _SHORTEST_SECRET:
            output = output.replace(secret, MASK)
    return output


async def _keep_tail(pipe: IO[bytes], tail: bytearray) -> None:
    """Read output to its end, so that a daemon started by the hook never gets SIGPIPE."""
    reader, transport = await open_reader(pipe)
    try:
        while chunk := await reader.read(2**16):
            tail[:] = (tail + chunk)[-_TAIL:]
    finally:
        transport.close()
