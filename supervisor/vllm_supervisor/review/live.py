"""Tell apart the starts of a server in a log that is still being written."""

from collections.abc import Iterator, Sequence

from vllm_supervisor.detect.hearing import hear
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.review.log import begins_anew
from vllm_supervisor.review.start import Start, blank_views


class LiveLog:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy  # for the next start
        self.start = Start(blank_views(policy)(), None, 1)

    def read(self, at: float, lines: Sequence[str]) -> Iterator[tuple[Start, list[str]]]:
        """The lines, by the start that they belong to."""
        own: list[str] = []
        self.start.timeline.move_to(at)
        for line in lines:
            for heard in hear(self.start.view, self.start.timeline.now, line):
                if begins_anew(self.start, heard):
                    if own:
                        yield self.start, own
                    self.start, own = Start(blank_views(self.policy)(), None, 1), []
                    self.start.timeline.move_to(at)
                self.start.read(self.start.last_line + 1, heard)
            own.append(line)
        if own:
            yield self.start, own
