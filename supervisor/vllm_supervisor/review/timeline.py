"""The clock of one start in a saved log, and how long each of its phases took."""

from vllm_supervisor.model.report import Phase

_LATEST_LINE = 300  # seconds; further back it is another clock, or another excerpt


class PhaseClock:
    def __init__(self) -> None:
        self.now = 0.0  # seconds since the first line that shows a time
        self.stopped = False
        self.since_stop: float | None = None
        self._latest: float | None = None  # on the log's own scale
        self._phase: str | None = None
        self._began = 0.0
        self._lines: dict[str, int] = {}  # where each phase first began
        self._seconds: dict[str, float] = {}

    def move_to(self, time: float | None) -> None:
        """A line that comes late turns no clock back."""
        if time is None:
            return
        passed = 0 if self._latest is None else time - self._latest
        if -_LATEST_LINE < passed < 0:
            return
        self._latest, passed = time, max(passed, 0)
        if not self.stopped:
            self.now += passed
        elif self.since_stop is None:  # the request itself often shows no time
            self.since_stop = 0
        else:
            self.since_stop += passed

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
