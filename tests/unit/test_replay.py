"""A recording, through its stored form, judged again."""

import gzip
from pathlib import Path

import pytest

from tests.timeline import API, ENGINE, SHM_WARNING, WORKER, World, policy
from vllm_supervisor.control import recorder
from vllm_supervisor.model.observations import Printed, Reach
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.offline.replay import replay
from vllm_supervisor.store.recordings import decode, encode

FORMAT_1 = Path(__file__).with_name("recording-format-1.jsonl")
OOM = "torch.OutOfMemoryError: CUDA out of memory."
ACCESS = 'INFO:     192.0.2.1:1 - "POST /v1/completions HTTP/1.1" 200'
FAULTS = {
    "frozen rank": lambda server: server.freeze(WORKER + 1),
    "spinning rank": lambda server: server.hang(1),
    "silent API server": lambda server: setattr(server, "reach", Reach.SILENT),
    "error and stall": lambda server: (server.say(OOM, WORKER, "ERROR"), server.stall()),
    "warnings": lambda server: (server.stall(), server.every(20, lambda: server.say(SHM_WARNING))),
    "exit": lambda server: (server.say("KeyError: 1", ENGINE, "ERROR"), server.exit(0)),
}


def stored(world):
    saved = world.recordings[-1]
    return decode(encode(saved.recording, saved.scrub))


def suffer(world, fault, after=30):
    count = len(world.incidents)
    world.serving().server.every(1, lambda: world.feed(Printed((ACCESS,))))
    FAULTS[fault](world.run(after).server)
    world.until(lambda: len(world.incidents) > count)
    return world.recordings[-1].incident  # as at the verdict


@pytest.mark.parametrize("fault", FAULTS)
def test_the_same_policy_gives_the_same_incident(fault):
    world = World("-tp 2 --api-key hush-hush")
    for _ in range(2):  # a restart, then what the history makes of a repeat
        incident = suffer(world, fault)
        assert replay(stored(world), policy()).incident == incident


@pytest.mark.parametrize("requests", [0, 3])
def test_a_long_life_is_cut_and_replays_the_same(requests):
    world = World()
    suffer(world, "frozen rank")
    suffer(world, "frozen rank")
    world.serving().server.engines[0].requests = requests
    incident = suffer(world, "error and stall", after=1500)  # the remedy is proven meanwhile
    recording = stored(world)
    assert len([at for at, _ in recording.entries if 200 < at - recording.entries[0][0] < 700]) == 0
    replayed = replay(recording, policy())
    assert (replayed.incident, replayed.whole) == (incident, True)


def test_other_policies_decide_sooner_later_or_otherwise():
    world = World()
    suffer(world, "spinning rank")
    incident, recording = suffer(world, "spinning rank"), stored(world)
    hasty = policy("hangs: {silent-rank: {when: {rank_apart_for: 7s, unexplained_for: 7s}}}")
    assert replay(recording, hasty).incident.at == pytest.approx(incident.at - 5, abs=1)
    assert replay(recording, policy("patient")).incident is None
    assert (incident.action, replay(recording, policy("no-fallback")).incident.action) == (
        "fallback",
        "restart",
    )


def test_a_new_signature_renames_an_old_incident():
    world = World()
    assert suffer(world, "exit").cause == "unknown"
    ours = policy("signatures: {ours: {match: 'KeyError: 1', cause: gpu-oom}}")
    assert replay(stored(world), ours).incident.cause == "gpu-oom"


def test_other_probe_timing_invents_no_stall():
    world = World()
    incident = suffer(world, "exit", after=100)
    eager = policy(
        "probes: {canary_after: 0.5s}\nhangs: {engine-stall: {when: {unexplained_for: 3s}}}"
    )
    assert replay(stored(world), eager).incident.at == incident.at


def test_a_flood_stays_within_the_bound_and_the_replay_says_what_it_lacks(monkeypatch):
    monkeypatch.setattr(recorder, "BUDGET", 200_000)
    world = World().serving()
    world.server.stall()
    world.server.every(1, lambda: world.server.say(f"{world.now} " * 1000))
    world.verdict()
    assert len(gzip.decompress(encode(world.recordings[0].recording, str))) < 200_000
    assert not replay(stored(world), policy()).whole


def test_secrets_are_not_stored():
    world = World("--api-key hush-hush", env={"VLLM_API_KEY": "very-quiet", "AWS": "not-ours"})
    world.serving().server.add(999, API, "helper --api-key hush-hush")
    world.server.say("the key is very-quiet")
    suffer(world, "exit")
    text = gzip.decompress(encode(stored(world), str)).decode()
    assert "the key is ***" in text
    assert not [secret for secret in ("hush-hush", "very-quiet", "not-ours") if secret in text]


def test_format_1_replays_whole():
    incident = replay(decode(gzip.compress(FORMAT_1.read_bytes())), policy()).incident
    assert (incident.cause, incident.ranks) == ("gpu-oom", (0,))


@pytest.mark.parametrize(
    ("data", "problem"),
    [(b"junk", "damaged"), (gzip.compress(b'{"format": 3}'), "upgrade"), (gzip.compress(b'{"format": 1}\n[1, "Tick"]'), "damaged")],
    ids=["no gzip", "a later format", "no set-up"],
)  # fmt: skip
def test_an_unreadable_recording_says_why(data, problem):
    with pytest.raises(UsageError, match=problem):
        decode(data)
