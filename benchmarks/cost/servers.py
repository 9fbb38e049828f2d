"""Two-rank servers under the real daemon, on the default policy."""

import sys
from pathlib import Path

from benchmarks.cost.figures import Setting
from benchmarks.cost.release import Program
from tests.e2e.real_vllm.server import RealVllm
from tests.harness import SUPERVISOR, Daemon, free_port, request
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


def counted(server: RealVllm | Simulated, name: str) -> float:
    """One of vLLM's own counters, summed over its labels."""
    lines = request(server.port, "/metrics")[1].splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


def fleet(folder: Path, size: int, program: Program) -> Daemon:
    targets = (f"  t{n}: {{command: {simulator_command(free_port())}}}\n" for n in range(size))
    (config := folder / "config.yaml").write_text(f"version: 1\ntargets:\n{''.join(targets)}")
    return Daemon(folder, (), options=["--config", config], patience=900, program=program)
