"""Replace a file in one step."""

import os
from pathlib import Path


def write_atomically(path: Path, content: bytes, mode: int) -> None:
    """A reader sees the old content or the new. Raises OSError."""
    draft = path.with_suffix(".draft")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        os.fchmod(file.fileno(), mode)
        file.write(content)
    draft.replace(path)
