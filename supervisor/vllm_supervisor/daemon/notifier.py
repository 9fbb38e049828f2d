"""Deliver messages about outages, and the heartbeat. Supervision waits for neither."""

import asyncio
import json
import shlex
import socket
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import aiohttp

from vllm_supervisor.daemon.destinations import SENDER, url_name
from vllm_supervisor.daemon.settings import Settings
from vllm_supervisor.model.actions import Notify
from vllm_supervisor.model.states import duration
from vllm_supervisor.report.events import Log
from vllm_supervisor.report.messages import Message, outage_message, trial_message
from vllm_supervisor.store.directory import StateDirectory
from vllm_supervisor.store.store import Store
from vllm_supervisor.system.children import Children

SEND_TIMEOUT = 60  # seconds for one attempt
_FIRST_PAUSE, _LONGEST_PAUSE = 2, 300  # seconds between attempts
_STALE_AFTER = 3600  # seconds; no attempt begins later, but each message gets one
_PING_TIMEOUT = 10  # seconds


class Delivery(NamedTuple):
    service: str | None
    problem: str | None

    def in_words(self, which: str) -> str:
        name = f"{which} ({self.service})" if self.service else which
        return f"not sent to {name}: {self.problem}" if self.problem else f"sent to {name}"


async def send(children: Children, url: str, message: Message) -> Delivery:
    """Make one attempt."""
    request = json.dumps({"url": url, "message": asdict(message)})
    try:
        async with asyncio.timeout(SEND_TIMEOUT):
            _, answer, _ = await children.run(SENDER, request.encode())
        return Delivery(**json.loads(answer))
    except TimeoutError:
        return Delivery(None, f"it does not answer within {duration(SEND_TIMEOUT)}")
    except (OSError, ValueError, TypeError):
        return Delivery(None, "Apprise cannot be run; check the supervisor's installation")


async def send_trial(children: Children, urls: Sequence[str]) -> list[tuple[bool, str]]:
    """Return for each URL whether the message went, and that in words."""
    message = trial_message(socket.gethostname())
    results = await asyncio.gather(*(send(children, url, message) for url in urls))
    return [(not r.problem, r.in_words(url_name(n, urls))) for n, r in enumerate(results, 1)]


@dataclass
class _Outgoing:
    target: str
    order: Notify
    stale_at: float
    is_delivered: bool = False  # to any URL


class Notifier:
    def __init__(self, settings: Settings, children: Children, store: Store, log: Log) -> None:
        self.settings = settings
        self._children, self._store, self._log = children, store, log
        self._clock = asyncio.get_running_loop().time
        # A target's messages to a URL keep their order, and a URL has one sender at a time.
        self._queues: defaultdict[tuple[str, str], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._senders: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._tasks: dict[asyncio.Task[None], str] = {}  # with the URL of each
        self._latest: dict[str, _Outgoing] = {}  # by target
        self.results: Counter[tuple[str, str]] = Counter()  # of attempts, by kind and result

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def configure(self, settings: Settings) -> None:
        """A new URL is told of open outages, as it may correct one that took no message."""
        added = [url for url in settings.notify if url not in self.settings.notify]
        self.settings = settings
        if dropped := [task for task, url in self._tasks.items() if url not in settings.notify]:
            reason = f"dropping {len(dropped)} messages, as their URL has been removed"
            self._log.warning("notify", reason=reason)
        for task in dropped:
            task.cancel()
        for latest in self._latest.values():
            if not latest.order.outage.is_over and self._clock() < latest.stale_at:
                self._begin(latest, added)

    def notify(self, target: str, order: Notify) -> None:
        self._latest[target] = _Outgoing(target, order, self._clock() + _STALE_AFTER)
        self._begin(self._latest[target], self.settings.notify)

    async def send_trial(self) -> list[tuple[bool, str]]:
        return await send_trial(self._children, self.settings.notify)

    async def close(self) -> None:
        """Call it once the targets are finished. The next run says what nobody has heard."""
        if self._tasks:
            self._log.warning("notify", reason=f"stopping with {len(self._tasks)} messages unsent")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for target, latest in self._latest.items():
            history = self._store.histories.get(target)
            if history and history.notified and not latest.is_delivered:
                unheard = history.notified.unheard()
                self._store.save_history(target, replace(history, notified=unheard))

    def _begin(self, outgoing: _Outgoing, urls: Sequence[str]) -> None:
        for url in urls:
            task = asyncio.create_task(self._deliver(outgoing, url))
            self._tasks[task] = url
            task.add_done_callback(self._tasks.pop)

    async def _deliver(self, outgoing: _Outgoing, url: str) -> None:
        target, order, pause = outgoing.target, outgoing.order, _FIRST_PAUSE
        log = self._log.bind(target=target, kind=order.kind)
        async with self._queues[target, url]:
            message = await self._worded(target, order)
            while True:
                async with self._senders[url]:
                    delivery = await send(self._children, url, message)
                self.results["message", "failed" if delivery.problem else "ok"] += 1
                urls = self.settings.notify
                said = delivery.in_words(url_name(urls.index(url) + 1, urls))
                if not delivery.problem:
                    outgoing.is_delivered = True
                    log.info("notify", reason=said, result="ok")
                    return
                if self._clock() + pause > outgoing.stale_at:
                    log.error("notify", reason=f"{said}; giving up", result="failed")
                    return
                again = f"{said}; trying again in {duration(pause)}"
                log.warning("notify", reason=again, result="failed")
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _worded(self, target: str, order: Notify) -> Message:
        incident, command = order.incident, ["vllm-supervisor", "incidents"]
        if incident and (number := await self._store.number_of(incident)):
            command.append(str(number))
        if folder := self.settings.state_dir:  # the reader's shell lacks a unit's variable
            command += ["--state-dir", str(StateDirectory.at(folder).path.absolute())]
        record = asdict(incident) if incident else None
        return outage_message(order, target, socket.gethostname(), record, shlex.join(command))

    async def beat(self, is_well: Callable[[], bool]) -> None:
        """Ask for the heartbeat's URLs now and then, so that their silence raises an alarm."""
        problems: dict[str, str | None] = {}
        while True:
            urls = self.settings.heartbeat if is_well() else ()
            for place, problem in enumerate(await asyncio.gather(*map(_ping, urls))):
                self.results["heartbeat", "failed" if problem else "ok"] += 1
                if problem != problems.get(urls[place]):
                    said = Delivery(None, problem).in_words(url_name(place + 1, urls))
                    (self._log.warning if problem else self._log.info)("heartbeat", reason=said)
                problems[urls[place]] = problem
            await asyncio.sleep(self.settings.policy.notifications.heartbeat_every)


async def _ping(url: str) -> str | None:
    """Return what went wrong, in words of our own: aiohttp's errors quote the URL."""
    limit = aiohttp.ClientTimeout(_PING_TIMEOUT)
    try:
        async with (
            aiohttp.ClientSession(timeout=limit, trust_env=True) as client,
            client.get(url) as reply,
        ):
            return None if reply.ok else f"it answers with status {reply.status}"
    except TimeoutError:
        return f"it does not answer within {duration(_PING_TIMEOUT)}"
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return f"it cannot be reached ({type(error).__name__})"
