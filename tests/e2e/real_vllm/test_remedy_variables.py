"""vLLM's source knows and reads each of its variables that a remedy sets or our advice names.

No server starts. To check another version, unpack its wheel and give VLLM_SOURCE=FOLDER/vllm.
"""

import os
import re
import runpy
import subprocess
from pathlib import Path

import pytest

from tests.e2e.real_vllm.server import vllm_command
from vllm_supervisor.policy.loading import load_policy
from vllm_supervisor.vllm.command import parse_version, within

pytestmark = pytest.mark.xdist_group("flags")

POLICY = load_policy()
PARTS = [(r, r.since, r.before) for r in POLICY.remedies.values()]
PARTS += [(a, v, r.before) for r in POLICY.remedies.values() for v, a in r.also_since.items()]
SET = {
    name: (part.env.get(name), since, before)
    for part, since, before in PARTS
    for name in (*part.env, *part.remove_env, *getattr(part, "compute", ()))
    if name.startswith("VLLM_")  # the rest are NCCL's and torch's
}
ADVISED = {
    name
    for entry in (*POLICY.causes.values(), *POLICY.symptoms.values())
    for name in re.findall(r"\bVLLM_\w+", entry.advice or "")
}
FIND = "import importlib.util as u; print(u.find_spec('vllm').submodule_search_locations[0])"


class Source:
    def __init__(self, folder):
        self.version = parse_version(runpy.run_path(folder / "_version.py")["version"])
        self.variables = runpy.run_path(folder / "envs.py")["environment_variables"]
        files = (path for path in folder.rglob("*.py") if path != folder / "envs.py")
        reads = re.compile(r"""(?:envs\.|environ(?:\.get\(|\[)["']|getenv\(["'])([A-Z\d_]+)\b""")
        self.read = {name for path in files for name in reads.findall(path.read_text("utf-8"))}


@pytest.fixture(scope="module")
def source():
    if folder := os.environ.get("VLLM_SOURCE"):
        return Source(Path(folder))
    python = Path(vllm_command()).with_name("python")
    return Source(Path(subprocess.check_output([python, "-c", FIND], text=True).strip()))


@pytest.mark.parametrize("name", SET)
def test_a_remedy_s_variable_is_read_and_its_value_is_accepted(source, name, monkeypatch):
    value, since, before = SET[name]
    if not within(source.version, since, before):
        pytest.skip("not for this version")
    assert name in source.read
    monkeypatch.delenv(name, raising=False)
    if value == "0":  # AITER is off unless the user or the image has turned it on
        monkeypatch.setenv(name, "1")
    without = source.variables[name]()
    monkeypatch.setenv(name, value or "1")
    assert source.variables[name]() != without


@pytest.mark.parametrize("name", sorted(ADVISED))
def test_an_advised_variable_is_read(source, name):
    assert name in source.variables
    assert name in source.read
