"""Run a recording through a policy, and see what it decides."""

import math
from dataclasses import replace

from vllm_supervisor.control.launches import note_earlier_service
from vllm_supervisor.control.machine import step
from vllm_supervisor.control.target import Target
from vllm_supervisor.model.actions import SaveIncident
from vllm_supervisor.model.incident import CanarySent, Checkpoint, Recording, Replayed, Unkept
from vllm_supervisor.model.observations import Observation, Tick
from vllm_supervisor.model.states import State
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.recover.history import adopt
from vllm_supervisor.recover.stored import with_secrets_restored
from vllm_supervisor.vllm.secrets import launch_id


def replay(recording: Recording, policy: Policy) -> Replayed:
    """Replay up to the first verdict. What would have followed another action is unknown."""
    set_up = recording.set_up
    # The probes were sent when they were. Other timing would wait for answers that never come.
    timing = {k: v for k, v in set_up.probes.items() if k in type(policy.probes).model_fields}
    timing.setdefault("check_every", math.inf)  # 0.1.0 sent no canaries under traffic
    probes = policy.probes.model_copy(update=timing)
    policy = policy.model_copy(update={"probes": probes, "maintenance": None})
    target = Target(
        set_up.target, policy, set_up.launch, has_url=set_up.has_url, stays_alive=set_up.stays_alive
    )
    target.nodes, target.sends_canaries = set_up.nodes, not set_up.has_canaries
    whole, suspect_at, incident = True, None, None
    for at, entry in recording.entries:
        if isinstance(entry, Checkpoint):
            _resume(target, entry, at)
            whole = whole and entry.calm
        elif isinstance(entry, Unkept):
            if target.server:
                target.server.line_count += entry.count
        elif isinstance(entry, CanarySent):
            if target.server and (engine := target.server.engines.get(entry.engine)):
                engine.canary_sent(at, entry.wait_began_at)
        else:
            actions = step(target, Observation(at, target.generation, entry))
            if incident := next((a.incident for a in actions if isinstance(a, SaveIncident)), None):
                break
            suspect_at = target.published.since if target.published.state is State.SUSPECT else None
    return Replayed(incident, suspect_at, target.published.state, target.published.reason, whole)


def _resume(target: Target, checkpoint: Checkpoint, at: float) -> None:
    # Without its secrets the launch may have another digest.
    then, now = checkpoint.history.launch_id, launch_id(target.command)
    served = tuple(
        replace(each, launch_id=now) if each.launch_id == then else each
        for each in checkpoint.history.served
    )
    history = replace(checkpoint.history, launch_id=now, served=served)
    target.history = adopt(
        with_secrets_restored(history, target.command, target.policy), now, target.policy, at
    )
    if (server := target.server) is None:
        history = target.history
        step(target, Observation(at, target.generation, Tick()))  # launches it
        # A server that was adopted has kept the remedies that a launch would go without.
        target.history = replace(target.history, remedies=history.remedies, cases=history.cases)
        if target.instance:
            target.instance.has_served = checkpoint.was_ready
            note_earlier_service(target.instance, history.first_token_at)
        return
    target.ticked_at = None
    server.line_count, server.paused = checkpoint.line_count, checkpoint.held
    server.known.baseline = target.history.baseline
    server.traffic.weight_updates = checkpoint.weight_updates
    for engine in server.engines.values():
        engine.canary_sent_at = None
        engine.step_times.token_seconds = checkpoint.token_seconds.get(engine.index, math.inf)
    server.restart_clocks(at)
    if target.instance:
        target.instance.probes_due_by.clear()
