"""The real Prometheus and Alertmanager on loopback, with the shipped files.

Only addresses, paths and intervals are changed. The rules are loaded from where they are shipped.
"""

import json
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

import yaml

from tests.harness import free_port, request

PROJECT = Path(__file__).parents[2]
PROMETHEUS = PROJECT / "deploy/prometheus/prometheus.yml"
RULES = PROJECT / "deploy/prometheus/alerts.yml"
ALERTMANAGER = PROJECT / "deploy/alertmanager/alertmanager.yml"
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

    def __init__(self, folder, name, config, *flags):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.address}"
        self.folder = folder / f"{name}-{self.port}"
        self.folder.mkdir(parents=True)
        (self.folder / "config.yml").write_text(yaml.safe_dump(config))
        self._argv = [program(name), "--config.file=config.yml", *flags]
        self._argv.append(f"--web.listen-address={self.address}")

    def __enter__(self):
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(self._argv, cwd=self.folder, stdout=log, stderr=log)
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
        log = (self.folder / "log").read_text(errors="replace")[-4000:]
        raise AssertionError(f"the condition never came true\n{log}")

    def get(self, path, **parameters):
        status, text = request(self.port, f"{path}?{urlencode(parameters)}")
        assert status == 200, f"{parameters}: {text}"
        return json.loads(text)


class Prometheus(Server):
    """Scrapes each HOST:PORT of `addresses` every second. The first scrape takes 5 s or more."""

    def __init__(self, folder, addresses, alertmanager=None):
        config = load(PROMETHEUS)
        config["global"] |= {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(RULES)]
        [job] = config["scrape_configs"]
        job["static_configs"][0]["targets"] = list(addresses)
        [peer] = config["alerting"]["alertmanagers"]
        peer["static_configs"][0]["targets"] = [alertmanager.address] if alertmanager else []
        super().__init__(folder, "prometheus", config, "--storage.tsdb.path=data")

    def query(self, expr):
        """[{"metric": LABELS, "value": [TIME, TEXT]}], as in Prometheus's API."""
        return self.get("/api/v1/query", query=expr)["data"]["result"]

    def query_range(self, expr, start, end, step):
        """[{"metric": LABELS, "values": [[TIME, TEXT]]}]. Times are Unix times."""
        answer = self.get("/api/v1/query_range", query=expr, start=start, end=end, step=step)
        return answer["data"]["result"]
