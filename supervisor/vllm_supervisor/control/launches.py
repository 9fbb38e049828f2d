"""What is launched: the user's command as it changes, its history, and each new instance of it."""

import shlex
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field, replace

from vllm_supervisor.control.incidents import close_incident
from vllm_supervisor.control.phases import Instance, Restart
from vllm_supervisor.control.recorder import Recorder
from vllm_supervisor.control.target import Actions, Target
from vllm_supervisor.detect.answers import KnownAnswers
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.actions import Action, Announce
from vllm_supervisor.model.incident import Checkpoint, Outcome
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.observations import Discovered
from vllm_supervisor.model.states import HookEvent, State
from vllm_supervisor.model.status import RestartReason
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.recover.decide import spend_restart, spends_budget
from vllm_supervisor.recover.history import adopt, as_running, reset_history, with_secrets_restored
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.secrets import Redactor, launch_id
from vllm_supervisor.vllm.settings import endpoint_of, states_its_address, topology_of

_HARMFUL_CHECKS = 2  # one failure during a check may be chance


@dataclass(frozen=True)
class Reloaded:
    """The observation that the policy and the config file have been read again."""

    policy: Policy = field(repr=False)
    launch: Launch | None = None  # the user's, if it is ours to start
    has_url: bool = False


def new_instance(
    target: Target, follows: Restart | None, found: Command | None, now: float
) -> Generator[Action, None, Instance]:
    """Announce a launch, or the attachment to a server that was `found`, and return its data."""
    command = found or target.remedied
    redact = Redactor(command, target.policy)
    server = ServerState(
        target.policy,
        topology_of(command),
        redact,
        launched_at=now,
        has_http=target.has_url or endpoint_of(command) is not None,
        has_url=target.has_url,
        address_is_guess=not target.has_url and not states_its_address(command),
        logging_prefix=command.env.get("VLLM_LOGGING_PREFIX", ""),
        nodes_in_sight=target.nodes,
    )
    server.use_flags(command)
    server.known = _known_answers(target)
    target.history = replace(target.history, gave_up=None)

    launch, remedies = command.launch, list(target.history.remedy_names)
    added = [f"{k}={v}" for k, v in launch.env.items() if target.launch.env.get(k) != v]
    shown = redact(shlex.join(redact.words([*added, *launch.argv])))
    plain = "as given" if launch == target.launch else "with remedies that go at its next restart"
    reason = f"with {', '.join(remedies)}" if remedies else plain
    details = {"command": shown, "remedies": remedies}
    yield Announce("attach" if found else "launch", reason, details=details)
    began = "the server was found running" if found else "the server has been launched"
    recorder = Recorder(now, Checkpoint(target.history))
    return Instance(launch, server, recorder, follows, (State.STARTING, began))


def _known_answers(target: Target) -> KnownAnswers:
    """Return what earlier starts of this launch have shown of its answers."""
    rules = (target.policy.hangs.get(incident.rule or "") for incident in target.outage)
    return KnownAnswers(
        target.history.baseline,
        follows_wrong_output=any(rule and rule.when.wrong_output_for for rule in rules),
        is_harmful=target.history.failed_checks >= _HARMFUL_CHECKS,
    )


def count_restart(target: Target, restart: Restart, now: float) -> Actions:
    """Count a relaunch, and spend budget on it if it is of that kind. A changed command applies."""
    if changed := target.next_launch:
        target.next_launch = None
        yield from use_launch(target, changed, now)
    target.history = replace(target.history, restarts=target.history.restarts + 1)
    reason = RestartReason.OPERATOR if restart.by_operator else RestartReason.FAILURE
    target.counters.restarts[reason] += 1
    if restart.retry and spends_budget(restart.retry, target.history):
        target.history = spend_restart(target.history, target.policy.recovery.budget, now)


def hooks_before(target: Target) -> tuple[str, ...]:
    """The hooks that must run before the next launch."""
    cause = target.outage[-1].cause if target.outage else None
    return target.policy.hooks_for(HookEvent.BEFORE_RELAUNCH, cause)


def use_launch(target: Target, launch: Launch, now: float) -> Actions:
    """Make this the user's launch, and drop the history that no longer fits it or the policy."""
    target.launch = launch
    before = with_secrets_restored(target.history, target.command, target.policy)
    target.history = adopt(before, launch_id(target.command), target.policy, now)
    if dropped := [a.remedy for a in before.remedies if a not in target.history.remedies]:
        same_launch = before.launch_id == target.history.launch_id
        why = "the policy no longer permits them" if same_launch else "the launch has changed"
        yield Announce("remedies-forgotten", why, details={"remedies": dropped})


def reload(target: Target, event: Reloaded, now: float) -> Actions:
    """The policy holds from now on. A changed launch waits until the server has ended."""
    target.policy, target.has_url = event.policy, event.has_url
    if instance := target.latest:
        server, known = instance.server, (None, *event.policy.signatures)
        server.policy = event.policy
        server.use_flags(server.command or target.command)
        for engine in server.engines.values():
            engine.errors = [error for error in engine.errors if error.signature in known]
        instance.coming_hang = None  # its cause may be gone; the next tick looks again
    if event.launch:
        target.next_launch = None if event.launch == target.launch else event.launch
    if target.next_launch:
        yield Announce("reload", "the changed command applies from the next restart")
    if target.generation:
        yield from use_launch(target, target.launch, now)


def config_changed(target: Target, config: Mapping[str, object], now: float) -> Actions:
    """vLLM's --config file has been edited, which makes the next launch a new one."""
    if target.next_launch:
        target.next_launch = replace(target.next_launch, config=config)
    else:
        yield from use_launch(target, replace(target.launch, config=config), now)


def note_changed_launch(target: Target, launch: Launch, now: float) -> Actions:
    """A container that the kubelet has restarted may have other variables, such as a new key."""
    if (launch.argv, launch.env) != (target.launch.argv, target.launch.env):
        yield from use_launch(target, launch, now)


def needs_a_group(target: Target, launch: Launch) -> bool:
    nodes = topology_of(Command(launch, target.policy.command_line)).nodes
    return nodes > target.nodes and not target.observing


def adopt_discovered(
    target: Target, event: Discovered, now: float
) -> Generator[Action, None, Command | None]:
    """Take the discovered launch as the user's. Returns the command that runs, if one does."""
    yield from use_launch(target, event.launch, now)
    if event.is_new and not target.observing:
        yield from close_incident(target, Outcome.INTERRUPTED, now)
        if names := list(target.history.remedy_names):
            reason = "the container has been replaced"
            yield Announce("remedies-forgotten", reason, details={"remedies": names})
        target.history = reset_history(target.history)
    if not event.running:
        return None
    running = Command(event.running, target.policy.command_line, target.command.version)
    target.history = as_running(target.history, running)
    return running
