"""Keep the observations of a launch in bounded memory: its start, and the recent past.

They are kept in segments, and the old ones in the middle are dropped. A replay still gives the same
verdict if each segment begins at a calm moment, as a token clears all suspicion of a server.
"""

from dataclasses import dataclass, field

from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.incident import CanarySent, Checkpoint, Entry, Unkept

WINDOW = 600  # seconds that are kept before the trouble began
BUDGET = 32 * 2**20  # about the bytes of memory
_SEGMENT = 60  # seconds between cuts


@dataclass
class _Segment:
    began_at: float
    checkpoint: Checkpoint
    events: list[Entry] = field(default_factory=list)
    size: int = 0
    follows_gap: bool = False


class Recorder:
    def __init__(self, at: float, checkpoint: Checkpoint) -> None:
        self._segments = [_Segment(at, checkpoint, follows_gap=True)]
        self._last: dict[type, seen.Event | Unkept | CanarySent] = {}
        self._unkept_lines = 0

    def add(self, at: float, event: seen.Event | Unkept | CanarySent) -> None:
        if isinstance(event, seen.Printed):
            if not any(event.lines):  # mostly the access log
                self._unkept_lines += len(event.lines)
                return
            self._count_unkept_lines(at)
        segment = self._segments[-1]
        if event != self._last.get(type(event)):  # in a hang most samples repeat
            self._last[type(event)] = event
            segment.size += _size(event)
        segment.events.append((at, self._last[type(event)]))
        segment.size += 100

    @property
    def needs_cut(self) -> bool:
        """Whether the segment is so large that it must end now, even in the middle of trouble."""
        return self._segments[-1].size >= BUDGET / 4

    def wants_cut(self, now: float) -> bool:
        """Whether the segment should end at the next calm moment."""
        return now - self._segments[-1].began_at >= _SEGMENT

    def cut(self, now: float, checkpoint: Checkpoint) -> None:
        """Begin a new segment, and drop old ones. The first, the start-up, always stays."""
        self._count_unkept_lines(now)
        first, *later = *self._segments, _Segment(now, checkpoint)
        old = [i for i, s in enumerate(later) if s.checkpoint.calm and now - s.began_at >= WINDOW]
        kept = later[max(old, default=0) :] if checkpoint.calm else later
        while kept[1:] and sum(segment.size for segment in (first, *kept)) > BUDGET * 3 / 4:
            kept = kept[1:]
        kept[0].follows_gap |= len(kept) < len(later)
        self._segments = [first, *kept]

    def _count_unkept_lines(self, at: float) -> None:
        """Count the lines that are left out, so that a replay numbers the others alike."""
        if count := self._unkept_lines:
            self._unkept_lines = 0
            self.add(at, Unkept(count))

    def entries(self) -> tuple[Entry, ...]:
        entries: list[Entry] = []
        for segment in self._segments:
            if segment.follows_gap:
                entries.append((segment.began_at, segment.checkpoint))
            entries += segment.events
        return tuple(entries)


def _size(event: object) -> int:
    match event:
        case seen.Printed(lines) | seen.EarlierOutput(lines) | seen.CompanionPrinted(_, lines):
            return sum(map(len, lines)) + 60 * len(lines) - 52 * lines.count("")
        case seen.ProcessesSampled(processes):
            return sum(len(process.command) + 300 for process in processes)
        case seen.StacksSampled(stacks):
            return 300 * sum(len(stack) for threads in stacks.values() for stack in threads)
        case seen.CanaryReturned(answers=answers):
            return 300 + sum(32 * len(a.vector) + 500 * len(a.tokens) for a in answers.values())
        case seen.Scraped(engines=engines):
            return 300 + 500 * len(engines)
    return 300
