"""Write a log line by line, and diagnose it without starting a process."""

from tests.timeline import policy
from vllm_supervisor.logfiles.entries import read_entries
from vllm_supervisor.offline.diagnose import LogReader

UP = "INFO:     Application startup complete."


def says(text, level="INFO", who="EngineCore pid=20", at=0, place="core.py:1"):
    """`at` counts seconds from ten o'clock."""
    prefix = f"({who}) " if who else ""
    return f"{prefix}{level} 03-04 10:{at // 60:02}:{at % 60:02} [{place}] {text}"


def rank_says(rank, text, level="ERROR", at=0):
    return says(text, level, f"Worker_TP{rank} pid={40 + rank}", at)


def api_says(text, level="INFO", at=0, place="async_llm.py:1"):
    return says(text, level, "APIServer pid=1", at, place)


def statistics(tokens, running, at, cache=1.0):
    rates = f"Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {tokens:.1f} tokens/s"
    return api_says(f"{rates}, Running: {running} reqs, GPU KV cache usage: {cache}%", at=at)


def answered(status):
    return f'INFO:     192.0.2.1:4000 - "POST /v1/completions HTTP/1.1" {status}'


def read_log(*lines, rules="default"):
    reader = LogReader(policy(rules))
    reader.read(read_entries(["\n".join(lines).encode()]))
    return reader.report()


def diagnose(*lines, rules="default"):
    return read_log(*lines, rules=rules).last


def traceback(message, *frames):
    """Each frame is FILE:FUNCTION, with a path below site-packages."""
    lines = ["Traceback (most recent call last):"]
    for file, function in (frame.split(":") for frame in frames):
        path = file if file[0] in "/<" else f"/venv/lib/python3.12/site-packages/{file}"
        lines += [f'  File "{path}", line 7, in {function}', "    call()", "    ^^^^^^"]
    return [*lines, *message.split("\n")]
