"""The `upgrade` command."""

import time
from contextlib import suppress

from vllm_supervisor.cli.common import StateDir, ask_supervisor
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.report.text import Record, printable
from vllm_supervisor.store.directory import StateDirectory

_CHECK_TIMEOUT = 100  # seconds, more than the supervisor allows for its checks
_START_TIMEOUT = 60
_READY_TIMEOUT = 15


def upgrade(state_dir: StateDir = None) -> None:
    """Have the running supervisor give way to the version now installed. vLLM keeps running."""
    directory = StateDirectory.at(state_dir)
    if (before := ask_supervisor(directory)) is None:
        raise UsageError(f"no supervisor is running in {directory.path}; see --state-dir")
    if "version" not in before:
        raise UsageError("the running supervisor is 0.1.0, which cannot give way; restart it")
    reply = ask_supervisor(directory, {}, "upgrade", _CHECK_TIMEOUT)
    if not reply or "version" not in reply:
        why = reply["refusal"] if reply else "the supervisor has gone"
        raise UsageError(f"nothing is changed, as {why}")
    after = _wait_for_successor(directory, before)
    print(printable(f"version {after['version']} has taken over from {before['version']}"))
    for target in after["targets"]:
        pid = f", pid {target['pid']}" if target["pid"] else ""
        print(printable(f"{target['name']}: {target['state']}{pid}"))


def _wait_for_successor(directory: StateDirectory, before: Record) -> Record:
    """Return its status, if possible once it has found the servers that were ready."""

    def ready(report: Record) -> set[str]:
        return {target["name"] for target in report["targets"] if target["ready"]}

    after: Record | None = None
    deadline = time.monotonic() + _START_TIMEOUT
    while time.monotonic() < deadline and not (after and ready(after) >= ready(before)):
        time.sleep(0.1)
        with suppress(UsageError):
            if (now := ask_supervisor(directory)) and now["started_at"] != before["started_at"]:
                deadline = deadline if after else time.monotonic() + _READY_TIMEOUT
                after = now
    if after is None:
        raise UsageError("the new version has not taken over; see the supervisor's log")
    return after
