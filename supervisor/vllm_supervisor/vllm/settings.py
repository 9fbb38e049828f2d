"""Work out a server's address, ranks and other settings from its command, config file or log."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import yaml

from vllm_supervisor.model.launch import Endpoint, Launch, Topology
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.bounds import MAX_BYTES, TOO_LARGE, BoundedLoader, Refused, read_bounded
from vllm_supervisor.policy.grammar import FlagMatch
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.metrics import MAX_ENGINES

DEFAULT_PORT = 8000
# An open quote runs to the end, or each escaped quote within it would start a search of its own.
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?|[][(){}<>,]""")
_PAIR = re.compile(r""" ?['"]?([a-z]\w*)['"]?(?:: ?|=)(.*)""")
_UNREADABLE = "{}"  # stands for a value that is printed as one of vLLM's objects

Flags = Mapping[str, tuple[str, ...]]  # a switch has no values


def endpoint_of(command: Command) -> Endpoint | None:
    """Return where the server listens, or None if it has no HTTP."""
    if command.switch("--headless") or command.switch("--grpc"):
        return None
    port = command.number("--port") or 0
    return Endpoint(
        host=command.value("--host") or "0.0.0.0",
        port=port if 0 < port < 2**16 else DEFAULT_PORT,  # vLLM itself will say what is wrong
        unix_socket=command.value("--uds"),
        certificate=command.value("--ssl-certfile"),
        certificate_key=command.value("--ssl-keyfile"),
    )


def states_its_address(command: Command) -> bool:
    """Return False for a script that hides vLLM's flags, where the default port is only a guess."""
    return command.editable or bool(command.number("--port") or command.value("--uds"))


def has_an_api_server(command: Command) -> bool:
    """Return whether the command visibly starts an API server."""
    return command.editable and not command.switch("--headless")


def api_key_of(command: Command) -> str | None:
    return command.value("--api-key") or command.env.get("VLLM_API_KEY") or None


def shutdown_seconds(command: Command) -> int:
    """Return how long vLLM lets requests finish after SIGTERM."""
    return max(command.number("--shutdown-timeout") or 0, 0)


def has_flag(command: Command, wanted: FlagMatch) -> bool:
    """Whether a flag matches. Every use is searched, as JSON may be given whole or key by key."""
    uses = command.uses(wanted.flag)
    values = (value for use in uses for value in use.values[:1])
    return bool(uses) if wanted.match is None else any(map(wanted.match.matches, values))


def topology_of(command: Command) -> Topology:
    """Work out the parallel sizes, the engines behind this endpoint, and the number of nodes."""

    def size(flag: str) -> int:
        return min(max(command.number(flag) or 1, 1), MAX_ENGINES)

    data, node_count = size("--data-parallel-size"), size("--nnodes")
    local = min(command.number("--data-parallel-size-local") or data, data)
    external, hybrid, many_ports = (
        bool(command.switch(f"--data-parallel-{balancer}-lb"))
        for balancer in ("external", "hybrid", "multi-port-external")
    )
    own_rank = command.number("--data-parallel-rank")
    if own_rank is None and external:
        own_rank = (command.number("--node-rank") or 0) * data // node_count
    first = command.number("--data-parallel-start-rank")
    if own_rank is not None:  # an outside balancer: one engine behind each endpoint
        engines = range(own_rank, own_rank + 1)
    elif many_ports:
        engines = range(first or 0, (first or 0) + 1)
    elif first is not None or hybrid:
        engines = range(first or 0, (first or 0) + max(local, 1))
    else:
        engines = range(data)
    backends = map(command.value, ("--distributed-executor-backend", "--data-parallel-backend"))
    on_ray = "ray" in backends or bool(command.switch("--worker-use-ray"))
    headless = command.switch("--headless")
    has_own_endpoint = own_rank is not None or hybrid or many_ports
    stands_alone = has_own_endpoint and not headless and node_count <= data
    has_engines_elsewhere = not on_ray and local < (data if headless else len(engines))
    nodes = 1 if stands_alone else max(node_count, 1 + has_engines_elsewhere)
    return Topology(
        tensor=size("--tensor-parallel-size"),
        pipeline=size("--pipeline-parallel-size"),
        context=size("--prefill-context-parallel-size"),
        data=data,
        engines=tuple(engines),
        nodes=nodes,
        all_local=not on_ray and node_count == 1 and local >= len(engines),
        sizes_known=command.editable or command.in_shell_text,
        has_outside_peers=nodes == 1 and max(len(engines), local * many_ports) < data,
        is_elastic=bool(command.switch("--enable-elastic-ep")),
        transfers_cache=bool(command.uses("--kv-transfer-config")),
    )


def read_config(command: Command, locate: Callable[[str], Path] = Path) -> Mapping[str, object]:
    """Read the command's --config file, if it has one. `locate` finds the file on this host."""
    if command.config_file is None:
        return {}
    try:
        return parse_config(command, read_bounded(locate(command.config_file)))
    except OSError as error:
        return unreadable(command, error.strerror)


def parse_config(command: Command, content: bytes) -> Mapping[str, object]:
    """Parse a --config file as vLLM does, with YAML's usual types."""
    if len(content) > MAX_BYTES:
        return unreadable(command, TOO_LARGE)
    try:
        loaded = yaml.load(content, BoundedLoader)
        if not isinstance(loaded, dict):
            return unreadable(command, "expected keys and values")
        config = {str(key): value for key, value in loaded.items()}
        json.dumps(config, default=str)  # each value must be fit to become an argument
    except Refused as error:
        return unreadable(command, f"line {error.line}: {error.problem}")
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)  # not the message, which may quote a key
        return unreadable(command, f"not YAML at line {mark.line + 1}" if mark else "not YAML")
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):  # PyYAML's own
        return unreadable(command, "a number, date or tagged value is impossible; put it in quotes")
    return config


def unreadable(command: Command, problem: str | None) -> Mapping[str, object]:
    """Raise `UsageError` for a bad --config file, unless the command is a script."""
    if command.editable:
        raise UsageError(f"cannot read vLLM's --config file {command.config_file}: {problem}")
    return {}  # the flag may be the script's own, or relative to a directory that it moves to


def flags_in(pairs: str) -> Flags:
    """Read flags from the arguments that vLLM logs: `'name': value, ...` or `name=value, ...`."""
    flags: dict[str, tuple[str, ...]] = {}
    for pair in filter(None, map(_PAIR.fullmatch, _split(pairs))):
        name, value = pair[1].replace("_", "-"), _literal(pair[2])
        if isinstance(value, bool):
            flags[f"--{name}" if value else f"--no-{name}"] = ()
        elif isinstance(value, dict):
            flags[f"--{name}"] = (json.dumps(value, default=str, skipkeys=True),)
        elif value not in (None, [], "auto"):  # old versions log the defaults too
            flags[f"--{name}"] = tuple(map(str, value if isinstance(value, list) else [value]))
    return flags


def launch_with(flags: Flags) -> Launch:
    """Make a launch from logged flags. With no flags, it is one of which nothing is known."""
    model = (*flags.get("--model-tag", ()), *flags.get("--model", ()), "MODEL")[0]
    words = [word for flag, values in flags.items() for word in (flag, *values)]
    return Launch(("vllm", "serve", model, *words) if flags else ("vllm",))


def _split(pairs: str) -> Iterator[str]:
    """Split at the outermost commas. A pair that was cut short is left out."""
    depth = start = 0
    for token in _TOKEN.finditer(pairs):
        depth += (token[0] in "[({<") - (token[0] in "])}>")
        if depth < 0 or (depth == 0 and token[0] == ","):
            yield pairs[start : token.start()]
            start = token.end()
        if depth < 0:
            return


def _literal(text: str) -> object:
    try:
        value = ast.literal_eval(text)
        str(value)  # raises for a number of thousands of digits
    except (ValueError, SyntaxError, TypeError, OverflowError, MemoryError, RecursionError):
        return _UNREADABLE
    return value
