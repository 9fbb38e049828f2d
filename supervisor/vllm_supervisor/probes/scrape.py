"""Read /metrics, which also shows whether the API server responds at all."""

import asyncio
import time
from contextlib import suppress
from http import HTTPStatus

from vllm_supervisor.model.observations import Reach, Scraped
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.http import Client, NoResponse
from vllm_supervisor.vllm.metrics import SeriesFilter, parse_metrics

_VERSION_TRIES = 3
_MOST_TIMEOUTS = 4  # times probes.timeout
_MIB = 2**20
_LARGEST = 256 * _MIB
_LARGE = 16 * _MIB  # a server that has sent this much is not silent


class Scraper:
    def __init__(self, client: Client, policy: Policy) -> None:
        self._client, self.policy = client, policy
        self._path = "/metrics"
        self._version_tries = _VERSION_TRIES
        self._took = 0.0  # the last time: an overloaded API server is slow, and then gets longer

    async def scrape(self) -> Scraped:
        series = SeriesFilter(self.policy.metrics)

        def take(piece: bytes) -> bool:
            series.feed(piece)
            return series.size <= _LARGEST

        began, least = time.monotonic(), self.policy.probes.timeout
        try:
            async with asyncio.timeout(min(max(least, 3 * self._took), _MOST_TIMEOUTS * least)):
                status = await self._client.stream(self._path, take)
                if status == HTTPStatus.TEMPORARY_REDIRECT:  # old versions
                    self._path, series = "/metrics/", SeriesFilter(self.policy.metrics)
                    status = await self._client.stream(self._path, take)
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
            large = (
                f"/metrics is larger than {_LARGEST // _MIB} MiB, which is the most that is read"
            )
            return Scraped(Reach.ANSWERED, {}, large, version)
        engines = parse_metrics(series.text(), self.policy.metrics)
        problem = None if engines else "/metrics has no engine series; drop --disable-log-stats"
        return Scraped(Reach.ANSWERED, engines, problem, version)

    async def _version(self) -> str | None:
        """Its failure says nothing of the server."""
        self._version_tries -= 1
        with suppress(TimeoutError, NoResponse):
            async with asyncio.timeout(self.policy.probes.timeout / 2):
                version = (await self._client.request("/version")).field("version")
            self._version_tries = 0
            return version[:64] if isinstance(version, str) else None
        return None
