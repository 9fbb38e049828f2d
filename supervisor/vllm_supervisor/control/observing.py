"""Failures of a server that we only observe: decide and record, and do nothing."""

from vllm_supervisor.control.incidents import close_incident, open_incident
from vllm_supervisor.control.outlook import in_words
from vllm_supervisor.control.target import Actions, Target, Task
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.actions import Announce, Finish
from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.incident import Outcome
from vllm_supervisor.model.states import Ending, Stage, State
from vllm_supervisor.recover.decide import Decision, Retry
from vllm_supervisor.recover.history import as_running


def note_failure(target: Target, diagnosis: Diagnosis, decision: Decision, now: float) -> Actions:
    would = f"would {in_words(decision, target)}"
    yield from open_incident(target, diagnosis, decision, now)
    target.history, target.retry = as_running(decision.history, target.command), decision.retry
    target.unacted, target.forecast = f"{diagnosis.cause}: {diagnosis.reason}; {would}", None
    details = {"action": decision.response, "advice": list(decision.advice)}
    yield Announce("observed", f"{would}: {decision.reason}", "warning", details)
    yield from target.enter(State.SUSPECT, target.unacted, now)


def note_comeback(target: Target, server: ServerState, now: float) -> Actions:
    """A doubt also lifts while somebody kills the server, so it takes a token to prove one."""
    incident = target.outage[-1]
    tokens = all((engine.last_token_at or 0) > incident.at for engine in server.engines.values())
    came_up = incident.stage is Stage.STARTING and target.has_served
    if (tokens or came_up) and not target.is_doubted:
        target.unacted = None
        if incident.stage is Stage.STARTING or server.broke_off_at < incident.at:
            yield from close_incident(target, Outcome.CLEARED, now)
            yield Announce("observed", "it has come back without a restart", "warning")


def after_end(target: Target, now: float) -> Actions:
    """Whoever else looks after the server must find things as they would be without us."""
    target.task, target.pid, target.launch_at = Task.WAITING, None, None
    state = State.STOPPED if target.attached else State.FAILED
    yield from target.enter(state, target.unacted or target.reason, now)
    if not target.attached and (target.stop_signal or not target.stays_alive):
        yield from close_incident(target, Outcome.INTERRUPTED, now)
        target.task = Task.DONE
        failed = Ending.BAD_LAUNCH if target.retry is Retry.NEVER else Ending.SERVER_ENDED
        yield Finish(Ending.REQUESTED if target.stop_signal else failed)
