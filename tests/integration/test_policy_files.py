"""Policy files as people write them, and the message for each mistake."""

import json
import os
import re
from pathlib import Path

import pytest
from pydantic import BaseModel

from tests.hostile_yaml import HOSTILE
from tools.causes_page import page
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy import bounds as files
from vllm_supervisor.policy import errors as mistakes
from vllm_supervisor.policy import failures, grammar, loading, schema
from vllm_supervisor.policy.document import PolicyError
from vllm_supervisor.policy.loading import load_policy

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def load(tmp_path, monkeypatch):
    def write_and_load(text, name="p.yaml"):
        Path(name).write_bytes(text if isinstance(text, bytes) else f"version: 1\n{text}".encode())
        return load_policy(name)

    monkeypatch.chdir(tmp_path)
    return write_and_load


def test_maps_merge_lists_are_replaced_and_null_removes(load):
    policy = load("""
hangs:
  stuck-first-request:
    when: {state: warming, unanswered_for: 5m, unexplained_for: 2m}
  shm-timeout: null
causes:
  engine-stall: {ladder: [enforce-eager]}
""")
    rule = policy.hangs["stuck-first-request"]
    assert rule.when.limits == {"unanswered_for": 300, "unexplained_for": 120}
    assert rule.without.stacks == 590
    assert "shm-timeout" not in policy.hangs
    assert policy.causes["engine-stall"].ladder == ("enforce-eager",)
    assert len(policy.causes["silent-rank"].ladder) > 1  # it shares a YAML anchor with that one


def test_siblings_mix_and_paths_are_relative_to_the_file(load):
    Path("team").mkdir()
    load("extends: [patient, no-fallback]", "team/base.yaml")
    policy = load("extends: base.yaml", "team/mine.yaml")
    assert (policy.recovery.fallback, policy.recovery.probation) == (False, 1800)


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("1.5m", 90), ("1h30m", 5400), ("2 min", 120), ("0", 0)]
)
def test_durations(load, text, seconds):
    stop = load(f"stop: {{unready_for: {text}, drain: '{text}'}}").stop
    assert (stop.unready_for, stop.drain) == (seconds, seconds)


def test_one_value_stands_for_a_list(load):
    policy = load("metrics: {tokens: ours}\ncommand_line: {whole_names: --ours}")
    assert (policy.metrics.tokens, policy.command_line.whole_names) == (("ours",), ("--ours",))


def test_a_path_may_begin_at_home(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("base.yaml").write_text("version: 1\nallow: host-ipc")
    assert load("extends: ~/base.yaml").allow == ("host-ipc",)


def test_a_hook_is_read_as_typed(load):
    hook = load(r"""
hooks:
  chat:
    events: give-up
    command: notify --to '#ops' "a; b" $HOME
    env: {A: 1, B: off, C: "\ud83d\udea8"}
    causes: gpu-oom
    timeout: 1.5m
""").hooks["chat"]
    assert hook.command == ("notify", "--to", "#ops", "a; b", "$HOME")
    assert hook.env == {"A": "1", "B": "off", "C": "\N{POLICE CARS REVOLVING LIGHT}"}
    assert (hook.events, hook.causes, hook.timeout) == (("give-up",), ("gpu-oom",), 90)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("command: curl 'SECRET", "a quote is not closed"),
        ('command: "curl SECRET', "a quote is not closed"),
        ("command: curl SECRET; true", "so ; would be an argument"),
        ("command: curl SECRET | cat", "so | would be an argument"),
        ("command: |\n      curl SECRET\n      true", "a new line would only add arguments"),
        ("command: curl \u201cSECRET\u201d", "curly quotes"),
        ("command: curl \u2013d SECRET", "a long dash"),
        ("command: curl\xa0SECRET", "a no-break space"),
        ("command: URL=SECRET curl", "put that under `env`"),
        ("command: ~/SECRET", "write its whole path"),
        ("command: [curl SECRET]", "are one word"),
        ("command: curl -H Token: SECRET", "quote a value that holds ': '"),
        ("command: [curl, {SECRET: a, SECRET: b}]", "hooks.h.command[1]: repeats the key"),
        ('command: [curl, "SECRET\\0"]', "hooks.h.command[1]: this is not free of NUL"),
        ("https://SECRET: a", "hooks.h.https:...: unknown key"),
        ("env: [A=SECRET]", "hooks.h.env: expected keys and values, each as KEY: VALUE"),
        ("env: {A:SECRET}", "hooks.h.env: an entry has no value"),
        ("env: {A: a,SECRET}", "quote a value with a comma"),
        ("env: {A=SECRET: b}", "hooks.h.env.A=...: this is not the name of a variable"),
        ("env: {A: {SECRET: null}}", "hooks.h.env.A: "),
        ("env: {A: !SECRET }", "begins with ! in quotes"),
        ("env: {A: !SECRET!a b}", "begins with ! in quotes"),
        ("env: {A: &SECRET a, B: &SECRET b}", "begins with & in quotes"),
        ('env: {A: "SECRET\\ud800"}', "half a character"),
    ],
)  # fmt: skip
def test_a_mistake_in_a_hook_is_named_without_its_secret(load, text, message):
    with pytest.raises(PolicyError) as refusal:
        load(f"hooks:\n  h:\n    {text}\n    events: verdict")
    said = "\n".join(map(str, refusal.value.mistakes))
    assert re.search(rf"p\.yaml:4: .*{re.escape(message)}", said)
    assert "SECRET" not in said


def test_values_stay_as_typed(load):
    remedy = load(
        "remedies: {r: {summary: x, since: 0.10, env: {A: off, B: 1, C: 010}, flags: {--a: 'off'}}}"
    ).remedies["r"]
    assert remedy.flags == {"--a": "off"}
    assert (remedy.env, remedy.since) == ({"A": "off", "B": "1", "C": "010"}, (0, 10))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(load, encoding):
    text = "version: 1\r\nrecovery:\r\n  fallback: no # é\r\n"
    assert load(text.encode(encoding)).recovery.fallback is False


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hangs:\n  engine-stall:\n    when:\n      unexplaned_for: 1m",
         "p.yaml:5: hangs.engine-stall.when.unexplaned_for: unknown key; did you mean 'unexplained_for'?"),
        ("extend: [patient]", "p.yaml:2: extend: unknown key; did you mean 'extends'?"),
        ("hangs:\n  engine-stall: {when: {state: servng}}", "p.yaml:3: hangs.engine-stall.when.state: unknown value 'servng'; did you mean 'serving'?"),
        ("hangs:\n  engine-stall: {when: {phase: lod}}", "p.yaml:3: hangs.engine-stall.when.phase: unknown phase 'lod'; did you mean 'load'?"),
        ("hangs:\n  engine-stal: {when: {unexplained_for: 1m}}", "p.yaml:3: hangs.engine-stal.cause: unknown cause 'engine-stal'; did you mean 'engine-stall'?"),
        ("hangs:\n  engine-stal: null", "p.yaml:3: hangs.engine-stal: there is no such key to remove; did you mean 'engine-stall'?"),
        ("hangs:\n  mine: {cause: unknown, when: {state: serving}}", "p.yaml:3: hangs.mine.when: this would match a healthy server"),
        ("hangs:\nengine-stall: {}", "p.yaml:2: hangs: has no value"),
        ("causes:\n  unknown:\n    ladder:\n      - no-p2p\n      - eager", "p.yaml:6: causes.unknown.ladder[1]: unknown remedy 'eager'"),
        ("causes:\n  mine: {ladder: [no-p2p]}", "p.yaml:3: causes.mine.summary: this key is required"),
        ("causes:\n  server-killed: null", "p.yaml:3: causes.server-killed: every policy must define this cause"),
        ("remedies:\n  roll-back-image: null", "p.yaml:3: remedies.roll-back-image: is removed, but "),
        ("remedies:\n  r: {summary: x}", "p.yaml:3: remedies.r: a remedy needs flags"),
        ("remedies:\n  r:\n    summary: x\n    flags: {-tp: 2}", "p.yaml:5: remedies.r.flags.-tp: '-tp' is not a long flag"),
        ("allow: [shorten-contex]", "p.yaml:2: allow[0]: unknown remedy 'shorten-contex'; did you mean 'shorten-context'?"),
        ("signatures:\n  s: {match: '(a', cause: unknown}", "p.yaml:3: signatures.s.match: not a pattern in RE2 syntax"),
        ("signatures:\n  s: {match: 'a|', cause: unknown}", "p.yaml:3: signatures.s.match: this pattern matches an empty line"),
        ('signatures:\n  s: {match: "\\d", cause: unknown}', "p.yaml:3: not YAML: a backslash in double quotes; put patterns and paths in 'single quotes'"),
        ("recovery:\n  budget: {restarts: many}", "p.yaml:3: recovery.budget.restarts: expected a whole number"),
        ("recovery:\n  backoff: {jitter: 2}", "p.yaml:3: recovery.backoff.jitter: must be less than or equal to 1"),
        ("probes: {interval: 0s}", "p.yaml:2: probes.interval: must be more than zero"),
        ("probes: fast", "p.yaml:2: probes: expected keys and values"),
        ("hooks:\n  h:\n    events: verdict\n    command: x\n    causes: [gpu-om]", "p.yaml:6: hooks.h.causes[0]: unknown cause 'gpu-om'; did you mean 'gpu-oom'?"),
        ("hooks:\n  h: {events: give_up, command: x}", "p.yaml:3: hooks.h.events: unknown value 'give_up'; did you mean 'give-up'?"),
        ("hooks:\n  h: {events: [], command: x}", "p.yaml:3: hooks.h: give a command and at least one event"),
        ("remedies:\n  r: {summary: x, flags: {--enforce-eager: yes}}", "p.yaml:3: remedies.r.flags.--enforce-eager: write true or false for a switch"),
        ("stop: {drain: 30}", "p.yaml:2: stop.drain: '30' is not a duration"),
        ("stop.drain: 1m", "p.yaml:2: stop.drain: unknown key; write `stop:` and indent"),
        ("stop:\n  hooks: {}", "p.yaml:3: stop.hooks: unknown key; it belongs at the top of the file"),
        ("observe: true", "p.yaml:2: observe: unknown key; it belongs at the top of a config file"),
        ("stop:\n  grace: 1s\n  drain:1m\n\nallow: []", "p.yaml:4: not YAML: expected KEY: VALUE"),
        ("stop:\n  grace: 1s\n   drain: 1m", "p.yaml:4: not YAML: a colon out of place; check the indent"),
        ("stop: {}\n---\nallow: []", "p.yaml:3: not YAML: a second document"),
        ("stop: !include stop.yaml", "p.yaml:2: tags are not read"),
        ("stop:\n  drain\u200b: 1s", "p.yaml:3: an invisible character"),
        (b"version: 1\rstop:\r  drain:\xc2\xa01s", "p.yaml:3: a no-break space"),
        ("stop: {}\nstop: {}", "p.yaml:3: stop: repeats the key on line 2"),
        ("stop:\n\tgrace: 1s", "p.yaml:3: not YAML: a tab; use spaces"),
        ("stop:\n  grace:\xa01s", "p.yaml:3: a no-break space"),
        ("signatures:\n  s: {match: \u2018oops\u2019, cause: unknown}", "p.yaml:3: curly quotes"),
        ("extends: [defualt]", "p.yaml:2: extends[0]: no file or built-in policy named 'defualt'; did you mean 'default'?"),
        ("extends: [p.yaml]", "p.yaml:2: extends[0]: a cycle: p.yaml -> p.yaml"),
        ('extends: ""', "p.yaml:2: extends: no file or built-in policy named ''"),
        pytest.param(f"extends: {'x' * 300}", "is not a usable path", id="long name"),
        ("extends: [gone.yaml]", "p.yaml:2: extends[0]: cannot read gone.yaml"),
        (b"```yaml\nversion: 1\n```", "p.yaml:1: a Markdown fence"),
        (b"", "p.yaml:1: the file is empty"),
        (b"version: 2", "p.yaml:1: version: this supervisor reads `version: 1`"),
        (b"allow: []", "p.yaml:1: version: this supervisor reads `version: 1`"),
        (b"version: 1\n# caf\xe9", "p.yaml:2: not UTF-8 text"),
        (b"version: 1\n\x00", "p.yaml:2: not YAML: it holds a control character"),
    ],
)  # fmt: skip
def test_a_mistake_names_its_file_line_and_key(load, text, message):
    with pytest.raises(UsageError) as refusal:
        load(text)
    assert message in str(refusal.value)


def matching(*patterns):
    return f"signatures:\n  s:\n    cause: unknown\n    match: {json.dumps(patterns)}"


EXCESSES = {
    **{name: (text, f"p.yaml:{line + 1}: {said}") for name, (text, line, said) in HOSTILE.items()},
    "a large file": ("#" * 2**20, "p.yaml is larger than the limit of 1 MiB"),
    "a long value": ("a: " + "x" * 32_001, "p.yaml:2: a key or value may have 32,000 characters"),
    "a long quote": ("stop: {drain: " + "1" * 9000 + "}", "111' is not a duration"),
    "a huge number": ("retention: {incidents: " + "9" * 5000 + "}", "this number is too large"),
    "an endless file": ("extends: /dev/zero", "p.yaml:2: extends: /dev/zero is larger than"),
    "a wide extends": (f"extends: {['patient'] * 40}", "extends[32]: a policy may be made of 32"),
    "a backreference": (matching(r"(a)\1"), "match[0]: not a pattern in RE2 syntax"),
    "a look-ahead": (matching("(?=a)b"), "match[0]: not a pattern in RE2 syntax"),
    "nested repeats": (matching("(a{999}){999}"), "invalid repetition size"),
    "large patterns": (matching(*[r"\pL{100}"] * 10), "p.yaml:2: signatures: the patterns together are too large"),
    "one huge pattern": (matching(r"\pL{999}"), "p.yaml:5: signatures.s.match[0]: not a pattern in RE2 syntax: pattern too large"),
}  # fmt: skip


@pytest.mark.parametrize("name", EXCESSES)
def test_an_excess_is_refused_in_a_few_words(load, name):
    text, message = EXCESSES[name]
    with pytest.raises(UsageError, match=re.escape(message)) as refusal:
        load(text)
    assert len(str(refusal.value)) < 700


def test_only_the_first_mistakes_are_listed(load):
    with pytest.raises(PolicyError) as refusal:
        load("".join(f"key{n}: {'null' if n % 2 else 1}\n" for n in range(80)))
    assert len(refusal.value.mistakes) == mistakes.MAX_MISTAKES


def test_links_hide_no_cycle(load):
    Path("link.yaml").symlink_to("p.yaml")
    Path("loop.yaml").symlink_to("loop.yaml")
    with pytest.raises(UsageError, match=r"a cycle: p\.yaml -> link\.yaml"):
        load("extends: link.yaml")
    with pytest.raises(UsageError, match=r"loop\.yaml"):
        load("extends: loop.yaml")


def test_a_diamond_s_files_count_once_towards_the_limit(load, monkeypatch):
    for name, parent in ("a", "c.yaml"), ("b", "c.yaml"), ("c", "default"):
        Path(f"{name}.yaml").write_text(f"version: 1\nextends: {parent}")
    Path("p.yaml").write_text("version: 1\nextends: [a.yaml, b.yaml]")
    read = set()
    loading.read_policy(Path("p.yaml"), read)
    monkeypatch.setattr(loading, "MAX_FILES", len(read))
    load_policy("p.yaml")
    monkeypatch.setattr(loading, "MAX_FILES", len(read) - 1)
    with pytest.raises(UsageError, match="files at most"):
        load_policy("p.yaml")


def test_a_pipe_is_read_but_not_waited_for_without_end(load, monkeypatch):
    monkeypatch.setattr(files, "PATIENCE", 0)
    os.mkfifo("nobody.yaml")
    with pytest.raises(UsageError, match=r"cannot read nobody\.yaml: not a file, and it did not"):
        load("extends: nobody.yaml")
    reading, writing = os.pipe()
    os.write(writing, b"version: 1\nallow: host-ipc")
    os.close(writing)
    assert load_policy(f"/dev/fd/{reading}").allow == ("host-ipc",)
    os.close(reading)


def test_a_mistake_in_an_extended_file_is_placed_there(load):
    Path("base.yaml").write_text("version: 1\n\nstop: {grace: soon}")
    with pytest.raises(UsageError, match=r"^base\.yaml:3: stop\.grace: "):
        load("extends: [base.yaml]")


def test_the_reference_explains_every_key_and_its_examples_load(load):
    text = (DOCS / "policy.md").read_text()
    classes = [*vars(schema).values(), *vars(grammar).values(), *vars(failures).values()]
    sections = [kind for kind in classes if isinstance(kind, type) and issubclass(kind, BaseModel)]
    keys = {key for section in sections for key in section.model_fields}
    assert not {key for key in keys if not re.search(rf"[`.]{key}[`.]", text)}
    examples = re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)
    assert examples
    for example in examples:
        load(example.encode())


def test_the_causes_page_is_current():
    assert (DOCS / "causes.md").read_text() == page(), "run `make docs`"


def test_reading_an_unchanged_policy_again_makes_no_second_copy(tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text("{version: 1, probes: {interval: 3s}}")
    first = load_policy(str(path))
    assert load_policy(str(path)) is first
    path.write_text("{version: 1, probes: {interval: 4s}}")
    assert load_policy(str(path)).probes.interval == 4


def test_a_removed_remedy_leaves_the_built_in_ladders(load):
    policy = load(b"version: 1\nremedies: {enforce-eager: null}")
    assert policy.causes["cudagraph-failure"].ladder == ("piecewise-graphs",)
    assert policy.causes["silent-rank"].ladder_while["starting"] == ("no-p2p",)
    assert policy.exceptions["model-not-traced"].ladder == ()


@pytest.mark.parametrize(
    "text",
    [
        "signatures: {gpu-memory-busy: {match: 'my text'}}",
        "logs: {start: {supervisor: null}}",
        "signatures: {import-failed: {match: mine, cause: unknown}}",
    ],
)
def test_what_a_release_allowed_still_loads(load, text):
    assert load(f"version: 1\n{text}".encode()).version == "1"
