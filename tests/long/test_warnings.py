"""Slowness, stuck requests and a missing canary, and how seldom an idle server is asked."""

import math
from dataclasses import replace
from random import Random

import pytest

from tests.answering import AnsweringWorld as World
from tests.timeline import ENGINE, policy
from vllm_supervisor.detect.pace import Pace
from vllm_supervisor.model.observations import EngineMetrics, Printed, Reach
from vllm_supervisor.report.http import public_status


def serving(clients=0, flags="", seconds=60, **settings):
    world = World(flags, on_launch=lambda server: vars(server).update(settings)).serving()
    world.server.clients(clients)
    return world.run(seconds)


def stayed_ready(world):
    return not world.incidents and world.states.count("serving") == 1 and world.status.ready


@pytest.mark.parametrize(("clients", "past"), [(0, 60), (8, 60), (8, 1)])
def test_steps_that_take_two_seconds_longer_are_a_warning_until_they_recover(clients, past):
    world = serving(clients, seconds=past)
    world.server.step_seconds += 2
    assert world.until(lambda: world.warnings) <= 180
    (warning,) = world.run(200).status.warnings
    assert (warning.id, "a step takes" in warning.summary) == ("slow", True)
    assert "a step takes" not in public_status(world.status, world.target).warnings[0].summary
    world.server.step_seconds -= 2
    world.until(lambda: not world.warnings, 90)
    assert [len(world.events(name)) for name in ("warning", "warning-cleared")] == [1, 1]
    assert stayed_ready(world)


def test_steps_that_grow_with_the_load_are_not_slow():
    world, random = serving(per_request=0.004), Random(1)
    for _ in range(12):
        world.server.clients(random.choice([0, 1, 8, 256]))  # the last takes a second a step
        world.run(random.choice([5, 30, 150]))
    assert world.was_left_alone()


def test_long_prompts_that_came_one_at_a_time_do_not_make_a_mix_of_them_look_slow():
    def after(metrics, **growth):
        return replace(metrics, **{k: getattr(metrics, k) + v for k, v in growth.items()})

    pace, metrics = Pace(), EngineMetrics()
    # The same requests, of 8,000 tokens and then 20. Alone, no token waits for another's prefill.
    alone = {"latencies": 100, "latency_seconds": 1, "prefill_seconds": 10, "finished": 5}
    mixed = {"latencies": 1000, "latency_seconds": 110, "prefill_seconds": 10, "finished": 5}
    for number, growth in enumerate([alone] * 5 + [mixed] * 5):
        metrics = after(metrics, steps=105, step_tokens=40_100, **growth)
        pace.note_metrics(15 * number, metrics, [], policy().speed)
    assert (pace.slow, pace.latest.tokens_per_step > 300) == (None, True)


def test_an_engine_may_step_as_slowly_as_its_busiest_peer():
    world = serving(1, "-dp 2")
    world.server.engines[0].requests, world.server.step_seconds = 256, 0.25
    assert world.run(200).was_left_alone()


def test_a_decline_is_not_learnt_as_the_usual_speed():
    world = serving(8, seconds=240)
    while not world.warnings:
        world.server.step_seconds *= 1.2
        assert world.run(30).server.step_seconds < 0.5


def test_a_collapse_of_draft_acceptance_is_slow():
    world = serving(8, acceptance=0.7)
    world.server.acceptance = 0.4
    assert world.run(150).was_left_alone()
    world.server.acceptance = 0.02
    world.until(lambda: world.warnings, 120)
    assert "2% of draft tokens" in world.status.warnings[0].summary


def test_a_request_without_tokens_is_a_warning_while_only_ours_get_any():
    world = serving()
    world.server.stuck = 1
    assert 120 <= world.until(lambda: world.warnings) <= 135
    assert world.warnings == ["stuck-request"]
    world.server.stuck = 0
    assert (world.run(5).warnings, stayed_ready(world)) == ([], True)


def test_a_long_prefill_is_no_stuck_request():
    world = serving(stuck=1, seconds=0)
    engine = world.server.engines[0]

    def prefill():
        engine.metrics = replace(engine.metrics, cache_usage=engine.metrics.cache_usage + 0.01)

    world.server.every(12, prefill)
    assert world.run(280).was_left_alone()


@pytest.mark.parametrize(("status", "warnings"), [(401, ["no-canary"]), (503, [])])
def test_a_refused_canary_is_a_warning_under_traffic_too_but_not_for_a_full_queue(status, warnings):
    world = serving(4)
    world.server.fails_with = status
    assert (world.run(100).warnings, stayed_ready(world)) == (warnings, True)
    world.server.fails_with = None
    assert world.run(30).warnings == []


# A crawl.


def assert_crawl_is_found(world, doubts=1):
    incident, seconds = world.verdict()
    assert (incident.rule, incident.cause, seconds <= 280) == ("crawl", "engine-stall", True)
    assert world.states[-3:] == ["serving", "suspect", "recovering"]
    assert (world.states.count("suspect"), world.patience) == (doubts, None)


def grow_memory(server):
    engine = server.processes[ENGINE]
    server.processes[ENGINE] = replace(engine, resident_bytes=engine.resident_bytes + 2**26)


@pytest.mark.parametrize(("clients", "step"), [(5, 100), (5, 20), (200, 100)])
def test_a_crawl_is_a_hang_and_neither_flaps_nor_lengthens_deadlines(clients, step):
    world = serving(clients)
    world.server.step_seconds = step
    assert_crawl_is_found(world)


@pytest.mark.parametrize("offset", [-3, -1, 1, 3])
def test_the_work_of_a_step_itself_does_not_explain_the_wait_for_it(offset):
    world = serving(5)
    server = world.server
    server.step_seconds = 40
    began = world.now + offset
    server.each_second.append(
        lambda: world.now > began + 1 and int(world.now - began) % 40 == 0 and grow_memory(server)
    )
    # Until the first step has shown a crawl, a sign of work restores readiness as in any stall.
    assert_crawl_is_found(world, doubts=2 if offset < 0 else 1)


@pytest.mark.parametrize("every", [1, 10, 25])
def test_slow_steps_with_signs_of_work_between_them_are_no_crawl(every):
    world = serving(5)
    world.server.step_seconds = 40
    world.run(100).server.every(every, lambda: grow_memory(world.server))
    assert not world.run(900).incidents


def test_a_crawl_goes_on_when_its_clients_have_timed_out():
    world = serving(5)
    world.server.step_seconds = 40
    engine = world.run(70).server.engines[0]
    # A step for requests that are gone makes no token, and the canary waits outside the gauges.
    engine.stalled, engine.metrics = True, replace(engine.metrics, requests=0, running=0)
    world.run(40).server.cure()
    assert_crawl_is_found(world)


def test_a_failed_scrape_does_not_end_a_crawl():
    world = serving(5)
    world.server.step_seconds = 100
    world.run(130).server.reach = Reach.SILENT
    world.run(8).server.reach = Reach.ANSWERED
    assert_crawl_is_found(world)


@pytest.mark.parametrize("gap", [14, 20, 260])
def test_a_gap_in_the_metrics_is_no_slow_step(gap):
    world = serving(200)
    world.server.clients(2)
    world.run(30).server.stats = False
    world.run(gap).server.stats = True
    assert stayed_ready(world.run(20))


@pytest.mark.parametrize("slow_steps", [0, 2])
def test_a_long_wait_that_is_allowed_is_no_crawl_once_it_ends(slow_steps):
    world = serving(5, """--kv-transfer-config '{"kv_connector":"NixlConnector"}'""")
    server, engine = world.server, world.server.engines[0]
    engine.stalled, engine.metrics = True, replace(engine.metrics, running=0)
    world.run(480).server.cure()
    server.step_seconds = 20
    world.run(20 * slow_steps).server.step_seconds = 0.01
    assert (world.run(30).incidents, world.status.ready) == ([], True)


def test_one_step_does_not_turn_stalls_within_the_patience_into_a_crawl():
    world = serving(5)
    for seconds in (100, 170):  # each lengthens the next one's deadline
        world.server.stall()
        world.run(seconds).server.cure()
        world.run(30)
    world.server.step_seconds = 200
    assert not world.run(390).incidents


def test_a_crawl_that_the_metrics_can_no_longer_show_is_not_held_against_the_server():
    world = serving(5)
    world.server.step_seconds = 40
    server = world.run(100).server
    server.stats, server.step_seconds = False, 0.01
    assert (world.run(400).incidents, world.status.ready) == ([], True)


def test_a_crawl_that_ends_leaves_no_patience_but_a_single_stall_does():
    world = serving(5)
    world.server.step_seconds = 50
    world.run(160).server.step_seconds = 0.01
    assert (world.run(10).status.ready, world.patience) == (True, None)
    world.server.stall()
    world.run(50).server.cure()
    assert (world.run(10).status.ready, bool(world.patience)) == (True, True)


def test_a_crawl_ends_with_its_requests_if_no_canary_can_show_more():
    world = serving(5)
    world.server.fails_with, world.server.step_seconds = 401, 0.01
    world.run(30).server.step_seconds = 20
    world.run(45).server.clients(0)
    assert (world.run(280).incidents, world.status.ready) == ([], True)


def test_a_server_whose_steps_have_always_been_long_does_not_crawl():
    world = World("", on_launch=lambda server: setattr(server, "step_seconds", 14)).serving()
    world.server.clients(2)
    world.server.step_seconds = 30
    assert not world.run(900).incidents


def slow_steps_with_prompts(world, seconds, *, block=16, clients=0, prompt=0, chunk=0):
    """Each step admits new clients and ends their prompts, and does a chunk of a longer one."""
    server, cache = world.server, 2_000_000
    engine, advance, server.step_seconds = server.engines[0], server.advance, seconds
    engine.metrics = replace(engine.metrics, cache_tokens=cache, block_tokens=block)

    def advance_with_prompts():
        steps = engine.metrics.steps
        advance()
        if (now := engine.metrics).steps > steps:
            engine.requests += clients
            taken = clients * math.ceil(prompt / block) * block + chunk
            engine.metrics = replace(
                now,
                tokens=now.tokens + clients * (prompt + 1),
                cache_usage=now.cache_usage + taken / cache,
                requests=engine.requests,
                running=engine.requests,
            )

    server.advance = advance_with_prompts


@pytest.mark.parametrize(("block", "clients", "prompt"), [(128, 3, 1), (528, 8, 20), (16, 40, 2)])
def test_new_clients_do_not_make_a_crawl_look_like_a_long_prefill(block, clients, prompt):
    world = serving(5)
    slow_steps_with_prompts(world, 100, block=block, clients=clients, prompt=prompt)
    assert_crawl_is_found(world)


@pytest.mark.parametrize(
    ("others", "work"),
    [
        (1, {"chunk": 8000}),
        (200, {"chunk": 512}),
        (1, {"chunk": 2048, "block": 528, "clients": 4, "prompt": 20}),
        (1, {"clients": 1, "prompt": 8192}),
    ],
)
def test_slow_steps_of_long_prefills_are_no_crawl(others, work):
    world = serving(200)  # even after a fast past
    world.server.clients(others)
    slow_steps_with_prompts(world, 20, **work)
    assert not world.run(600).incidents


# A light touch.


def most_in_a_minute(world, seconds=280):
    posts = world.server.posts = []
    world.run(seconds)
    return max(sum(first <= at < first + 60 for at in posts) for first in posts)


@pytest.mark.parametrize("flags", ["", "-dp 4", "--runner pooling", "--disable-log-stats"])
def test_an_idle_server_gets_two_requests_a_minute(flags):
    world = serving(flags=flags, seconds=0)
    assert most_in_a_minute(world) == 2
    assert all(world.now - engine.advanced_at < 130 for engine in world.status.engines)


@pytest.mark.parametrize("phase", [0, 1])
def test_neither_a_scraper_nor_a_health_check_passes_for_a_waiting_client(phase):
    world = serving(seconds=phase)
    server, line = world.server, 'INFO:     192.0.2.1:4000 - "GET /health HTTP/1.1" 200 OK'

    def connect():  # a scraper's connection stays for 5 s of every 15
        turn, second = divmod(int(world.now) + phase, 15)
        server.connections = (4000, 5000 + turn) if second < 5 else (4000,)

    server.every(1, connect)
    server.every(3, lambda: world.feed(Printed((line,))))
    assert most_in_a_minute(world) == 2


@pytest.mark.parametrize("flags", ["", "-tp 2"])
def test_a_waiting_client_gets_its_verdict_no_later_than_with_a_canary_every_5_s(flags):
    def seconds_to_verdict(after, connections):
        world = serving(flags=flags, seconds=after, connections=connections)
        world.server.hang(1) if flags else world.server.stall()
        world.server.connections = None if connections is None else (4000,)
        return world.verdict()[1]

    frequent, light = ([seconds_to_verdict(s, seen) for s in range(10, 16)] for seen in (None, ()))
    assert max(light) <= max(frequent)


def test_the_counters_of_clients_leave_out_our_own_requests():
    world = serving(seconds=200)
    counters, engine = world.target.counters, world.server.engines[0]
    assert (counters.client_requests, counters.client_tokens) == (0, 0)
    assert engine.metrics.finished > 10
    world.server.clients(2)
    world.run(50).server.clients(0)
    world.run(60)
    assert (counters.client_requests, counters.client_tokens) == (100, 10_000)
