"""Config files, and the mistakes that people make in them."""

import re
from pathlib import Path

import pytest

from tests.harness import cli
from tests.hostile_yaml import HOSTILE
from vllm_supervisor.daemon.settings import from_file
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.document import read_document
from vllm_supervisor.policy.loading import Config, Entry, parse_config

ROOT = Path(__file__).parents[2]


@pytest.fixture
def load(tmp_path):
    def write_and_load(text):
        (tmp_path / "c.yaml").write_text(text)
        return from_file(tmp_path / "c.yaml")

    return write_and_load


def test_values_are_read_as_typed_and_paths_from_the_file(load, tmp_path):
    (tmp_path / "mine.yaml").write_text("version: 1\nallow: [host-ipc]")
    settings = load("""
version: 1
state_dir: state
docker_host: /run/my.sock
targets:
  a: {command: "env 'two words' $HOME", env: {X: off, Y: 0.10}, companion_logs: a.log}
  b: {container: b, policy: mine.yaml, url: "http://h:1/v1/"}
""")
    a, b = settings.specs
    assert a.launch.argv == ("env", "two words", "$HOME")
    assert (a.launch.env["X"], a.launch.env["Y"]) == ("off", "0.10")
    assert (a.companion_logs, settings.state_dir) == ((tmp_path / "a.log",), tmp_path / "state")
    assert (a.policy.allow, b.policy.allow, b.url) == ((), ("host-ipc",), "http://h:1")
    assert settings.docker_host == "unix:///run/my.sock"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("targets: {}", ":2: targets: give at least one target"),
        ("target: {a: {container: a}}", ":2: target: unknown key; did you mean 'targets'?"),
        ("targets: [a]", ":2: targets: expected keys and values"),
        ("targets:\n  a: {containr: a}", ":3: targets.a.containr: unknown key; did you mean 'container'?"),
        ("targets:\n  a: {container: a, label: b}", ":3: targets.a: give one of command, container, label and sidecar"),
        ("targets:\n  a: {container: a, env: {X: 1}}", "env goes with command"),
        ("targets:\n  a: {label: a, url: 'http://h'}", "url cannot go with label"),
        ("targets:\n  a: {container: a/../b}", "is not a container's name"),
        ("targets:\n  a/b: {container: a}", "is not a name"),
        ("targets:\n  a: {container: x}\n  b: {container: x}", ":4: targets.b.container: the target a has it already"),
        ("targets:\n  a: {command: vlm serve}", ":3: targets.a.command: vlm: command not found"),
        ("targets:\n  a: {command: \"true 'open\"}", "a quote is not closed"),
        ("targets:\n  a: {command: true serve m}\n  b: {command: true serve n}", ":4: targets.b.command: the target a has this address"),
        ("targets:\n  a: {container: a, policy: patiant}", ":3: targets.a.policy: no file or built-in policy named 'patiant'"),
        ("targets:\n  a: {command: true serve m}\n  b: {container: b, url: 'http://localhost:8000'}", ":4: targets.b.url: the target a has"),
        ("listen: 0.0.0.0:8000\ntargets: {a: {command: true serve m}}", "`listen` has this address"),
        ("targets: {a: {command: 'true serve m # --port 1'}}", "so # would be an argument"),
        ("targets: {a: {command: 'true serve m 2>&1'}}", "so 2> would be an argument"),
        ("targets: {a: {command: env, env: {HF_TOKEN=secret}}}", "targets.a.env: an entry has no value; write KEY: VALUE"),
        ("targets: {a: {command: env, env: {KEY: *secret}}}", "begins with * in quotes"),
        ("listen: 9847\ntargets: {a: {container: a}}", ":2: listen: takes HOST:PORT"),
        pytest.param(f"listen: h:{'9' * 5000}\ntargets: {{}}", ":2: listen: takes HOST:PORT", id="huge port"),
        pytest.param("targets:\n a: &a {label: a}" + "".join(f"\n t{n}: *a" for n in range(1000)), ":2: targets: give 1,000 at most", id="many"),
        ("listen: http://h:1\ntargets: {a: {container: a}}", ":2: listen: takes HOST:PORT"),
        ("observe: maybe\ntargets: {a: {container: a}}", ":2: observe: expected true or false"),
        ("targets:\n  a: {container: a, observe: true}", ":3: targets.a.observe: unknown key; it belongs at the top of the file"),
        ("targets: {a: {container: a}}\nhooks: {}", ":3: hooks: unknown key; it belongs at the top of a policy"),
        ("targets:\n  a: {container: a, log: a.log}", ":3: targets.a: log goes with a url alone"),
        ("targets:\n  a: {url: 'http://h', log: [a, b]}", ":3: targets.a.log: expected a single value"),
        ("targets:\n  a: {container: a}\n  a: {container: b}", ":4: targets.a: repeats the key on line 3"),
        ("targets:\n\ta: {container: a}", ":3: not YAML: a tab; use spaces"),
        ("targets:\n  a: {command: env, env: {KEY: !secret }}", ":3: tags are not read"),
        ("docker_host: ssh://h\ntargets: {a: {container: a}}", ":2: docker_host: takes an address"),
    ],
)  # fmt: skip
def test_a_mistake_is_named_with_its_line(load, text, message):
    with pytest.raises(UsageError, match=re.escape(message)) as error:
        load(f"version: 1\n{text}")
    assert "secret" not in str(error.value).partition("c.yaml")[2]


IMPOSSIBLE = "a number, date or tagged value is impossible"
VLLM_S_OWN = {
    **{name: (text, f"line {line}: {said}") for name, (text, line, said) in HOSTILE.items()},
    "a large file": ("#" * 2**20 + "\n", "larger than the limit of 1 MiB"),
    "a huge number": ("port: 0x" + "f" * 5000, IMPOSSIBLE),
    "no such day": ("revision: 2026-02-30", IMPOSSIBLE),
    "a date as a key": ("additional-config: {2026-02-03: a}", IMPOSSIBLE),
    "a wrong tag": ("a: !!bool secret", IMPOSSIBLE),
    "another wrong tag": ("a: !!timestamp secret", IMPOSSIBLE),
}


@pytest.mark.parametrize("name", VLLM_S_OWN)
def test_vllm_s_own_config_file_has_limits_too(load, tmp_path, name):
    text, message = VLLM_S_OWN[name]
    (tmp_path / "v.yaml").write_text(text)
    with pytest.raises(UsageError, match=re.escape(f"--config file {tmp_path}/v.yaml: {message}")):
        load(f"version: 1\ntargets:\n a:\n  command: true serve m --config {tmp_path}/v.yaml")


@pytest.mark.parametrize("style", ["|", ">", ""])
def test_a_pasted_command_may_have_continued_lines(load, style):
    text = f"version: 1\ntargets:\n a:\n  command: {style}\n   true \\ \n   serve \\\n   m\n   --port 1\n"
    assert load(text).specs[0].launch.argv == ("true", "serve", "m", "--port", "1")


@pytest.mark.parametrize(("word", "observe"), [("true", True), ("Yes", True), ("off", False)])
def test_an_observer_s_file_saved_on_windows(tmp_path, word, observe):
    text = f"version: 1\nobserve: {word}\ntargets:\n a:\n  log: 1\n  url: >\n   http://h:1\n"
    (tmp_path / "c.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    config = parse_config(read_document(tmp_path / "c.yaml"))
    target = config.targets["a"]
    assert (config.observe, target.url, target.log) == (observe, "http://h:1", "1")


def test_check_tells_a_config_from_a_policy(tmp_path):
    (tmp_path / "bad.yaml").write_text("version: 1\ntarget: {a: {}}")
    (tmp_path / "policy.yaml").write_text("version: 1\nallow: []\nobserve: true")
    good = [ROOT / "deploy/supervisor.yaml", ROOT / "systemd/config.yaml", "patient"]
    done = cli("check", *good, tmp_path / "bad.yaml", tmp_path / "policy.yaml")
    assert "policy.yaml:3: observe: unknown key; it belongs at the top of a config" in done.stderr
    assert (done.returncode, done.stdout.count(": ok")) == (2, 3)
    assert "bad.yaml:2: target: unknown key; did you mean 'targets'?" in done.stderr


def test_the_manual_explains_every_key_and_its_example_loads(load):
    text = (ROOT / "docs/config.md").read_text()
    assert not [
        key for key in (*Config.model_fields, *Entry.model_fields) if f"`{key}`" not in text
    ]
    example = re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1]
    assert len(load(example.replace("command: vllm", "command: env")).specs) == 3
