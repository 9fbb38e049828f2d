"""Secrets are masked whatever they look like, and masking changes nothing else."""

import gzip
import json
import re
import shlex
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from tests.timeline import API, ENGINE, WORKER, Attached, World, command, policy
from vllm_supervisor.model.history import Applied, Failure, History, Served
from vllm_supervisor.model.launch import Change
from vllm_supervisor.model.states import Stage
from vllm_supervisor.offline.replay import replay
from vllm_supervisor.store.recordings import decode, encode
from vllm_supervisor.vllm.secrets import Redactor, launch_id, shell_words, without_secrets

ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"
LOAN = """
remedies:
  spare-cache:
    summary: Use the spare cache.
    %s
causes: {silent-rank: {ladder: [spare-cache], ladder_while: {warming: [spare-cache]}}}
"""


def written(world):
    """Everything that reaches events, hooks, status, incidents and recordings."""
    records = [asdict(each) for each in (*world.announced, *world.incidents, world.status)]
    recordings = [gzip.decompress(encode(r.recording, r.scrub)).decode() for r in world.recordings]
    return "\n".join([json.dumps(records), *recordings])


def crashed(flags, *lines, **options):
    world = World(f"-tp 2 {flags}", **options).serving()
    world.server.add(999, API, " ".join(world.server.launch.argv))
    world.run(5)
    for line in lines:
        world.server.say(line, WORKER, "ERROR")
    world.server.exit(1)
    return world.serving()


def config(value):
    return f"--additional-config {shlex.quote(json.dumps(value))}"


@pytest.mark.parametrize("odd", ["@", "/", "@/", "/@", "#", "?", ":", " ", "'", '"', '",', "\\", "%40", "&;)", "é"])  # fmt: skip
@pytest.mark.parametrize("place", ["flag", "json", "variable"])
def test_a_url_s_password_may_hold_anything(odd, place):
    url = f"redis://me:Zq7{odd}Xv9@cache:6379/0"
    flags = {"flag": f"--otlp-traces-endpoint {shlex.quote(url)}", "json": config({"url": url})}
    env = {"VLLM_CACHE_URL": url} if place == "variable" else {}
    text = written(crashed(flags.get(place, ""), f"OSError: no {url} or {url!r}", env=env))
    assert "@cache:6379/0" in text
    assert not re.findall("Zq7|Xv9", text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("no redis://:a@b/c@cache/0 here", "no redis://***@cache/0 here"),
        (f"https://aws:{'k/' * 900}@host/x", "https://***@host/x"),
        ("a://u:1/p@h,b://v:q@r@i", "a://***@h,b://***@i"),
        ('{"auth": {"user": "a", "x": ["b", "}"]}, "seed": 1}', '{"auth": ***, "seed": 1}'),
        ('{"pwd" :  "a \\" b", "seed": 1}', '{"pwd" :  ***, "seed": 1}'),
        ('"{\\"pass\\": \\"a b\\", \\"seed\\": 1}"', '"{\\"pass\\": ***, \\"seed\\": 1}"'),
        ("Client(auth=('me', 'pw'), seed=1)", "Client(auth=***, seed=1)"),
        ("Authorization: Basic bWU6cHc=", "Authorization: ***"),
        ("Server=db;UID=me;PWD=x1;", "Server=db;UID=me;PWD=***;"),
        ("password: memory was refused", "password: *** was refused"),
        *((text, text) for text in (
            "hf://org/model@main https://hub.example:8443/model@main http://[::1]:80/a@b",
            '{"url":"http://host:80","mail":"me@example.org"}',
            "pass_config={'fuse': 1} bypass=1 author=me max_tokens=2 SSH_ASKPASS=/x tokenizer=t",
            "in the forward pass: CUDA out of memory",
        )),
    ],
)  # fmt: skip
def test_secrets_that_are_not_the_launch_s_own(text, expected):
    world = World().serving()
    assert world.target.server.scrub(text) == expected


NAMES = "auth pwd pass passphrase creds cookie apikey secretkey secrets dbPass basicAuth requirepass dsn VLLM_DB_PASS REDIS_PASS MYSQL_PWD REDISCLI_AUTH PGPASSWORD SSHPASS GITHUB_PAT S3_KEY VLLM_PASSWORD_2"  # fmt: skip


@pytest.mark.parametrize("name", NAMES.split())
def test_more_names_are_those_of_secrets(name):
    given = ("", {name: "Zq7-Xv9"}) if name.isupper() else (config({name: "Zq7-Xv9"}), {})
    text = written(crashed(given[0], "OSError: refused Zq7-Xv9", env=given[1]))
    assert ("refused ***" in text, "Zq7" in text) == (True, False)


def test_all_below_a_secret_name_is_secret_and_so_is_a_short_value():
    flags, env = config({"auth": {"basic": "Zq7-Xv9"}}), {"VLLM_DB_PASS": "Z,q7"}
    text = written(crashed(flags, "OSError: Zq7-Xv9 VLLM_DB_PASS=Z,q7", env=env))
    assert "q7" not in text


def test_the_working_directory_is_no_password():
    redact = Redactor(command("vllm serve m", {"PWD": "/srv/models", "OLDPWD": "/srv/other"}))
    assert redact("/srv/models /srv/other") == "/srv/models /srv/other"


@pytest.mark.parametrize("key", ["memory", "illegal", "vllm", "VLLM", "model", "ERROR", "RuntimeError", "2", "300"])  # fmt: skip
def test_a_key_that_is_an_ordinary_word_changes_nothing_that_is_written(key):
    def outcome(key):
        world = crashed(f"--api-key {key} --gpu-memory-utilization 0.5", ILLEGAL)
        saved = world.recordings[0]
        assert (
            replay(decode(encode(saved.recording, saved.scrub)), policy()).incident
            == saved.incident
        )
        return written(world)

    assert outcome(key) == outcome("Zq7-Xv9")


@pytest.mark.parametrize(
    "typed",
    [
        "/bin/vllm serve m --api-key %s",
        "/bin/vllm serve m --api-key Zq7-Xv9 %s --port 1",
        "/bin/vllm serve m --api-k %s",
        "/bin/vllm serve m --hf-tok=%s",
        "env VLLM_API_KEY=%s /bin/vllm serve m",
        "sh -c '/bin/vllm serve m --api-k %s'",
    ],
)
def test_such_a_key_is_masked_where_it_is_the_key_and_nowhere_else(typed):
    weak, strong = command(typed % "vllm"), command(typed % "Xv9-Zq7")
    assert shell_words(without_secrets(weak)) == shell_words(without_secrets(strong))
    assert launch_id(weak) == launch_id(strong)
    assert (
        Redactor(weak)("the key is vllm; {'api_key': ['vllm']}")
        == "the key is ***; {'api_key': ***}"
    )


def test_an_unusual_word_is_still_masked_anywhere():
    assert "swordfish" not in written(crashed("--api-key swordfish", "KeyError: swordfish"))


def test_no_word_that_the_policy_looks_for_is_lost_by_being_the_key():
    rules, path = policy(), Path(__file__).with_name("signature_examples.yaml")
    examples = yaml.load(path.read_text(), yaml.CSafeLoader).values()
    lines = {line for texts in examples for text in texts for line in text.splitlines()}
    changed = []
    for key in set(
        re.findall(r"(?<= )[A-Za-z][a-z]{2,}(?= )", "\n".join(rules.line_meanings.sources))
    ):
        redact = Redactor(command(f"vllm serve m --api-key {key}"), rules)
        for line in (line for line in lines if key in line):
            before, after = (
                dict(rules.line_meanings.search(t)).keys() for t in (line, redact(line))
            )
            changed += [(key, line)] * (before != after)
    assert not changed


@pytest.mark.parametrize(
    ("flags", "variable"),
    [("--otlp-traces-endpoint http://me:a/%s@host", ""), (config({"pwd": "%s"}), ""), ("", "VLLM_DB_PASS")],
)  # fmt: skip
def test_rotating_a_secret_is_no_change_and_another_change_is(flags, variable):
    def digest(secret, more=""):
        env = {variable: secret} if variable else {}
        return launch_id(command(f"vllm serve m {flags.replace('%s', secret)}{more}", env))

    assert digest("Zq7-Xv9") == digest("Xv9-Zq7") != digest("Zq7-Xv9", " --seed 1")


@pytest.mark.parametrize(
    ("flags", "env", "stored_as"),
    [
        ("--api-key hush-hush", {}, "1513b26aebb62024"),
        ("--api-key vllm", {}, "fdd8320429667558"),
        ("--otlp-traces-endpoint http://me:a@b/c@host", {}, "b8a2debdc69df97f"),
        (config({"auth": "Zq7-Xv9", "token": "Xv9-Zq7"}), {}, "d5d88184707b0674"),
        ("", {"VLLM_DB_PASS": "Zq7-Xv9"}, "46a3b8a5ecc368e8"),
    ],
)
def test_a_history_of_the_last_release_is_still_this_launch_s(flags, env, stored_as):
    cure = Applied(
        "no-p2p", Change(env={"NCCL_P2P_DISABLE": "1"}), Failure("silent-rank", Stage.SERVING), 600
    )
    history = History(stored_as, remedies=(cure,), served=(Served(stored_as, "0.32.0", "", 0),))
    world = World(flags, env=env, history=history).serving()
    assert world.status.remedies == ("no-p2p",)
    assert [each.launch_id for each in world.target.history.served] == [
        launch_id(world.target.command)
    ]
    assert not World(f"{flags} --seed 1", env=env, history=history).serving().status.remedies


LOANS = {
    "a variable": "env: {CACHE_TOKEN: Zq7-Xv9}",
    "a URL": "env: {CACHE_URL: 'redis://me:Zq7/Xv9@spare'}",
    "a flag": "flags: {--hf-token: Zq7-Xv9}",
    "a key of a flag": "flags: {--kv-transfer-config.extra.pwd: Zq7-Xv9}",
    "beside a formula": "env: {CACHE_TOKEN: Zq7-Xv9}\n    compute: {--max-num-seqs: {step_down: [8]}}",
    "the user's own, edited": "compute: {VLLM_CACHE_URL: {replace: {main: spare}}}",
}
OWN = {"VLLM_CACHE_URL": "redis://me:Xv9/Zq7@main"}


def cured(loan):
    def plant(server):
        if server.launch == server.world.target.launch:
            server.hang(1)

    return World(rules=LOAN % LOANS[loan], on_launch=plant, env=OWN).serving()


def as_stored(world):
    return world.target.history.without_secrets(world.target.server.scrub)


@pytest.mark.parametrize("loan", LOANS)
def test_a_remedy_s_secret_is_written_nowhere_and_the_remedy_replays(loan):
    world = cured(loan)
    assert "Zq7" in repr((world.launches[-1], world.launches[-1].env))
    world.server.say(
        f"OSError: {world.launches[-1].argv} {world.launches[-1].env}", ENGINE, "ERROR"
    )
    world.server.exit(1)
    assert "Zq7" not in written(world)
    saved = world.recordings[-1]
    replayed = replay(decode(encode(saved.recording, saved.scrub)), world.target.policy).incident
    assert (replayed.cause, replayed.remedies) == ("unknown", ("spare-cache",))


@pytest.mark.parametrize("loan", LOANS)
def test_the_next_supervisor_has_the_secret_again(loan):
    first = cured(loan)
    history = as_stored(first)
    assert "Zq7" not in json.dumps(asdict(history))
    second = World(rules=LOAN % LOANS[loan], env=OWN, history=history).serving()
    assert second.launches == first.launches[-1:]
    options = {"rules": LOAN % LOANS[loan], "history": history}
    assert Attached(first.target.launch, first.launches[-1], **options).status.remedies == (
        "spare-cache",
    )


def test_a_secret_follows_the_policy_and_a_mask_is_never_launched():
    history = as_stored(cured("a variable"))

    def launched(loan):
        return World(rules=LOAN % loan, env=OWN, history=history).serving().launches[0].env

    assert launched("env: {CACHE_TOKEN: rotated}") == OWN | {"CACHE_TOKEN": "rotated"}
    assert launched("env: {OTHER: '1'}") == OWN


def test_advice_does_not_quote_a_remedy_that_may_not_be_applied():
    rules = LOAN % "env: {CACHE_PASS: Zq7 Xv9}\n    needs_allow: true"
    world = World(rules=rules, on_launch=lambda server: server.hang(1))
    assert "CACHE_PASS=" in world.verdict()[0].advice[0]
    assert not re.findall("Zq7|Xv9", written(world))
