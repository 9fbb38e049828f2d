"""`make picture`: run the demo on a terminal, and draw what it prints as docs/demo.svg."""

import io
import os
import pty
import re
import subprocess
import sys
import tempfile
import termios
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

from tests.harness import SUPERVISOR

PROJECT = Path(__file__).resolve().parents[1]
PICTURE = PROJECT / "docs" / "demo.svg"
COLUMNS = 100  # at a README's width, the letters are then as large as those of its code blocks

# rich's own template fetches a font, and its own colours are dim on their background.
TEMPLATE = """\
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img">
<title>The output of vllm-supervisor demo</title>
<style>
text {{
  font-family: ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", "Liberation Mono", monospace;
  font-size: {char_height}px;
}}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}{matrix}</g>
</svg>
"""
_COLOURS = ["6e7681", "ff7b72", "56d364", "e3b341", "79c0ff", "d2a8ff", "56d4dd", "e6edf3"]
THEME = TerminalTheme((22, 27, 34), (230, 237, 243), [tuple(bytes.fromhex(c)) for c in _COLOURS])


def printed_on_a_terminal(argv):
    env = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    env |= {"TERM": "xterm-256color", "COLUMNS": str(COLUMNS), "TZ": "UTC"}
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, COLUMNS))
    output = b""
    with subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        with suppress(OSError):  # a terminal ends with EIO
            while chunk := os.read(ours, 2**16):
                output += chunk
    os.close(ours)
    printed = output.decode().replace("\r\n", "\n")
    if process.returncode:
        sys.exit(f"{printed}\nThe demo ended with code {process.returncode}.")
    return printed


def lines_with_local_paths(text):
    places = PROJECT, sys.prefix, sys.base_prefix, Path.home(), tempfile.gettempdir()
    local = re.compile(
        "|".join(rf"{re.escape(str(place))}\b" for place in places if Path(place).name)
    )
    return list(filter(local.search, text.splitlines()))


def picture_of(text):
    console = Console(file=io.StringIO(), record=True, width=COLUMNS, color_system="truecolor")
    console.print(text)
    return console.export_svg(
        title="vllm-supervisor demo", theme=THEME, code_format=TEMPLATE, unique_id="demo"
    )


def main():
    text = Text.from_ansi(printed_on_a_terminal([*SUPERVISOR, "demo"]).rstrip("\n"))
    if lines := lines_with_local_paths(text.plain):
        sys.exit("\n".join(["Nothing is drawn, as the demo prints paths of this machine:", *lines]))
    PICTURE.write_text(picture_of(text), encoding="utf-8")


if __name__ == "__main__":
    main()
