"""The kernel counts OOM kills for a whole control group, in which others may live too."""

import pytest

from tests.timeline import API, ENGINE, WORKER, World
from vllm_supervisor.model.observations import Exited, Printed, ProcessesSampled

FATAL = "EngineCore encountered a fatal error."
RAISED = "WorkerProc hit an exception."
KEY_ERROR = "KeyError: 'layers.0'"


def sample(world, kills, without=()):
    for pid in without:
        del world.server.processes[pid]
    world.feed(ProcessesSampled(tuple(world.server.processes.values()), oom_kills=kills))


def watched():
    world = World().serving()
    sample(world, 7)
    return world


def errors(world, pid, *lines):
    for line in lines:
        world.server.say(line, pid, "ERROR")


CRASHES = {
    "a logged exception": (lambda w: errors(w, ENGINE, KEY_ERROR), 1),
    "an uncaught exception": (lambda w: w.feed(Printed((KEY_ERROR,))), 1),
    "the engine's exception": (lambda w: errors(w, ENGINE, FATAL, KEY_ERROR), 0),
    "an engine that is then gone": (lambda w: (errors(w, ENGINE, FATAL, KEY_ERROR), sample(w, None, [ENGINE, WORKER])), 0),
    "an engine that then ends its workers": (lambda w: (errors(w, ENGINE, FATAL, KEY_ERROR), sample(w, None, [WORKER])), 0),
    "a worker's exception": (lambda w: errors(w, WORKER, RAISED, KEY_ERROR), 0),
    "a server that then kills itself": (lambda w: errors(w, ENGINE, FATAL, KEY_ERROR), -9),
    "a segmentation fault": (lambda w: None, -11),
    "the same behind a shell": (lambda w: None, 139),
    "somebody's SIGTERM": (lambda w: None, -15),
    "a missing compiler": (lambda w: errors(w, WORKER, "RuntimeError: Could not find nvcc"), 1),
}  # fmt: skip


@pytest.mark.parametrize("crash", CRASHES)
def test_a_kill_elsewhere_does_not_rename_a_crash(crash):
    def incident(kills):
        world, (happen, code) = watched(), CRASHES[crash]
        sample(world, kills)
        happen(world.run(5))
        world.feed(Exited(code, kills))
        return world.incidents[0].cause, world.incidents[0].reason

    assert incident(8) == incident(7)


KILLS = {
    "the top process": (lambda w: None, -9),
    "the same behind a shell": (lambda w: None, 137),
    "after an exception that did no harm": (lambda w: errors(w, ENGINE, KEY_ERROR), -9),
    "the engine": (lambda w: sample(w, 8, [ENGINE]), 0),
    "a worker that is missed": (lambda w: errors(w, ENGINE, "Worker proc VllmWorker-1 died unexpectedly", FATAL, "RuntimeError: cancelled"), 0),
    "a worker whose peer raises": (lambda w: (errors(w, WORKER, RAISED, "EOFError: x"), sample(w, 8, [WORKER + 1])), 0),
    "an engine that never came up": (lambda w: errors(w, API, "RuntimeError: Engine core initialization failed."), 1),
}  # fmt: skip


@pytest.mark.parametrize("victim", KILLS)
def test_a_kill_of_one_of_ours_is_still_named(victim):
    world, (happen, code) = watched(), KILLS[victim]
    happen(world)
    world.feed(Exited(code, 8))
    assert world.incidents[0].cause == "host-oom"


def test_a_build_that_only_says_that_it_stopped_was_killed():
    world = watched()
    errors(world, WORKER, "ninja: build stopped: subcommand failed.")
    world.feed(Exited(1, 8))
    assert world.incidents[0].cause == "jit-build-killed"
