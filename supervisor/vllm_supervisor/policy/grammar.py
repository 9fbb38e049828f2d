"""The sections of a policy that describe vLLM's logs, stacks, processes, API and flags."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Annotated, Any

from pydantic import Field, Json

from vllm_supervisor.model.digest import digest
from vllm_supervisor.model.states import Role
from vllm_supervisor.policy.values import (
    Flag,
    Id,
    OneOrMore,
    PatternSet,
    Regex,
    Section,
    UrlPath,
    VllmVersion,
)

Patterns = dict[Id, Regex]


class Logs(Section):
    """Patterns for log lines. The name of each field is what a matching line means."""

    ignore: Patterns
    request_error: Patterns
    background_error: Patterns
    private: Patterns
    step_dump: Patterns = {}
    relay: Patterns
    harmless: Patterns
    version: Patterns
    setting: Patterns
    cache_hit: Patterns = {}
    cache_miss: Patterns = {}
    cache_unusable: Patterns = {}
    cache_off: Patterns = {}
    own_ray: Patterns
    shared_ray: Patterns
    rank: Patterns
    address: Patterns = {}
    listening: Patterns
    tokens: Patterns
    progress_bar: Patterns
    work: Patterns
    shm_warning: Patterns
    hold: Patterns
    wait: Patterns = {}
    release: Patterns
    rescaled: Patterns = {}
    raised: Patterns
    failed: Patterns
    exception: Patterns
    crash_stack: Patterns = {}
    crash_frame: Patterns = {}
    # The rest are for saved logs, where no probe can supply these facts.
    start: Patterns
    engine_start: Patterns
    arguments: Patterns
    statistics: Patterns
    owed: Patterns
    response: Patterns
    success: Patterns
    refusal: Patterns
    server_error: Patterns = {}
    shutdown: Patterns
    ending: Patterns = {}


class Frames(Section):
    """Patterns for stack frames, written as FILE:FUNCTION, grouped by what they mean."""

    work: Patterns
    outside: Patterns = {}
    collective: Patterns
    device_wait: Patterns
    idle: Patterns
    stepping: Patterns
    joining: Patterns = {}
    lengthy: Patterns = {}

    @cached_property
    def meanings(self) -> PatternSet[tuple[str, str]]:
        return PatternSet(
            ((meaning, name), pattern)
            for meaning in type(self).model_fields
            if meaning not in ("stepping", "joining", "lengthy")
            for name, pattern in getattr(self, meaning).items()
        )


class ProcessName(Section):
    match: Regex
    role: Role
    parent_is_rank_0: bool = False


class Processes(Section):
    names: dict[Id, ProcessName]
    unnamed_child: Regex
    frontend_files: Regex
    dump_files: Regex | None = None
    compilers: Patterns
    ray_worker: Regex
    resource_tracker: Regex
    shm_files: Regex

    @cached_property
    def is_frontend_file(self) -> Callable[[str], bool]:
        return lru_cache(256)(self.frontend_files.matches)

    @cached_property
    def is_dump_file(self) -> Callable[[str], bool]:
        return lru_cache(256)(self.dump_files.matches) if self.dump_files else lambda _: False

    @cached_property
    def named(self) -> PatternSet[ProcessName]:
        return PatternSet((name, name.match) for name in self.names.values())

    @cached_property
    def compiling(self) -> PatternSet[str]:
        return PatternSet(self.compilers.items())


class Metrics(Section):
    tokens: OneOrMore[str]
    cache_usage: OneOrMore[str]
    requests: OneOrMore[str]
    running: OneOrMore[str] = ()
    waiting_by_reason: OneOrMore[str] = ()
    sleep_state: str
    cache_config: OneOrMore[str] = ()
    finished: OneOrMore[str] = ()
    steps: OneOrMore[str] = ()
    latency: OneOrMore[str] = ()
    prefill: OneOrMore[str] = ()
    prefill_tokens: OneOrMore[str] = ()
    preemptions: OneOrMore[str] = ()
    drafted: OneOrMore[str] = ()
    accepted: OneOrMore[str] = ()
    replies: OneOrMore[str] = ()
    inference_routes: OneOrMore[UrlPath] = ()
    weight_routes: OneOrMore[UrlPath] = ()


class Canary(Section):
    path: UrlPath
    body: Json[dict[str, Any]]
    audio: str | None = None
    answer: str

    @cached_property
    def digest(self) -> str:
        """A hash that histories store, so that an edited canary does not count as having worked."""
        return digest([self.path, self.body, self.audio, self.answer])


class Prompt(Section):
    body: Json[dict[str, Any]]
    continues: str = ""  # how any language model should go on
    group: str = ""  # prompts of one group should get similar embeddings or scores


class Check(Section):
    """Prompts with known answers, for a server whose canary goes to the same path."""

    path: UrlPath
    body: Json[dict[str, Any]] = {}  # what all its prompts share
    prompts: Annotated[dict[Id, Prompt], Field(min_length=1, max_length=16)]

    @cached_property
    def digest(self) -> str:
        return digest([self.body, {name: dict(prompt) for name, prompt in self.prompts.items()}])


class FlagMatch(Section):
    flag: Flag
    match: Regex | None = None


class Http(Section):
    canaries: dict[Id, Canary]
    no_canary: dict[Id, FlagMatch] = {}
    checks: dict[Id, Check] = {}
    no_check: dict[Id, FlagMatch] = {}
    nan_errors: Patterns = {}
    hold_checks: dict[UrlPath, str]
    request_defaults: dict[Id, OneOrMore[str]] = {}


class Meaning(Section):
    flag: Flag
    bare_key: str | None = None


class FormerMeaning(Meaning):
    before: VllmVersion


class Alias(Meaning):
    formerly: FormerMeaning | None = None


class CommandLineGrammar(Section):
    aliases: dict[str, Alias]
    whole_names: OneOrMore[Flag]
    negation_since: VllmVersion
    config_false_since: VllmVersion
    launch_variables: Regex
    ray_copies: Regex
    ray_copies_since: VllmVersion
    secret_names: Regex
