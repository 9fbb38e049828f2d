"""The smallest request that makes an engine do real work."""

import asyncio
import io
import wave
from functools import cache
from http import HTTPStatus

from aiohttp import FormData

from vllm_supervisor.model.actions import SendCanary
from vllm_supervisor.model.observations import CanaryReturned, HoldChecked, Reply
from vllm_supervisor.policy.grammar import Canary
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.http import Client, NoResponse
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.settings import has_flag

_MODELS = "/v1/models"
_NEEDS_KEY = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_OVERLOADED = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_KEY_HINT = "set VLLM_API_KEY to a key that the server accepts"


class CanarySender:
    def __init__(self, client: Client, policy: Policy, command: Command | None = None) -> None:
        self._client, self.policy, self._command = client, policy, command
        self._missing_routes: set[str] = set()
        self._model: str | None = None  # its name, for as long as it answers to it
        self._answered: str | None = None  # the digest of the canary that it last answered

    async def send(self, order: SendCanary) -> CanaryReturned:
        for harmed in self.policy.http.no_canary.values():
            if self._command and has_flag(self._command, harmed):
                detail = f"none is sent, as it would crash a server with this {harmed.flag}"
                return CanaryReturned(order.engine, Reply.UNAVAILABLE, detail)
        try:
            async with asyncio.timeout(order.timeout):
                return await self._send_unless_held(order)
        except (TimeoutError, NoResponse) as error:
            return CanaryReturned(order.engine, Reply.UNANSWERED, str(error) or "timed out")

    async def check_hold(self) -> HoldChecked:
        try:
            async with asyncio.timeout(self.policy.probes.timeout):
                return HoldChecked(await self._is_held())
        except (TimeoutError, NoResponse):
            return HoldChecked(None, silent=True)

    async def _is_held(self) -> bool | None:
        """These routes pass through the engine, and hang with it."""
        held = None
        for path, key in self.policy.http.hold_checks.items():
            if path not in self._missing_routes:
                response = await self._client.request(path)
                if response.status == HTTPStatus.NOT_FOUND:
                    self._missing_routes.add(path)
                elif isinstance(answer := response.field(key), bool):
                    held = held or answer
        return held

    async def _send_unless_held(self, order: SendCanary) -> CanaryReturned:
        if await self._is_held():  # a request can crash an old engine in its sleep
            return CanaryReturned(order.engine, Reply.HELD)
        racers = [asyncio.create_task(each) for each in (self._ask(order), self._until_held(order))]
        try:
            done, _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
            return next(racer for racer in racers if racer in done).result()
        finally:
            for racer in racers:
                racer.cancel()

    async def _until_held(self, order: SendCanary) -> CanaryReturned:
        """A pause that begins after the canary has left would look like a hang."""
        while True:
            await asyncio.sleep(self.policy.probes.interval)
            if (await self.check_hold()).held:
                return CanaryReturned(order.engine, Reply.HELD)

    async def _ask(self, order: SendCanary) -> CanaryReturned:
        known = self._answered or order.answered
        canaries = sorted(self.policy.http.canaries.values(), key=lambda c: c.digest != known)
        if not canaries:
            return CanaryReturned(order.engine, Reply.UNAVAILABLE, "the policy defines no canary")
        has_worked = canaries[0].digest == known  # not if it has been edited since
        if (model := self._model) is None:
            listing = await self._client.request(_MODELS)
            match listing.field("data"):
                case [{"id": str(model)}, *_]:
                    pass
                case _:
                    return await self._refused(order, _MODELS, listing.status, has_worked)
        headers = {} if order.pin is None else {"X-data-parallel-rank": str(order.pin)}
        refusals = []
        for canary in canaries:
            response = await self._client.request(canary.path, _body(canary, model), headers)
            # A transcript of silence may well be the empty text.
            if response.status == HTTPStatus.OK and response.field(canary.answer) not in (None, []):
                self._model, self._answered = model, canary.digest
                return CanaryReturned(order.engine, Reply.ANSWERED, canary=canary.digest)
            refusals.append((canary.path, response.status))
            # An upgraded vLLM may refuse what the last one took. Other failures are the server's.
            may_not_fit = not self._answered and HTTPStatus.BAD_REQUEST <= response.status < 500
            if response.status in (*_NEEDS_KEY, *_OVERLOADED) or (has_worked and not may_not_fit):
                break
        self._model = None
        # A route that exists tells more than one that does not.
        path, status = min(refusals, key=lambda refusal: refusal[1] == HTTPStatus.NOT_FOUND)
        return await self._refused(order, path, status, has_worked)

    async def _refused(
        self, order: SendCanary, path: str, status: int, has_worked: bool
    ) -> CanaryReturned:
        """An error counts against the server only if it is known not to be our request's fault."""

        def result(reply: Reply, hint: str = "") -> CanaryReturned:
            return CanaryReturned(order.engine, reply, f"{path} answers {status}{hint}", status)

        if status in _NEEDS_KEY:
            return result(Reply.UNAVAILABLE, f"; {_KEY_HINT}")
        if has_worked and status not in _OVERLOADED:
            return result(Reply.FAILED, " with no result" if status == HTTPStatus.OK else "")
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            # A full queue does not keep vLLM from listing its models.
            refuses_all = has_worked and path == _MODELS
            health = await self._client.request("/health")
            if refuses_all or health.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                return result(Reply.UNANSWERED)
        if status in _OVERLOADED:
            return result(Reply.UNAVAILABLE, "; the queue is full")
        if path == _MODELS:
            return result(Reply.UNAVAILABLE, "; is this vLLM's address?")
        return result(Reply.UNAVAILABLE, "; add one that fits the model under http.canaries")


def _body(canary: Canary, model: str) -> object:
    fields = {"model": model} | canary.body
    if canary.audio is None:
        return fields
    form = FormData({name: str(value) for name, value in fields.items()})
    form.add_field(canary.audio, _silence(), filename="canary.wav", content_type="audio/wav")
    return form


@cache
def _silence() -> bytes:
    """Half a second, at the 16 kHz that speech models take without resampling."""
    with wave.open(content := io.BytesIO(), "wb") as audio:
        audio.setnchannels(1)
        audio.setsampwidth(2)
        audio.setframerate(16_000)
        audio.writeframes(bytes(16_000))
    return content.getvalue()
