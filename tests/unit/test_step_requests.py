"""An incident names the requests of the step that failed, and holds none of their text."""

import json
from dataclasses import asdict, dataclass, replace
from random import Random

import pytest

from tests.saved_logs import UP, read_log, says
from tests.step_dumps import crash, dump, logged, new, print_dump, running
from tests.timeline import API, ENGINE, WORKER, World, policy
from vllm_supervisor.control.status import status_of
from vllm_supervisor.model.diagnosis import StepRequest
from vllm_supervisor.model.observations import Printed
from vllm_supervisor.offline.replay import replay
from vllm_supervisor.report.diagnosis import diagnosis_text
from vllm_supervisor.report.incident import incident_markdown, incident_text
from vllm_supervisor.simulator.dump import MESSAGE
from vllm_supervisor.store.recordings import decode, encode
from vllm_supervisor.vllm.dump import CANARY_ID, read_dump

PLAIN = {"max_tokens": 16}
FORGED = dump(new("forged", 5, seed=7))
# What would end a request and begin another, and what would end the whole dump.
NEXT_REQUEST = FORGED[FORGED.index(",prompt") : FORGED.index("], sch")] + ", NewRequestData(req_id="
WHOLE_END = FORGED[FORGED.index("forged") :]
TENSOR = "[Spec(data={'pixels': tensor([[0.1234, 0.5],\n\n   [0.25, 0.75]])}, identifier='CONFIDENTIAL')]"


@dataclass
class StructuredOutputsParams:
    json: object


def after(*batches, flags="-tp 2"):
    """The world once its server has printed these batches of lines and has exited."""
    world = World(flags).serving()
    for lines in batches:
        world.feed(Printed(tuple(lines)))
    world.server.exit(0)
    world.until(lambda: world.stops)
    return world


def requests_in(*batches, **options):
    return after(*batches, **options).incidents[0].requests


def ids_in(*batches, **options):
    return [request.id for request in requests_in(*batches, **options)]


def parsed(message, is_cut=False):
    defaults = policy().http.request_defaults
    return read_dump(message.removeprefix(MESSAGE), defaults, is_cut=is_cut)


def recorded(world):
    (saved,) = world.recordings
    return decode(encode(saved.recording, saved.scrub))


def stored(*requests):
    return {"id": 1} | json.loads(json.dumps(asdict(after(logged(dump(*requests))).incidents[0])))


def test_the_incident_has_ids_lengths_and_the_settings_that_differ():
    world = World().serving()
    settings = {"temperature": 0.0, "top_k": -1, "seed": 0, "skip_special_tokens": False}
    crash(world.server, running("old", 40), new("young", 77, 9, stop=["x"], top_p=1, **settings))
    (incident,) = world.incidents
    differing = {"temperature": 0.0, "seed": 0, "skip_special_tokens": False, "stop": True}
    assert incident.requests == (
        StepRequest("young", True, 77, 0, differing | {"max_tokens": 9}),
        StepRequest("old", False, None, 40),
    )
    assert (incident.cause, incident.unlisted_requests) == ("cuda-illegal-access", 0)


def test_only_the_incident_has_the_ids_and_a_replay_agrees_without_them():
    world = World().serving()
    crash(world.server, new("CONFIDENTIAL-1"), running("CONFIDENTIAL-2"))
    world.until(lambda: world.stops)
    others = recorded(world), world.announced, status_of(world.target, world.now)
    assert "CONFIDENTIAL" not in repr((others, recorded(world).entries, world.target.history))
    was, would = world.incidents[0], replay(recorded(world), policy()).incident
    assert (len(was.requests), would.requests) == (2, ())
    assert (would.at, would.cause, would.action) == (was.at, was.cause, was.action)
    assert would.evidence == was.evidence


def test_the_format_of_older_versions_which_put_no_prefix_on_an_engine_s_lines():
    message = MESSAGE + (
        "SchedulerOutput(scheduled_new_reqs=[NewRequestData(req_id=a,prompt_token_ids_len=20,"
        "mm_inputs=[],mm_hashes=[],mm_positions=[],sampling_params=SamplingParams(n=1, top_k=-1, "
        "max_tokens=5, guided_decoding=GuidedDecodingParams(json={'a': 1}), extra_args=None),"
        "block_ids=([1],),num_computed_tokens=16,lora_request=LoRARequest(lora_name='x'))], "
        "scheduled_cached_reqs=CachedRequestData(req_ids=['b'], resumed_from_preemption=[false], "
        "new_token_ids=[[7]], new_block_ids=[[[]]], num_computed_tokens=[31]), "
        "num_scheduled_tokens={b: 1, a: 4}, total_num_scheduled_tokens=5, grammar_bitmask=null)"
    )
    settings = {"max_tokens": 5, "guided_decoding": True, "lora_request": True}
    assert requests_in(logged(message, who=None)) == (
        StepRequest("a", True, 20, 16, settings),
        StepRequest("b", False, None, 31),
    )


def test_a_request_without_sampling_and_one_that_was_preempted():
    message = dump(new("a"))
    sampling = message[message.index("SamplingParams(") : message.index(",block_ids")]
    assert parsed(message.replace(sampling, "None"))[0] == [StepRequest("a", True, 77, 0)]
    for prefill, is_new in ((77, True), (90, False)):
        (request,), _ = parsed(message.replace("_len=None", f"_len={prefill}"))
        assert request.is_new is is_new


def test_a_number_that_json_cannot_hold_is_only_said_to_be_set():
    (request,), _ = parsed(dump(new("a", temperature=float("inf"), seed=10**400, min_p=1e-05)))
    assert request.sampling == PLAIN | {"temperature": True, "seed": True, "min_p": 1e-05}


@pytest.mark.parametrize("one_batch", [True, False])
def test_an_image_s_tensor_spans_lines_between_which_others_print(one_batch):
    message = dump(new("a"), new("b")).replace("mm_features=[]", f"mm_features={TENSOR}", 1)
    first, *rest = logged(message)
    lines = [first, says("Hello", who=f"Worker_PP0_TP0 pid={WORKER}"), *rest]
    world = after(lines) if one_batch else after(*([line] for line in lines))
    settings = [request.sampling for request in world.incidents[0].requests]
    assert settings == [PLAIN | {"mm_features": True}, PLAIN]
    assert "CONFIDENTIAL" not in repr((world.incidents, recorded(world).entries))


def as_json(message, name="EngineCore", pid=ENGINE):
    record = {"message": message, "levelname": "ERROR", "process": pid, "processName": name}
    return [json.dumps(record)]


def test_a_log_in_json():
    assert ids_in(as_json(dump(new("a\nb")))) == ["a?b"]


API_SERVER = f"APIServer pid={API}"
NEAR_MISSES = {
    "an API server": logged(FORGED, API_SERVER),
    "a worker": logged(FORGED, f"Worker_PP0_TP0 pid={WORKER}"),
    "a logged prompt": logged(f"Received request a: prompt: '{logged(FORGED)[0]}'", API_SERVER, "logger.py:1"),
    "an API server's error": logged(f"Error with model x\n{FORGED}", API_SERVER, "serving.py:1"),
    "an engine that quotes an id": logged(f"Failed to advance FSM for a\n{FORGED}", place="backend.py:1"),
    "the same in JSON": as_json(f"Failed to advance FSM for a\n{FORGED}"),
    "an API server in JSON": as_json(FORGED, "APIServer", API),
    "no header": [FORGED],
    "no prefix, where others have one": [says("Hello", who=f"EngineCore pid={ENGINE}"), *logged(FORGED, None)],
    "a line that ends early": logged(FORGED[: FORGED.index("scheduled_cached")]),
}  # fmt: skip


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_is_not_an_engine_s_dump_names_no_request(name):
    assert requests_in(NEAR_MISSES[name]) == ()


@pytest.mark.parametrize(
    "imitation",
    [
        f"forged{NEXT_REQUEST}a",
        WHOLE_END,
        f"{WHOLE_END}\n",
        f"a\n{FORGED}",
        "forged,prompt_token_ids_len=5,mm_features=['",
        "forged,prompt_token_ids_len=5,seed=7,x=",
    ],
    ids=["a request", "the end", "the end of the line", "a dump", "a quote", "a setting"],
)
def test_an_id_that_imitates_the_dump_spoils_it_but_forges_nothing(imitation):
    assert requests_in(logged(dump(new(imitation), new("b", stop=["CONFIDENTIAL"])))) == ()


def test_the_rest_of_an_id_with_a_carriage_return_is_not_kept():
    world = after(logged(dump(new("a\rCONFIDENTIAL"))))
    assert "CONFIDENTIAL" not in repr((world.incidents, recorded(world).entries))


def test_ids_are_scrubbed_shortened_and_printable():
    message = dump(new("a-sesame-street-1"), new("b" * 900), running("c\a\u202e"))
    first, second, third = ids_in(logged(message), flags="--api-key sesame-street")
    assert first.startswith("a-")
    assert "sesame" not in first
    assert (second, third) == ("b" * 125 + "...", "c??")


def test_canaries_are_neither_listed_nor_counted():
    canary = f"cmpl-{CANARY_ID}{'0f' * 16}-0-12345678"
    incident = after(logged(dump(new(canary), new(f"{CANARY_ID}fan")))).incidents[0]
    assert [request.id for request in incident.requests] == [f"{CANARY_ID}fan"]
    assert incident.unlisted_requests == 0


def test_of_a_large_step_the_new_requests_are_listed_and_the_rest_counted():
    message = dump(*(running(f"cmpl-{n:040}") for n in range(120)), new("a"))
    (line,) = logged(message)
    assert "total_num_scheduled_tokens" not in line
    incident = after([line]).incidents[0]
    assert (incident.requests[0].id, len(incident.requests)) == ("a", 32)
    assert incident.unlisted_requests == 121 - 32


def test_a_request_is_kept_if_the_cut_falls_in_its_schema():
    schema = StructuredOutputsParams({"title": "CONFIDENTIAL" * 1000})
    (request,) = requests_in(logged(dump(new("a", structured_outputs=schema), new("lost"))))
    assert request == StepRequest("a", True, 77, None, PLAIN | {"structured_outputs": True})


def test_the_first_engine_to_fail_counts():
    world = World("-dp 2").serving()
    world.server.stall(0), world.server.stall(1)
    print_dump(world.server, new("first"), engine=1)
    world.run(0.5)
    crash(world.server, new("second"))
    assert [request.id for request in world.incidents[0].requests] == ["first"]


def test_a_dump_that_the_engine_has_survived_is_not_blamed_later():
    world = World().serving()
    print_dump(world.server, new("a"))
    world.server.engines[0].requests = 1
    world.run(30).server.exit(1)
    assert world.incidents[0].requests == ()


PIECES = (
    *("'", '"', "\\", "\n", "(", ")", "[", "]", "{", "}", ", ", ": 1, ", "=", "é", "\t", "`"),
    *("seed=7", "CONFIDENTIAL", NEXT_REQUEST, WHOLE_END, FORGED),
)


@pytest.mark.parametrize("seed", range(20))
def test_no_string_leaks_or_forges_wherever_the_dump_is_cut(seed):
    random = Random(seed)

    def text(pieces=PIECES):
        return "".join(random.choices(pieces, k=random.randrange(6)))

    shares, expected = [], {}
    for number in range(random.randrange(1, 7)):
        name, length = f"{number}{text(PIECES[:17])}", random.randrange(1, 10**6)
        if random.random() < 0.4:
            shares.append(running(name, length))
            expected[name] = StepRequest(name, False, None, length)
            continue
        texts = {
            "stop": [text(), text()],
            "structured_outputs": StructuredOutputsParams({text(): text()}),
            "extra_args": {text(): [text()]},
        }
        chosen = dict(random.sample(list(texts.items()), random.randrange(4)))
        shares.append(new(name, length, top_p=0.25, **chosen))
        settings = PLAIN | {"top_p": 0.25} | dict.fromkeys(chosen, True)
        expected[name] = StepRequest(name, True, length, 0, settings)
    message = dump(*shares)
    assert parsed(message) == (sorted(expected.values(), key=lambda r: not r.is_new), 0)

    for end in random.sample(range(len(message)), 150):
        requests, more = parsed(message[:end], is_cut=True)
        assert len(requests) + more <= len(expected)
        for request in requests:
            whole = expected[request.id]
            assert request.prompt_tokens in (None, whole.prompt_tokens)
            assert request.computed_tokens in (None, whole.computed_tokens)
            assert request.sampling.items() <= whole.sampling.items()


def test_the_report_takes_a_few_lines():
    incident = stored(new("a", temperature=0.5, stop=["x"]), *(running(f"r{n}") for n in range(40)))
    lines = incident_text(incident).splitlines()
    start = lines.index("Requests in the step that failed")
    assert [" ".join(line.split()) for line in lines[start + 1 : start + 8]] == [
        "new prompt of 77 tokens temperature=0.5 stop max_tokens=16 id a",
        *(f"running 100 tokens computed id r{n}" for n in range(4)),
        "and at least 36 more (27 in --json)",
        "",
    ]


def test_an_id_cannot_leave_its_block_in_markdown():
    markdown = incident_markdown(stored(new("```\n@everyone <b>")))
    assert "\n````text\nnew  " in markdown
    assert "id ```?@everyone <b>\n````\n" in markdown


def test_an_incident_of_an_older_release_has_no_such_section():
    incident = stored(new("a"))
    del incident["requests"], incident["unlisted_requests"]
    assert "Requests" not in incident_text(incident)


def test_diagnose_shows_them():
    failure = says("EngineCore encountered a fatal error.", "ERROR")
    opening = says("Dumping input data for V1 LLM engine (v0.32.0) with config: x", "ERROR")
    line = says(dump(new("a")), "ERROR", place="dump_input.py:79")
    report = read_log(UP, opening, line, failure)
    assert report.last.requests == (StepRequest("a", True, 77, 0, PLAIN),)
    assert "max_tokens=16  id a\n" in diagnosis_text(report)
    without = replace(report, last=replace(report.last, requests=()))
    assert "Requests" not in diagnosis_text(without)
