"""Read /metrics, which also shows whether the API server responds at all."""

import asyncio
from contextlib import suppress
from http import HTTPStatus

from vllm_supervisor.model.observations import Reach, Scraped
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.http import Client, NoResponse
from vllm_supervisor.vllm.metrics import parse_metrics

_VERSION_TRIES = 3


class Scraper:
    def __init__(self, client: Client, policy: Policy) -> None:
        self._client, self.policy = client, policy
        self._path = "/metrics"
        self._version_tries = _VERSION_TRIES

    async def scrape(self) -> Scraped:
        try:
            async with asyncio.timeout(self.policy.probes.timeout):
                response = await self._client.request(self._path)
                if response.status == HTTPStatus.TEMPORARY_REDIRECT:  # old versions
                    self._path = "/metrics/"
                    response = await self._client.request(self._path)
        except TimeoutError:
            return Scraped(Reach.SILENT, problem="/metrics does not answer in time")
        except NoResponse as error:
            return Scraped(Reach.REFUSED, problem=str(error))
        version = await self._version() if self._version_tries else None
        if response.status != HTTPStatus.OK:
            return Scraped(Reach.ANSWERED, {}, f"/metrics answers {response.status}", version)
        engines = parse_metrics(response.body.decode(errors="replace"), self.policy.metrics)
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
