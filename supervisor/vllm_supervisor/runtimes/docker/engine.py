"""Calls to the Docker Engine, each on a connection of its own.

A shared aiodocker client keeps the connection of a stream that was cancelled, and hangs at the
hundredth. A fresh connection also tells whether the engine is still there: one that is shutting
down goes on answering those that it has.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any

import aiohttp
from aiodocker import Docker, DockerError

from vllm_supervisor.model.custody import Document
from vllm_supervisor.runtimes.docker.container import Container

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


class Engine:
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
