"""Read /metrics, which also shows whether the API server responds at all."""

import asyncio
from http import HTTPStatus

from vllm_supervisor.model.observations import Reach, Scraped
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.http import Client, NoResponse
from vllm_supervisor.vllm.metrics import parse_metrics


class Scraper:
    def __init__(self, client: Client, policy: Policy) -> None:
        self._client, self.policy = client, policy
        self._path = "/metrics"
        self._asked_version = False

    async def scrape(self) -> Scraped:
        try:
            async with asyncio.timeout(self.policy.probes.timeout):
                version = await self._version()
                response = await self._client.request(self._path)
                if response.status == HTTPStatus.TEMPORARY_REDIRECT:  # old versions
                    self._path = "/metrics/"
                    response = await self._client.request(self._path)
        except TimeoutError:
            return Scraped(Reach.SILENT, problem="/metrics does not answer in time")
        except NoResponse as error:
            return Scraped(Reach.REFUSED, problem=str(error))
        if response.status != HTTPStatus.OK:
            return Scraped(Reach.ANSWERED, {}, f"/metrics answers {response.status}", version)
        engines = parse_metrics(response.body.decode(errors="replace"), self.policy.metrics)
        problem = None if engines else "/metrics has no engine series; drop --disable-log-stats"
        return Scraped(Reach.ANSWERED, engines, problem, version)

    async def _version(self) -> str | None:
        if self._asked_version:
            return None
        version = (await self._client.request("/version")).field("version")
        self._asked_version = True
        return version if isinstance(version, str) else None
