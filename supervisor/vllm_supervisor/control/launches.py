"""What is launched: the user's command as it changes, its history, and each new instance of it."""

import shlex
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field, replace

from vllm_supervisor.control.incidents import close_incident, note_changed_relaunch
from vllm_supervisor.control.phases import Instance, Pending, Restart
from vllm_supervisor.control.recorder import Recorder
from vllm_supervisor.control.target import Actions, Target
from vllm_supervisor.detect.answers import KnownAnswers
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.actions import Action, Announce
from vllm_supervisor.model.history import History
from vllm_supervisor.model.incident import Checkpoint, Outcome
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.observations import Discovered
from vllm_supervisor.model.states import HookEvent, State
from vllm_supervisor.model.status import RestartReason
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.recover.decide import spend_restart, spends_budget
from vllm_supervisor.recover.history import (
    adopt,
    as_running,
    reset_history,
    start_afresh,
)
from vllm_supervisor.recover.loans import repay, repay_all
from vllm_supervisor.recover.stored import with_secrets_restored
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
    if not found:
        yield from _repay_loans(target, now)
    is_older = found is not None and isinstance(target.phase, Pending)  # than this supervisor
    launched_at = target.history.launched_at if is_older else None
    # A container may have been restarted since our history was written.
    is_same = is_older and not target.launch.container
    first_token_at = target.history.first_token_at if is_same else None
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
        own_topology=topology_of(target.command),
    )
    server.use_flags(command)
    server.known = _known_answers(target)
    target.history = replace(
        target.history, gave_up=None, launched_at=launched_at or now, first_token_at=first_token_at
    )

    launch, remedies = command.launch, list(target.history.remedy_names)
    added = [f"{k}={v}" for k, v in launch.env.items() if target.launch.env.get(k) != v]
    shown = redact(shlex.join(redact.words([*added, *launch.argv])))
    plain = "as given" if launch == target.launch else "with remedies that go at its next restart"
    reason = f"with {', '.join(remedies)}" if remedies else plain
    details = {"command": shown, "remedies": remedies}
    yield Announce("attach" if found else "launch", reason, details=details)
    began = "the server was found running" if found else "the server has been launched"
    was_ready, target.was_ready = is_older and target.was_ready, False
    recorder = Recorder(now, Checkpoint(target.history, was_ready=was_ready))
    instance = Instance(launch, server, recorder, follows, (State.STARTING, began))
    instance.has_served = was_ready
    note_earlier_service(instance, first_token_at)
    return instance


def note_earlier_service(instance: Instance, first_token_at: float | None) -> None:
    """An adopted server that has served gets the deadlines and the drain of one that serves."""
    instance.was_serving = first_token_at is not None
    for engine in instance.server.engines.values():
        engine.first_token_at = first_token_at


def note_discovery(instance: Instance, event: Discovered, cured: History | None) -> None:
    instance.is_outdated, instance.cured_history = event.is_outdated and not event.is_kept, cured
    server = instance.server
    if event.exactly and server.command:  # it may have secrets that we no longer have
        server.script = Command(event.exactly, server.policy.command_line)
        server.redact = Redactor(server.command, server.policy, server.script)


def _repay_loans(target: Target, now: float) -> Actions:
    before, target.history = target.history, repay(target.history, target.policy, now)
    if names := [name for name in before.remedy_names if name not in target.history.remedy_names]:
        reason = f"this launch goes without {' and '.join(names)}; a relapse brings that back"
        yield Announce("remedies-repaid", reason, details={"remedies": names})
        yield from note_changed_relaunch(target)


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
    reason = RestartReason.OPERATOR if restart.is_requested else RestartReason.FAILURE
    reason = RestartReason.MAINTENANCE if restart.is_maintenance else reason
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
    if dropped := [name for name in before.remedy_names if name not in target.history.remedy_names]:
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
) -> Generator[Action, None, tuple[Command | None, History | None]]:
    """Take the discovered launch as the user's. Returns the command that runs, if one does.

    A container that the user has made again lacks its remedies. Then the history that has them is
    returned too, in case it is not too late to put them back.
    """
    if event.is_outdated:  # the history is that of the earlier launch, until it is replaced
        target.next_launch = target.launch
        when = "applies from the next restart" if event.is_kept else "replaces it after a drain"
        yield Announce("reload", f"a server is running, and the changed command {when}")
    yield from use_launch(target, event.launch, now)
    cured = None
    if event.is_new and not target.observing:
        yield from close_incident(target, Outcome.INTERRUPTED, now)
        target.history = replace(start_afresh(target.history), launched_at=None)
        if event.definition != target.history.definition:  # any edit may be the user's own cure
            if names := list(target.history.remedy_names):
                reason = "the container's definition has changed"
                yield Announce("remedies-forgotten", reason, details={"remedies": names})
            target.history = reset_history(target.history)
        elif event.running and target.history.remedies:
            is_due = not repay(target.history, target.policy, now).remedies
            cured = None if is_due else target.history
            names = list(target.history.remedy_names)
            target.history = repay_all(target.history, target.policy, now)
            reason = "the container has been made again, without them"
            yield Announce("remedies-repaid", reason, details={"remedies": names})
    if not event.running:
        return None, None
    target.history = replace(target.history, definition=event.definition)
    running = Command(event.running, target.policy.command_line, target.command.version)
    target.history = as_running(target.history, running)
    return running, cured
