"""One start of a server in a saved log. Its own lines stand in for the probes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from vllm_supervisor.detect.engine import Engine
from vllm_supervisor.detect.errors import as_if_serving
from vllm_supervisor.detect.hearing import Heard, Voice
from vllm_supervisor.detect.observe import observe
from vllm_supervisor.detect.output import note_name, take_in
from vllm_supervisor.detect.roster import whole_number
from vllm_supervisor.detect.view import View
from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.observations import Reach, Scraped
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.review.stalls import Stalls
from vllm_supervisor.review.timeline import PhaseClock
from vllm_supervisor.vllm.arguments import Flags, flags_in, launch_with
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.metrics import MAX_ENGINES
from vllm_supervisor.vllm.secrets import Redactor
from vllm_supervisor.vllm.settings import topology_of
from vllm_supervisor.vllm.versions import parse_version

_SURELY_UP = {"statistics", "response"}
_LIKELY_UP = {"ignore", "request_error", "hold"}  # a warm-up can print these too
_SIGNS_OF_A_SERVER = {"phase", "raised", "start", "statistics", "shm_warning"}
_SIGNS_OF_VLLM = {"signature", "listening"}
_OWN_FRAME = re.compile(r"/vllm/.*\.(py|so)\b")
_NAMED = re.compile(r"\bvllm\.[a-z]+\.|EngineCore|Engine core|EngineDead|POST /v1/")


@dataclass
class Latest:
    """The numbers of the last lines that show the server going on."""

    ordinary: int = 0  # start-up went about its work
    tokens: int = 0
    refusal: int = 0
    successes: tuple[int, int] = (0, 0)


def blank_views(policy: Policy) -> Callable[[], View]:
    """Of a launch of which nothing is known yet."""
    unknown = Command(Launch(("vllm",)), policy.command_line)
    return partial(View, policy, topology_of(unknown), Redactor(unknown, policy), launched_at=0)


class Start:
    def __init__(self, view: View, origin: str | None, first_line: int) -> None:
        self.view, self.origin = view, origin
        self.first_line = self.last_line = first_line
        self.timeline, self.stalls, self.latest = PhaseClock(), Stalls(self.view), Latest()
        self.is_server = False  # it prints what only vLLM prints
        self.is_vllm = False  # that, or it may be a piece of vLLM's log
        self.engines_started: set[str | None] = set()  # by the name in the prefix
        self.openings: set[str] = set()  # the kinds of first line seen
        self.phase_line: Quote | None = None  # the last that showed where start-up is
        self._flags: Flags = {}
        self._sized_by: tuple[object, ...] = ()  # what the topology was last worked out from

    @property
    def command(self) -> Command:
        """The launch, as far as the log shows it."""
        view = self.view
        sizes = {flag: (f"{n:.0f}",) for flag, n in view.settings.items() if flag.endswith("-size")}
        launch = launch_with({**sizes, **dict.fromkeys(sorted(view.switches), ()), **self._flags})
        return Command(launch, view.policy.command_line, parse_version(view.version))

    @property
    def saw_start_up(self) -> bool:
        view = self.view
        return bool(view.furthest_phase or self.openings or view.listening_at is not None)

    @property
    def asked_to_stop(self) -> bool:
        return self.timeline.stopped

    @property
    def is_over(self) -> bool:
        errors = (error for engine in self.view.engines.values() for error in engine.errors)
        return self.asked_to_stop or any(error.final for error in errors)

    @property
    def _prints_no_statistics(self) -> bool:
        """Then no token will ever show."""
        return "--disable-log-stats" in self._flags

    def read(self, number: int, heard: Heard) -> None:
        view, kinds = self.view, heard.kinds
        self.last_line = max(self.last_line, number)
        if not self.is_server:
            self._recognise(heard)
        if self.asked_to_stop and not self._fails_at_first_hand(heard):
            return
        view.line_count = number
        if view.up_at is None:
            self._join_while_serving(kinds)
        if "success" in kinds:
            if self._prints_no_statistics:
                self.stalls.note_success(self.timeline.now, *self.latest.successes)
            self.latest.successes = self.latest.successes[1], number
        if "refusal" in kinds:
            self.latest.refusal = number
        if heard.voice is not Voice.CLIENT:
            self._take_in(number, heard)

    def _fails_at_first_hand(self, heard: Heard) -> bool:
        """Deaths and lost peers are part of a stop. Other errors may have been saved late."""
        policy = self.view.policy
        signature = policy.signatures.get(heard.kinds.get("signature", ""))
        if signature is None or "failed" in heard.kinds:
            return False
        return not policy.is_second_hand(signature)

    def _recognise(self, heard: Heard) -> None:
        line, kinds = heard.line, heard.kinds.keys()
        self.is_server = bool(line.place or line.name or kinds & _SIGNS_OF_A_SERVER)
        self.is_server |= bool(_OWN_FRAME.search(line.text))
        if self.is_server or kinds & _SIGNS_OF_VLLM or _NAMED.search(line.text):
            self.is_vllm = True

    def _join_while_serving(self, kinds: Mapping[str, str]) -> None:
        """The excerpt begins after the server came up, or uvicorn's word of that is missing."""
        if self.saw_start_up:
            engine_is_ready = self.view.furthest_phase == len(self.view.policy.phases)
            if kinds.keys() & _SURELY_UP or (engine_is_ready and "shm_warning" in kinds):
                self._come_up(has_served=False)
        elif kinds.keys() & (_SURELY_UP | _LIKELY_UP):
            errors = {index: list(engine.errors) for index, engine in self.view.engines.items()}
            self._come_up(has_served=True)
            for index, earlier in errors.items():  # it was serving when it printed them
                self.view.engines[index].errors = [as_if_serving(self.view, e) for e in earlier]

    def _take_in(self, number: int, heard: Heard) -> None:
        view, line, kinds = self.view, heard.line, heard.kinds
        own_words = heard.voice is Voice.SERVER or view.up_at is None
        for (kind, name), groups in heard.meanings if own_words else ():
            self._interpret(kind, name, groups, Quote(number, line.text))
        if own_words and "engine_start" in kinds and len(self.engines_started) <= MAX_ENGINES:
            self.engines_started.add(line.name)
        members = view.members
        note_name(view, line)  # first, so that an error finds its engine
        if view.members is not members:
            self._learn_topology()
        take_in(view, self.timeline.now, heard)
        if "setting" in kinds:
            self._learn_topology()
        if view.up_at is None:
            self._follow_start_up(number, heard)
        elif own_words and ("tokens" in kinds or "shm_warning" in kinds):
            self.timeline.enter(view.stage.value, number)
            if "shm_warning" in kinds:
                self.stalls.judge(view.engines_of(view.author(line)), self.timeline.now)

    def _follow_start_up(self, number: int, heard: Heard) -> None:
        line, kinds = heard.line, heard.kinds
        if (line.level == "INFO" and line.place) or "phase" in kinds or "progress_bar" in kinds:
            self.latest.ordinary = number
        if "phase" in kinds and self.view.phase:
            self.phase_line = Quote(number, line.text)
            self.timeline.enter(self.view.phase, number)

    def _interpret(self, kind: str, name: str, groups: Mapping[str, str], quote: Quote) -> None:
        view, now = self.view, self.timeline.now
        match kind:
            case "start":
                self.openings.add(name)
            case "arguments":
                self._flags = flags_in(groups.get("pairs", ""))
                view.redact = Redactor(self.command, view.policy)
                self._learn_topology()
            case "listening" if view.up_at is None:
                self._come_up(has_served=False)
            case "tokens":
                self.latest.tokens = quote.line
                self.stalls.note_tokens(self._engine(whole_number(groups.get("engine"))), now)
            case "statistics" if self.latest.tokens != quote.line:
                engine = self._engine(whole_number(groups.get("engine")))
                self.stalls.note_no_tokens(engine, now, groups, quote)
            case "owed" if view.up_at is not None:
                self.stalls.note_work_owed(now)
            case "shutdown" if not self.is_over:
                self.timeline.stopped = True

    def _come_up(self, *, has_served: bool) -> None:
        view, now = self.view, self.timeline.now
        observe(view, now, Scraped(Reach.ANSWERED))
        for engine in view.engines.values():
            engine.first_token_at = now if has_served or self._prints_no_statistics else None
        self.timeline.enter(view.stage.value, view.line_count)

    def _engine(self, index: int | None) -> Engine:
        view, index = self.view, min(index or 0, MAX_ENGINES)
        if index not in view.engines:
            view.engines[index] = Engine(
                index, self.timeline.now, first_token_at=view.first_token_at
            )
        return view.engines[index]

    def _learn_topology(self) -> None:
        view = self.view
        known = self._flags, len(view.settings), len(view.switches), view.version
        if known != self._sized_by:
            self._sized_by = known
            topology = replace(topology_of(self.command), all_local=False)
            if topology != view.topology:
                view.topology = topology
                view.refresh_roster()
        for member in view.members.values():
            self._engine(member.engine)
