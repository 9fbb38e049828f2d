"""Reading and editing vLLM's command line. The real suite checks this against vLLM's parser."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.timeline import command, policy
from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.history import History
from vllm_supervisor.model.launch import Change, Topology
from vllm_supervisor.model.states import Stage
from vllm_supervisor.recover.decide import decide
from vllm_supervisor.vllm.command import CannotEdit, apply_change, parse_version
from vllm_supervisor.vllm.secrets import Redactor, shell_words, without_secrets
from vllm_supervisor.vllm.settings import (
    api_key_of,
    endpoint_of,
    flags_in,
    shutdown_seconds,
    states_its_address,
    topology_of,
)

GRAPHS = {"--compilation-config.cudagraph_mode": "NONE"}


def edit(flags, change, **context):
    launch = apply_change(command(f"vllm serve m {flags}", **context), change).launch
    return shlex.join(launch.argv[3:])


@pytest.mark.parametrize(
    ("typed", "flags", "expected"),
    [
        ("--seed=1", {"--max-num-seqs": "4"}, "--seed=1 --max-num-seqs 4"),
        ("--max_num_seqs=8 --trust_remote_code", {"--max-num-seqs": "4"}, "--max-num-seqs 4 --trust_remote_code"),
        ("-tp 8 --seed -1 --tensor-par 4", {"--tensor-parallel-size": "2"}, "--seed -1 --tensor-parallel-size 2"),
        ("-tp 2", {"--tensor-parallel-size": "2"}, "-tp 2"),
        ("--data-parallel-size 2", {"--data-parallel-size-local": "1"}, "--data-parallel-size 2 --data-parallel-size-local 1"),
        ("--no-enforce_eager -q awq", {"--enforce-eager": "true"}, "--enforce-eager -q awq"),
        ("--enforce_eager", {"--enforce-eager": "true"}, "--enforce_eager"),
        ("--enable-custom-all-reduce", {"--disable-custom-all-reduce": "true"}, "--disable-custom-all-reduce"),
        ("--async-scheduling", {"--async-scheduling": "false"}, "--no-async-scheduling"),
        ("", GRAPHS, """--compilation-config '{"cudagraph_mode": "NONE"}'"""),
        ("""-cc '{"mode": 3}'""", GRAPHS, """--compilation-config '{"mode": 3, "cudagraph_mode": "NONE"}'"""),
        ("-cc.mode 3", GRAPHS, "-cc.mode 3 -cc.cudagraph_mode=NONE"),
        ("-cc.cudagraph_mode FULL -O3", GRAPHS, "-cc.cudagraph_mode=NONE -O3"),
        ("--compilation_config.cudagraph_mode=NONE", GRAPHS, "--compilation_config.cudagraph_mode=NONE"),
        ("-cc.a.x=1", {"--compilation-config": '{"a": {"y": true}}'}, "-cc.a.x=1 -cc.a.y=true"),
    ],
)  # fmt: skip
def test_setting_a_flag(typed, flags, expected):
    assert edit(typed, Change(flags)) == expected


def test_the_version_decides_what_a_word_means():
    assert edit("-O3", Change(GRAPHS), version=(0, 10, 2)) == "-O3 -O.cudagraph_mode=NONE"
    assert edit("-O3", Change(GRAPHS), version=(0, 14)).startswith("-O3 --compilation-config ")
    assert edit("--enforce-eager", Change({"--enforce-eager": "false"}), version=(0, 6)) == ""
    off, config = Change({"--async-scheduling": "false"}), {"async_scheduling": False}
    assert edit("", off, config=config, version=(0, 18)) == "--no-async-scheduling"
    assert edit("", off, config=config, version=(0, 32)) == ""


@pytest.mark.parametrize(
    ("text", "expected"),
    [("0.6.3.post1", (0, 6, 3)), ("0.32.0+cpu", (0, 32, 0)), ("0.11.1rc2.dev5", (0, 11, 1)),
     ("0.1.dev1+gabc", None), ("dev", None)],
)  # fmt: skip
def test_versions(text, expected):
    assert parse_version(text) == expected


def test_a_json_value_from_the_config_file_is_merged_on_the_command_line():
    edited = edit("--config c.yaml", Change(GRAPHS), config={"compilation_config": {"mode": 3}})
    assert (
        edited == """--config c.yaml --compilation-config '{"mode": 3, "cudagraph_mode": "NONE"}'"""
    )


def test_removing_a_flag():
    change = Change(remove_flags=("--speculative-config",))
    assert edit("-sc.method ngram --seed 1 --speculative_config={}", change) == "--seed 1"
    assert apply_change(command("vllm serve -sc {} m"), change).launch.argv == (
        "vllm",
        "serve",
        "m",
    )
    with pytest.raises(CannotEdit, match=r"c\.yaml"):
        edit("--config c.yaml", change, config={"speculative-config": {"method": "ngram"}})


def test_a_wrapper_keeps_its_own_flags_and_its_variables_are_edited_in_place():
    wrapped = command("env NCCL_P2P_DISABLE=0 numactl -q 1 vllm serve m")
    edited = apply_change(wrapped, Change({"--quantization": "awq"}, env={"NCCL_P2P_DISABLE": "1"}))
    expected = "env NCCL_P2P_DISABLE=1 numactl -q 1 vllm serve m --quantization awq"
    assert shlex.join(edited.launch.argv) == expected


@pytest.mark.parametrize(
    "script", ["./start.sh", "make serve N=2", "bash -euc 'exec vllm serve m -tp 2'"]
)
def test_inside_a_script_variables_still_work_and_flags_are_advice(script):
    diagnosis = Diagnosis("nccl-init-hang", "", Stage.STARTING, 3)
    decision = decide(diagnosis, History(), command(script), policy(), 0)
    change = decision.history.remedies[0].change
    assert (change.env["NCCL_P2P_DISABLE"], change.flags) == ("1", {})
    assert "inside a script" in decision.advice[0]


OTHERS = ["--seed=1", "-q awq", "--trust_remote_code", "--served-model-name a b", "-ac.x -1", "-O2"]
SPELLINGS = ["--max-num-seqs 8", "--max_num_seqs=9", "--max-num-seq 7"]


@given(st.lists(st.sampled_from(OTHERS + SPELLINGS), max_size=8))
def test_an_edit_takes_effect_is_idempotent_and_leaves_the_rest_as_typed(groups):
    change = Change({"--max-num-seqs": "4"})
    edited = apply_change(command("vllm serve m " + " ".join(groups)), change)
    assert edited.value("--max-num-seqs") == "4"
    assert apply_change(edited, change).launch == edited.launch
    rest = " ".join(edited.launch.argv[3:]).replace("--max-num-seqs 4", "").split()
    assert rest == " ".join(group for group in groups if group in OTHERS).split()


@pytest.mark.parametrize(
    ("typed", "change", "expected"),
    [
        ("vllm serve --served-model-name a -sc {} m", Change(remove_flags=("--speculative-config",)), "vllm serve m --served-model-name a"),
        ("vllm serve --hf-token --enforce-eager m --enforce-eager", Change({"--enforce-eager": "false"}), "vllm serve m --hf-token --no-enforce-eager"),
        ("vllm serve --seed 1 -- m", Change({"--dtype": "half"}), "vllm serve --seed 1 --dtype half -- m"),
        ("vllm serve m -- -cc.a=1 --compilation-c.b=1", Change(GRAPHS), "vllm serve m -- -cc.a=1 --compilation-c.b=1 --compilation-c.cudagraph_mode=NONE"),
        ("vllm serve sh -cc {}", Change({"--dtype": "half"}), "vllm serve sh -cc {} --dtype half"),
        ("env A=1 B=1 A=2 vllm serve m", Change(remove_env=("A",)), "env B=1 vllm serve m"),
    ],
)  # fmt: skip
def test_an_edit_gives_no_other_word_a_new_meaning(typed, change, expected):
    assert " ".join(apply_change(command(typed), change).launch.argv) == expected


@pytest.mark.parametrize(
    "flags", ["-cc" + ".a" * 2000 + "=1", "-cc '" + '{"a":[' * 450 + "]}" * 450 + "'"], ids=len
)
def test_deep_json_overflows_nothing(flags):
    edited = apply_change(command(f"vllm serve m {flags}"), Change(GRAPHS))
    assert edited.setting("--compilation-config.a.a") != ""
    assert "cudagraph_mode" in shell_words(without_secrets(edited))


@pytest.mark.parametrize("number", ["-1", "9" * 400], ids=len)
def test_an_impossible_number_is_left_to_vllm(number):
    typed = command(f"vllm serve m --port {number} --shutdown-timeout {number}")
    assert (endpoint_of(typed).port, shutdown_seconds(typed)) == (8000, 0)


def test_a_logged_number_of_thousands_of_digits_spoils_no_other_argument():
    pairs = f"'a': 0x{'f' * 5000}, 'b': {'9' * 400}+1j, 'seed': 1}}"
    assert flags_in(pairs)["--seed"] == ("1",)


def test_logged_text_that_was_cut_short_holds_no_arguments():
    assert flags_in("seed=1, chat_template='a, port=2, b") == {"--seed": ("1",)}


@pytest.mark.parametrize(
    "text",
    [
        """sh -c 'exec vllm serve m "$@"' - --api-key first SECRET""",
        """sh -c 'exec "$@"' - vllm serve m --hf-tok=SECRET""",
        shlex.join(["sh", "-c", shlex.join(["vllm", "serve", "--hf-token", "it's SECRET"])]),
        """vllm serve m --lora-modules '[{"token": "a\\"SECRET"}]'""",
    ],
)
def test_a_secret_is_found_behind_a_shell_and_in_a_list(text):
    assert "SECRET" not in shell_words(without_secrets(command(text)))


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("vllm serve m", "http://127.0.0.1:8000"),
        ("vllm serve m --port 1 --port=8100 --host 10.0.0.5", "http://10.0.0.5:8100"),
        ("vllm serve m --host :: --ssl_certfile c.pem", "https://[::1]:8000"),
        ("python -m vllm.entrypoints.openai.api_server --model m --po 9", "http://127.0.0.1:9"),
        ("sh -c 'cd /x && vllm serve m \\\n --port 8200'", "http://127.0.0.1:8200"),
        ("./start.sh --port 8300", "http://127.0.0.1:8300"),
    ],
)
def test_the_endpoint(text, url):
    assert endpoint_of(command(text)).url == url


def test_the_command_line_beats_the_config_file_which_beats_the_environment():
    env, config = {"VLLM_API_KEY": "env"}, {"api_key": ["file", "second"], "port": 81}
    assert api_key_of(command("vllm serve m", env)) == "env"
    assert api_key_of(command("vllm serve m", env, config)) == "file"
    typed = command("vllm serve m --api-key one two", env, config)
    assert (api_key_of(typed), endpoint_of(typed).port) == ("one", 81)
    assert command("vllm serve m --config a.yaml").config_file == "a.yaml"
    assert command("vllm serve m --config=a.yaml").config_file is None  # vLLM ignores it too


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-tp 4 --pipeline_parallel_size=2", Topology(tensor=4, pipeline=2)),
        ("-dp 2", Topology(data=2, engines=(0, 1))),
        ("-dp 4 -dpl 2", Topology(data=4, engines=(0, 1, 2, 3), nodes=2, all_local=False)),
        ("-dp 2 -tp 4 -dpe -n 4", Topology(tensor=4, data=2, nodes=4, all_local=False)),
        ("-dp 4 -dpl 2 -dpr 2", Topology(data=4, engines=(2, 3), has_outside_peers=True)),
        ("-dp 4 --data-parallel-rank 3", Topology(data=4, engines=(3,), has_outside_peers=True)),
        (
            "-dp 2 -dpe -n 2 -r 1",
            Topology(data=2, engines=(1,), all_local=False, has_outside_peers=True),
        ),
        ("-dp 4 -dpm", Topology(data=4)),
        ("-tp 2 -n2", Topology(tensor=2, nodes=2, all_local=False)),
        ("--distributed-executor-backend ray", Topology(all_local=False)),
    ],
)
def test_the_parallel_sizes(flags, expected):
    assert topology_of(command(f"vllm serve m {flags}")) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("--api-key first-key-1 k2 --port 1", "--api-key *** *** --port 1"),
        ("KeyError: from-the-env", "KeyError: ***"),
        ("it was nested-secret, at last", "it was ***, at last"),
        ("{'api_key': ['x', 'y'], 'hf_token': 'z', 'seed': 1}", "{'api_key': ***, 'hf_token': ***, 'seed': 1}"),
        ("Namespace(api_key='x', token=None)", "Namespace(api_key=***, token=None)"),
        ("--hf_token unknown --seed 1", "--hf_token *** --seed 1"),
        ("sent Bearer abc.def", "sent Bearer ***"),
        ("NGC_KEY=a OTLP_HEADERS=b=c https://h/m?X-Amz-Signature=d&v=1", "NGC_KEY=*** OTLP_HEADERS=*** https://h/m?X-Amz-Signature=***&v=1"),
        ('{"accessToken": "a"} KeyError: 1', '{"accessToken": ***} KeyError: 1'),
        ("GET https://me:pw@host/ hf_" + "a" * 30, "GET https://***@host/ ***"),
        ("max_tokens=2, the token count of task2 is 1", "max_tokens=2, the token count of task2 is 1"),
    ],
)  # fmt: skip
def test_secrets_are_masked(text, expected):
    extra = """--additional-config '{"store": {"password": "nested-secret"}}'"""
    env = {"HF_TOKEN": "from-the-env", "USE_TOKEN": "1"}
    assert (
        Redactor(command(f"vllm serve m --api-key first-key-1 k2 {extra}", env))(text) == expected
    )


def test_a_shell_s_variables_are_filled_in_where_they_are_known():
    text = """sh -c 'vllm serve m --port ${PORT} --api-key "$KEY"'"""
    known = command(text, {"PORT": "81", "KEY": "k"})
    assert (endpoint_of(known).port, api_key_of(known), states_its_address(known)) == (
        81,
        "k",
        True,
    )
    unknown = command(text, {"VLLM_API_KEY": "env"})
    assert (api_key_of(unknown), states_its_address(unknown)) == ("env", False)
