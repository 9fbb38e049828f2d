"""An HTTP client for one vLLM server that limits what it reads, and the scraper of /metrics."""

import asyncio
import json
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from vllm_supervisor.model.launch import Endpoint
from vllm_supervisor.model.observations import EngineMetrics, Reach, Replies, Scraped
from vllm_supervisor.policy.grammar import Metrics
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.system.waiting import REPLY_STEPS, ReplyTimeout
from vllm_supervisor.vllm.metrics import SeriesFilter, parse_metrics, parse_replies

MAX_BODY = 16 * 2**20
MAX_JSON = 2**20  # parsed, it can take 25 times the room
_VERSION_TRIES = 3
_MOST_TIMEOUTS = 4  # times probes.timeout
_MIB = 2**20
_LARGEST = 256 * _MIB
_LARGE = 16 * _MIB  # a server that has sent this much is not silent


class NoResponse(Exception):
    """The connection failed or broke, or what came back was not HTTP."""


@dataclass(frozen=True)
class HttpResponse:
    status: int
    body: bytes  # empty if it was too large

    def field(self, name: str) -> Any:
        with suppress(ValueError, RecursionError, AttributeError):
            return json.loads(self.body[:MAX_JSON]).get(name)
        return None


class _Connector(aiohttp.BaseConnector):
    """Knows its connections, and limits the time to connect as `ReplyTimeout` does."""

    seconds: float
    transports: tuple[asyncio.Transport, ...] = ()

    async def connect(self, req: Any, traces: Any, timeout: Any) -> Any:
        async with ReplyTimeout(self.seconds, REPLY_STEPS // 2):
            connection = await super().connect(req, traces, timeout)
        if connection.transport and connection.transport not in self.transports:
            self.transports = (*self.open_transports(), connection.transport)
        return connection

    def open_transports(self) -> list[asyncio.Transport]:
        return [transport for transport in self.transports if not transport.is_closing()]


class Client:
    """Sends requests to one server. Each caller sets its own time limit.

    `connect_seconds` must be shorter than those limits, so that an address that drops our packets
    is not taken for a hung server.
    """

    def __init__(
        self,
        endpoint: Endpoint | None,
        url: str | None,
        api_key: str | None,
        connect_seconds: float,
    ) -> None:
        self.url = url or (endpoint.url if endpoint else "")
        self._headers = {"User-Agent": "vllm-supervisor", "Accept-Encoding": "identity"}
        if api_key and api_key.isprintable():
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._tls = _tls(endpoint, self.url)
        # A fresh connection each time, which also shows that the server still accepts clients.
        connector: _Connector
        if endpoint and endpoint.unix_socket and not url:
            connector = _UnixConnector(endpoint.unix_socket, self._tls)
        else:
            connector = _TcpConnector(force_close=True, limit=0)
        self._connect_seconds = connect_seconds
        self._session = self._session_on(connector)
        self._kept: aiohttp.ClientSession | None = None

    def _session_on(self, connector: _Connector) -> aiohttp.ClientSession:
        connector.seconds = self._connect_seconds
        return aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def keep_connection(self, is_wanted: bool) -> None:
        """Say whether scrapes share one TCP connection, which halves their cost.

        If the server closes it under a request, aiohttp repeats the request on a new one.
        """
        if is_wanted and not self._kept and not self._session.closed:
            self._kept = self._session_on(_TcpConnector())
        elif not is_wanted and (kept := self._kept):
            self._kept = None
            await kept.close()

    @property
    def own_ports(self) -> list[int]:
        """The port at our end of each TCP connection that is open."""
        connectors = (session.connector for session in (self._session, self._kept) if session)
        transports = (
            t for c in connectors if isinstance(c, _Connector) for t in c.open_transports()
        )
        addresses = (transport.get_extra_info("sockname") for transport in transports)
        return [address[1] for address in addresses if isinstance(address, tuple)]

    async def close(self) -> None:
        await self._session.close()
        await self.keep_connection(False)

    async def stream(
        self,
        path: str,
        take: Callable[[bytes], bool],
        body: object = None,
        headers: dict[str, str] | None = None,
        *,
        is_scrape: bool = False,
    ) -> int:
        """GET, or POST if there is a body, and return the status.

        `take` gets the response in pieces, until it returns False.
        """
        is_form = isinstance(body, aiohttp.FormData)
        session = self._kept if self._kept and is_scrape else self._session
        try:
            async with session.request(
                "GET" if body is None else "POST",
                self.url + path,
                data=body if is_form else None,
                json=None if is_form else body,
                headers=self._headers | (headers or {}),
                ssl=self._tls or True,
                allow_redirects=False,
            ) as response:
                content = response.content
                while not content.at_eof() and take(await content.read(2**16)):
                    pass
                return response.status
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise NoResponse(str(error)[:200] or type(error).__name__) from None

    async def request(
        self, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> HttpResponse:
        """Like `stream`, but return the whole response."""
        content = bytearray()

        def take(piece: bytes) -> bool:
            content.extend(piece)
            return len(content) <= MAX_BODY

        status = await self.stream(path, take, body, headers)
        return HttpResponse(status, bytes(content) if len(content) <= MAX_BODY else b"")


def _tls(endpoint: Endpoint | None, url: str) -> ssl.SSLContext | None:
    """Skip verification for our own server, whose certificate does not name the address we use."""
    certificate = endpoint.certificate if endpoint else None
    ours = certificate or urlsplit(url).hostname in ("127.0.0.1", "::1", "localhost")
    if not ours or not url.startswith("https:"):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if endpoint and certificate:
        with suppress(OSError):  # offered in case the server asks for a client certificate
            context.load_cert_chain(certificate, endpoint.certificate_key, password="")
    return context


class _TcpConnector(_Connector, aiohttp.TCPConnector):
    pass


class _UnixConnector(_Connector, aiohttp.UnixConnector):
    """Adds TLS on a Unix socket, which vLLM offers and aiohttp does not."""

    def __init__(self, path: str, tls: ssl.SSLContext | None) -> None:
        super().__init__(path, force_close=True, limit=0)
        self._tls = tls

    async def _create_connection(self, req: Any, traces: Any, timeout: Any) -> Any:
        if self._tls is None:
            return await super()._create_connection(req, traces, timeout)
        _, protocol = await self._loop.create_unix_connection(
            self._factory, self.path, ssl=self._tls, server_hostname="localhost"
        )
        return protocol


def _parse(text: str, names: Metrics) -> tuple[dict[int, EngineMetrics], Replies | None]:
    return parse_metrics(text, names), parse_replies(text, names)


class Scraper:
    """Reads /metrics, which also shows whether the API server responds at all."""

    def __init__(self, client: Client, policy: Policy) -> None:
        self._client, self.policy = client, policy
        self._path = "/metrics"
        self._parse = lru_cache(1)(_parse)  # an idle server's numbers stay the same
        self._version_tries = _VERSION_TRIES
        self._took = 0.0  # by the last scrape; a slow API server gets more time for the next

    async def scrape(self) -> Scraped:
        series = SeriesFilter(self.policy.metrics)

        def take(piece: bytes) -> bool:
            series.feed(piece)
            return series.size <= _LARGEST

        began, least = time.monotonic(), self.policy.probes.timeout
        try:
            async with ReplyTimeout(min(max(least, 3 * self._took), _MOST_TIMEOUTS * least)):
                status = await self._client.stream(self._path, take, is_scrape=True)
                if status == HTTPStatus.TEMPORARY_REDIRECT:  # old versions
                    self._path, series = "/metrics/", SeriesFilter(self.policy.metrics)
                    status = await self._client.stream(self._path, take, is_scrape=True)
        except TimeoutError:
            if series.size > _LARGE:
                slow = "/metrics is too large to read within probes.timeout"
                return Scraped(Reach.ANSWERED, problem=slow)
            return Scraped(Reach.SILENT, problem="/metrics does not answer in time")
        except NoResponse as error:
            return Scraped(Reach.REFUSED, problem=str(error))
        finally:
            self._took = time.monotonic() - began
        version = await self._version() if self._version_tries else None
        if status != HTTPStatus.OK:
            return Scraped(Reach.ANSWERED, {}, f"/metrics answers {status}", version)
        if series.size > _LARGEST:  # a part would give sums that are too low
            large = f"/metrics is larger than {_LARGEST // _MIB} MiB, the most that is read"
            return Scraped(Reach.ANSWERED, {}, large, version)
        engines, replies = self._parse(series.text(), self.policy.metrics)
        problem = None if engines else "/metrics has no engine series; drop --disable-log-stats"
        return Scraped(Reach.ANSWERED, engines, problem, version, replies)

    async def _version(self) -> str | None:
        """Ask for vLLM's version. A failure says nothing about the server's health."""
        self._version_tries -= 1
        with suppress(TimeoutError, NoResponse):
            async with ReplyTimeout(self.policy.probes.timeout / 2):
                version = (await self._client.request("/version")).field("version")
            self._version_tries = 0
            return version[:64] if isinstance(version, str) else None
        return None
