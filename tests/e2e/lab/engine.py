"""A private Docker Engine, in a network namespace that this process shares with it."""

import ctypes
import fcntl
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from zipfile import ZipFile

import psutil

PROJECT = Path(__file__).parents[3]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm-supervisor"
LAB = Path(os.environ.get("LAB") or CACHE / "lab")
WHEELHOUSE = LAB / "wheelhouse"
TOOLS = LAB / "tools"
CGROUPS = Path("/sys/fs/cgroup")

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1
_libc = ctypes.CDLL(None, use_errno=True)

# Keeps one mount namespace over the engine's restarts, with a /run that hides the machine's own
# Docker and containerd. If the tests are killed, its input ends and it stops the engine.
HOLDER = 'mount -t tmpfs lab /run && echo ready && read _; [ -e "$0" ] && kill "$(cat "$0")"'

BASE_IMAGE = """
FROM lab-rootfs:1
COPY wheelhouse /opt/wheelhouse
COPY pip.conf /etc/
"""
SIMULATOR_IMAGE = """
FROM lab-base:1
COPY local /usr/local
"""
VLLM = """#!/usr/bin/python3
from vllm_supervisor.simulator.__main__ import main

if __name__ == "__main__":
    main()
"""


def wait_for(condition, seconds=60, explain=lambda: ""):
    """The limit only keeps a broken test from hanging; it asserts nothing about speed."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(ConnectionError):
            if result := condition():
                return result
        time.sleep(seconds / 600)
    raise AssertionError(f"the condition never came true\n{explain()}")


class Engine:
    """Has the images lab-base:1, where pip installs from the wheelhouse, and lab-sim:1.

    Threads that are older than the engine stay in the machine's network.
    """

    def __enter__(self):
        assert os.geteuid() == 0, "the lab needs root"
        for part in ("tools", "rootfs", "compose", "wheelhouse"):
            assert (LAB / f"{part}.complete").exists(), f"run tests/e2e/lab/install {LAB}"
        self._daemon, self._live_restore = None, False
        with ExitStack() as stack:
            # Not pytest's folder: the path of a socket must be short.
            self.folder = Path(tempfile.mkdtemp(prefix="lab-"))
            stack.callback(shutil.rmtree, self.folder)
            self.socket = self.folder / "docker.sock"
            self.url = f"unix://{self.socket}"
            self.env = {
                "DOCKER_HOST": self.url,
                "DOCKER_CONFIG": str(self.folder / "cli"),
                "PATH": f"{TOOLS}/usr/bin:{TOOLS}/usr/sbin:{os.environ['PATH']}",
            }
            self._enter_network(stack)
            self._hold_mounts(stack)
            stack.callback(self._remove_leftovers)
            stack.callback(self.stop)
            self.start()
            stack.callback(self.clean)
            self._make_images()
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exit.close()

    @property
    def pid(self):
        """Of dockerd; None while it is stopped."""
        return self._daemon.pid if self._daemon and self._daemon.poll() is None else None

    def docker(self, *args, check=True, **options):
        argv = [TOOLS / "usr/bin/docker", "--host", self.url, *args]
        return self._run(argv, check=check, **options)

    def compose(self, *args, **options):
        return self._run([LAB / "compose/docker-compose", *args], **options)

    def inspect(self, name):
        return json.loads(self.docker("inspect", name))[0]

    def logs(self, name):
        """Both of a container's streams, which `docker` would not return."""
        return self.docker("logs", name, check=False, stderr=subprocess.STDOUT)

    def start(self, live_restore=False):
        assert not self.pid, "the engine is already running"
        self._live_restore = live_restore
        # containerd dies with a killed engine, but until it is reaped the next would wait for it.
        (self.folder / "exec/containerd/containerd.pid").unlink(missing_ok=True)
        settings = {
            "hosts": [self.url],
            "data-root": str(self.folder / "data"),
            "exec-root": str(self.folder / "exec"),
            "pidfile": str(self.folder / "pid"),
            "deprecated-key-path": str(self.folder / "key.json"),
            "cgroup-parent": f"/{self.folder.name}",
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "live-restore": live_restore,
            "iptables": False,
            "ip-masq": False,
        }
        (self.folder / "daemon.json").write_text(json.dumps(settings))
        libraries = [*TOOLS.glob("lib/*-linux-gnu"), *TOOLS.glob("usr/lib/*-linux-gnu")]
        env = {
            "PATH": f"{self.folder}/bin:{self.env['PATH']}",
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
            "XTABLES_LIBDIR": str(next(TOOLS.glob("usr/lib/*/xtables"))),
        }
        self._choose_iptables(env)
        argv = ["nsenter", f"--mount=/proc/{self._holder.pid}/ns/mnt"]
        argv += ["dockerd", "--config-file", self.folder / "daemon.json"]
        with (self.folder / "log").open("ab") as log:
            self._daemon = subprocess.Popen(
                argv, env=env, stdout=log, stderr=log, start_new_session=True
            )
        wait_for(lambda: not self.pid or self._answers(), explain=self.log)
        assert self.pid, self.log()

    def stop(self):
        """As a service manager would: containers stop too, unless `live_restore` was set."""
        if self.pid:
            self._daemon.terminate()
            self._daemon.send_signal(signal.SIGCONT)
            self._daemon.wait(90)

    def log(self):
        return (self.folder / "log").read_text(errors="replace")[-6000:]

    def clean(self):
        """Back to a running engine without containers, networks or volumes. Images stay."""
        if not self.pid:
            self.start(self._live_restore)

        # Again and again, as one may be in the middle of its own removal or restart.
        def no_containers():
            if containers := self.docker("ps", "-aq").split():
                self.docker("rm", "--force", *containers, check=False)
            return not containers

        wait_for(no_containers, explain=self.log)
        self.docker("network", "prune", "--force")
        self.docker("volume", "prune", "--force")
        if self._live_restore:
            self.stop()
            self.start()

    @contextmanager
    def outside(self):
        """In the machine's network for a while, to download something."""
        _call(_libc.setns, self._outside, CLONE_NEWNET)
        try:
            yield
        finally:
            _call(_libc.setns, self._inside, CLONE_NEWNET)

    def _run(self, argv, *, check=True, env=None, timeout=300, **options):
        ours = {k: v for k, v in os.environ.items() if not k.startswith(("DOCKER_", "COMPOSE_"))}
        argv = list(map(str, argv))
        env = ours | self.env | {name: str(value) for name, value in (env or {}).items()}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        done = subprocess.run(argv, env=env, text=True, timeout=timeout, **options)
        assert not (check and done.returncode), f"{argv[1:]}\n{done.stdout}\n{done.stderr}"
        return done.stdout.strip()

    def _answers(self):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(30)
            connection.connect(str(self.socket))
            connection.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
            return b" 200 " in connection.recv(64)
        return False

    def _enter_network(self, stack):
        def current():
            descriptor = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
            stack.callback(os.close, descriptor)
            return descriptor

        self._outside = current()
        _call(_libc.unshare, CLONE_NEWNET)
        stack.callback(_call, _libc.setns, self._outside, CLONE_NEWNET)
        self._inside = current()
        with socket.socket() as handle:
            fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))

    def _hold_mounts(self, stack):
        argv = ["unshare", "--mount", "--propagation", "slave"]
        argv += ["sh", "-c", HOLDER, self.folder / "pid"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holder = stack.enter_context(subprocess.Popen(argv, start_new_session=True, **pipes))
        assert self._holder.stdout.readline(), "cannot make a mount namespace"

    def _choose_iptables(self, env):
        """A kernel may have either kind. Containers find each other by name only with one."""
        link = self.folder / "bin/iptables"
        link.parent.mkdir(exist_ok=True)
        for kind in ("nft", "legacy"):
            link.unlink(missing_ok=True)
            link.symlink_to(TOOLS / f"usr/sbin/xtables-{kind}-multi")
            rule = "-t nat -A OUTPUT -p udp -j DNAT --to-destination 127.0.0.1:53"
            argv = ["unshare", "--net", link, *rule.split()]
            if subprocess.run(argv, env=env, capture_output=True).returncode == 0:
                return
        raise AssertionError("the kernel has no NAT, which Docker's DNS needs")

    def _make_images(self):
        path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        self.docker("import", "--change", path, LAB / "rootfs/rootfs.tar", "lab-rootfs:1")

        base = self.folder / "base"
        shutil.copytree(WHEELHOUSE, base / "wheelhouse")
        (base / "pip.conf").write_text("[global]\nno-index = true\nfind-links = /opt/wheelhouse\n")
        (base / "Dockerfile").write_text(BASE_IMAGE)
        self.docker("build", "--tag", "lab-base:1", base)

        # The simulator alone, so that the image is no more a supervisor than vLLM's is.
        sim = self.folder / "sim"
        packages = sim / "local/lib/python3.11/dist-packages"
        source = PROJECT / "supervisor/vllm_supervisor/simulator"
        shutil.copytree(source, packages / "vllm_supervisor/simulator")
        with ZipFile(next(WHEELHOUSE.glob("setproctitle-*"))) as wheel:
            wheel.extractall(packages)
        (sim / "local/bin").mkdir()
        (sim / "local/bin/vllm").write_text(VLLM)
        (sim / "local/bin/vllm").chmod(0o755)
        (sim / "Dockerfile").write_text(SIMULATOR_IMAGE)
        self.docker("build", "--tag", "lab-sim:1", sim)

    def _remove_leftovers(self):
        """A killed engine leaves its shims and proxies, which are in our mount namespace."""
        namespace, left = Path(f"/proc/{self._holder.pid}/ns/mnt").readlink(), []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                ours = Path(f"/proc/{process.pid}/ns/mnt").readlink() == namespace
                if ours and process.pid != self._holder.pid:
                    process.kill()
                    left.append(process)
        psutil.wait_procs(left, timeout=10)
        for root in [*CGROUPS.glob(self.folder.name), *CGROUPS.glob(f"*/{self.folder.name}")]:
            for group, _, _ in os.walk(root, topdown=False):
                Path(group).rmdir()


def _call(function, *arguments):
    if function(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, f"{function.__name__}: {os.strerror(number)}")
