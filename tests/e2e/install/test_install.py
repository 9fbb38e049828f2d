"""Installed as a user would, away from the checkout and beside PyPI's `supervisor`."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.e2e.balancer.test_supervised import failures_in_a_hang
from tests.e2e.scenarios.test_notifying import nine_crashes_give_two_messages

ROOT = Path(__file__).parents[3]


def run(*argv, cwd):
    result = subprocess.run(argv, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_from_a_git_url_and_from_a_wheel(tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv" / "bin"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    run("git", "init", "-q", cwd=source)
    run("git", "add", ".", cwd=source)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "commit",
        "-qm.",
        cwd=source,
    )
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=source)
    run(sys.executable, "-m", "venv", venv.parent, cwd=tmp_path)

    def works():
        policies = ("default", "patient", "no-fallback")
        report = run(venv / "vllm-supervisor", "check", *policies, cwd=tmp_path)
        assert report.splitlines() == [f"{name}: ok" for name in policies]
        assert run(venv / "supervisord", "--version", cwd=tmp_path).strip() == "4.3.0"

    run(venv / "pip", "install", "supervisor==4.3.0", f"git+file://{source}", cwd=tmp_path)
    shutil.rmtree(source)
    works()
    run(venv / "pip", "uninstall", "-y", "vllm-supervisor", cwd=tmp_path)
    run(venv / "pip", "install", *tmp_path.glob("*.whl"), cwd=tmp_path)
    works()

    (folder := tmp_path / "notifying").mkdir()
    nine_crashes_give_two_messages(folder, [venv / "vllm-supervisor"])
    (folder := tmp_path / "failover").mkdir()
    assert failures_in_a_hang(folder, program=[venv / "vllm-supervisor"]) == []

    demo = run(venv / "vllm-supervisor", "demo", cwd=tmp_path)
    story = [
        "simulated",
        "ninja is busy under rank 1",
        "ranks=2",
        "trying no-p2p",
        "gets its answer",
        "gets nonsense",
        "cause=wrong-output",
        "right again",
        "warning=slow",
    ]
    assert sorted(story, key=demo.index) == story
    assert demo.count("supervisor verdict") == 3  # none for the compile or the slowness
    before, spoiled, after = re.findall(r"' -> '(.*)'", demo)
    assert before == after == " blue red green blue" != spoiled
