"""Docker's events: as a bell that says when to look, and as the record of who ended a run.

Calls to the Docker Engine, each on a connection of its own.

A shared aiodocker client keeps the connection of a stream that was cancelled, and hangs at the
hundredth. A fresh connection also tells whether the engine is still there: one that is shutting
down goes on answering those that it has.

Find the containers that have certain labels, as they come and go.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import aiohttp
from aiodocker import Docker, DockerError

from vllm_supervisor.model.ownership import Document
from vllm_supervisor.runtimes.docker.container import (
    SECOND,
    Container,
    as_query,
    is_set_aside,
    nanoseconds,
)
from vllm_supervisor.system import procfs

QUICK = 5  # seconds for a question
SLOW = 120  # for a change, which may copy a volume or set up GPUs
_NO_CONNECTION = 900  # aiodocker's own status


class Unreachable(Exception):
    """Nothing is known of what became of the call."""


class Unanswered(Unreachable):
    """In time, that is."""


class Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class DockerClient:
    def __init__(self, url: str, *, read_only: bool = False) -> None:
        self.url, self._read_only = url, read_only
        self._version = "auto"

    @asynccontextmanager
    async def stream(
        self, path: str, /, method: str = "GET", body: object = None, **query: str | int
    ) -> AsyncIterator[aiohttp.StreamReader]:
        """With no time limit. aiodocker's own streams hide which output a line came from."""
        if self._read_only and method != "GET":
            raise PermissionError("an observed container is not ours to change")
        data = None if body is None else json.dumps(body)
        try:
            async with (
                Docker(self.url, api_version=self._version) as client,
                client._query(path, method, params=query, data=data) as response,
                response,
            ):
                self._version = client.api_version
                yield response.content
        except (DockerError, aiohttp.ClientError, OSError, ValueError, KeyError) as error:
            self._version = "auto"  # it may come back as another version
            if isinstance(error, DockerError) and error.status != _NO_CONNECTION:
                raise Refused(error.status, error.message) from None
            raise Unreachable(self._absence(error)) from None

    async def read(
        self,
        path: str,
        /,
        method: str = "GET",
        body: object = None,
        *,
        seconds: float = QUICK,
        **query: str | int,
    ) -> bytes:
        try:
            async with (
                asyncio.timeout(seconds),
                self.stream(path, method, body, **query) as content,
            ):
                return await content.read()
        except TimeoutError:
            raise Unanswered(f"the Docker Engine at {self.url} does not answer") from None

    async def get(self, path: str, **query: str) -> Any:
        """None if there is no such thing."""
        try:
            return json.loads(await self.read(path, seconds=QUICK, **query))
        except Refused as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise
        except ValueError:
            raise Unreachable(f"what answers at {self.url} is not a Docker Engine") from None

    async def post(self, path: str, body: Document | None = None, **query: str) -> None:
        await self.read(path, "POST", body, seconds=SLOW, **query)

    async def inspect(self, reference: str) -> Container | None:
        document = await self.get(f"containers/{reference}/json")
        return Container(document) if document else None

    async def named(self, name: str) -> Container | None:
        """Docker would take a name such as `db` for the beginning of another container's id."""
        container = await self.inspect(name)
        return container if container and container.name == name else None

    async def is_lost(self, container_id: str) -> bool:
        """Gone, or marked for removal. While it runs, only a refusal of its log shows that."""
        try:
            await self.read(f"containers/{container_id}/logs", stdout=1, tail=0)
        except Refused as error:
            return error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
        return False

    async def remove(self, container_id: str) -> None:
        """Never one that runs, and never its volumes."""
        try:
            await self.read(f"containers/{container_id}", "DELETE", seconds=SLOW)
        except Refused as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    def _absence(self, error: BaseException) -> str:
        while error.__context__ and not getattr(error, "strerror", None):
            error = error.__context__
        why = getattr(error, "strerror", None) or "the connection broke"
        return f"cannot reach the Docker Engine at {self.url}: {why}"


_ONE_OFF = "com.docker.compose.oneoff"  # `compose run` copies a service's labels
_ALIVE = ("running", "restarting", "paused")


def has_labels(labels: Mapping[str, str], wanted: Sequence[str]) -> bool:
    pairs = (label.partition("=") for label in wanted)
    return all(key in labels and (not valued or labels[key] == v) for key, valued, v in pairs)


async def discover(engine: DockerClient, wanted: Sequence[str], known: Collection[str]) -> set[str]:
    """Their names. One that does not run counts only if it is `known`: once in our care."""
    listing = await engine.get("containers/json", all="1", filters=json.dumps({"label": wanted}))
    own_id = procfs.own_container_id()
    names = set()
    for container in listing or ():
        # Legacy links add names such as /other/alias.
        name = min(container["Names"] or [""], key=lambda each: each.count("/")).removeprefix("/")
        is_a_server = container["Id"] != own_id and container["Labels"].get(_ONE_OFF) != "True"
        if (
            is_a_server
            and not is_set_aside(name)
            and (container["State"] in _ALIVE or name in known)
        ):
            names.add(name)
    return names


_KINDS = ["start", "kill", "oom", "die", "stop", "destroy", "pause", "unpause", "rename"]
_RECONNECT = 0.5  # seconds


class EventStream:
    """One stream for all who listen. A missed event only delays a look, which reads the truth."""

    def __init__(self, engine: DockerClient) -> None:
        self._engine = engine
        self._listeners: dict[asyncio.Event, str | None] = {}
        self._follower: asyncio.Task[None] | None = None

    @contextmanager
    def ringing(self, wakeup: asyncio.Event, name: str | None) -> Iterator[None]:
        """For the container of this name, or for any."""
        self._listeners[wakeup] = name
        self._follower = self._follower or asyncio.create_task(self._follow())
        try:
            yield
        finally:
            del self._listeners[wakeup]
            if not self._listeners:
                self._follower.cancel()
                self._follower = None

    async def _follow(self) -> None:
        while True:
            with suppress(Unreachable, Refused):
                async with self._engine.stream("events", filters=_filters()) as lines:
                    self._ring(None)
                    async for line in lines:
                        about = json.loads(line)["Actor"]["Attributes"]
                        self._ring(None if "oldName" in about else about.get("name"))
            self._ring(None)
            await asyncio.sleep(_RECONNECT)

    def _ring(self, name: str | None) -> None:
        for wakeup, wanted in self._listeners.items():
            if name is None or wanted in (None, name):
                wakeup.set()


@dataclass(frozen=True)
class ExitInfo:
    """What has happened to one run, as far as the engine remembers."""

    signalled_at: int | None = None  # when somebody last told it to end
    stopped: bool = False  # by `docker stop` or `restart`
    exit_code: int | None = None  # negative for a signal
    removed: bool = False
    oom_kills: int = 0

    @property
    def was_asked(self) -> bool:
        return self.stopped or self.signalled_at is not None


async def fate_of(
    engine: DockerClient, container: Container, known: int | None, grace: float
) -> ExitInfo:
    """`known` is a signal that was seen earlier. One outlived by `grace` seconds does not count."""
    now = time.time_ns()
    window = {"since": as_query(min(container.started_at, now - SECOND)), "until": as_query(now)}
    lines = await engine.read(
        "events", "GET", None, seconds=QUICK, filters=_filters(container.id), **window
    )
    events = [
        e for e in map(json.loads, lines.splitlines()) if e["timeNano"] >= container.started_at
    ]
    fate = _read_fate(events, container, now, known, grace)
    if fate.signalled_at and not known and fate.signalled_at < await _engine_ready_at(engine):
        return (
            ExitInfo()
        )  # an engine that has crashed ends what it finds running when it comes back
    return fate


def _read_fate(
    events: Sequence[Document], container: Container, now: int, known: int | None, grace: float
) -> ExitInfo:
    signalled_at, code, ended_at = known, None, now
    actions = []
    for event in events:
        action, about = event["Action"], event["Actor"]["Attributes"]
        if action == "start" and code is not None:
            break  # the next run
        actions.append(action)
        if action == "kill" and int(about.get("signal", 0)) in container.stop_signals:
            signalled_at = event["timeNano"]
        elif action == "die":
            code, ended_at = int(about["exitCode"]), event["timeNano"]
    if signalled_at and ended_at - signalled_at > grace * SECOND:
        signalled_at = None
    if code is not None and 128 < code <= 128 + 64:
        code = 128 - code
    return ExitInfo(
        signalled_at, "stop" in actions, code, "destroy" in actions, actions.count("oom")
    )


async def _engine_ready_at(engine: DockerClient) -> int:
    """The engine does not say, but it makes its default network anew when no container runs."""
    with suppress(Refused):
        return nanoseconds((await engine.get("networks/bridge") or {}).get("Created", ""))
    return 0


def _filters(*containers: str) -> str:
    about = {"container": containers} if containers else {}
    return json.dumps({"type": ["container"], "event": _KINDS, **about})
