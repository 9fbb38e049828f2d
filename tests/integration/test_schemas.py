"""The JSON Schemas, applied as an editor applies them: to one file, read as YAML 1.2."""

import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft7Validator
from pydantic import TypeAdapter, ValidationError
from ruamel.yaml import YAML

from tools.schema_files import ROOT, files
from vllm_supervisor.policy.document import read_document
from vllm_supervisor.policy.loading import Config, load_policy, parse_config
from vllm_supervisor.policy.schema import Policy

SCHEMAS = {
    name: Draft7Validator(json.loads((ROOT / f"schemas/{name}.schema.json").read_text()))
    for name in ("policy", "config")
}
SHIPPED = ("policies", "deploy", "systemd", "supervisor")


def typed(text):
    return YAML(typ="safe", pure=True).load(text)


def complaints(data):
    validator = SCHEMAS["config" if "targets" in data else "policy"]
    return [f"{error.json_path}: {error.message}" for error in validator.iter_errors(data)]


def test_the_schemas_are_current():
    for path, content in files():
        assert path.read_text() == content, "run `make docs`"


def test_every_key_of_a_policy_has_its_description():
    keys = SCHEMAS["policy"].schema["properties"]
    assert "its requests to finish" in keys["stop"]["properties"]["drain"]["description"]
    rule = keys["hangs"]["additionalProperties"]["properties"]
    assert rule["when"]["properties"]["unexplained_for"]["description"].startswith("True while")
    assert all(key["description"] for key in keys.values())


def test_shipped_files_and_the_manual_s_examples_are_valid():
    texts = {path: path.read_text() for top in SHIPPED for path in (ROOT / top).rglob("*.yaml")}
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for block in re.finditer(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL):
            texts[Path(f"{page}@{block.start()}")] = block[1]
    ours = {path: text for path, text in texts.items() if re.search(r"(?m)^version: 1$", text)}
    assert len(ours) >= 19
    assert not {path: found for path, text in ours.items() if (found := complaints(typed(text)))}


@pytest.mark.parametrize(
    "text",
    [
        "extends: patient\nallow: host-ipc\nhangs: {shm-timeout: null}\nhooks: null",
        "extends: [patient, no-fallback]\nremedies: {enforce-eager: {since: 0.10, before: null}}",
        "hooks: {a: &a {events: verdict, command: x y}, 1: {<<: *a, command: [sleep, 1]}}",
        "remedies: {ré: {summary: x, compute: {A: {add: 1, default_since: {1.0: 2}}}}}",
        "targets: {1: {command: true, env: {A: 1, B: 0.10, C: off}, url: null}}\nobserve: on",
    ],
)
def test_files_as_people_write_them_are_valid(tmp_path, text):
    (path := tmp_path / "f.yaml").write_text(f"version: 1\n{text}")
    assert parse_config(read_document(path)) if "targets" in text else load_policy(str(path))
    assert not complaints(typed(path.read_text()))


@pytest.mark.parametrize(
    "text",
    [
        "version: 2",
        "version: null",
        "extend: patient",
        "extends: {a: b}",
        "stop: {drian: 1m}",
        "stop: {drain: 30}",
        "stop: {drain: 2 hours}",
        "probes: {interval: 0}",
        "retention: {bytes: 256M}",
        "retention: {incidents: 1.5}",
        "work: {read_rate: 1MiB}",
        "breaker: {share: 50}",
        "recovery: {fallback: maybe}",
        "allow: a, b",
        "allow: [null]",
        "causes: {a: {restart: always}}",
        "causes: {a: {ladder_while: {servng: []}}}",
        "remedies: {a: {flags: {-tp: 2}}}",
        "remedies: {a: {since: v0.10}}",
        "hooks: {a: {events: giveup}}",
        "hooks: {a: {events: [verdict, giveup]}}",
        "hooks: {a: {env: [A=1]}}",
        "hooks: {a: {command: [curl, {a: b}]}}",
        "targets: [a]",
        "targets: {a/b: {container: a}}",
        "targets: {a: {containr: a}}",
        "targets: {a: {url: 'h:8000'}}",
        "targets: {a: {container: a}}\nlisten: 9847",
    ],
)
def test_typical_mistakes_are_refused(text):
    assert complaints({"version": 1} | typed(text))


def test_only_the_version_is_required_of_a_policy():
    assert (len(complaints({})), complaints({"version": 1})) == (1, [])


VALUES = """[0, 1, 2, '2', +2, -1, 010, 0x1F, 1_000, 5.0, '5.00', 0.10, .5, '.5', 1e1, '1E+1', 1., ' 3 ',
true, False, 'true', yes, Off, N, '1', 90s, 1.5m, 1h 30m, ' 2 min ', '0', \u0663s, 1GB, 1.5 MiB/s, 0.10.2,
a, aé, A_1, a b, k=v w, --a.b, /a, '', "a\\n", 'h:1', 'http://h', '{}', host, last-served,
first, serving, verdict, worker, [], [1], [a, true], [--a], [serving], [verdict], {}, {a: 1}, {A: off}, {--a: true}, {0.10: 1},
{/a: b}, {serving: a}, '03:00', Sunday, [sat, sun], UTC, SIGSEGV]"""


def fields(model, schema):
    """Each key of a model or of one below it, with its part of the schema."""
    for name, field in model.model_fields.items():
        kind, part = field.annotation, schema["properties"][name]
        inner = [k for k in (kind, *getattr(kind, "__args__", ())) if hasattr(k, "model_fields")]
        if inner:
            yield from fields(inner[0], part.get("additionalProperties") or part)
        else:
            yield f"{model.__name__}.{name}", field.rebuild_annotation(), part


def test_no_value_that_we_accept_is_refused(tmp_path):
    (tmp_path / "f.yaml").write_text(f"values: {VALUES}")
    pairs = list(zip(read_document(tmp_path / "f.yaml").data["values"], typed(VALUES), strict=True))
    keys = [*fields(Policy, SCHEMAS["policy"].schema), *fields(Config, SCHEMAS["config"].schema)]
    kinds = {repr((kind, {**part, "description": ""})): (n, kind, part) for n, kind, part in keys}
    for name, kind, part in kinds.values():
        adapter, validator, accepted = TypeAdapter(kind), Draft7Validator(part), 0
        for ours, theirs in pairs:
            try:
                adapter.validate_python(ours)
            except ValidationError:
                continue
            accepted += 1
            assert validator.is_valid(theirs), f"{name}: {ours!r}"
        assert accepted, f"add a value for {name}"
