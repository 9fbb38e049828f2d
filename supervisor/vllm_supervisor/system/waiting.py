"""Waiting with a limit, for things that may never finish."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from tenacity import AsyncRetrying, retry_if_not_result, stop_after_delay, wait_fixed

T = TypeVar("T")


async def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    """Whether the condition, a plain or an async function, came true in time."""

    async def check() -> bool:
        result = condition()
        return bool(await result if asyncio.iscoroutine(result) else result)

    retrying = AsyncRetrying(
        retry=retry_if_not_result(bool),
        wait=wait_fixed(0.05),
        stop=stop_after_delay(seconds),
        retry_error_callback=lambda _: False,
    )
    return await retrying(check)


async def hear(bell: asyncio.Event, seconds: float) -> None:
    """Until it has rung since the last call, or the time is up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await bell.wait()
    bell.clear()


class Errand:
    """Runs calls that can hang in the kernel, such as a driver's or a read of /proc.

    Each gets a daemon thread, so that a stuck one blocks neither the loop nor our exit. While one
    is stuck no other starts, so that threads do not pile up.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    async def run(self, call: Callable[[], T], seconds: float) -> T:
        """Raises TimeoutError."""
        future: Future[T] = Future()

        def work() -> None:
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

        async with asyncio.timeout(seconds):
            while self._thread and self._thread.is_alive():  # noqa: ASYNC110 - threads have no event
                await asyncio.sleep(0.05)
            future.set_running_or_notify_cancel()
            self._thread = threading.Thread(target=work, daemon=True)
            self._thread.start()
            return await asyncio.wrap_future(future)
