"""Prints docs/causes.md from the default policy: `make docs`."""

import textwrap

from vllm_supervisor.model.launch import Change
from vllm_supervisor.policy.failures import Restart
from vllm_supervisor.policy.loading import load_policy
from vllm_supervisor.vllm.secrets import change_words

INTRODUCTION = """\
# Causes and remedies

<!-- Made from policies/ by `make docs`. Do not edit. -->

Use this page to look up a cause that `status`, an incident or an alert has named. It lists every
cause in the default policy, how the supervisor recognises it, and what it tries.

A signature is a pattern for a fatal message. The patterns are in
[policies/parts/signatures/](../policies/parts/signatures), and the time limits of the hang rules
are in [default.yaml](../policies/default.yaml). Where no signature fits, the rules in
[exceptions.yaml](../policies/parts/exceptions.yaml) go by an exception's type and where it was
raised. A ladder is the list of remedies for a cause,
[tried in order](concepts.md#restart-or-fall-back). If a cause gets a plain restart only when "this
launch has served", it counts as [a fault in the launch itself](concepts.md#giving-up)."""
OUTSIDE = "every 20 s for as long as it lasts, as the cause is outside the launch"
RESTARTS = {
    Restart.FIRST: "tried first",
    Restart.ONCE: "tried once",
    Restart.WHILE_SERVING: "tried first, but only for a server that was serving",
    Restart.LAST: "only when no remedy is left",
    Restart.IF_IT_SERVED: "only when no remedy is left and this launch has served",
    Restart.NEVER: "never",
}


def page():
    policy = load_policy()
    index = [f"| [`{name}`](#{name}) | {cause.summary} |" for name, cause in policy.causes.items()]
    remedies = [
        f"| `{name}` | {r.summary} | {changes(r, policy)} | {limits(r)} |"
        for name, r in policy.remedies.items()
    ]
    parts = [
        INTRODUCTION,
        "\n".join(["| Cause | Meaning |", "|---|---|", *index]),
        "## Causes",
        *(section(name, policy) for name in policy.causes),
        "## Remedies",
        "\n".join(["| Remedy | Meaning | Change | Limits |", "|---|---|---|---|", *remedies]),
    ]
    return "\n\n".join(parts) + "\n"


def section(name, policy):
    cause = policy.causes[name]
    signatures = {key: entry for key, entry in policy.signatures.items() if entry.cause == name}
    raised = {key: entry for key, entry in policy.exceptions.items() if entry.cause == name}
    unsplit = [key for key, other in policy.causes.items() if other.with_one_rank == name]
    rules = [key for key, rule in policy.hangs.items() if (rule.cause or key) == name]
    after_kill = [key for key, other in policy.causes.items() if other.after_oom_kill == name]
    waiting = [key for key, other in policy.causes.items() if other.while_waiting == name]
    with_work = [key for key, other in policy.causes.items() if other.with_requests == name]
    facts = {
        "Hang rules": ids(rules),
        "Signatures": ids(signatures),
        "Exceptions": ids(raised),
        "Signals": ids(cause.signals),
        "With one rank, in place of": ids(unsplit),
        "After an OOM kill, in place of": ids(after_kill),
        "During a wait for something outside, in place of": ids(waiting),
        "If a probe shows waiting requests, in place of": ids(with_work),
        "Plain restart": OUTSIDE if cause.outside else RESTARTS[cause.restart],
        "Ladder": ids(cause.ladder),
        **{f"Ladder while {stage}": ids(rungs) for stage, rungs in cause.ladder_while.items()},
        "Advice": advice(cause),
        "Last resort": ids(policy.recovery.last_resort) if cause.last_resort else "",
        **{f"For `{key}`": overrides(entry) for key, entry in (signatures | raised).items()},
    }
    items = [item(f"**{label}:** {text}") for label, text in facts.items() if text]
    return "\n".join([f"### {name}", "", cause.summary, "", *items])


def advice(entry):
    conditional = [f"With `{flag}`: {text}" for flag, text in entry.advice_with.items()]
    return " ".join(filter(None, [entry.advice, *conditional]))


def overrides(signature):
    restart = signature.restart and f"Plain restart: {RESTARTS[signature.restart]}."
    restart = f"Plain restart: {OUTSIDE}." if signature.outside else restart
    ladder = signature.ladder is not None and f"Ladder: {ids(signature.ladder) or 'none'}."
    return " ".join(filter(None, [restart, ladder, advice(signature)]))


def changes(remedy, policy):
    fixed = change_words(
        Change(remedy.flags, env=remedy.env, container=remedy.container.settings), policy
    )
    removed = ids((*remedy.remove_flags, *remedy.remove_env))
    computed = [f"`{setting}`: {way(formula)}" for setting, formula in remedy.compute.items()]
    added = [addition(since, each, policy) for since, each in remedy.also_since.items()]
    return "; ".join(
        filter(None, [fixed and f"`{fixed}`", removed and f"remove {removed}", *computed, *added])
    )


def addition(since, added, policy):
    words = f"`{change_words(Change(added.flags, env=added.env), policy)}`"
    removed = f", without {ids(added.remove_env)}" if added.remove_env else ""
    return f"from vLLM {'.'.join(map(str, since))} also {words}{removed}"


def way(formula):
    steps = ", ".join(f"{step:g}" for step in formula.step_down)
    words = [
        formula.captured and "from the message",
        formula.multiply != 1 and f"times {formula.multiply:g}",
        formula.add and f"{formula.add:+g}",
        steps and f"the next lower of {steps}" + (" that divides" if formula.must_divide else ""),
        *(f"`{old}` becomes `{new}`" for old, new in formula.replace.items()),
        formula.min and f"at least {formula.min:g}",
        formula.max and f"at most {formula.max:g}",
        formula.max_share and "at most what the message says is free",
    ]
    return ", ".join(filter(None, words))


def limits(remedy):
    words = [
        remedy.needs_allow and "**needs `allow`**",
        remedy.tries > 1 and f"{remedy.tries} tries",
        remedy.since and f"from vLLM {'.'.join(map(str, remedy.since))}",
        remedy.before and f"before {'.'.join(map(str, remedy.before))}",
        remedy.min_ranks > 1 and f"{remedy.min_ranks} or more ranks",
        remedy.only_models and "some models",
        remedy.unless_flags and f"depends on {ids(remedy.unless_flags)}",
    ]
    return ", ".join(filter(None, words))


def ids(names):
    return ", ".join(f"`{name}`" for name in names)


def item(text):
    return textwrap.fill(
        text,
        100,
        initial_indent="- ",
        subsequent_indent="  ",
        break_on_hyphens=False,
        break_long_words=False,
    )


if __name__ == "__main__":
    print(page(), end="")
