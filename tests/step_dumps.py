"""Make a timeline's server log the requests of a failed step: `crash(world.server, new("a"))`."""

from tests.timeline import ENGINE
from vllm_supervisor.model.observations import Printed
from vllm_supervisor.simulator.dump import MESSAGE, scheduler_output
from vllm_supervisor.simulator.faults import ILLEGAL_ACCESS
from vllm_supervisor.simulator.scheduler import Request, Share
from vllm_supervisor.vllm.lines import LineSplitter

PLACE = "dump_input.py:79"


def new(request_id, prompt_tokens=77, max_tokens=16, **sampling):
    return Share(Request(prompt_tokens, max_tokens, request_id, sampling), 0, prompt_tokens)


def running(request_id, computed_tokens=100):
    return Share(Request(1, 1000, request_id), computed_tokens, 1)


def dump(*requests):
    """The message, without a header."""
    return MESSAGE + scheduler_output(dict(enumerate(requests)))


def logged(message, who=f"EngineCore_DP0 pid={ENGINE}", place=PLACE):
    """The lines that reach the core: vLLM repeats the header, and long lines are cut."""
    header = f"{f'({who}) ' if who else ''}ERROR 01-01 00:00:00 [{place}] "
    text = header + message.replace("\n", f"\r\n{header}")
    return LineSplitter().feed(f"{text}\n".encode())


def print_dump(server, *requests, engine=0):
    who = f"EngineCore_DP{engine} pid={ENGINE + engine}"
    server.world.feed(Printed(logged(dump(*requests), who)))


def crash(server, *requests):
    """The engine fails in a step with these requests, and the server exits."""
    print_dump(server, *requests)
    server.say("EngineCore encountered a fatal error.", level="ERROR")
    server.say(f"RuntimeError: {ILLEGAL_ACCESS}", level="ERROR")
    server.exit(0)
