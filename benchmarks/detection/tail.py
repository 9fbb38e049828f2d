"""Follow files that grow."""

from pathlib import Path


class Tail:
    def __init__(self, *paths: Path) -> None:
        self._offsets = dict.fromkeys(paths, 0)

    def new_lines(self) -> list[str]:
        """The whole ones since the last call."""
        lines = []
        for path, offset in self._offsets.items():
            if path.exists() and path.stat().st_size > offset:
                with path.open("rb") as file:
                    file.seek(offset)
                    whole, newline, _ = file.read().rpartition(b"\n")
                self._offsets[path] += len(whole + newline)
                lines += whole.decode(errors="replace").splitlines()
        return lines
