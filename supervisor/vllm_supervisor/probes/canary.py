"""Send the canary: the smallest request that makes an engine do real work.

Once it has worked, prompts with known answers can go in its place. `detect/answers.py` judges them.
"""

import asyncio
import io
import uuid
import wave
from collections.abc import Awaitable, Iterable
from dataclasses import replace
from functools import cache
from http import HTTPStatus

from aiohttp import FormData

from vllm_supervisor.model.actions import SendCanary
from vllm_supervisor.model.digest import digest
from vllm_supervisor.model.observations import OVERLOADED, CanaryReturned, PauseChecked, Reply
from vllm_supervisor.policy.grammar import Canary, Check
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.answers import NOT_FINITE, read_answer, tokens_used
from vllm_supervisor.probes.http import Client, HttpResponse, NoResponse
from vllm_supervisor.system.waiting import ReplyTimeout
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.dump import CANARY_ID
from vllm_supervisor.vllm.settings import has_flag

_MODELS = "/v1/models"
_NEEDS_KEY = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_PROXY_GAVE_UP = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.BAD_GATEWAY, HTTPStatus.GATEWAY_TIMEOUT)
_KEY_HINT = "set VLLM_API_KEY to a key that the server accepts"


class CanarySender:
    def __init__(self, client: Client, policy: Policy, command: Command | None = None) -> None:
        self._client, self.policy, self._command = client, policy, command
        self._missing_routes: set[str] = set()
        self._model: str | None = None  # its name, for as long as the server accepts it
        self.model_root: str | None = None  # its folder, or its name on the hub
        self._model_digest: str | None = None  # a script can be edited to serve another
        self._answered: str | None = None  # the digest of the canary that it last answered

    async def send(self, order: SendCanary) -> CanaryReturned:
        for harmed in self.policy.http.no_canary.values():
            if self._command and has_flag(self._command, harmed):
                detail = f"none is sent, as it would crash a server with this {harmed.flag}"
                return CanaryReturned(order.engine, Reply.UNAVAILABLE, detail)
        try:
            async with ReplyTimeout(order.timeout):
                return await self._send_unless_held(order)
        except (TimeoutError, NoResponse) as error:
            detail, has_worked = str(error) or "timed out", self._proven(order) is not None
            return CanaryReturned(order.engine, Reply.UNANSWERED, detail, has_worked=has_worked)

    async def check_paused(self) -> PauseChecked:
        try:
            async with ReplyTimeout(self.policy.probes.timeout):
                return PauseChecked(await self._is_held())
        except (TimeoutError, NoResponse):
            return PauseChecked(None, silent=True)

    async def _is_held(self) -> bool | None:
        """Whether vLLM is asleep or paused. These routes pass through the engine and hang too."""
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
        """Return once vLLM is paused. A pause after the canary was sent would look like a hang."""
        while True:
            await asyncio.sleep(self.policy.probes.interval)
            if (await self.check_paused()).held:
                return CanaryReturned(order.engine, Reply.HELD)

    async def _ask(self, order: SendCanary) -> CanaryReturned:
        if self._model is None:
            listing = await self._client.request(_MODELS)
            match listing.field("data"):
                case [{"id": str(name)} as model, *_]:
                    self._model, self.model_root = name, str(model.get("root") or name)
                    self._model_digest = digest([name, str(model.get("root"))])
                case _:
                    return await self._refused(order, _MODELS, listing.status)
        headers = {} if order.pin is None else {"X-data-parallel-rank": str(order.pin)}
        name, proven = self._model, self._proven(order)
        check = self.policy.http.checks.get(self._check_for(proven) or "") if proven else None
        if not (proven and check and order.prompts):
            return await self._ask_plainly(order, name, headers)
        checked = await self._ask_prompts(order, check, name, headers)
        if checked.answers:
            self._answered = f"{proven.digest}:{self._model_digest}"
            checked = replace(checked, check=self._check_for(proven), check_digest=check.digest)
            return replace(checked, canary=self._answered)
        if checked.status in (*_NEEDS_KEY, *OVERLOADED):
            return await self._refused(order, check.path, checked.status)
        # The server may only dislike the check, so the plain canary decides whether it works.
        return replace(await self._ask_plainly(order, name, headers), unchecked=checked.unchecked)

    def _check_for(self, canary: Canary) -> str | None:
        """Return the id of the check that fits a server which answers this canary."""
        http, command = self.policy.http, self._command
        if command and any(has_flag(command, flag) for flag in http.no_check.values()):
            return None
        return next(
            (name for name, check in http.checks.items() if check.path == canary.path), None
        )

    async def _ask_prompts(
        self, order: SendCanary, check: Check, model: str, headers: dict[str, str]
    ) -> CanaryReturned:
        """Send each prompt as a request of its own, because one NaN fails a whole request."""
        names = [name for name in order.prompts if name in check.prompts]
        shared = {"model": model} | ({"cache_salt": order.cache_salt} if order.cache_salt else {})
        bodies = [shared | check.body | check.prompts[name].body for name in names]
        asked = (self._post(check.path, body, headers) for body in bodies)
        answers, tokens = {}, []
        for name, body, response in zip(names, bodies, await _all_of(asked), strict=True):
            if response.status in OVERLOADED and len(names) > 1:  # we may have filled its queue
                response = await self._post(check.path, body, headers)
            answer = NOT_FINITE if self._is_nan_error(response) else read_answer(response)
            if answer is None:
                status = response.status
                problem = f"{check.path} answers {status} to the check, with no usable result"
                return CanaryReturned(
                    order.engine, Reply.UNAVAILABLE, "", status, unchecked=problem
                )
            answers[name] = answer
            tokens.append(tokens_used(response))
        total = None if None in tokens else sum(filter(None, tokens))
        return CanaryReturned(
            order.engine, Reply.ANSWERED, requests=len(names), tokens=total, answers=answers
        )

    async def _post(self, path: str, body: object, headers: dict[str, str]) -> HttpResponse:
        """Mark a request as ours. No id is used twice, as older versions need them unique."""
        own_id = {"X-Request-Id": CANARY_ID + uuid.uuid4().hex}
        return await self._client.request(path, body, headers | own_id)

    def _is_nan_error(self, response: HttpResponse) -> bool:
        text, patterns = response.body[:1024].decode(errors="replace"), self.policy.http.nan_errors
        return response.status != HTTPStatus.OK and any(p.matches(text) for p in patterns.values())

    async def _ask_plainly(
        self, order: SendCanary, name: str, headers: dict[str, str]
    ) -> CanaryReturned:
        """Try the policy's canaries, beginning with the one that has worked."""
        proven, refusals = self._proven(order), []
        for canary in sorted(self.policy.http.canaries.values(), key=lambda c: c is not proven):
            response = await self._post(canary.path, _body(canary, name), headers)
            status, check = response.status, self._check_for(canary)
            # A transcript of silence may well be the empty text.
            has_result = status == HTTPStatus.OK and response.field(canary.answer) not in (None, [])
            if has_result or (check and self._is_nan_error(response)):  # the check will show it
                self._answered = f"{canary.digest}:{self._model_digest}"
                result = CanaryReturned(order.engine, Reply.ANSWERED, canary=self._answered)
                return replace(result, requests=1, tokens=tokens_used(response), check=check)
            refusals.append((canary.path, status))
            # An upgraded vLLM may refuse what the last one took. Other failures are the server's.
            may_not_fit = not self._answered and (400 <= status < 500 or status == 501)
            if status in (*_NEEDS_KEY, *OVERLOADED) or (proven and not may_not_fit):
                break
        if not refusals:
            return CanaryReturned(order.engine, Reply.UNAVAILABLE, "the policy defines no canary")
        self._model = None
        # A route that exists tells more than one that does not.
        path, status = min(refusals, key=lambda refusal: refusal[1] == HTTPStatus.NOT_FOUND)
        return replace(await self._refused(order, path, status), refusals=len(refusals))

    def _proven(self, order: SendCanary) -> Canary | None:
        """Return the canary that this launch has answered, unless it or the model has changed."""
        request, _, model = (self._answered or order.answered or "").partition(":")
        same = (each for each in self.policy.http.canaries.values() if each.digest == request)
        return next(same, None) if self._model_digest in (model, None) else None

    async def _refused(self, order: SendCanary, path: str, status: int) -> CanaryReturned:
        """Classify an error. It counts against the server only if our request is known to work."""
        has_worked = self._proven(order) is not None

        def result(reply: Reply, hint: str = "") -> CanaryReturned:
            detail = f"{path} answers {status}{hint}"
            return CanaryReturned(order.engine, reply, detail, status, has_worked=has_worked)

        if status in _NEEDS_KEY:
            return result(Reply.UNAVAILABLE, f"; {_KEY_HINT}")
        if has_worked and status in _PROXY_GAVE_UP:
            return result(Reply.UNANSWERED)
        if has_worked and status not in OVERLOADED:
            return result(Reply.FAILED, " with no result" if status == HTTPStatus.OK else "")
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            # A full queue does not keep vLLM from listing its models.
            refuses_all = has_worked and path == _MODELS
            health = await self._client.request("/health")
            if refuses_all or health.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                return result(Reply.UNANSWERED)
        if status in OVERLOADED:
            return result(Reply.UNAVAILABLE, ", as for a full queue")
        if path == _MODELS:
            return result(Reply.UNAVAILABLE, "; is this vLLM's address?")
        return result(Reply.UNAVAILABLE, "; add one that fits the model under http.canaries")


async def _all_of(requests: Iterable[Awaitable[HttpResponse]]) -> list[HttpResponse]:
    """Like `gather`, but one failure also ends the other requests."""
    tasks = [asyncio.ensure_future(request) for request in requests]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _body(canary: Canary, model: str) -> object:
    fields = {"model": model} | canary.body
    if canary.audio is None:
        return fields
    form = FormData({name: str(value) for name, value in fields.items()})
    form.add_field(canary.audio, _silence(), filename="canary.wav", content_type="audio/wav")
    return form


@cache
def _silence() -> bytes:
    """Return half a second of silence as WAV, at the 16 kHz that speech models use."""
    with wave.open(content := io.BytesIO(), "wb") as audio:
        audio.setnchannels(1)
        audio.setsampwidth(2)
        audio.setframerate(16_000)
        audio.writeframes(bytes(16_000))
    return content.getvalue()
