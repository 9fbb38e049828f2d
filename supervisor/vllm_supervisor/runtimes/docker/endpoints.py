"""From the address that a server binds in its container to one at which we can reach it."""

import ipaddress
from contextlib import suppress
from dataclasses import replace

from vllm_supervisor.model.launch import Endpoint
from vllm_supervisor.runtimes.docker.container import Container

_ANY = ("", "0.0.0.0", "::")


def reach(endpoint: Endpoint, network: Container, own: Container | None) -> Endpoint | None:
    """`network` is the container whose network the server has; `own` that whose network we have."""
    on_host = own is None or has_host_network(own)
    if (own and own.id == network.id) or (on_host and has_host_network(network)):
        return endpoint
    if _is_loopback(endpoint.host):
        return None
    ours = {} if own is None or on_host else own.networks
    gateway = next((n["Gateway"] for n in ours.values() if n.get("Gateway")), None)
    ways: list[tuple[str | None, int]] = []
    if has_host_network(network):
        ways.append((gateway if endpoint.host in _ANY else endpoint.host, endpoint.port))
    theirs = network.networks
    ways += [(theirs[name].get("IPAddress"), endpoint.port) for name in theirs if name in ours]
    for binding in _published(network).get(f"{endpoint.port}/tcp") or ():
        host, port = binding["HostIp"], int(binding["HostPort"])
        if on_host:
            ways.append((host or "0.0.0.0", port))
        elif not _is_loopback(host):
            ways.append((gateway if host in _ANY else host, port))
    if on_host:
        ways += [(each.get("IPAddress"), endpoint.port) for each in theirs.values()]
    return next((replace(endpoint, host=host, port=port) for host, port in ways if host), None)


def with_only_port(endpoint: Endpoint, network: Container) -> Endpoint:
    """For a script that keeps its flags to itself: the one published port, else the one exposed."""
    ports = {name: bindings for name, bindings in _published(network).items() if "/tcp" in name}
    for names in ([name for name in ports if ports[name]], list(ports)):
        if len(names) == 1:
            return replace(endpoint, port=int(names[0].partition("/")[0]))
    return endpoint


def _published(container: Container) -> dict[str, list[dict[str, str]] | None]:
    return container.document["NetworkSettings"].get("Ports") or {}


def has_host_network(container: Container) -> bool:
    return container.host_config.get("NetworkMode") == "host"


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
