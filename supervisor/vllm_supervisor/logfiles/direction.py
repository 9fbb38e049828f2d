"""Tell whether a log has its newest line first, from its times and from how tracebacks run."""

import re
from dataclasses import dataclass

from vllm_supervisor.logfiles.times import Timeline, undated
from vllm_supervisor.logfiles.unwrapping import SavedLine
from vllm_supervisor.vllm.lines import LEVEL, PROCESS, TIME

_MAX_SOURCES = 1024
_ENOUGH_VOTES = 8
_JITTER = 2  # seconds by which the lines of a log in order may be late
_HEAD = re.compile(
    rf"(?P<process>(?:{PROCESS}){{0,8}}+)(?:{LEVEL}(?: {TIME} \S++|:))?(?:\s*\[rank\d+\]:)?\s*+"
)
_JSON_TIME = re.compile(rf'"asctime": ?"{TIME}')
# Lines that are printed in a fixed order, each kind under a letter. "o" is any other line.
_KIND = re.compile(
    r'(?P<T>Traceback \(most recent)|(?P<F>File ")|(?P<E>[\w.]+(?:Error|Exception)\b(?::|$))'
    r"|(?P<S>Started server process)|(?P<W>Waiting for application startup)"
    r"|(?P<C>Application startup complete)|(?P<skip>[~^ ]*$)"
)
_IN_ORDER = ("TF", "FoE", "SW", "WC")
# These have any number of other lines between them.
_MILESTONE = re.compile(
    r"(?P<U>usage: )|(?P<R>\S+(?: serve)?: error: )|(?P<A>non-default args: )"
    r"|(?P<M>Resolved architecture: )"
)
_MILESTONE_ORDER = {"UR": 1, "RU": -1, "AM": 1, "MA": -1}
_REVERSED = tuple(kinds[::-1] for kinds in _IN_ORDER)


@dataclass
class Votes:
    forward: int = 0
    back: int = 0

    def add(self, step: float) -> None:
        self.forward += step > 0
        self.back += step < 0


def mostly_back(forward: int, back: int) -> bool:
    """Late lines, excerpts and rotated files step back too, but they step forward as often."""
    return back > 2 * forward


class Direction:
    """Collects the signs of a log's direction, line by line.

    A tool that lists records newest first may keep the order within a record, and among records
    of the same time, so those have votes of their own.
    """

    def __init__(self) -> None:
        self.times = Votes()
        self.ties = Votes()  # among lines of the same time
        self.untimed = Votes()  # among lines that may continue a record
        self.has_envelopes = False  # with times on them
        self._envelope_clock, self._header_clock = Timeline(), Timeline()
        self._envelope_times: dict[str | None, float] = {}
        self._header_times: dict[object, float] = {}
        self._kinds: dict[object, str] = {}
        self._milestone = ""
        self._timed_lines = 0
        self._seconds_back = 0.0
        self._number = 0

    def read(self, line: SavedLine) -> float | None:
        """Return the line's time, if it has one that marks the beginning of a record."""
        if len(self._kinds) + len(self._header_times) + len(self._envelope_times) > _MAX_SOURCES:
            self._kinds, self._header_times, self._envelope_times = {}, {}, {}
        head = _HEAD.match(line.text)
        assert head  # each of its parts is optional
        source = line.origin, head["process"]
        header = head if head["time"] else _JSON_TIME.search(line.text, 0, 400)
        at = self._header_clock.place(undated(header["time"]), None) if header else None
        step = 0.0 if at is None else self._header_step(source, at)
        order: float = self._order_of_kinds(source, line.text[head.end() :])
        is_new, self._number = line.number != self._number, line.number
        if line.stamp:
            self.has_envelopes = True
            order = order or step
            at = self._envelope_clock.place(line.stamp, line.origin)
            if at is not None:
                step = at - self._envelope_times.get(line.origin, at)
                self._envelope_times[line.origin] = at
        elif self.has_envelopes:
            at, order = None, order or step
        if not is_new:
            return None
        if at is None:
            self.untimed.add(order)
        else:
            self._timed_lines += 1
            self._seconds_back -= step
            self.times.add(step)
            self.ties.add(0 if step else order)
        return at

    def _header_step(self, source: tuple[str | None, str], at: float) -> float:
        """Compare a process with itself if possible, as the clocks of two nodes may differ."""
        times, origin = self._header_times, source[0]
        step = at - times.get(source, times.get(origin, at))
        times[source] = times[origin] = at
        return step

    def _order_of_kinds(self, source: object, message: str) -> int:
        if milestone := _MILESTONE.match(message):
            pair = f"{self._milestone}{milestone.lastgroup}"
            # A pair is used up, or the next start's first line would count against this one's last.
            self._milestone = "" if pair in _MILESTONE_ORDER else pair[-1]
            return _MILESTONE_ORDER.get(pair, 0)
        kind = match.lastgroup if (match := _KIND.match(message)) else "o"
        if kind == "skip":
            return 0
        kinds = self._kinds[source] = f"{self._kinds.get(source, '')[-2:]}{kind}"
        return kinds.endswith(_IN_ORDER) - kinds.endswith(_REVERSED)

    @property
    def is_oldest_first(self) -> bool:
        """Whether that is so clear that further lines need not be read."""
        votes = self.times.forward + (0 if self.has_envelopes else self.ties.forward)
        return votes >= _ENOUGH_VOTES and not self.is_newest_first

    @property
    def is_newest_first(self) -> bool:
        steps, others = self.times.back, self.ties.back + self.untimed.back
        forward = self.times.forward
        # Once the times clearly run back, lines in order show only how records are listed.
        forward += 0 if self.has_envelopes and steps > 1 else self.ties.forward
        forward += 0 if steps > 2 else self.untimed.forward
        if not mostly_back(forward, steps + others):
            return False
        is_every_line = steps == self._timed_lines - 1
        return others > 0 or steps > 2 or (self._seconds_back > _JITTER and is_every_line)

    @property
    def reverses_ties(self) -> bool:
        """Whether the last of several records with the same time was printed first."""
        forward, back = self.ties.forward, self.ties.back
        return back > forward if back != forward else self.is_newest_first

    @property
    def reverses_untimed(self) -> bool:
        """Whether lines without a time are reversed too, as by `tac`, or follow their record."""
        forward, back = self.untimed.forward, self.untimed.back
        return back > forward if back != forward else not self.has_envelopes
