"""The HTTP probes of one launch, and the address that they go to.

Where a script hides vLLM's flags, they are read from the running vLLM. No request goes to a port
until it is shown to be this server's: another's answers would make it ready, and hide its hangs.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

from vllm_supervisor.control.target import Target
from vllm_supervisor.daemon.settings import stated_endpoint
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import SendCanary
from vllm_supervisor.model.digest import digest
from vllm_supervisor.model.launch import Endpoint, node_of
from vllm_supervisor.model.states import Role
from vllm_supervisor.probes import flags
from vllm_supervisor.probes.api_server import ClientConnections, model_digest
from vllm_supervisor.probes.canary import CanarySender
from vllm_supervisor.probes.http import Client, Scraper
from vllm_supervisor.runtimes.base import Listener, Runtime
from vllm_supervisor.system.waiting import BlockingCalls
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.secrets import Redactor
from vllm_supervisor.vllm.settings import api_key_of, endpoint_of

_NO_ADDRESS = "no port is shown to be this server's; see --url"
_NOT_VLLM = "what answers at the usual port is not vLLM; see --url"


class Connection:
    def __init__(
        self,
        target: Target,
        command: Command,
        runtime: Runtime,
        listener: Listener,
        url: str | None,
        api_key: str | None,
    ) -> None:
        """`url` and `api_key` overrule the launch's."""
        self._target, self._runtime, self._listener = target, runtime, listener
        self._given, self._url, self._api_key = command, url, api_key
        self._vllm: flags.VllmProcess | None = None
        self._is_searching, self._has_answered = not command.editable, False
        self._blocking, self._turn = BlockingCalls(), asyncio.Lock()
        self._clients: list[Client] = []
        self._connections, self._has_seen_files = ClientConnections(), False
        self._model: str | None = None  # a digest of its files
        self._endpoint: Endpoint | None = None
        self._endpoint_of = lru_cache(1)(endpoint_of)  # every scrape needs it
        stated = stated_endpoint(command)
        self._stated = stated and runtime.reach(stated)
        self._connect(self._stated, command)

    async def close(self) -> None:
        self._is_searching = False
        for client in self._clients:
            await client.close()

    async def scrape(self, *, is_optional: bool = False) -> seen.Scraped | seen.ScrapeSkipped:
        if not self._clients[-1].url:
            return seen.Scraped(seen.Reach.REFUSED, problem=_NO_ADDRESS)
        self._scraper.policy = self._target.policy
        pids = self._api_servers()
        clients = self._client_ports(pids)  # first, or our own connection would be among them
        if is_optional and clients == ():
            return seen.ScrapeSkipped()
        is_idle = clients == () and len(pids) == 1 and self._is_direct and not self._has_requests()
        # Only a fresh connection shows that a crowded server still accepts clients, and only
        # fresh ones reach each of several API servers in turn. And if canaries cannot connect,
        # scrapes that still work would put the blame on the engine.
        await self._clients[-1].keep_connection(is_idle and not self._has_lost_a_canary())
        scraped = await self._scraper.scrape()
        if not self._has_answered and scraped.reach is seen.Reach.ANSWERED:
            server = self._target.server
            is_stated = self._url or self._stated or self._vllm or (server and server.logged_port)
            if not (is_stated or scraped.engines or scraped.version):
                return seen.Scraped(seen.Reach.REFUSED, problem=_NOT_VLLM)
            self._has_answered = True
            if self._is_searching:  # before the first canary, which needs the key
                await self.search((await self._runtime.processes()).processes)
        return replace(scraped, connections=clients)

    async def check_paused(self) -> seen.PauseChecked:
        self._canary.policy = self._target.policy
        return await self._canary.check_paused()

    async def send_canary(self, order: SendCanary) -> seen.CanaryReturned:
        self._canary.policy = self._target.policy
        returned = await self._canary.send(order)
        return replace(returned, model=await self._model_digest()) if returned.answers else returned

    def _api_servers(self) -> list[int]:
        """Return their pids on this host, the oldest first."""
        server = self._target.server
        if not server:
            return []
        pids = (m.pid for m in server.live_members() if m.role is Role.FRONTEND and not m.node)
        return [server.host_pids.get(pid, pid) for pid in pids]

    @property
    def _is_direct(self) -> bool:
        """Whether the server sees our own port, by which we tell our connection from a client's."""
        is_tcp = self._endpoint is not None and not self._endpoint.unix_socket
        return is_tcp and not self._url and not self._target.launch.container

    def _has_requests(self) -> bool:
        server = self._target.server
        return server is not None and all(engine.requests for engine in server.engines.values())

    def _has_lost_a_canary(self) -> bool:
        engines = self._target.server.engines.values() if self._target.server else ()
        return any(e.canary_reply in (seen.Reply.UNANSWERED, seen.Reply.FAILED) for e in engines)

    def _client_ports(self, pids: Sequence[int]) -> tuple[int, ...] | None:
        server = self._target.server
        if not server or server.up_at is None:
            return None
        if self._has_requests():
            return ()  # the gauges show these clients, and there may be thousands
        endpoint = self._endpoint_of(server.command or self._given)
        if endpoint and server.logged_port:
            endpoint = replace(endpoint, port=server.logged_port)
        own_ports = self._clients[-1].own_ports if self._is_direct else []
        return self._connections.read(pids, endpoint, own_ports) if endpoint else None

    async def _model_digest(self) -> str | None:
        """Look once, as the server keeps the weights that it has loaded whatever the files do."""
        async with self._turn:  # the other engines wait for the same look
            pids, model = self._api_servers(), self._canary.model_root
            if not self._has_seen_files and pids and model:
                self._has_seen_files = True
                command = self._vllm.command if self._vllm else self._given
                look = partial(model_digest, pids[-1], model, command)
                with suppress(TimeoutError):
                    # A thread of its own, which ends with this one call.
                    files = await BlockingCalls().run(look, self._target.policy.probes.timeout)
                    # An edited script is no new launch, though its flags can change the answers.
                    hidden = Redactor(command).words(command.launch.argv) if self._vllm else ()
                    self._model = files and digest([files, *hidden])
        return self._model

    async def search(self, processes: Sequence[seen.ProcessSample]) -> None:
        """Look for the server's flags and address, until one look after its first answer."""
        if not self._is_searching:
            return
        oldest_first = sorted(processes, key=lambda p: (p.started, p.pid))
        pids = [p.host_pid or p.pid for p in oldest_first if not node_of(p.pid)]
        async with self._turn:
            with suppress(TimeoutError):  # the probe of processes reports that /proc hangs
                seconds = self._target.policy.probes.timeout
                is_last = self._has_answered and bool(pids)
                self._take(*await self._blocking.run(lambda: self._look(pids), seconds))
                self._is_searching &= not is_last

    def _look(self, pids: Sequence[int]) -> tuple[flags.VllmProcess | None, Endpoint | None]:
        """Return the vLLM process and the address that it listens on. May block."""
        server = self._target.server
        has_said_so = server is not None and server.listening_at is not None
        # It may have replaced its command line with a title since the last look.
        earlier = self._vllm if self._vllm and self._vllm.pid in pids else None
        if vllm := flags.find_vllm(pids, self._target.policy.command_line) or earlier:
            bound = vllm.endpoint and flags.listening_at(pids, vllm.endpoint)
            if not bound and has_said_so and not flags.can_see_sockets(vllm.pid):
                bound = vllm.endpoint
            return vllm, bound and flags.with_absolute_paths(vllm, bound)
        # A program that has vLLM inside it, or processes that we cannot see.
        if not (likely := endpoint_of(self._given)):
            return None, None
        if server and server.logged_port:
            likely = replace(likely, port=server.logged_port)
            if not pids and has_said_so:
                return None, likely
        return None, flags.listening_at(pids, likely)

    def _take(self, vllm: flags.VllmProcess | None, bound: Endpoint | None) -> None:
        if not self._is_searching:
            return
        is_news = vllm and (not self._vllm or self._vllm.command.launch != vllm.command.launch)
        self._vllm = vllm = vllm or self._vllm  # a look can fail
        if vllm and is_news:
            self._listener(seen.FlagsFound(vllm.command.launch))
        endpoint = self._endpoint if self._has_answered else self._reach(bound)
        if is_news or endpoint != self._endpoint:
            self._connect(endpoint, vllm.command if vllm else self._given)

    def _reach(self, bound: Endpoint | None) -> Endpoint | None:
        if bound:
            return self._runtime.reach(bound)
        if self._stated or self._vllm or not (likely := endpoint_of(self._given)):
            return self._stated
        return self._runtime.guess(likely)

    def _connect(self, endpoint: Endpoint | None, command: Command) -> None:
        """Switch to a new client. The old one may have a request under way, so it stays open."""
        policy = self._target.policy
        key = self._api_key or api_key_of(command) or api_key_of(self._given)
        client = Client(endpoint, self._url, key, connect_seconds=policy.probes.timeout / 2)
        self._clients.append(client)
        self._endpoint, self._scraper = endpoint, Scraper(client, policy)
        self._canary = CanarySender(client, policy, command)
