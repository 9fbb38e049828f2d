"""A record that may hold a client's text, and which of the next lines belong to it."""

import re
from dataclasses import dataclass

from vllm_supervisor.vllm.lines import Line, LineSplitter, ends_in_quotes

_LONGEST_RECORD = 5  # seconds in which its lines arrive
_UNCUT = LineSplitter.LONGEST - 512  # bytes of text that surely fit behind a header
_NEW_TRACEBACK = re.compile(r"Traceback \(most recent call last\)|\[rank\d+\]:")
_CHAINS = ("exception occurred:", "following exception:")


@dataclass(slots=True)
class Aside:
    opener: Line  # or any line with its head
    text: str  # the opener's
    at: float
    is_error: bool
    _awaits_traceback: bool = True

    def takes(self, line: Line, text: str, at: float) -> bool:
        """Of `line`, only the head counts."""
        opener = self.opener
        if at - self.at > _LONGEST_RECORD or line.source not in (None, opener.source):
            return False
        if line.level is not None:
            return bool(line.place) and (line.place, line.source) == (opener.place, opener.source)
        if self.is_error and opener.place is None:  # no header is repeated
            awaited, self._awaits_traceback = self._awaits_traceback, text.endswith(_CHAINS)
            return awaited or not _NEW_TRACEBACK.match(text)
        # vLLM escapes a prompt's line breaks, but what carries its log may undo that.
        return len(self.text.encode(errors="replace")) < _UNCUT and ends_in_quotes(self.text)
