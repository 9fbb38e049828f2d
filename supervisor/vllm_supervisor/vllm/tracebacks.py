"""Read the frames of a Python traceback from the lines above its exception."""

import re
from collections.abc import Reversible, Sequence

_HEADING = "Traceback (most recent call last)"
_FRAME = re.compile(r'File "([^"]{1,1024})", line \d+, in (.{1,100})')
_LONGEST_PATH = 200  # characters, from its end


def is_heading_or_frame(line: str) -> bool:
    return line == f"{_HEADING}:" or bool(_FRAME.fullmatch(line.lstrip()))


def frames_above(lines: Reversible[str]) -> tuple[str, ...]:
    """Return the frames of the traceback that the lines end with, as FILE:FUNCTION."""
    frames = []
    for line in reversed(lines):
        if _HEADING in line:
            break
        if 'File "' in line and (frame := _FRAME.search(line)):
            frames.append(f"{frame[1][-_LONGEST_PATH:]}:{frame[2].rstrip()}")
    frames.reverse()
    # The outermost module is the program itself, and any further one is being imported.
    modules = [index for index, frame in enumerate(frames) if frame.endswith(":<module>")]
    if modules and all("runpy" in frame for frame in frames[: modules[0]]):
        del frames[: modules[0] + 1]
    return tuple(frames)


def innermost_frame(frames: Sequence[str]) -> str:
    """Name the innermost frame, with enough of its path to show the library."""
    file, _, function = frames[-1].partition(":")
    return f"{function} at {'/'.join(file.rpartition('-packages/')[2].split('/')[-6:])}"
