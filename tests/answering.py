"""The timeline's server with answers, a speed, clients and their connections."""

from dataclasses import replace
from random import Random

from tests.timeline import Server, World
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import Scrape
from vllm_supervisor.model.history import Answer
from vllm_supervisor.model.observations import Reply
from vllm_supervisor.simulator import model

PROMPT_TOKENS = 20


class AnsweringServer(Server):
    def __init__(self, world, launch):
        super().__init__(world, launch)
        self.check = "embed" if "pooling" in launch.argv else "generate"
        self.spoiled = dict.fromkeys(self.engines)  # "nan" or "garbage"
        self.spoils_only = None  # these prompts
        self.noise, self.random = 0, Random(17)
        self.step_seconds, self.per_request = 0.01, 0  # the latter is added for each in the batch
        self.acceptance, self.stuck, self.queue_seconds = None, 0, 0
        self.client_status, self.refuses_checks, self.files = 200, False, "files"
        self.replies, self.connections, self.posts = seen.Replies(), (), []
        self._progress = dict.fromkeys(self.engines, 0.0)  # towards the next step
        self._advanced_at = self._stepped_at = world.now

    def spoil(self, how):
        self.spoiled = dict.fromkeys(self.engines, how)

    def clients(self, count):
        for engine in self.engines.values():
            engine.requests = count

    def update_weights(self):
        self.replies = replace(self.replies, weight_updates=self.replies.weight_updates + 1)

    def advance(self):
        if self.world.now % 1 == 0:
            for action in self.each_second:
                action()
        elapsed = self.world.now - self._advanced_at
        self._advanced_at = self.world.now
        for index, engine in self.engines.items():
            if engine.stalled or self.paused:
                continue
            seconds = self.step_seconds + self.per_request * engine.requests
            steps, self._progress[index] = divmod(self._progress[index] + elapsed / seconds, 1)
            if steps or not engine.requests:
                running = engine.requests + self.stuck
                engine.metrics = replace(engine.metrics, requests=running, running=running)
            if steps and engine.requests:
                self._stepped_at = self.world.now
                self._count(engine, steps, engine.requests, seconds, finished=1)
                self._reply(self.client_status)

    def _count(self, engine, steps, batch, seconds, finished, prompt=0):
        tokens, old = steps * batch, engine.metrics
        drafted = 0 if self.acceptance is None else tokens
        growth = {
            "tokens": tokens + prompt,
            "finished": finished,
            "steps": steps,
            "step_tokens": tokens + prompt,
            "latencies": tokens,
            "latency_seconds": tokens * seconds,
            "prefill_seconds": finished * (seconds + prompt * self.per_request / 10),
            "drafted": drafted,
            "accepted": drafted * (self.acceptance or 0),
        }
        engine.metrics = replace(old, **{k: getattr(old, k) + v for k, v in growth.items()})

    def _reply(self, status):
        old = self.replies
        self.replies = replace(
            old, succeeded=old.succeeded + (status == 200), failed=old.failed + (status >= 500)
        )

    def answer(self, action, age):
        if action == Scrape(is_optional=True) and self.connections == () and not self.has_clients:
            return seen.ScrapeSkipped()
        return super().answer(action, age)

    @property
    def has_clients(self):
        return any(engine.requests for engine in self.engines.values()) or self.stuck

    def _scraped(self, age):
        scraped = super()._scraped(age)
        return scraped and replace(scraped, replies=self.replies, connections=self.connections)

    def _canary(self, order, age):
        engine, count = self.engines[order.engine], len(order.prompts) or 1
        if age == 0:
            self.posts += [self.world.now] * count
        if self.paused:
            return seen.CanaryReturned(order.engine, Reply.HELD)
        steps = 4 if order.prompts else 2
        seconds = self.step_seconds + self.per_request * engine.requests
        is_mid_step = engine.requests and self._stepped_at != self.world.now
        is_waiting = engine.stalled or is_mid_step or age < self.queue_seconds + steps * seconds
        if is_waiting and self.fails_with != 401:
            timed_out = seen.CanaryReturned(order.engine, Reply.UNANSWERED)
            return timed_out if age >= order.timeout else None
        if self.fails_with:
            self._reply(self.fails_with)
            has_worked = bool(order.answered) and self.fails_with not in (401, 503)
            reply = Reply.FAILED if has_worked else Reply.UNAVAILABLE
            detail = f"/v1/completions answers {self.fails_with}"
            return seen.CanaryReturned(order.engine, reply, detail, self.fails_with, refusals=1)
        before = engine.metrics.tokens
        self._count(engine, steps, count, seconds, count, PROMPT_TOKENS * count)
        self._reply(200)
        answered = seen.CanaryReturned(order.engine, Reply.ANSWERED, canary="digest")
        tokens = int(engine.metrics.tokens - before)
        answered = replace(answered, requests=count, tokens=tokens, check=self.check)
        if order.prompts and self.refuses_checks:
            return replace(answered, unchecked="/v1/completions answers 400 to the check")
        answers = {name: self._answer(order.engine, name) for name in order.prompts}
        digest = self.world.target.policy.http.checks[self.check].digest
        return replace(answered, answers=answers, check_digest=digest, model=self.files)

    def _answer(self, engine, name):
        spoiled = self.spoiled[engine] if name in (self.spoils_only or [name]) else None
        prompt = self.world.target.policy.http.checks[self.check].prompts[name]
        if spoiled == "nan":
            return Answer(is_finite=False)
        if self.check == "embed":
            vector = model.embed(prompt.body["input"], spoiled)
            return Answer(vector=tuple(v + self.random.gauss(0, self.noise) for v in vector))
        # Margins of 3 to 5 nats, which is what small real models have.
        tokens, tops, has_strayed = [], [], spoiled == "garbage"
        for right in model.tokenize(f" {prompt.continues}")[:4]:
            top = {f" rival{n}": -3.2 - n / 2 - len(name) % 3 for n in range(8)}
            top |= {" other" if has_strayed else right: -0.2}
            top = {token: v + self.random.gauss(0, self.noise) for token, v in top.items()}
            likeliest = sorted(top, key=top.get, reverse=True)[:5]
            tokens.append(likeliest[0])
            tops.append({token: top[token] for token in likeliest})
            has_strayed = has_strayed or likeliest[0] != right
        return Answer("".join(tokens), tuple(tokens), tuple(tops))


class AnsweringWorld(World):
    server_type = AnsweringServer

    @property
    def warnings(self):
        return [warning.id for warning in self.status.warnings]

    @property
    def patience(self):
        return self.target.history.cleared_stalls.get("serving")

    def events(self, name):
        return [event for event in self.announced if event.event == name]

    def was_left_alone(self):
        """No verdict, no warning, and ready ever since it first was."""
        return (
            not self.incidents
            and not self.events("warning")
            and self.states[-1:] == ["serving"]
            and self.states.count("serving") == 1
        )
