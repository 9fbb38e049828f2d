"""Keep the observations of a launch in bounded memory: its start, and the recent past.

An advance clears all that the core holds against a server. So the time between can be left out,
as long as each cut falls in a calm moment.
"""

from dataclasses import dataclass, field

from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.incident import Checkpoint, Entry, Unkept

WINDOW = 600  # seconds that are kept before the trouble began
BUDGET = 32 * 2**20  # about the bytes of memory
_STRETCH = 60  # seconds between cuts


@dataclass
class _Stretch:
    began_at: float
    checkpoint: Checkpoint
    events: list[Entry] = field(default_factory=list)
    weight: int = 0
    follows_gap: bool = False


class Recorder:
    def __init__(self, at: float, checkpoint: Checkpoint) -> None:
        self._stretches = [_Stretch(at, checkpoint, follows_gap=True)]
        self._last: dict[type, seen.Event | Unkept] = {}
        self._unkept_lines = 0

    def add(self, at: float, event: seen.Event | Unkept) -> None:
        if isinstance(event, seen.Printed):
            if not any(event.lines):  # mostly the access log
                self._unkept_lines += len(event.lines)
                return
            self._count_unkept_lines(at)
        stretch = self._stretches[-1]
        if event != self._last.get(type(event)):  # in a hang most samples repeat
            self._last[type(event)] = event
            stretch.weight += _weight(event)
        stretch.events.append((at, self._last[type(event)]))
        stretch.weight += 100

    @property
    def needs_cut(self) -> bool:
        """Calm or not."""
        return self._stretches[-1].weight >= BUDGET / 4

    def wants_cut(self, now: float) -> bool:
        """At the next calm moment."""
        return now - self._stretches[-1].began_at >= _STRETCH

    def cut(self, now: float, checkpoint: Checkpoint) -> None:
        """Begin a new stretch, and drop old ones. The first, the start-up, always stays."""
        self._count_unkept_lines(now)
        first, *later = *self._stretches, _Stretch(now, checkpoint)
        old = [i for i, s in enumerate(later) if s.checkpoint.calm and now - s.began_at >= WINDOW]
        kept = later[max(old, default=0) :] if checkpoint.calm else later
        while kept[1:] and sum(stretch.weight for stretch in (first, *kept)) > BUDGET * 3 / 4:
            kept = kept[1:]
        kept[0].follows_gap |= len(kept) < len(later)
        self._stretches = [first, *kept]

    def _count_unkept_lines(self, at: float) -> None:
        """So that the lines of a replay have the same numbers."""
        if count := self._unkept_lines:
            self._unkept_lines = 0
            self.add(at, Unkept(count))

    def entries(self) -> tuple[Entry, ...]:
        entries: list[Entry] = []
        for stretch in self._stretches:
            if stretch.follows_gap:
                entries.append((stretch.began_at, stretch.checkpoint))
            entries += stretch.events
        return tuple(entries)


def _weight(event: object) -> int:
    match event:
        case seen.Printed(lines) | seen.EarlierOutput(lines) | seen.CompanionPrinted(_, lines):
            return sum(map(len, lines)) + 60 * len(lines) - 52 * lines.count("")
        case seen.ProcessesSampled(processes):
            return sum(len(process.command) + 300 for process in processes)
        case seen.StacksSampled(stacks):
            return 300 * sum(len(stack) for threads in stacks.values() for stack in threads)
    return 300
