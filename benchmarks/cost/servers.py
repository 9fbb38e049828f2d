"""Two-rank servers under the real daemon, on the default policy."""

import signal
import sys
from pathlib import Path

from benchmarks.cost.figures import Setting
from benchmarks.cost.release import Program
from tests.e2e.real_vllm.server import RealVllm
from tests.harness import SUPERVISOR, Daemon, free_port
from tests.integration.simulated import Simulated


def simulator_command(port: int) -> list[str]:
    module = [sys.executable, "-m", "vllm_supervisor.simulator"]
    return [*module, "serve", "model", "-tp", "2", "--port", str(port)]


def new_folder(setting: Setting, name: str) -> Path:
    (folder := setting.folder / name).mkdir()
    return folder


def one_server(setting: Setting, name: str, program: Program = SUPERVISOR) -> RealVllm | Simulated:
    folder = new_folder(setting, name)
    return (
        RealVllm(folder, "-tp", "2", program=program)
        if setting.real
        else simulated(folder, program)
    )


def simulated(folder: Path, program: Program = SUPERVISOR) -> Simulated:
    return Simulated(folder, "-tp", "2", policy=None, patience=300, program=program)


class Fleet(Daemon):
    """Simulated servers named t0, t1 and so on, under one daemon."""

    def __init__(self, folder: Path, program: Program) -> None:
        self._config, self.size = folder / "config.yaml", 0
        self._config.write_text("version: 1\ntargets:\n")
        self._append(1)
        options = ["--config", self._config]
        super().__init__(folder, (), options=options, patience=600, program=program)

    def grow_to(self, size: int) -> None:
        self._append(size - self.size)
        self.process.send_signal(signal.SIGHUP)

    def settle(self) -> None:
        """On a busy machine py-spy may time out, and is then tried again."""

        def settled() -> int:
            targets = self.targets().values()
            return sum(t["ready"] and t["probes"]["stacks"]["working"] is True for t in targets)

        self.wait_for(lambda: settled() == self.size)

    def _append(self, count: int) -> None:
        with self._config.open("a") as file:
            for number in range(self.size, self.size + count):
                file.write(f"  t{number}: {{command: {simulator_command(free_port())}}}\n")
        self.size += count
