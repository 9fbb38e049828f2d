"""Make a stored history whole again.

A stored history lacks its secrets, and may have an earlier release's launch id. That id is a digest
of the launch as it was masked then. So the patterns and functions that compute it must not change,
even where they resemble those in `vllm/secrets.py`.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from vllm_supervisor.model.digest import digest
from vllm_supervisor.model.history import History
from vllm_supervisor.model.launch import MASK, Change
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.policy.values import Pattern
from vllm_supervisor.recover.ladder import change_of, with_remedies
from vllm_supervisor.vllm.command import Command, json_or_text
from vllm_supervisor.vllm.secrets import launch_id, patterns_of, settings_of
from vllm_supervisor.vllm.settings import api_key_of

_SECRET_NAMES = Pattern(
    r"(?i:(^|[-_.])(api[-_]?keys?|token|secret|passw(or)?d|credentials?|authorization"
    r"|sig(nature)?|access_key_id)|[a-z][-_]key|_headers)$|[a-z](Token|Key|Secret|Password)$"
)
_BY_SHAPE = r"\bhf_[A-Za-z0-9]{20,}|(?<=[Bb]earer )[\w.~+/=-]+|(?<=://)[^/\s@]{1,512}(?=@)"
_NAME = re.compile(r"""(?<![\w.-])([\w.-]{1,80})\\?["']?(?:[=:] ?| (?=\S))""")
_VALUE = re.compile(r"""\[[^\]]*\]?|"[^"]*"?|'[^']*'?|[^\s,;&)}]+""")
_WORDS = re.compile(r"[\w*][^\s,;&)}]*(?: \w[^\s,;&)}]*)*")
_NO_VALUE = {"None", "null", "True", "False", "true", "false"}


def with_secrets_restored(history: History, command: Command, policy: Policy) -> History:
    """Return a stored history with the present launch id and with its remedies' secrets.

    `command` is the user's own. A secret that the policy no longer has stays masked.
    """
    present = launch_id(command)
    if history.launch_id != present:
        # An earlier release masked by its built-in names, or by those of the user's policy.
        same = {_earlier_id(command, n) for n in (_SECRET_NAMES, command.grammar.secret_names)}
        served = (
            replace(s, launch_id=present) if s.launch_id in same else s for s in history.served
        )
        history = replace(history, served=tuple(served))
        if history.launch_id in same:
            history = replace(history, launch_id=present)
    remedies, start = [], command
    for applied in history.remedies:
        change = _unmasked(applied.remedy, applied.change, start, policy)
        remedies.append(replace(applied, change=change))
        start = with_remedies(start, remedies[-1:])
    cases = []
    for case in history.cases:
        computed = {name: _unmasked(name, c, command, policy) for name, c in case.computed.items()}
        whole = {name: change for name, change in computed.items() if not change.lacks_a_secret}
        if paid := case.repayment:
            restored = (
                replace(a, change=_unmasked(a.remedy, a.change, command, policy))
                for a in paid.remedies
            )
            paid = replace(paid, remedies=tuple(restored))
        cases.append(replace(case, computed=whole, repayment=paid))
    return replace(history, remedies=tuple(remedies), cases=tuple(cases))


def _unmasked(name: str, change: Change, command: Command, policy: Policy) -> Change:
    """Unmask a change's secrets, from the policy or a user's setting that a formula edits."""
    if not change.lacks_a_secret or not (remedy := policy.remedies.get(name)):
        return change
    source = change_of(remedy, command, {}) or remedy.fixed_change
    return replace(
        change,
        flags={k: source.flags.get(k, v) if v == MASK else v for k, v in change.flags.items()},
        env={k: source.env.get(k, v) if v == MASK else v for k, v in change.env.items()},
    )


def _earlier_id(command: Command, names: Pattern) -> str:
    found = (v for each in (command, command.passed_on) if each for v in _secrets_of(each, names))
    values = {value for value in found if value and value not in _NO_VALUE}
    known = re.compile("|".join([*patterns_of(values), _BY_SHAPE]))
    words = (*command.launch.argv, *settings_of(command, names))
    return digest([_masked_by_name(known.sub(MASK, word), names) for word in words])


def _masked_by_name(text: str, names: Pattern) -> str:
    for name in reversed(list(_NAME.finditer(text))):
        in_prose = name[0] == f"{name[1]} " and not name[1].startswith("--")
        if in_prose or text.startswith("--", name.end()) or not names.matches(name[1]):
            continue
        several = name[0].replace("_", "-") == "--api-key "
        value = (several and _WORDS.match(text, name.end())) or _VALUE.match(text, name.end())
        if value and value[0] not in _NO_VALUE:
            text = text[: value.start()] + MASK + text[value.end() :]
    return text


def _secrets_of(command: Command, names: Pattern) -> Iterator[str | None]:
    yield api_key_of(command)
    for option in (*command.uses("--api-key"), *command.uses("--hf-token")):
        yield from option.values
    pending: list[tuple[str, object]] = list(command.env.items())
    pending += ((".".join((o.name, *o.key)), value) for o in command.options for value in o.values)
    while pending:
        name, value = pending.pop()
        if isinstance(value, str) and value.startswith(("{", "[")):
            value = json_or_text(value)
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += ((name, each) for each in value)
        elif isinstance(value, str) and len(value) >= 6 and names.matches(name):
            yield value
