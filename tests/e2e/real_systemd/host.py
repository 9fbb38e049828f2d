"""A container with systemd as its PID 1, driven as an administrator would drive a machine."""

import json
import re
from contextlib import contextmanager
from pathlib import Path

from tests.e2e.lab.engine import PROJECT, wait_for
from tests.harness import events_in, in_background

ETC = "/etc/vllm-supervisor"
POLICY = f"{ETC}/policy.yaml"
CONFIG = f"{ETC}/config.yaml"
WRAPPED_PATH = "/opt/wrapped:/usr/bin:/bin"
SERVER = "/opt/vllm/bin/vllm"
CLIENT = "python3 tests/e2e/real_systemd/client.py"

# The kernel is shared, so the units that would change it are masked.
IMAGE = r"""
FROM lab-sim:1
RUN systemctl mask systemd-sysctl systemd-binfmt proc-sys-fs-binfmt_misc.automount \
    systemd-modules-load systemd-pstore systemd-random-seed sys-kernel-debug.mount \
    sys-kernel-tracing.mount sys-kernel-config.mount sys-fs-fuse-connections.mount \
    dev-hugepages.mount getty.target timers.target \
    && printf '[Journal]\nReadKMsg=no\nAudit=no\nStorage=volatile\n' >/etc/systemd/journald.conf \
    && mkdir -p /opt/vllm/bin && ln -s /usr/local/bin/vllm /opt/vllm/bin/ \
    && groupadd --system docker
ENV container=docker
CMD ["sh", "-c", "mount -t cgroup2 none /sys/fs/cgroup && exec /lib/systemd/systemd"]
"""
# Without SYS_ADMIN, systemd would skip the hardening and say nothing. It can grant the units only
# those capabilities that it has.
OPTIONS = """
    --detach --tty --memory 2g --network none --cgroupns private --tmpfs /run --tmpfs /run/lock
    --cap-add SYS_ADMIN --cap-add SYS_PTRACE --cap-add DAC_READ_SEARCH
    --security-opt apparmor=unconfined --ulimit core=0
"""


def commands_under(heading):
    manual = (PROJECT / "docs/systemd.md").read_text()
    return re.search(rf"^## {heading}\n.*?```sh\n(.*?)```", manual, re.DOTALL | re.MULTILINE)[1]


class Host:
    def __init__(self, engine, image, *options):
        self.engine = engine
        clone = ["--volume", f"{PROJECT}:/clone:ro"]
        self.id = engine.docker("run", *OPTIONS.split(), *clone, *options, image)
        self._wait_for_boot()

    def _wait_for_boot(self):
        booted = ("running", "degraded")
        self.wait_for(lambda: self.sh("systemctl is-system-running", check=False) in booted)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        assert '"internal-error"' not in self.sh("journalctl --all --output cat")

    def sh(self, script, stdin="", check=True):
        argv = ["exec", "--interactive", "--workdir", "/clone", self.id, "sh", "-ec", script]
        return self.engine.docker(*argv, input=stdin, check=check)

    def succeeds(self, command):
        return self.sh(f"if {command} >&2; then echo yes; fi") == "yes"

    def write(self, path, text, mode="644"):
        self.sh(f"mkdir -p {Path(path).parent}; cat >{path}; chmod {mode} {path}", text)

    def wait_for(self, condition):
        return wait_for(condition, explain=self.journal)

    def journal(self):
        return self.sh("journalctl --no-pager --all --lines 80", check=False)

    def wrap_vllm(self, script):
        """A `vllm` on WRAPPED_PATH that runs this first, with all that the unit gives a server."""
        self.write("/opt/wrapped/vllm", f'#!/bin/sh -e\n{script}\nexec {SERVER} "$@"\n', "755")

    @contextmanager
    def steady_requests(self):
        """None of which may fail."""
        self.sh("touch /srv/asking")
        answers = in_background(self.sh, f"{CLIENT} steady /srv/asking")
        try:
            yield
        finally:
            self.sh("rm /srv/asking")
        assert int(answers.result(90))

    def request_during(self, command):
        """The request is in flight when the command begins, and must be answered."""
        self.sh(f"{CLIENT} during '{command}'")

    def shut_down_during_a_request(self):
        """And boot again. The client's exit code may go with the machine, hence the file."""
        self.sh(f"{CLIENT} during 'systemctl halt' >/srv/answers", check=False)
        self.engine.docker("wait", self.id)
        self.engine.docker("start", self.id)
        self._wait_for_boot()
        assert self.sh("cat /srv/answers") == "1"

    def pids_of(self, user):
        return set(map(int, self.sh(f"pgrep --uid {user}", check=False).split()))

    def shm_files(self):
        return set(self.sh("ls -A /dev/shm").split())

    def process(self, pid):
        lines = self.sh(f"cat /proc/{pid}/status").splitlines()
        return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


class Unit:
    def __init__(self, host, name, user, state_dir):
        self.host, self.name, self.user, self.state_dir = host, name, user, state_dir

    @property
    def keeper(self):
        prefix, at, instance = self.name.partition("@")
        return Unit(self.host, f"{prefix}-keeper{at}{instance}", self.user, None)

    def systemctl(self, verb):
        """Whether it succeeded."""
        return self.host.succeeds(f"timeout 90 systemctl {verb} {self.name}")

    def start(self):
        assert self.systemctl("start"), self.host.journal()

    def shorten(self, **times):
        settings = "".join(f"{key}={value}\n" for key, value in times.items())
        path = f"/etc/systemd/system/{self.name}.service.d/{'-'.join(times)}.conf"
        self.host.write(path, f"[Service]\n{settings}")
        self.host.sh("systemctl daemon-reload")

    def shorten_grace(self, seconds):
        """That of a server without a supervisor."""
        for unit in (self, self.keeper):
            unit.shorten(Environment=f"STOP_GRACE={seconds}")

    def show(self, *names):
        lines = self.host.sh(f"systemctl show --all {self.name} -p {','.join(names)}").splitlines()
        return dict(line.split("=", 1) for line in lines)

    def __getitem__(self, name):
        return self.show(name)[name]

    def has(self, **properties):
        return self.show(*properties) == properties

    def wait_for_text(self, text):
        self.host.wait_for(lambda: text in self["StatusText"])

    def _ask(self, command):
        return json.loads(
            self.host.sh(f"vllm-supervisor {command} --json --state-dir {self.state_dir}")
        )

    def targets(self):
        return {target["name"]: target for target in self._ask("status")["targets"]}

    def incidents(self):
        return self._ask("incidents")

    def events(self, name):
        lines = self.host.sh(f"journalctl --all --output cat --unit {self.name}").splitlines()
        return events_in(lines, name)

    def wait_for_event(self, name, number=1):
        return self.host.wait_for(lambda: self.events(name)[number - 1 :])[0]

    def wait_until(self, state, name="chat"):
        def reached():
            target = self.targets().get(name)
            return target and target["state"] == state and target

        return self.host.wait_for(reached)

    def wait_for_ranks(self, name="chat"):
        """Serving, with both ranks known and the stacks probe tried."""

        def known():
            target = self.wait_until("serving", name)
            tried = target["probes"]["stacks"]["working"] is not None
            return tried and len(target["ranks"]) == 2 and target

        return self.host.wait_for(known)


class Template(Unit):
    def __init__(self, host, instance="chat"):
        super().__init__(host, f"vllm@{instance}", "vllm", f"/var/lib/vllm/{instance}")
        self._file = f"{ETC}/{instance}.env"

    def configure(self, flags="", **env):
        env = {"MODEL": "model", "SERVE_FLAGS": f"-tp 2 {flags}", "POLICY": POLICY, **env}
        self.host.write(self._file, "".join(f"{k}={v}\n" for k, v in env.items()), "600")


class Daemon(Unit):
    def __init__(self, host):
        super().__init__(host, "vllm-supervisor", "vllm-supervisor", "/var/lib/vllm-supervisor")

    def configure(self, flags="", others=None, **env):
        """With one target, chat, that is the same as the template's."""
        self.supervise(chat=self.command(flags, **env), **(others or {}))

    def supervise(self, **targets):
        self.host.write(CONFIG, json.dumps({"version": 1, "policy": POLICY, "targets": targets}))

    @staticmethod
    def command(flags="", **env):
        """As the example config has it."""
        setpriv = ["setpriv", "--inh-caps=-all", "--ambient-caps=-all"]
        command = [*setpriv, "vllm", "serve", "model", "-tp", "2", *flags.split()]
        return {"command": command, "env": env}
