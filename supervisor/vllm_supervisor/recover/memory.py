"""What a target's history gains and forgets between failures."""

from dataclasses import replace

from vllm_supervisor.model.history import Case, ClearedStall, Failure, History, Served
from vllm_supervisor.model.launch import IMAGE, Launch
from vllm_supervisor.model.states import Stage
from vllm_supervisor.model.words import duration
from vllm_supervisor.policy.schema import Patience, Policy
from vllm_supervisor.recover.ladder import is_in_effect, permitted
from vllm_supervisor.vllm.command import Command


def adopt(history: History, launch_id: str, policy: Policy, now: float) -> History:
    """A stored history, less what no longer holds for this launch, policy and clock."""
    if history.launch_id != launch_id:
        served, hold = history.served, history.hold
        return History(launch_id, history.restarts, history.last_cause, served=served, hold=hold)
    cases = tuple(case for case in history.cases if case.failure.cause in policy.causes)
    return replace(
        history,
        recent_restarts=tuple(min(at, now) for at in history.recent_restarts),
        cases=cases,
        remedies=tuple(
            applied
            for applied in history.remedies
            if permitted(applied.remedy, policy)
            and applied.against.cause in policy.causes
            and not applied.change.lacks_a_secret
        ),
    )


def afresh(history: History) -> History:
    """No remedies and a full budget. What is known of the server itself stays."""
    return replace(
        history, gave_up=None, recent_restarts=(), failed_starts=0, remedies=(), cases=()
    )


def as_running(history: History, running: Command) -> History:
    """Less the remedies that were decided on but never reached the server. They stay untried."""
    for applied in history.remedies:
        if not is_in_effect(applied, running):
            history = replace(history, remedies=tuple(a for a in history.remedies if a != applied))
            if case := case_for(history, applied.against):
                tried = tuple(name for name in case.tried if name != applied.remedy)
                computed = {name: c for name, c in case.computed.items() if name in tried}
                history = with_case(history, replace(case, tried=tried, computed=computed))
    return history


def case_for(history: History, failure: Failure) -> Case | None:
    return next((case for case in history.cases if case.failure == failure), None)


def with_case(history: History, case: Case) -> History:
    others = (other for other in history.cases if other.failure != case.failure)
    return replace(history, cases=(*others, case))


def after_serving(history: History, token_seconds: float) -> History:
    """The launch serves, and has given tokens over a span of `token_seconds`."""
    remedies = []
    for applied in history.remedies:
        proven = applied.proven or 0 < token_seconds >= applied.probation
        if proven and not applied.proven and (case := case_for(history, applied.against)):
            history = with_case(history, replace(case, last_at=None))
        remedies.append(replace(applied, ran_as_far=True, proven=proven))
    return replace(history, remedies=tuple(remedies), failed_starts=0)


def after_first_token(history: History, command: str, image: str | None, now: float) -> History:
    others = [s for s in history.served if not _is_present(s, history) or s.image != image]
    since = next((last.since for last in history.served[-1:] if last not in others), now)
    present = Served(history.launch_id, history.version, command, since, image)
    return replace(history, served=(*others[-1:], present))


def last_image(history: History, launch: Launch, policy: Policy, now: float) -> str | None:
    """The last other image that served, while the user's is still new."""
    image = launch.container.get(IMAGE)
    ages = [now - served.since for served in history.served if served.image == image]
    if image is None or max(ages, default=0) > policy.recovery.recurrence:
        return None
    return next((s.image for s in reversed(history.served) if s.image not in (image, None)), None)


def way_back(history: History, policy: Policy, now: float) -> str | None:
    """The last other launch that served, while the present one is still new."""
    others = [served for served in history.served if not _is_present(served, history)]
    ages = [now - served.since for served in history.served if _is_present(served, history)]
    if not others or max(ages, default=0) > policy.recovery.recurrence:
        return None
    last = others[-1]
    version = f"vLLM {last.version}, " if last.version else ""
    began = f"from {duration(max(now - last.since, 0))} ago"
    config = ", with its --config file as it was" if " --config " in last.command else ""
    return f"Go back to the last launch that served ({version}{began}{config}): {last.command}"


def has_served(history: History) -> bool:
    """This launch, with this version of vLLM."""
    return any(_is_present(served, history) for served in history.served)


def _is_present(served: Served, history: History) -> bool:
    return served.launch_id == history.launch_id and history.version in (served.version, None)


def after_cleared_stall(
    history: History, stage: Stage, seconds: float, rule: Patience, now: float
) -> History:
    if seconds < rule.shortest or seconds <= _remembered(history, rule, now).get(stage, 0):
        return history
    stalls = {**history.cleared_stalls, stage: ClearedStall(seconds, now)}
    return replace(history, cleared_stalls=stalls)


def patience(history: History, rule: Patience, now: float) -> dict[Stage, float]:
    """For each stage, how long an unexplained stall must last to outdo those that cleared."""
    remembered = _remembered(history, rule, now)
    return {
        stage: min(seconds * rule.factor, rule.longest) for stage, seconds in remembered.items()
    }


def _remembered(history: History, rule: Patience, now: float) -> dict[Stage, float]:
    stalls = history.cleared_stalls.items()
    return {stage: s.seconds for stage, s in stalls if now - s.at < rule.forget_after}
