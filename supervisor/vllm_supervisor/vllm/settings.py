"""What a command says about where the server listens and how many ranks it has."""

from vllm_supervisor.model.launch import Endpoint, Topology
from vllm_supervisor.policy.grammar import FlagMatch
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.metrics import MAX_ENGINES

DEFAULT_PORT = 8000


def endpoint_of(command: Command) -> Endpoint | None:
    """None for a server without HTTP."""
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
    """False for a script that keeps vLLM's flags to itself: the default port is then a guess."""
    return command.editable or bool(command.number("--port") or command.value("--uds"))


def has_an_api_server(command: Command) -> bool:
    """As far as can be seen."""
    return command.editable and not command.switch("--headless")


def api_key_of(command: Command) -> str | None:
    return command.value("--api-key") or command.env.get("VLLM_API_KEY") or None


def shutdown_seconds(command: Command) -> int:
    """For which vLLM lets requests finish after SIGTERM."""
    return max(command.number("--shutdown-timeout") or 0, 0)


def has_flag(command: Command, wanted: FlagMatch) -> bool:
    """JSON may be given whole or key by key, so every value of the flag is searched."""
    uses = command.uses(wanted.flag)
    values = (value for use in uses for value in use.values[:1])
    return bool(uses) if wanted.match is None else any(map(wanted.match.matches, values))


def topology_of(command: Command) -> Topology:
    def size(flag: str) -> int:
        return min(max(command.number(flag) or 1, 1), MAX_ENGINES)

    data = size("--data-parallel-size")
    local = min(command.number("--data-parallel-size-local") or data, data)
    own_rank = command.number("--data-parallel-rank")
    if own_rank is None and command.switch("--data-parallel-external-lb"):
        own_rank = (command.number("--node-rank") or 0) * data // size("--nnodes")
    first = command.number("--data-parallel-start-rank")
    if own_rank is not None:  # an outside balancer: one engine behind each endpoint
        engines = range(own_rank, own_rank + 1)
    elif command.switch("--data-parallel-multi-port-external-lb"):
        engines = range(first or 0, (first or 0) + 1)
    elif first is not None or command.switch("--data-parallel-hybrid-lb"):
        engines = range(first or 0, (first or 0) + max(local, 1))
    else:
        engines = range(data)
    backends = map(command.value, ("--distributed-executor-backend", "--data-parallel-backend"))
    on_ray = "ray" in backends or bool(command.switch("--worker-use-ray"))
    balancers = ("external-lb", "hybrid-lb", "multi-port-external-lb")
    has_own_door = any(command.switch(f"--data-parallel-{name}") for name in balancers)
    headless = command.switch("--headless")
    stands_alone = (
        (has_own_door or own_rank is not None) and not headless and size("--nnodes") <= data
    )
    has_many_ports = bool(command.switch("--data-parallel-multi-port-external-lb"))
    has_engines_elsewhere = not on_ray and local < (data if headless else len(engines))
    nodes = 1 if stands_alone else max(size("--nnodes"), 1 + has_engines_elsewhere)
    return Topology(
        tensor=size("--tensor-parallel-size"),
        pipeline=size("--pipeline-parallel-size"),
        context=size("--prefill-context-parallel-size"),
        data=data,
        engines=tuple(engines),
        nodes=nodes,
        all_local=not on_ray and size("--nnodes") == 1 and local >= len(engines),
        sizes_known=command.editable or command.in_shell_text,
        has_outside_peers=nodes == 1 and max(len(engines), local * has_many_ports) < data,
        is_elastic=bool(command.switch("--enable-elastic-ep")),
        transfers_cache=bool(command.uses("--kv-transfer-config")),
    )
