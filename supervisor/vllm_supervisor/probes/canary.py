"""The smallest request that makes an engine do real work."""

import asyncio
from http import HTTPStatus

from vllm_supervisor.model.actions import SendCanary
from vllm_supervisor.model.observations import CanaryReturned, HoldChecked, Reply
from vllm_supervisor.policy.grammar import Canary
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.http import Client, NoResponse

_NEEDS_KEY = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_OVERLOADED = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_KEY_HINT = "set VLLM_API_KEY to a key that the server accepts"

Outcome = tuple[Reply, str]


class CanarySender:
    def __init__(self, client: Client, policy: Policy) -> None:
        self._client, self.policy = client, policy
        self._hold_checks = dict(policy.http.hold_checks)
        self._known: tuple[str, Canary] | None = None  # the model's name, and what it answered

    async def send(self, order: SendCanary) -> CanaryReturned:
        try:
            async with asyncio.timeout(order.timeout):
                outcome = await self._send_unless_held(order.pin)
        except TimeoutError:
            outcome = Reply.UNANSWERED, "timed out"
        except NoResponse as error:
            outcome = Reply.UNANSWERED, str(error)
        return CanaryReturned(order.engine, *outcome)

    async def check_hold(self) -> HoldChecked:
        try:
            async with asyncio.timeout(self.policy.probes.timeout):
                return HoldChecked(await self._is_held())
        except (TimeoutError, NoResponse):
            return HoldChecked(None, silent=True)

    async def _is_held(self) -> bool | None:
        """These routes pass through the engine, and hang with it."""
        held = None
        for path, key in list(self._hold_checks.items()):
            response = await self._client.request(path)
            if response.status == HTTPStatus.NOT_FOUND:
                self._hold_checks.pop(path, None)
            elif isinstance(answer := response.field(key), bool):
                held = held or answer
        return held

    async def _send_unless_held(self, pin: int | None) -> Outcome:
        if await self._is_held():  # a request can crash an old engine in its sleep
            return Reply.HELD, ""
        racers = [asyncio.create_task(self._ask(pin)), asyncio.create_task(self._until_held())]
        try:
            done, _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
            return next(racer for racer in racers if racer in done).result()
        finally:
            for racer in racers:
                racer.cancel()

    async def _until_held(self) -> Outcome:
        """A pause that begins after the canary has left would look like a hang."""
        while True:
            await asyncio.sleep(self.policy.probes.interval)
            if (await self.check_hold()).held:
                return Reply.HELD, ""

    async def _ask(self, pin: int | None) -> Outcome:
        if self._known:
            model, kinds = self._known[0], [self._known[1]]
        else:
            listing = await self._client.request("/v1/models")
            match listing.field("data"):
                case [{"id": str(model)}, *_]:
                    kinds = list(self.policy.http.canaries.values())
                case _ if listing.status == HTTPStatus.NOT_FOUND:
                    return Reply.UNAVAILABLE, "/v1/models answers 404; is this vLLM's address?"
                case _:
                    return await self._turned_away("/v1/models", listing.status)
        headers = {} if pin is None else {"X-data-parallel-rank": str(pin)}
        refusals = []
        for kind in kinds:
            response = await self._client.request(kind.path, {"model": model} | kind.body, headers)
            if response.status == HTTPStatus.OK and response.field(kind.answer):
                self._known = model, kind
                return Reply.ANSWERED, ""
            refusals.append((kind.path, response.status))
            if response.status in (*_NEEDS_KEY, *_OVERLOADED):
                break
        if not refusals:
            return Reply.UNAVAILABLE, "the policy defines no canary"
        # A route that exists tells more than one that does not.
        return await self._turned_away(*min(refusals, key=lambda r: r[1] == HTTPStatus.NOT_FOUND))

    async def _turned_away(self, path: str, status: int) -> Outcome:
        detail = f"{path} answers {status}"
        if status in _NEEDS_KEY:
            return Reply.UNAVAILABLE, f"{detail}; {_KEY_HINT}"
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            # An error counts against the server only if it is known not to be our request's fault.
            used_to_work = self._known is not None and status not in _OVERLOADED
            health = await self._client.request("/health")
            if used_to_work or health.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                return Reply.UNANSWERED, detail
        if status in _OVERLOADED:
            return Reply.UNAVAILABLE, f"{detail}; the queue is full"
        return Reply.UNAVAILABLE, f"{detail}; add one that fits the model under http.canaries"
