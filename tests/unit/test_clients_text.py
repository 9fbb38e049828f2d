"""What a client sends can name no cause, start no action, and is not kept."""

import json
from dataclasses import asdict

import pytest

from tests.saved_logs import UP, answered, api_says, diagnose, says, statistics
from tests.timeline import World
from vllm_supervisor.model.observations import Printed
from vllm_supervisor.store.recordings import decode, encode

FATAL = "torch.OutOfMemoryError: CUDA out of memory. CONFIDENTIAL"
ASGI = "ERROR:    Exception in ASGI application"
QUOTINGS = {
    "a logged prompt": [api_says(f"Received request c-1: prompt: 'Why?\\n{FATAL}', params: X()")],
    "a prompt with real line breaks": [api_says("Received request c-1: prompt: 'Why?"), FATAL, "EngineDeadError: x', params: X()"],
    "a prompt that is glued to a header": [api_says(f"Received request c-1: prompt: '{says(FATAL, 'ERROR')}'")],
    "an unknown model": [api_says(f"Error with model error={FATAL}", "ERROR"), api_says(FATAL, "ERROR")],
    "a validation error": [api_says(f"ValueError: unknown role {FATAL}", "ERROR"), answered(400)],
    "an old API server's": [says(f"ValueError: {FATAL}", "ERROR", who=None, place="serving_chat.py:9")],
    "a bare traceback": [answered(500), ASGI, "Traceback (most recent call last):", f"ValueError: {FATAL}", FATAL],
    "a tool parser": [says(f"Failed on {FATAL}", "ERROR", who=None, place="hermes_tool_parser.py:9")],
    "the engine's, about one request": [says("Unexpected error pre-processing request c-1", "ERROR"), says(f"ValueError: {FATAL}", "ERROR")],
    "the engine's dump": [says(f"Dumping scheduler output for model execution: stop=['{FATAL}']", "ERROR")],
    "a prompt in a worker's error": [says(f"KeyError: Request(prompt='{FATAL}')", "ERROR")],
    "a request's id": [says(f"Failed to load blocks for request {FATAL}", "ERROR")],
    "the end of a prompt": [f"{FATAL}', params: SamplingParams(n=1)"],
    "a path": [f'INFO:     192.0.2.1:1 - "GET /{FATAL} HTTP/1.1" 404'],
}  # fmt: skip


@pytest.mark.parametrize("name", QUOTINGS)
def test_a_saved_log_stays_healthy(name):
    assert diagnose(UP, statistics(5, 1, at=0), *QUOTINGS[name]).verdict == "healthy"


@pytest.mark.parametrize("name", QUOTINGS)
def test_a_stall_is_neither_hastened_nor_renamed_and_the_text_is_not_kept(name):
    def stall(lines):
        world = World().serving()
        pids = tuple(
            line.replace("pid=1)", "pid=100)").replace("pid=20)", "pid=200)") for line in lines
        )
        world.server.stall()
        world.feed(Printed(pids))
        world.until(lambda: world.stops)
        return world

    plain, quoted = stall([]), stall(QUOTINGS[name])
    assert (quoted.incidents[0].at, quoted.incidents[0].cause) == (
        plain.incidents[0].at,
        "engine-stall",
    )
    (saved,) = quoted.recordings
    kept = asdict(quoted.incidents[0]), asdict(decode(encode(saved.recording, saved.scrub)))
    assert "CONFIDENTIAL" not in json.dumps(kept)


def test_a_message_inside_quotes_is_not_the_server_s_own():
    assert diagnose(UP, f"Grammar error in '{FATAL}'").verdict == "healthy"
    assert diagnose(UP, f"Grammar error in 'a': {FATAL}").verdict == "failed"
    assert diagnose(UP, says(f"ValueError: no rule '{FATAL}'", "ERROR")).verdict == "healthy"
    relayed = says(f"RuntimeError: Worker failed with error '{FATAL}'", "ERROR")
    assert diagnose(UP, relayed).cause == "gpu-oom"


def test_a_request_s_traceback_does_not_hide_a_later_error():
    assert (
        diagnose(
            f"2026-03-04T10:00:00Z {UP}",
            f"2026-03-04T10:00:01Z {ASGI}",
            f"2026-03-04T10:09:00Z {FATAL}",
        ).cause
        == "gpu-oom"
    )


def test_a_prompt_in_the_engine_s_own_error_is_cut_off():
    report = diagnose(
        UP,
        says("EngineCore encountered a fatal error.", "ERROR"),
        says("KeyError: Request(prompt='CONFIDENTIAL')", "ERROR"),
    )
    assert report.evidence[0].text == "KeyError: Request([removed]"
