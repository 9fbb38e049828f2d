"""The real Prometheus and Alertmanager on loopback, with the shipped files.

Only addresses, paths and intervals are changed. The rules are loaded from where they are shipped.
"""

import json
import os
import re
import shutil
import subprocess
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import urlencode

import yaml

from tests.harness import free_port, request

PROJECT = Path(__file__).parents[3]
PROMETHEUS = PROJECT / "deploy/prometheus/prometheus.yml"
RULES = PROJECT / "deploy/prometheus/alerts.yml"
ALERTMANAGER = PROJECT / "deploy/alertmanager/alertmanager.yml"
COMPOSE = PROJECT / "deploy/compose.yaml"
PROGRAMS = ("prometheus", "promtool", "prometheus-alertmanager", "amtool")


def program(name):
    folder = os.environ.get("MONITORING")
    assert folder, "MONITORING is not set: run `make test-monitoring`"
    path = Path(folder, "bin", name)
    assert os.access(path, os.X_OK), f"{path} is missing: run `make test-monitoring`"
    return path


def run(name, *arguments, **options):
    argv = [program(name), *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=300, **options)


def load(path):
    return yaml.safe_load(path.read_text())


class Server:
    """Runs from entering to leaving; entering waits until it is ready."""

    def __init__(self, folder, name, config, *flags, env=None):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.address}"
        self.folder = folder / f"{name}-{self.port}"
        self.folder.mkdir(parents=True)
        (self.folder / "config.yml").write_text(config)
        self._env = {"PATH": os.environ["PATH"], "TMPDIR": str(self.folder), **(env or {})}
        self._argv = [program(name), "--config.file=config.yml", *flags]
        self._argv.append(f"--web.listen-address={self.address}")

    def __enter__(self):
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                self._argv, cwd=self.folder, env=self._env, stdout=log, stderr=log
            )
        try:
            self.wait_for(lambda: request(self.port, "/-/ready")[0] == 200)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def wait_for(self, condition, seconds=180):
        """The limit only keeps a broken test from hanging; it asserts nothing about speed."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self.process.poll() is None:
            with suppress(ConnectionError):
                if result := condition():
                    return result
            time.sleep(0.2)
        raise AssertionError(f"the condition never came true\n{self.log()[-4000:]}")

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def get(self, path, **parameters):
        status, text = request(self.port, f"{path}?{urlencode(parameters)}")
        assert status == 200, f"{parameters}: {text}"
        return json.loads(text)


class Prometheus(Server):
    """Scrapes each HOST:PORT of `addresses` every second. The first scrape takes 5 s or more."""

    def __init__(self, folder, addresses, alertmanager=None, **env):
        config = load(PROMETHEUS)
        config["global"] |= {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(RULES)]
        [job] = config["scrape_configs"]
        job["static_configs"][0]["targets"] = list(addresses)
        [peer] = config["alerting"]["alertmanagers"]
        peer["static_configs"][0]["targets"] = [alertmanager.address] if alertmanager else []
        flags = [
            flag.replace("/etc/prometheus", str(PROMETHEUS.parent))
            for flag in load(COMPOSE)["services"]["prometheus"]["command"]
            if flag.startswith(("--web.user-assets", "--enable-feature"))
        ]
        flags.append("--storage.tsdb.path=data")
        super().__init__(folder, "prometheus", yaml.safe_dump(config), *flags, env=env)
        self._argv.append(f"--web.external-url={self.url}")

    def query(self, expr):
        """[{"metric": LABELS, "value": [TIME, TEXT]}], as in Prometheus's API."""
        return self.get("/api/v1/query", query=expr)["data"]["result"]

    def query_range(self, expr, start, end, step):
        """[{"metric": LABELS, "values": [[TIME, TEXT]]}]. Times are Unix times."""
        answer = self.get("/api/v1/query_range", query=expr, start=start, end=end, step=step)
        return answer["data"]["result"]


class Webhook:
    """Keeps what Alertmanager sends, in order."""

    def __init__(self):
        self.received = received = []
        self.paths = paths = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                paths.append(self.path)
                received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response(200)
                self.end_headers()
                self.wfile.write(b"ok")  # as Slack answers

            def log_message(self, *_):
                pass

        self._server = HTTPServer(("127.0.0.1", free_port()), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def messages(self, receiver, **group):
        return [
            message
            for message in self.received
            if message["receiver"] == receiver and message["groupLabels"].items() >= group.items()
        ]

    def story(self, receiver, **group):
        """The names of the alerts that were firing, a list for each message; [] is "resolved"."""
        return [
            sorted(a["labels"]["alertname"] for a in message["alerts"] if a["status"] == "firing")
            for message in self.messages(receiver, **group)
        ]


class Alertmanager(Server):
    """Started as Compose starts it. `urls` are the variables of deploy/.env."""

    def __init__(self, folder, text=None, **urls):
        service = load(COMPOSE)["services"]["alertmanager"]
        text = text or ALERTMANAGER.read_text()
        text = re.sub(r"(group_wait|group_interval): \w+", r"\1: 2s", text)
        flags = "--storage.path=data", "--cluster.listen-address="
        env = {name: urls[name] for name in service["environment"] if name in urls}
        super().__init__(folder, "prometheus-alertmanager", text, *flags, env=env)
        shutil.copytree(ALERTMANAGER.parent, self.folder, dirs_exist_ok=True)
        shell, script, _ = service["entrypoint"]
        self._argv[:0] = [shell, Path(script).relative_to("/etc/alertmanager")]
        # Where it looks for its templates: see `install`.
        (self.folder / "usr").symlink_to(program("amtool").resolve().parents[1])
