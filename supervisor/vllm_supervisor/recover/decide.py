"""After a failure: restart, fall back or give up."""

from dataclasses import dataclass, replace

from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.history import Applied, History
from vllm_supervisor.model.incident import Response
from vllm_supervisor.model.states import Stage
from vllm_supervisor.model.words import duration
from vllm_supervisor.policy.failures import Cause, Restart
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.recover.budget import restarts_left
from vllm_supervisor.recover.ladder import climb
from vllm_supervisor.recover.learning import learn
from vllm_supervisor.recover.memory import last_image, way_back, with_case
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.showing import change_words


@dataclass(frozen=True)
class Decision:
    response: Response
    reason: str
    history: History
    advice: tuple[str, ...] = ()
    permanent: bool = False  # no later attempt can do better


def decide(
    diagnosis: Diagnosis, history: History, command: Command, policy: Policy, now: float
) -> Decision:
    """`command` is the user's own. The returned history holds the next launch's remedies."""
    lesson = learn(diagnosis, history, policy, now)
    history, case, budget = lesson.history, lesson.case, policy.recovery.budget
    cause = policy.treatment(case.failure.cause, case.signature)
    plain_helps = cause.restart_helps(case.failure.stage)
    image = last_image(history, command.launch, policy, now)
    step = climb(
        case, diagnosis.numbers, history.remedies, command, policy, image, history.shared_ray
    )
    climbing = lesson.is_repeat or not plain_helps
    own_advice = policy.treatment(diagnosis.cause, diagnosis.signature).advice
    advice = (*step.advice, way_back(history, policy, now), own_advice, cause.advice)

    def decision(response: Response, reason: str, permanent: bool = False) -> Decision:
        reason = f"{lesson.note}; {reason}" if lesson.note else reason
        said_once = tuple(dict.fromkeys(filter(None, advice)))
        return Decision(response, reason, history, said_once, permanent)

    hopeless = not step.added and not _restarts_after_ladder(cause, history, budget.window, now)
    if climbing and hopeless and (diagnosis.certain or lesson.is_repeat):
        return decision(Response.GIVE_UP, "no relaunch can help", permanent=True)
    if not restarts_left(history, budget, now):
        spent = f"the budget of {budget.restarts} restarts in {duration(budget.window)} is spent"
        return decision(Response.GIVE_UP, spent)
    if climbing and step.added:
        history = replace(with_case(history, step.case), remedies=history.remedies + step.added)
        why = "it has happened before" if plain_helps else "a plain restart is unlikely to help"
        trying = "trying " + " with ".join(_label(applied, policy) for applied in step.added)
        return decision(Response.FALLBACK, trying if lesson.note else f"{why}; {trying}")
    untested = any(not applied.ran_as_far for applied in history.remedies)
    if history.failed_starts >= budget.failed_starts and not step.added and not untested:
        failed = f"{history.failed_starts} launches in a row never served, and no remedy is left"
        return decision(Response.GIVE_UP, failed)
    if climbing and hopeless:
        return decision(Response.RESTART, "the server did not fail by itself, so restarting once")
    if climbing:
        return decision(Response.RESTART, "no remedy is left, so restarting")
    return decision(Response.RESTART, "a first failure of its kind gets a plain restart")


def _restarts_after_ladder(cause: Cause, history: History, window: float, now: float) -> bool:
    """A launch that was serving just now can serve again, whatever its relaunch has run into."""
    if cause.restart not in (Restart.WHILE_SERVING, Restart.IF_IT_SERVED):
        return cause.restart in (Restart.FIRST, Restart.LAST)
    ends = (case.last_at for case in history.cases if case.failure.stage is Stage.SERVING)
    return any(at is not None and now - at < window for at in ends)


def _label(applied: Applied, policy: Policy) -> str:
    computed = policy.remedies[applied.remedy].compute or applied.change.container
    return f"{applied.remedy} ({change_words(applied.change)})" if computed else applied.remedy
