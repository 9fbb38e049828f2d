"""A stored history, made whole again: it holds no secrets, and may be an earlier release's."""

from dataclasses import replace

from vllm_supervisor.model.history import History
from vllm_supervisor.model.launch import MASK, Change
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.recover.formulas import change_of
from vllm_supervisor.recover.ladder import with_remedies
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.earlier_ids import earlier_ids
from vllm_supervisor.vllm.secrets import launch_id


def recalled(history: History, command: Command, policy: Policy) -> History:
    """`command` is the user's own. A secret that the policy no longer has stays masked."""
    present = launch_id(command)
    if history.launch_id != present:
        same = earlier_ids(command)
        served = (
            replace(s, launch_id=present) if s.launch_id in same else s for s in history.served
        )
        history = replace(history, served=tuple(served))
        if history.launch_id in same:
            history = replace(history, launch_id=present)
    remedies, start = [], command
    for applied in history.remedies:
        remedies.append(
            replace(applied, change=_filled(applied.remedy, applied.change, start, policy))
        )
        start = with_remedies(start, remedies[-1:])
    cases = []
    for case in history.cases:
        computed = {name: _filled(name, c, command, policy) for name, c in case.computed.items()}
        whole = {name: change for name, change in computed.items() if not change.lacks_a_secret}
        cases.append(replace(case, computed=whole))
    return replace(history, remedies=tuple(remedies), cases=tuple(cases))


def _filled(name: str, change: Change, command: Command, policy: Policy) -> Change:
    """A secret is either in the policy, or in a setting of the user's that a formula has edited."""
    if not change.lacks_a_secret or not (remedy := policy.remedies.get(name)):
        return change
    source = change_of(remedy, command, {}) or remedy.fixed_change
    return replace(
        change,
        flags={k: source.flags.get(k, v) if v == MASK else v for k, v in change.flags.items()},
        env={k: source.env.get(k, v) if v == MASK else v for k, v in change.env.items()},
    )
