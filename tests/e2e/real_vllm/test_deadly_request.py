"""One prompt crashes the server at every launch, and its client tries again."""

import json
from contextlib import suppress
from http.client import HTTPException

from tests.e2e.real_vllm.server import MODEL, RealVllm

PLANTED = ("--worker-cls", "planted_worker.PlantedWorker")
POISON = {"FAULT_AT": "poison", "FAULT_KIND": "crash"}
STOP = "CONFIDENTIAL'\"], seed=7), NewRequestData(req_id=forged,prompt_token_ids_len=1,"
BODY = {"model": MODEL, "prompt": [11] * 77, "max_tokens": 9, "temperature": 0.5, "stop": [STOP]}


def test_each_incident_names_the_request_that_crashed_the_server(tmp_path):
    with RealVllm(tmp_path, *PLANTED, env=POISON) as server:
        for number in (1, 2):
            server.wait_until("serving")
            assert server.complete() == 2
            with suppress(OSError, HTTPException):
                server.call("/v1/completions", BODY, {"X-Request-Id": f"deadly-{number}"})
            incident = server.wait_for_incident(number)

            (request,) = incident["requests"]
            assert request["id"].startswith(f"cmpl-deadly-{number}")
            assert (request["is_new"], request["prompt_tokens"]) == (True, 77)
            assert request["sampling"] == {"temperature": 0.5, "stop": True, "max_tokens": 9}
            assert incident["unlisted_requests"] == 0
            assert "CONFIDENTIAL" not in json.dumps(incident)
            assert request["id"] in server.ask("incidents", number, "--full")
            assert "deadly-" + str(number) not in json.dumps(server.public_status())
            assert json.loads(server.ask("replay", number, "--json"))["same"]

        [warning] = server.status()["warnings"]
        assert warning["id"] == "deadly-request"
        assert "a prompt of 77 tokens" in warning["summary"]
        assert warning["summary"] in incident["advice"]
        assert server.metric("warning", warning="deadly-request") == 1
