"""Read the time stamps of a saved log, and put them on one scale for each origin."""

import re
from datetime import date, datetime
from functools import lru_cache
from typing import NamedTuple

_DAY = 86400
_LEAP_YEAR = 2000
_LEAP_DAY = 60  # of the year
_MAX_ORIGINS = 1024
_LAST_SECOND = 9 * 10**9  # later times do not fit into 64 bits as nanoseconds
_EPOCH = re.compile(r"([1-8]\d{9}(?:\d{3}){0,3})(?:\.(\d+))?", re.ASCII)
_FRACTION = re.compile(r"(?<=:\d\d)[.,](\d{1,9})")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


class Stamp(NamedTuple):
    """A reading of some clock. Only readings of the same clock can be compared."""

    clock: str
    seconds: float | None  # None if the date is impossible
    day_of_year: int | None = None  # if the year is not shown; `seconds` is then since midnight


def dated(text: str, zone: str = "local") -> Stamp:
    """Parse an ISO 8601 time. If it has no offset, each zone name counts as a separate clock."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return Stamp(zone, None)
    if moment.tzinfo:
        return Stamp("UTC", moment.timestamp())
    return Stamp(zone, (moment - datetime(1970, 1, 1)).total_seconds())


@lru_cache(maxsize=64)
def undated(text: str, clock: str = "header") -> Stamp:
    """Parse a time without a year, such as `12-31 23:59:00`, with or without a fraction."""
    try:
        at = datetime.fromisoformat(f"{_LEAP_YEAR}-{text}")
    except ValueError:
        return Stamp(clock, None)
    seconds = at.hour * 3600 + at.minute * 60 + at.second + at.microsecond / 1e6
    return Stamp(clock, seconds, at.toordinal() - date(_LEAP_YEAR - 1, 12, 31).toordinal())


@lru_cache(maxsize=64)
def syslog(month: str, day: str, time: str) -> Stamp | None:
    """Parse a syslog time. A month in another language gives None, so vLLM's header is used."""
    if month.lower() not in _MONTHS:
        return None
    return undated(f"{_MONTHS.index(month.lower()) + 1:02}-{day:0>2} {time}", "syslog")


def since_epoch(value: object, per_second: int) -> Stamp | None:
    if not re.fullmatch(r"\d{1,18}(?:\.\d+)?", digits := str(value)):
        return None
    return Stamp("UTC", float(digits) / per_second)


def nanoseconds(text: str) -> int | None:
    """Parse an export's time exactly: ISO 8601, or any unit since the epoch."""
    if epoch := _EPOCH.fullmatch(text):
        return int((epoch[1] + (epoch[2] or "")).ljust(19, "0")[:19])
    fraction = _FRACTION.search(text)
    seconds = dated(_FRACTION.sub("", text).removesuffix(" UTC")).seconds
    if seconds is None or not 0 <= seconds < _LAST_SECOND:
        return None
    return int(seconds) * 10**9 + (int(fraction[1].ljust(9, "0")) if fraction else 0)


def exported(time: int | None) -> Stamp | None:
    return None if time is None else Stamp("UTC", time / 1e9)


class _Calendar:
    """Counts days without knowing the year: each date is the one nearest to the last."""

    def __init__(self, day_of_year: int) -> None:
        self.day_of_year = self._days = day_of_year
        self._is_leap_year = day_of_year == _LEAP_DAY

    def days_at(self, day_of_year: int) -> int:
        if day_of_year != self.day_of_year:
            self._is_leap_year |= day_of_year == _LEAP_DAY
            step = (day_of_year - self.day_of_year + 183) % 366 - 183
            first, last = sorted((self.day_of_year, self.day_of_year + step))
            if not self._is_leap_year and any(first < _LEAP_DAY + n < last for n in (0, 366)):
                step -= 1 if step > 0 else -1
            if first < 1 or last > 366:
                self._is_leap_year = day_of_year == _LEAP_DAY
            self.day_of_year, self._days = day_of_year, self._days + step
        return self._days


class Timeline:
    """Keeps one time scale for each origin. If its clock changes, time goes on without a jump."""

    def __init__(self) -> None:
        self._calendars: dict[str, _Calendar] = {}
        self._latest: dict[str | None, tuple[str, float, float]] = {}  # clock, shift, time
        self._last_input: tuple[Stamp, str | None] | None = None
        self._last_result: float | None = None
        self.revision = 0  # grows whenever an earlier stamp might now be placed differently
        self.steps_forward = self.steps_back = 0

    def place(self, stamp: Stamp, origin: str | None) -> float | None:
        if (stamp, origin) != self._last_input:  # a busy log has many lines a second
            self._last_input, self._last_result = (stamp, origin), self._place(stamp, origin)
        return self._last_result

    def _place(self, stamp: Stamp, origin: str | None) -> float | None:
        clock, seconds, day_of_year = stamp
        if seconds is None:
            return None
        if day_of_year is not None:
            if clock not in self._calendars:
                self._calendars[clock] = _Calendar(day_of_year)
            calendar = self._calendars[clock]
            self.revision += day_of_year != calendar.day_of_year
            seconds += calendar.days_at(day_of_year) * _DAY
        last_clock, shift, last = self._latest.pop(origin, (clock, 0.0, seconds))
        if clock != last_clock:
            shift = last - seconds
            self.revision += 1
        elif seconds + shift > last:
            self.steps_forward += 1
        elif seconds + shift < last:
            self.steps_back += 1
        self._latest[origin] = clock, shift, seconds + shift
        if len(self._latest) > _MAX_ORIGINS:
            del self._latest[next(iter(self._latest))]
            self.revision += 1
        return seconds + shift
