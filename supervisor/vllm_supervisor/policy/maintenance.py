"""The policy's maintenance window: the only time at which a healthy server is restarted."""

from collections.abc import Iterator
from datetime import UTC, datetime, time, timedelta, tzinfo
from functools import cached_property
from itertools import count
from typing import Annotated
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator

from vllm_supervisor.policy.values import Interval, OneOrMore, Section, shaped

_DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_DAY = (
    "[Mm]on(day)?|[Tt]ue(sday)?|[Ww]ed(nesday)?|[Tt]hu(rsday)?|[Ff]ri(day)?"
    "|[Ss]at(urday)?|[Ss]un(day)?"
)
_Day = Annotated[str, shaped(_DAY, "a day, such as mon; list several as [sat, sun]")]
_LONGEST = 86400  # seconds; a longer window would run into the next


def _some_days(days: tuple[str, ...]) -> tuple[str, ...]:
    if not days:
        raise ValueError("name at least one day; `maintenance: null` removes the window")
    return tuple(day.lower()[:3] for day in days)


def _zone(name: str) -> tzinfo:
    return UTC if name == "UTC" else ZoneInfo(name)


def _known_zone(name: str) -> str:
    try:
        _zone(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(
            f"this machine knows no time zone {name!r}; write it like Europe/Berlin or UTC"
        ) from None
    return name


def _at_most_a_day(seconds: float) -> float:
    if seconds > _LONGEST:
        raise ValueError("must be at most 24h")
    return seconds


class Maintenance(Section):
    start: Annotated[str, shaped(r"([01]?\d|2[0-3]):[0-5]\d", "a time of day, such as 03:00")]
    length: Annotated[Interval, AfterValidator(_at_most_a_day)] = 3600
    days: Annotated[OneOrMore[_Day], AfterValidator(_some_days)] = _DAYS
    timezone: Annotated[str, AfterValidator(_known_zone)] = "UTC"
    restart_every: Interval | None = None

    @cached_property
    def _start(self) -> time:
        hour, minute = map(int, self.start.split(":"))
        return time(hour, minute, tzinfo=_zone(self.timezone))

    def openings(self, after: float) -> Iterator[float]:
        """Yield the start of each window that ends after this time, for ever."""
        first = datetime.fromtimestamp(after, self._start.tzinfo).date() - timedelta(days=2)
        for day in (first + timedelta(days=number) for number in count()):
            opens_at = datetime.combine(day, self._start).timestamp()
            if _DAYS[day.weekday()] in self.days and opens_at + self.length > after:
                yield opens_at
