"""Talk to the Docker Engine: make calls, list containers by label, and follow its events.

Each call has its own connection, because a shared aiodocker client keeps the connection of a
cancelled stream and hangs at the hundredth. A fresh connection also shows whether the engine is
still there, since one that is shutting down goes on answering its open connections.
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

from vllm_supervisor.model.history import Document
from vllm_supervisor.runtimes.docker.container import (
    SECOND,
    Container,
    format_timestamp,
    is_set_aside,
    parse_timestamp,
)
from vllm_supervisor.system import procfs

READ_TIMEOUT = 5  # seconds for a call that only reads
CHANGE_TIMEOUT = 120  # seconds for a change, which may copy a volume or set up GPUs
_NO_CONNECTION = 900  # aiodocker's own status
_ONE_OFF = "com.docker.compose.oneoff"  # `compose run` copies a service's labels
_ALIVE = ("running", "restarting", "paused")
_KINDS = ["start", "kill", "oom", "die", "stop", "destroy", "pause", "unpause", "rename"]
_RECONNECT = 0.5  # seconds


class Unreachable(Exception):
    """The engine cannot be reached, so the call may or may not have taken effect."""


class Unanswered(Unreachable):
    """The engine did not answer in time."""


class ApiError(Exception):
    """The engine answered with an error."""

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
        """Yield the response's body, with no time limit.

        aiodocker's own streams are not used, as they hide whether a line is stdout or stderr.
        """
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
                raise ApiError(error.status, error.message) from None
            raise Unreachable(self._why_unreachable(error)) from None

    async def read(
        self,
        path: str,
        /,
        method: str = "GET",
        body: object = None,
        *,
        seconds: float = READ_TIMEOUT,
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
        """Return the parsed response, or None if the object does not exist."""
        try:
            return json.loads(await self.read(path, seconds=READ_TIMEOUT, **query))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise
        except ValueError:
            raise Unreachable(f"what answers at {self.url} is not a Docker Engine") from None

    async def post(self, path: str, body: Document | None = None, **query: str) -> None:
        await self.read(path, "POST", body, seconds=CHANGE_TIMEOUT, **query)

    async def inspect(self, reference: str) -> Container | None:
        document = await self.get(f"containers/{reference}/json")
        return Container(document) if document else None

    async def named(self, name: str) -> Container | None:
        """Look up by exact name. Docker would also take a name such as `db` as an id's prefix."""
        container = await self.inspect(name)
        return container if container and container.name == name else None

    async def is_lost(self, container_id: str) -> bool:
        """Whether it is gone or marked for removal. If it runs, only a refused log shows that."""
        try:
            await self.read(f"containers/{container_id}/logs", stdout=1, tail=0)
        except ApiError as error:
            return error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
        return False

    async def remove(self, container_id: str) -> None:
        """Remove a container, but never a running one and never its volumes."""
        try:
            await self.read(f"containers/{container_id}", "DELETE", seconds=CHANGE_TIMEOUT)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    def _why_unreachable(self, error: BaseException) -> str:
        while error.__context__ and not getattr(error, "strerror", None):
            error = error.__context__
        why = getattr(error, "strerror", None) or "the connection broke"
        return f"cannot reach the Docker Engine at {self.url}: {why}"


def has_labels(labels: Mapping[str, str], wanted: Sequence[str]) -> bool:
    pairs = (label.partition("=") for label in wanted)
    return all(key in labels and (not valued or labels[key] == v) for key, valued, v in pairs)


async def find_by_labels(
    engine: DockerClient, wanted: Sequence[str], known: Collection[str]
) -> set[str]:
    """Return the names of labelled containers that are alive, or that we supervised before."""
    listing = await engine.get("containers/json", all="1", filters=json.dumps({"label": wanted}))
    own_id = procfs.own_container_id()
    names = set()
    for container in listing or ():
        # Legacy links add names such as /other/alias.
        name = min(container["Names"] or [""], key=lambda each: each.count("/")).removeprefix("/")
        is_a_server = container["Id"] != own_id and container["Labels"].get(_ONE_OFF) != "True"
        is_wanted = container["State"] in _ALIVE or name in known
        if is_a_server and is_wanted and not is_set_aside(name):
            names.add(name)
    return names


class EventStream:
    """Shares one stream of Docker's events, to wake listeners. A missed event only delays them."""

    def __init__(self, engine: DockerClient) -> None:
        self._engine = engine
        self._listeners: dict[asyncio.Event, str | None] = {}
        self._follower: asyncio.Task[None] | None = None

    @contextmanager
    def subscribed(self, wakeup: asyncio.Event, name: str | None) -> Iterator[None]:
        """Set `wakeup` at each event of the named container, or of any if `name` is None."""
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
            with suppress(Unreachable, ApiError):
                async with self._engine.stream("events", filters=_filters()) as lines:
                    self._wake(None)
                    async for line in lines:
                        about = json.loads(line)["Actor"]["Attributes"]
                        self._wake(None if "oldName" in about else about.get("name"))
            self._wake(None)
            await asyncio.sleep(_RECONNECT)

    def _wake(self, name: str | None) -> None:
        for wakeup, wanted in self._listeners.items():
            if name is None or wanted in (None, name):
                wakeup.set()


@dataclass(frozen=True)
class ExitInfo:
    """How one run of a container ended, as far as the engine remembers."""

    signalled_at: int | None = None  # when somebody last told it to end
    stopped: bool = False  # by `docker stop` or `restart`
    exit_code: int | None = None  # negative for a signal
    removed: bool = False
    oom_kills: int = 0

    @property
    def was_asked(self) -> bool:
        return self.stopped or self.signalled_at is not None


async def read_exit_info(
    engine: DockerClient, container: Container, known: int | None, grace: float
) -> ExitInfo:
    """Read from Docker's events who or what ended the container's run.

    `known` is the time of a stop signal seen earlier. A signal that the container outlived by
    `grace` seconds does not count.
    """
    now = time.time_ns()
    since, until = format_timestamp(min(container.started_at, now - SECOND)), format_timestamp(now)
    lines = await engine.read("events", filters=_filters(container.id), since=since, until=until)
    signalled_at, code, ended_at = known, None, now
    actions = []
    for event in map(json.loads, lines.splitlines()):
        if event["timeNano"] < container.started_at:
            continue  # an earlier run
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
    # After a crash, the engine itself ends the containers that it finds running.
    if signalled_at and not known and signalled_at < await _engine_ready_at(engine):
        return ExitInfo()
    if code is not None and 128 < code <= 128 + 64:
        code = 128 - code
    return ExitInfo(
        signalled_at, "stop" in actions, code, "destroy" in actions, actions.count("oom")
    )


async def _engine_ready_at(engine: DockerClient) -> int:
    """Return when the engine started, judging by when it last made its default network."""
    with suppress(ApiError):
        return parse_timestamp((await engine.get("networks/bridge") or {}).get("Created", ""))
    return 0


def _filters(*containers: str) -> str:
    about = {"container": containers} if containers else {}
    return json.dumps({"type": ["container"], "event": _KINDS, **about})
