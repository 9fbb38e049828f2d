"""Wait with a time limit for things that may never finish."""

import asyncio
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
REPLY_STEPS = 50  # more than the turns of the event loop that a canary with all its requests needs


class ReplyTimeout:
    """Like `asyncio.timeout`, but time in which we got no CPU does not count against the peer.

    The limit runs down in small steps, and each begins only when the event loop has run the last.
    So of two limits, the one that must run out first needs fewer `steps` too.
    """

    def __init__(self, seconds: float, steps: int = REPLY_STEPS) -> None:
        self._step, self._steps_left = seconds / steps, steps
        self._limit = asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._limit.__aenter__()
        self._count_down()

    async def __aexit__(self, *error: Any) -> None:
        self._timer.cancel()
        await self._limit.__aexit__(*error)

    def _count_down(self) -> None:
        loop = asyncio.get_running_loop()
        if self._steps_left:
            self._steps_left -= 1
            self._timer = loop.call_later(self._step, self._count_down)
        else:
            self._limit.reschedule(loop.time())


async def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    """Whether the condition, a plain or an async function, came true in time."""
    deadline = time.monotonic() + seconds
    while True:
        result = condition()
        if await result if asyncio.iscoroutine(result) else result:
            return True
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(0.05)


async def wait_for_event(wakeup: asyncio.Event, seconds: float) -> None:
    """Wait until the event is set or the time is up, then clear the event."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await wakeup.wait()
    wakeup.clear()


@lru_cache(16)
def shared_timer(loop: asyncio.AbstractEventLoop, when: float) -> asyncio.Future[None]:
    """Return a future that is done at that time. Others have it too, so never cancel it."""
    timer: asyncio.Future[None] = loop.create_future()
    loop.call_at(when, timer.set_result, None)
    return timer


class BlockingCalls:
    """Runs calls that can hang in the kernel, such as a driver's or a read of /proc.

    They run in a daemon thread, so that a stuck one blocks neither the loop nor our exit. While one
    is stuck no other starts, so that threads do not pile up.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._last: Future[Any] | None = None

    async def run(self, call: Callable[[], T], seconds: float) -> T:
        """Return the call's result. Raises TimeoutError, or RuntimeError if no thread starts."""
        future: Future[T] = Future()

        def work() -> None:
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

        async with asyncio.timeout(seconds):
            while self._last and not self._last.done():  # noqa: ASYNC110 - it may never be
                await asyncio.sleep(0.05)
            if self._last is None:
                threading.Thread(target=_serve, args=[self._calls], daemon=True).start()
                weakref.finalize(self, self._calls.put, None)  # the thread ends with us
            future.set_running_or_notify_cancel()
            self._last = future
            self._calls.put(work)
            return await asyncio.wrap_future(future)


def _serve(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    while call := calls.get():
        call()
        del call  # it may hold the last reference to its BlockingCalls
