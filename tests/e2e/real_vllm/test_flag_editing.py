"""vLLM's own parser reads our edits as we meant them."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.e2e.real_vllm.server import ENV, PLANT, vllm_command
from vllm_supervisor.daemon.settings import read_launch
from vllm_supervisor.model.launch import Change, Launch
from vllm_supervisor.policy.loading import load_policy
from vllm_supervisor.recover.ladder import change_of
from vllm_supervisor.vllm.command import Command, apply_change, within

pytestmark = pytest.mark.xdist_group("flags")

POLICY = load_policy()
GRAPHS = POLICY.remedies["piecewise-graphs"].fixed_change
CONFIG = (
    "compilation-config: {cudagraph_capture_sizes: [1, 2]}\nenforce_eager: false\nmax-num-seqs: 9\n"
)
# What the user typed, our change, and the only parsed arguments that may differ.
EDITS = [
    ("--max_num_seqs=8 -tp 2", Change({"--max-num-seqs": "4"}), {"max_num_seqs": 4}),
    ("--tensor-par 4 -tp 8", Change({"--tensor-parallel-size": "2"}), {"tensor_parallel_size": 2}),
    ("-dpl 1 -dp 2", Change({"--data-parallel-size": "4"}), {"data_parallel_size": 4}),
    ("--no-enforce_eager", Change({"--enforce-eager": "true"}), {"enforce_eager": True}),
    ("--async-scheduling", Change({"--async-scheduling": "false"}), {"async_scheduling": False}),
    ("--config FILE", Change({"--enforce-eager": "true"}), {"enforce_eager": True}),
    ("--config FILE", Change({"--max-num-seqs": "4"}), {"max_num_seqs": 4}),
    (
        "-sc.method ngram --seed 1 -sc.num_speculative_tokens=2",
        POLICY.remedies["no-speculation"].fixed_change,
        {"speculative_config": None},
    ),
]
# Each sets other keys of the compilation config, which must survive.
JSON_EDITS = [
    '-cc {"cudagraph_capture_sizes":[1,2]}',
    '--compilation_config={"cudagraph_capture_sizes":[1,2],"cudagraph_mode":"FULL"}',
    "-cc.cudagraph_capture_sizes=[1,2]",
    "--compilation-config.cudagraph_capture_sizes [1,2] --compilation_config.cudagraph_mode FULL",
    '--compilation-config.mode=0 -cc.cudagraph_capture_sizes=[1,2] -cc {"mode":1}',
    "--config FILE -O2",
]
NUMBERS = {
    "max_len": 512,
    "max_seqs": 9,
    "--tensor-parallel-size": 4,
    "--max-num-batched-tokens": 2048,
}
_BARE = Command(Launch(("vllm", "serve", "model")), POLICY.command_line, (0, 32))
REMEDIES = [
    change
    for remedy in POLICY.remedies.values()
    if within(None, remedy.since, remedy.before)
    if (change := change_of(remedy, _BARE, NUMBERS)) and change.flags
]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Each edit parsed before and after, in one start of vLLM's Python."""
    folder = tmp_path_factory.mktemp("flags")
    (folder / "vllm.yaml").write_text(CONFIG)
    cases = [(typed, change) for typed, change, _ in EDITS]
    cases += [(typed, GRAPHS) for typed in JSON_EDITS] + [("", change) for change in REMEDIES]
    lines = []
    for typed, change in cases:
        words = typed.replace("FILE", str(folder / "vllm.yaml")).split()
        launch = read_launch([vllm_command(), "serve", "model", *words], os.environ, POLICY)
        edited = apply_change(Command(launch, POLICY.command_line), change).launch
        lines += [launch.argv[1:], edited.argv[1:]]
    python = Path(vllm_command()).with_name("python")
    subprocess.run(
        [python, PLANT / "parse_arguments.py", folder / "out.json"],
        input=json.dumps(lines).encode(),
        env=os.environ | ENV,
        check=True,
    )
    report = json.loads((folder / "out.json").read_text())
    return report["flags"], list(zip(report["parsed"][::2], report["parsed"][1::2], strict=True))


def difference(before, after):
    return {name: value for name, value in after.items() if before[name] != value}


@pytest.mark.parametrize("index", range(len(EDITS)), ids=[edit[0] for edit in EDITS])
def test_only_the_meant_argument_changes(real, index):
    assert difference(*real[1][index]) == EDITS[index][2]


@pytest.mark.parametrize("index", range(len(JSON_EDITS)), ids=JSON_EDITS)
def test_a_json_key_is_merged(real, index):
    before, after = real[1][len(EDITS) + index]
    assert list(difference(before, after)) == ["compilation_config"]
    assert after["compilation_config"]["cudagraph_capture_sizes"] == [1, 2]
    changed = difference(before["compilation_config"], after["compilation_config"])
    assert list(changed) == ["cudagraph_mode"]
    assert changed["cudagraph_mode"].endswith("PIECEWISE")


def test_every_remedy_for_recent_versions_is_accepted_and_has_an_effect(real):
    assert all(difference(*pair) for pair in real[1][-len(REMEDIES) :])


def test_the_fused_all_reduce_is_turned_off(real):
    pairs = zip(REMEDIES, real[1][-len(REMEDIES) :], strict=True)
    parsed = [
        after for change, (_, after) in pairs if "--disable-custom-all-reduce" in change.flags
    ]
    passes = [each["compilation_config"]["pass_config"] for each in parsed]
    assert [each["fuse_allreduce_rms"] for each in passes] == [False, False]


def test_every_flag_that_a_remedy_looks_for_or_our_advice_names_exists(real):
    remedies = [r for r in POLICY.remedies.values() if within(None, r.since, r.before)]
    named = {name for r in remedies for name in (*r.settings, *r.unless_flags)}
    for entry in (*POLICY.causes.values(), *POLICY.symptoms.values()):
        named |= {*re.findall(r"--[a-z][\w-]*", entry.advice or ""), *entry.advice_with}
    flags = {name.partition(".")[0] for name in named if name.startswith("--")}
    of_old_versions = {"--speculative-model", "--num-speculative-tokens"}  # only ever removed
    of_others = {"--policy", "--shm-size", "--ipc"}  # ours and Docker's
    assert flags - {name for names in real[0] for name in names} == of_old_versions | of_others


def test_the_policy_knows_every_alias_and_whole_name(real):
    grammar = POLICY.command_line
    for names in real[0]:
        for short in (name for name in names if not name.startswith("--") and name != "-h"):
            assert grammar.aliases[short].flag in names
    long = {name for names in real[0] for name in names if not name.startswith("--no-")}
    whole = {
        a for a in long if a.startswith("--") and any(b.startswith(a) and b != a for b in long)
    }
    assert whole <= set(grammar.whole_names)
