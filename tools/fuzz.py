"""Fuzz one parser with atheris, against the checks in `tests/unit/test_parser_properties.py`.

    .venv/bin/pip install --target /tmp/atheris atheris
    PYTHONPATH=/tmp/atheris .venv/bin/python -m tools.fuzz PARSER -max_total_time=240

PARSER is command-line, saved-log, live-log or metrics. The rest goes to libFuzzer: a folder of
sample inputs, say, or the `crash-*` file of a finding to run again.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["vllm_supervisor"]):
    from tests.unit.test_parser_properties import PARSERS

if len(sys.argv) < 2 or sys.argv[1] not in PARSERS:
    sys.exit(__doc__)
check, pieces, end = PARSERS[sys.argv[1]]
with tempfile.TemporaryDirectory() as folder:
    # Coverage cannot lead the way through a regular expression, so it starts from whole pieces.
    seeds = [Path(folder, str(index)) for index in range(len(pieces))]
    for index, seed in enumerate(seeds):
        seed.write_text(end.join(pieces[index : index + 6]))
    short = (word.encode() for piece in pieces for word in (piece + end, *piece.split()))
    words = Path(folder, "words")
    words.write_text("".join('"\\x' + w.hex(" ").replace(" ", "\\x") + '"\n' for w in short))
    options = [f"-dict={words}", f"-seed_inputs={','.join(map(str, seeds))}", "-timeout=30"]
    atheris.Setup([sys.argv[0], *options, *sys.argv[2:]], check)
    atheris.Fuzz()
