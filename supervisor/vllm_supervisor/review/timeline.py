"""The clock of one start in a saved log, and how long each of its phases took."""

from vllm_supervisor.model.report import Phase


class Timeline:
    def __init__(self) -> None:
        self.now = 0.0  # seconds since the first line that shows a time
        self.stopped = False
        self._latest: float | None = None  # on the log's own scale
        self._phase: str | None = None
        self._began = 0.0
        self._lines: dict[str, int] = {}  # where each phase first began
        self._seconds: dict[str, float] = {}

    def move_to(self, time: float | None) -> float:
        """Returns the seconds since the last line. A line that comes late turns no clock back."""
        if time is None or (self._latest is not None and time <= self._latest):
            return 0
        passed, self._latest = (0 if self._latest is None else time - self._latest), time
        if not self.stopped:
            self.now += passed
        return passed

    def enter(self, phase: str, line: int) -> None:
        """A phase that comes again, as with several engines, adds to its time."""
        if phase != self._phase:
            self._settle()
            self._phase = phase
            self._lines.setdefault(phase, line)

    def phases(self) -> tuple[Phase, ...]:
        self._settle()
        timed = self._latest is not None
        return tuple(
            Phase(phase, line, round(self._seconds[phase], 3) if timed else None)
            for phase, line in self._lines.items()
        )

    def _settle(self) -> None:
        if self._phase:
            self._seconds[self._phase] = self._seconds.get(self._phase, 0) + self.now - self._began
        self._began = self.now
