"""`status` for people. It reads the same JSON that programs get."""

from collections.abc import Mapping
from typing import Any

from vllm_supervisor.model.words import duration
from vllm_supervisor.report.text import columns, printable


def status_text(target: Mapping[str, Any], now: float) -> str:
    since = f" for {duration(max(now - target['since'], 0))}" if target["since"] else ""
    left = target["restarts_left"]
    remedies = [
        f"{name} (on probation)" if name in target["on_probation"] else name
        for name in target["remedies"]
    ]
    rows = [
        ("phase", target["phase"]),
        ("vLLM", target["vllm_version"]),
        ("restarts", f"{target['restarts']}" + ("" if left is None else f", {left} more allowed")),
        ("last cause", target["last_cause"]),
        ("remedies", ", ".join(remedies) or "none"),
        *((f"rank {r['rank']}", f"pid {r['pid']}, {r['status']}") for r in target["ranks"]),
        *((f"probe {name}", _probe(probe)) for name, probe in target["probes"].items()),
    ]
    headline = printable(f"{target['name']}: {target['state']}{since}: {target['reason']}")
    return "\n".join([headline, *columns([row for row in rows if row[1]], indent="  ")])


def _probe(probe: Mapping[str, Any]) -> str:
    if probe["working"] is None:
        return "not tried yet"
    return "works" if probe["working"] else f"unavailable: {probe['problem']}"
