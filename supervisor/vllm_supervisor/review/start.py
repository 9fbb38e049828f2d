"""One start of a server in a saved log. Its own lines stand in for the probes."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from vllm_supervisor.detect.engine import Engine, Stall
from vllm_supervisor.detect.facts import facts_of
from vllm_supervisor.detect.hearing import Heard, Voice
from vllm_supervisor.detect.judge import Match, first_match
from vllm_supervisor.detect.observe import observe
from vllm_supervisor.detect.output import take_in
from vllm_supervisor.detect.roster import whole_number
from vllm_supervisor.detect.view import View
from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.launch import Launch, Topology
from vllm_supervisor.model.observations import Reach, Scraped
from vllm_supervisor.model.states import Stage
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.vllm.arguments import flags_in
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.metrics import MAX_ENGINES
from vllm_supervisor.vllm.secrets import Redactor
from vllm_supervisor.vllm.settings import topology_of
from vllm_supervisor.vllm.versions import parse_version

STATISTICS_INTERVAL = 10.5  # seconds that a line of statistics looks back, at most
_SIGNS_OF_SERVING = {"statistics", "response", "ignore", "request_error", "hold"}
_SIGNS_OF_A_SERVER = {"phase", "raised", "start", "statistics", "shm_warning"}
_SIGNS_OF_VLLM = {"signature", "listening"}
_NAMED = re.compile(r"(?i:vllm)|EngineCore|Engine core|EngineDead|POST /v1/")


@dataclass
class Span:
    line: int
    seconds: float = 0


class Start:
    def __init__(self, policy: Policy, origin: str | None, first_line: int) -> None:
        self.origin, self.first_line, self.last_line = origin, first_line, first_line
        self.flags: dict[str, str | None] = {}
        self.view = View(policy, Topology(sizes_known=False), Redactor(_unknown(policy)), 0)
        self.now = 0.0  # since the first line that shows a time
        self.timed = False
        self.is_vllm = False  # or a part of it, or about it
        self.is_server = False  # it prints what only vLLM prints
        self.openings: set[str] = set()  # the kinds of first line seen
        self.timeline: dict[str, Span] = {}
        self.shutdown: Quote | None = None  # the request to stop, after which nothing counts
        self.hang: Match | None = None
        self.witnesses: list[Quote] = []  # for the present phase or stall: the first, the latest
        self.ordinary_line = 0  # the last in which a server that is starting went about its work
        self.tokens_line = 0  # the last that showed tokens
        self.response_line = 0  # the last response to a client
        self.sound_response_line = 0  # the last that was no server error
        self._time: float | None = None
        self._stall: Stall | None = None  # of the hang, and when it was last explained
        self._explained_at: float | None = None
        self._cache_usage: dict[int, float] = {}

    @property
    def command(self) -> Command:
        """The launch, as far as the log shows it."""
        policy, settings = self.view.policy, self.view.settings
        sizes = {flag: f"{n:.0f}" for flag, n in settings.items() if flag.endswith("-size")}
        if not self.flags and not sizes:
            return _unknown(policy, self.view.version)
        flags = {**sizes, **self.flags}
        model = flags.get("--model-tag") or flags.get("--model") or "MODEL"
        words = [flag if value is None else f"{flag}={value}" for flag, value in flags.items()]
        launch = Launch(("vllm", "serve", model, *words))
        return Command(launch, policy.command_line, parse_version(self.view.version))

    @property
    def saw_start_up(self) -> bool:
        return bool(self.view.furthest_phase or self.openings or self.view.listening_at is not None)

    @property
    def has_errors(self) -> bool:
        return any(engine.errors for engine in self.view.engines.values())

    @property
    def is_over(self) -> bool:
        errors = (error for engine in self.view.engines.values() for error in engine.errors)
        return self.shutdown is not None or any(error.final for error in errors)

    def note_time(self, time: float | None) -> float:
        """Returns the seconds since the last line. A line that comes late turns no clock back."""
        if time is None:
            return 0
        last, self.timed = self._time, True
        self._time = time if last is None else max(time, last)
        passed = 0 if last is None else self._time - last
        if self.shutdown is None:
            self.now += passed
            if span := self.timeline.get(self._phase):
                span.seconds += passed
        return passed

    def read(self, number: int, heard: Heard) -> None:
        view, line = self.view, heard.line
        self.last_line = max(self.last_line, number)
        kinds = {meaning.kind for meaning in heard.meanings}
        if not self.is_server:
            self.is_server = bool(line.place or line.name or kinds & _SIGNS_OF_A_SERVER)
            self.is_vllm |= self.is_server or bool(
                kinds & _SIGNS_OF_VLLM or _NAMED.search(line.text)
            )
        if self.shutdown:
            return
        view.line_count = number
        if view.up_at is None and kinds & _SIGNS_OF_SERVING:
            self._join_while_serving(kinds)
        members, settings = view.members, len(view.settings)
        own_words = heard.voice is Voice.SERVER or view.up_at is None
        for meaning in heard.meanings:
            if meaning.kind == "response" or (own_words and heard.voice is not Voice.CLIENT):
                self._interpret(
                    meaning.kind, meaning.name, meaning.groups, Quote(number, line.text)
                )
        take_in(view, self.now, heard)
        if view.members is not members or len(view.settings) != settings:
            self._learn_topology()
        if kinds & {"statistics", "shm_warning"} and heard.voice is Voice.SERVER:
            self._judge(counted="statistics" in kinds)
        if (line.level == "INFO" and line.place) or kinds & {"phase", "progress_bar"}:
            self.ordinary_line = number
        if view.up_at is None and kinds & {"phase", "work"}:
            self.witnesses = [Quote(number, line.text)]
        if kinds and (self.saw_start_up or view.up_at is not None):
            self.timeline.setdefault(self._phase, Span(number))

    def present_hang(self) -> Match | None:
        """The first rule that matched, as for a live server; unless the stall has ended since."""
        engine = self.hang.facts.engine if self.hang else None
        if (
            engine
            and self._stall is engine.stall
            and engine.stall.explained_at == self._explained_at
        ):
            return self.hang
        return None

    @property
    def _phase(self) -> str:
        if self.view.up_at is None:
            return self.view.phase or next(iter(self.view.policy.phases), Stage.STARTING.value)
        return self.view.stage.value

    def _interpret(self, kind: str, name: str, groups: Mapping[str, str], quote: Quote) -> None:
        view = self.view
        match kind:
            case "start":
                self.openings.add(name)
            case "arguments":
                self.flags = flags_in(groups.get("pairs", ""))
                view.redact = Redactor(self.command)
                self._learn_topology()
            case "listening" if view.up_at is None:
                view.listening_at = self.now
                self._come_up()
                self.witnesses = []
                if "--disable-log-stats" in self.flags:  # no token will ever show
                    self._assume_tokens()
            case "tokens":
                self.tokens_line, self.witnesses = quote.line, []
                view.set_held(self.now, False)
                self._engine(groups).busy_since = None
            case "statistics" if self.tokens_line != quote.line:
                self._note_idle_interval(groups, quote)
            case "owed" if view.up_at is not None:
                for engine in view.engines.values():
                    if engine.busy_since is None:
                        engine.busy_since = self.now
            case "response" if groups.get("method") == "POST":
                self.response_line = quote.line
                if not groups.get("status", "").startswith("5"):
                    self.sound_response_line = quote.line
            case "shutdown" if not self.is_over:
                self.shutdown = quote

    def _note_idle_interval(self, groups: Mapping[str, str], quote: Quote) -> None:
        """An interval without tokens. Growing use of the cache is a long prefill."""
        engine, usage = self._engine(groups), 0.0
        with suppress(ValueError):
            usage = float(groups.get("cache", 0))
        before, self._cache_usage[engine.index] = self._cache_usage.get(engine.index, usage), usage
        busy = any(whole_number(groups.get(name)) for name in ("running", "waiting"))
        if usage > before:
            engine.advance(self.now, self.now - STATISTICS_INTERVAL, token=False)
        if not busy:
            engine.busy_since = None
        elif engine.busy_since is None or usage > before:
            engine.busy_since, self.witnesses = self.now, [quote]
        else:
            self.witnesses[1:] = [quote]

    def _judge(self, *, counted: bool) -> None:
        """Only on a line that shows the stall. Silence is also what an idle server prints."""
        view = self.view
        if view.up_at is None or self.present_hang():
            return
        facts = [facts_of(view, engine, self.now) for engine in view.engines.values()]
        facts = [replace(each, has_metrics=counted) for each in facts]
        self.hang = first_match(view.policy.hangs, facts, {})
        if self.hang:
            self._stall = self.hang.facts.engine.stall
            self._explained_at = self._stall.explained_at

    def _join_while_serving(self, kinds: set[str]) -> None:
        """The excerpt begins after the server came up, or uvicorn's word of that is missing."""
        if self.saw_start_up and not kinds & {"statistics", "response"}:
            return
        self._come_up()
        if not self.saw_start_up:
            self._assume_tokens()

    def _come_up(self) -> None:
        observe(self.view, self.now, Scraped(Reach.ANSWERED))

    def _assume_tokens(self) -> None:
        for engine in self.view.engines.values():
            engine.first_token_at = self.now

    def _engine(self, groups: Mapping[str, str]) -> Engine:
        return self._add_engine(min(whole_number(groups.get("engine")) or 0, MAX_ENGINES))

    def _add_engine(self, index: int) -> Engine:
        if index not in self.view.engines:
            self.view.engines[index] = Engine(
                index, self.now, first_token_at=self.view.first_token_at
            )
        return self.view.engines[index]

    def _learn_topology(self) -> None:
        view = self.view
        topology = replace(topology_of(self.command), all_local=False)
        if topology != view.topology:
            view.topology = topology
            view.refresh_roster()
        for member in view.members.values():
            self._add_engine(min(member.engine or 0, MAX_ENGINES))


def _unknown(policy: Policy, version: str | None = None) -> Command:
    return Command(Launch(("vllm",)), policy.command_line, parse_version(version))
