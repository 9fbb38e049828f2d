"""The status that needs no authentication quotes nothing, and still says what is wrong."""

import json
from dataclasses import asdict, fields, replace

import pytest

from tests.timeline import ENGINE, WORKER, Attached, World, stack
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.states import State
from vllm_supervisor.model.status import NodeStatus, TargetStatus
from vllm_supervisor.report.http import public_status

SCHEMA = 'ValueError: cannot compile {"title": "CONFIDENTIAL"}'


def public(world):
    return public_status(world.status, world.target)


def raises(world):
    world.server.say(f"WorkerProc hit an exception. {SCHEMA}", WORKER + 1, "ERROR")
    world.server.say(SCHEMA, WORKER + 1, "ERROR")
    world.server.stall()


def crashes(world):
    world.server.say(SCHEMA, ENGINE, "ERROR")
    world.server.exit(1)


def crashes_in_a_hold(world):
    world.feed(seen.HoldRequested(20))
    crashes(world)


FAULTS = {
    "a rank raises": raises,
    "the engine crashes": crashes,
    "it crashes in a hold": crashes_in_a_hold,
    "a template's function hangs": lambda w: w.server.hang(1, stack("<template>:CONFIDENTIAL")),
    "a probe's problem": lambda w: w.feed(seen.Scraped(seen.Reach.REFUSED, problem=SCHEMA)),
    "the version": lambda w: w.feed(seen.Scraped(seen.Reach.ANSWERED, {}, None, "0.32.0+CONFIDENTIAL")),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("mode", [{}, {"observing": True}, {"rules": "recovery: {budget: {restarts: 0}}"}])  # fmt: skip
def test_no_text_from_the_server_is_shown_at_any_time(fault, mode):
    world, full, shown = World(stays_alive=True, **mode).serving(), "", ""
    FAULTS[fault](world)
    for _ in range(200):
        full += json.dumps(asdict(world.status))
        shown += json.dumps(asdict(public(world)))
        world.run(0.5)
    assert ("CONFIDENTIAL" in full, "CONFIDENTIAL" in shown) == (True, False)


def test_all_but_the_texts_is_as_in_the_full_status():
    """A new field fails here until it has been decided what anybody may see of it."""
    world = World().serving()
    rewritten = {"reason", "outage", "warnings", "advice", "vllm_version", "ranks", "probes"}
    same = {f.name: object() for f in fields(TargetStatus) if f.name not in rewritten}
    same |= {"state": State.SERVING, "nodes": (NodeStatus(1, True),)}
    shown = public_status(replace(world.status, **same), world.target)
    assert {name: getattr(shown, name) for name in same} == same


def test_it_names_the_rank_and_then_the_cause():
    world = World().serving()
    assert (public(world).reason, public(world).vllm_version) == ("it answers", "0.32.0")
    world.server.freeze(WORKER + 1)
    world.until(lambda: world.status.state == "suspect")
    assert public(world).reason == "it may be hung; rank 1: stopped"
    world.verdict()
    named = "silent-rank: A rank stopped taking part, and the others wait for it"
    assert (public(world).reason, public(world).outage.reason) == (named, named)


def test_of_the_advice_it_gives_the_policy_s():
    world = World(rules="recovery: {budget: {restarts: 0}}", stays_alive=True).serving()
    world.server.exit(-9)
    status = replace(world.status, advice=(SCHEMA, *world.status.advice))
    assert public_status(status, world.target).advice == (
        "Look for the OOM killer in the kernel log.",
    )


def test_it_says_what_keeps_the_supervisor_from_acting():
    world = Attached().serving()
    world.feed(seen.Suspended("the container is paused"))
    world.feed(seen.Blocked(seen.Blocker.RUNTIME, "cannot reach the Docker Engine"))
    assert public(world).reason == "the container is paused; cannot reach the Docker Engine"
