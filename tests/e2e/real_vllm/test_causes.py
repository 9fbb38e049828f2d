"""Failures that only an exception's type and frames explain, live and from the saved log."""

import json

import pytest

from tests.e2e.real_vllm.server import ENV, RealVllm
from tests.harness import cli, in_background

# Each is imported by the process that it breaks, and strikes once the file `now` exists.
BREAK = """
import os, pathlib
from {module} import {owner} as owner
original = owner.{method}
def broken(*arguments, **options):
    if (now := pathlib.Path(__file__).with_name("now")).exists():
        os.remove(now)
        raise OverflowError("planted")
    return original(*arguments, **options)
owner.{method} = broken
"""
IN_ENGINE = BREAK.format(module="vllm.v1.serial_utils", owner="MsgpackDecoder", method="decode")
IN_ENGINE += "from vllm.v1.core.sched.scheduler import Scheduler\n"
IN_API_SERVER = BREAK.format(
    module="vllm.v1.engine.detokenizer", owner="BaseIncrementalDetokenizer", method="update"
)
IN_API_SERVER += "async def middleware(request, call):\n    return await call(request)\n"


def with_module(folder, name, source):
    (modules := folder / "modules").mkdir()
    (modules / f"{name}.py").write_text(source)
    return {"PYTHONPATH": f"{modules}:{ENV['PYTHONPATH']}"}


def check(server, cause):
    incident = server.wait_for_incident(1)
    assert incident["cause"] == cause, incident["reason"]
    replayed = cli("replay", 1, "--json", "--state-dir", server.state_dir)
    assert json.loads(replayed.stdout)["same"], replayed.stdout
    assert json.loads(cli("diagnose", server.stderr, "--json").stdout)["cause"] == cause
    return incident


def test_a_package_that_does_not_import(tmp_path):
    env = with_module(tmp_path, "msgspec", "import msgspec_core")
    with RealVllm(tmp_path, env=env) as server:
        assert "msgspec_core" in check(server, "broken-install")["reason"]


@pytest.mark.variant
def test_the_api_server_fails_after_its_engine_is_up(tmp_path):
    with RealVllm(tmp_path, "--middleware", "not_installed.middleware") as server:
        check(server, "broken-install")


@pytest.mark.variant
@pytest.mark.parametrize(
    ("source", "flags"),
    [
        (IN_ENGINE, ["--scheduler-cls", "breaks.Scheduler", "--no-async-scheduling"]),
        (IN_API_SERVER, ["--middleware", "breaks.middleware"]),
    ],
    ids=["the engine's input thread", "the output handler"],
)
def test_a_thread_dies_while_serving(tmp_path, source, flags):
    with RealVllm(tmp_path, *flags, env=with_module(tmp_path, "breaks", source)) as server:
        server.wait_until("serving")
        (tmp_path / "modules/now").touch()
        in_background(server.complete)
        incident = check(server, "engine-thread-died")
        assert any(quote["text"].startswith("OverflowError") for quote in incident["evidence"])
        server.wait_for_incident(1, "recovered")
        assert server.complete() == 2
