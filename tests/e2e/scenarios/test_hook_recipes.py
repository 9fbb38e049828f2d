"""The recipes of docs/config.md: the shipped hooks, with the policies as the page gives them."""

import json
import os
import re
import shutil
import socket
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest

from tests.harness import free_port, in_background
from tests.integration.simulated import QUICK, Simulated
from vllm_supervisor.simulator.faults import Fault

PROJECT = Path(__file__).parents[3]
HOOKS = PROJECT / "deploy" / "hooks"
PAGE = (PROJECT / "docs" / "config.md").read_text()
SECRET = "T0/B0/secret_part"
NO_PROXY = {"no_proxy": "*"}
TRIAL = re.search(r"echo '(.*)'", PAGE)[1]
STALE_DEVICES = "device >= 0 && device < num_gpus INTERNAL ASSERT FAILED"

RAY = """#!/bin/sh
case "$*" in *--haed*) exit 2 ;; *--help) exit 0 ;; esac
echo "$*" >>"$0.calls"
"""


def policy_under(heading, folder):
    """With the page's paths led into the repository and the test's folder."""
    snippet = re.search(rf"^### {heading}\n.*?```yaml\nversion: 1\n(.*?)```", PAGE, re.S | re.M)[1]
    assert "/proc" not in snippet.replace("/proc/sys/vm/drop_caches", "")
    places = {
        "/etc/vllm-supervisor/hooks": HOOKS,
        "/etc/vllm-supervisor": folder,
        "/proc/sys/vm": folder,
    }
    return QUICK + re.sub("|".join(places), lambda found: str(places[found[0]]), snippet)


def run(program, *arguments, stdin="", **env):
    ours = {name: value for name, value in os.environ.items() if not name.startswith("CHAT_")}
    options = {"capture_output": True, "text": True, "timeout": 120, "env": ours | NO_PROXY | env}
    return subprocess.run([HOOKS / program, *arguments], input=stdin, **options)


def once(folder, message):
    (token := folder / "token").touch()
    return Fault("raise", "warm-up", 0, token=str(token), message=message)


def succeeded(daemon, hook):
    return daemon.metric("hook_runs_total", hook=hook, result="ok")


@pytest.fixture
def webhook(tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            assert (self.path, self.headers["Content-Type"]) == (f"/{SECRET}", "application/json")
            server.messages.append(json.loads(body))
            status, text = server.answers.pop(0) if server.answers else (200, "ok")
            self.send_response(status)
            self.send_header("Location", server.url)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.messages, server.answers = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/{SECRET}"
        (tmp_path / "chat-webhook").write_text(f"{server.url}\n")
        Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def ray(tmp_path):
    (program := tmp_path / "ray").write_text(RAY)
    program.chmod(0o755)
    program.with_suffix(".calls").touch()
    return program


@pytest.fixture
def _quick_sync(tmp_path, monkeypatch):
    """The real one takes as long as the rest of the machine makes it."""
    (tmp_path / "sync").symlink_to(shutil.which("true"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")


def text_of(message):
    """As the chat shows it; all of it is plain text that Slack would take."""
    texts = [block["text"] for block in message["blocks"]]
    assert all(text["type"] == "plain_text" and 0 < len(text["text"]) <= 3000 for text in texts)
    assert message["text"] == texts[0]["text"]
    return "\n".join(text["text"] for text in texts)


def test_the_chat_hears_of_a_hang_and_its_end(tmp_path, webhook):
    (token := tmp_path / "token").touch()
    hang = Fault("freeze", "first-request", 1, token=str(token))
    policy, env = policy_under("Post to a chat", tmp_path), NO_PROXY | {"CHAT_HOST_NAME": "gpu-7"}
    with Simulated(tmp_path, "-tp", 2, faults=[hang], policy=policy, env=env) as daemon:
        daemon.wait_for(lambda: len(daemon.events("hook")) == 2)
        assert succeeded(daemon, "chat") == 2
    verdict, recovery = map(text_of, webhook.messages)
    assert "vllm on gpu-7 failed (silent-rank, rank 1); restarting" in verdict
    assert "More: vllm-supervisor incidents 1" in verdict
    assert re.search(r"vllm on gpu-7 serves again after \d+ .*\nIt runs as you gave it", recovery)


def test_giving_up_calls_for_a_person_and_the_log_stays_text(tmp_path, webhook):
    loud = f"No CUDA GPUs are available <!channel> @here <http://127.0.0.1/|fix> {'long ' * 900}"
    policy = policy_under("Post to a chat", tmp_path)
    with Simulated(
        tmp_path, faults=[Fault("raise", "load", 0, message=loud)], policy=policy, env=NO_PROXY
    ) as daemon:
        daemon.wait_for(lambda: len(webhook.messages) == 4 and daemon.events("retry"))
    _, _, verdict, give_up = map(text_of, webhook.messages)
    assert verdict.endswith("giving up")
    assert "is down and needs a person (cuda-device-mismatch" in give_up
    assert "Try: No GPU is visible." in give_up
    assert "!channel" in give_up
    assert not re.search("<|@|://", give_up)
    assert "channel" not in webhook.messages[1]["text"]
    assert SECRET not in daemon.stderr.read_text()


@pytest.mark.parametrize(
    ("answers", "tries", "complaint"),
    [
        ([(429, "")], 2, ""),
        ([(404, "no_service")], 1, "the webhook answered 404 (no_service)\n"),
        ([(404, f"Cannot POST /{SECRET}")], 1, "the webhook answered 404\n"),
        ([(302, "")], 1, "the webhook answered 302\n"),
    ],
)
def test_a_refusal_is_retried_or_explained(webhook, answers, tries, complaint):
    webhook.answers += answers
    done = run("chat.py", stdin=TRIAL, CHAT_WEBHOOK_URL=webhook.url)
    assert (done.returncode, done.stdout, done.stderr) == (bool(complaint), "", complaint)
    assert len(webhook.messages) == tries


@pytest.mark.parametrize(
    ("variable", "url"),
    [
        ("CHAT_WEBHOOK_URL", f"127.0.0.1:PORT/{SECRET}"),
        ("CHAT_WEBHOOK_URL", f"http://127.0.0.1:PORT/{SECRET} # ours"),
        ("CHAT_WEBHOOK_URL", "http://127.0.0.1:secret_part/"),
        ("CHAT_WEBHOOK_URL_FILE", f"http://127.0.0.1:PORT/{SECRET}"),
    ],
)
def test_a_mistyped_url_is_not_shown(variable, url):
    done = run("chat.py", stdin=TRIAL, **{variable: url.replace("PORT", str(free_port()))})
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) == 1
    assert "secret" not in done.stdout + done.stderr


def test_ray_is_restarted_and_the_server_then_serves(tmp_path, ray):
    env = {"RAY": str(ray)}  # never a real one, which would end the machine's other Rays
    fault, policy = once(tmp_path, STALE_DEVICES), policy_under("Restart Ray", tmp_path)
    with Simulated(tmp_path, faults=[fault], policy=policy, env=env) as daemon:
        daemon.wait_until("serving", last_cause="cuda-device-mismatch")
        assert succeeded(daemon, "ray") == 1
    calls = ray.with_suffix(".calls").read_text().splitlines()
    assert calls == ["stop --force", "start --head --disable-usage-stats"]


@pytest.mark.parametrize("arguments", [[], ["--haed"], ["--head", "--block"]])
def test_a_mistake_leaves_ray_running(ray, arguments):
    assert run("restart-ray.sh", *arguments, RAY=str(ray)).returncode == 1
    assert ray.with_suffix(".calls").read_text() == ""


@pytest.mark.usefixtures("_quick_sync")
def test_caches_are_dropped_before_the_relaunch(tmp_path):
    (kernel_file := tmp_path / "drop_caches").touch()
    policy = policy_under("Drop page caches on Jetson", tmp_path)
    fault = once(tmp_path, "an error that passes")
    with Simulated(tmp_path, faults=[fault], policy=policy) as daemon:
        daemon.wait_until("serving", restarts=1)
        assert succeeded(daemon, "drop-caches") == 1
    assert kernel_file.read_text() == "3\n"


def test_a_wrong_path_is_no_success(tmp_path):
    done = run("drop_caches.py", tmp_path / "drop_caches")
    assert done.returncode == 1
    assert "No such file" in done.stderr


@pytest.mark.parametrize("works", [True, False])
@pytest.mark.usefixtures("_quick_sync")
def test_the_socket_passes_on_what_came_of_it(tmp_path, monkeypatch, works):
    """The test stands in for systemd, which gives the connection to the program as its output."""
    monkeypatch.chdir(tmp_path)  # the path of a socket must be short
    if works:
        Path("drop_caches").touch()
    with socket.create_server("sock", family=socket.AF_UNIX) as listener:
        listener.settimeout(120)
        asking = in_background(run, "drop_caches.py", "sock")
        with listener.accept()[0] as connection:
            argv = [HOOKS / "drop_caches.py", "drop_caches"]
            subprocess.run(argv, stdout=connection, stderr=connection, timeout=120)
    done = asking.result()
    assert (done.returncode == 0, "No such file" in done.stderr) == (works, not works)
