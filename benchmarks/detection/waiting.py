"""Waits that another thread can cut short, so that ^C unwinds every scenario."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

GLANCE = 0.1


class Stopped(Exception):
    """The wait was cut short."""


class Waiter:
    def __init__(self) -> None:
        self._stopped = threading.Event()

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    def stop(self) -> None:
        self._stopped.set()

    def sleep(self, seconds: float) -> None:
        if self._stopped.wait(max(seconds, 0)):
            raise Stopped

    def until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Whether it came true in time."""
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() >= deadline:
                return False
            self.sleep(GLANCE)
        return True

    def every(self, period: float) -> Iterator[None]:
        """At once, and then at a fixed rate. A late turn is not made up for."""
        while True:
            began = time.monotonic()
            yield
            self.sleep(began + period - time.monotonic())

    @contextmanager
    def holding(self, lock: threading.Semaphore) -> Iterator[None]:
        lock.acquire()  # its holder waits through a Waiter too, so it lets go when stopped
        try:
            self.sleep(0)
            yield
        finally:
            lock.release()
