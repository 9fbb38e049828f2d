"""How many inference requests the daemon sends to an idle server, by the server's own count."""

import time
from collections.abc import Iterator

from benchmarks.cost import servers
from benchmarks.cost.figures import Figure, Setting
from tests.harness import counted

MOST_A_MINUTE = 2
_SETTLING = 15  # seconds; a start asks every prompt once, to learn the right answers


def measure(setting: Setting) -> Iterator[Figure]:
    minutes = 5 if setting.real else 2
    with servers.one_server(setting, "canaries") as server:
        server.wait_for_ranks(2)
        time.sleep(_SETTLING)
        before = counted(server, "request_success_total")
        time.sleep(60 * minutes)
        requests = counted(server, "request_success_total") - before
        if server.incidents():
            raise RuntimeError("an idle server was restarted")
    if not requests:
        raise RuntimeError("the server counted no request, so it is not watched or does not count")
    yield Figure(
        "Our inference requests a minute to an idle server",
        f"{requests / minutes:.1f}, over {minutes} minutes",
        f"at most {MOST_A_MINUTE}",
        requests / minutes <= MOST_A_MINUTE,
    )
