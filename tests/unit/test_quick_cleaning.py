"""The shortcut for ordinary lines gives the same entries as the full clean-up."""

from random import Random

import pytest

from vllm_supervisor.logfiles.cleaning import LONGEST, Cleaner
from vllm_supervisor.logfiles.decoding import Block

ENVELOPES = [
    "2026-03-04T10:00:07.1Z ", "2026-03-04T10:00:09.1Z stdout P ", "2026-03-04T10:00:09.1Z stdout F ",
    "Mar 04 10:00:00 h v[7]: ", " " * 24, "llm-1  | ", "[  1.000000] ", "> ", "  ", "\t", "0: ",
]  # fmt: skip
PROCESSES = [
    "",
    "",
    "(W pid=1) ",
    "(a:b pid=2) ",
    "\x1b[1;36m(W pid=1)\x1b[0m ",
    "(W pid=1) (pid=3) ",
]
TIMES = [
    "03-04 10:00:00", "03-04 10:00:01", "03-04 10:00:01.5", "03-04 10:00:011", "03-05 00:00:00",
    "02-28 23:59:59", "02-29 00:00:00", "09-01 00:00:00", "2026-12-31 23:59:59", "02-30 00:00:00",
]  # fmt: skip
HEADS = [
    *(f"{level} {time}{end}" for level in ("INFO", "CRITICAL") for time in TIMES for end in (" [a.py:1] ", "")),
    *["", "INFO:     ", "node1:300:300 ", "Loading: ", "Loading ", '{"a": '] * 5,
]  # fmt: skip
WORDS = [
    "text",
    " ",
    ":",
    "50%",
    "{",
    "}",
    "[main]",
    "é█",
    "a\\n",
    "^^^",
    "#1",
    "a & b",
    "~~~",
    "`",
]
DAMAGE = [
    "\x1b[0m", "\x1b[2K", "\x1b", "\x1b]0;title\x07", "[0m", "[1;36m", "^[[K", "\\e[m", "\\x1b[K",
    "\\u001B[K", "#033[K", "ESC[?25l", "<0x1b>[K", "␛[K", "\ufffd[K", "←[K", "\r", "\x08", "\x7f",
    "\x85", "\xa0", "\u2007", "\u202f", "\u200b", "\u2060", "\u2019", "\u201c", "\u3000", "&nbsp;",
    "&#39;", "&gt;", "\\_", "\\[", "```", "~~~py", "^M", "#015", "5%|#| 1/2 [1it/s]", "5% |#| [1it/s]",
    "5% Completed [1it/s]", "3it [1it/s]", '{"asctime": "03-04 10:00:05", "message": "a"}',
    '{"log": "a\\u2019\\n"}', "x" * LONGEST, " " * LONGEST,
]  # fmt: skip


def random_line(random, envelopes):
    parts = [
        random.choice(PROCESSES),
        random.choice(HEADS),
        *random.choices(WORDS, k=random.randrange(4)),
    ]
    if random.random() < 0.1:
        parts = []
    if random.random() < envelopes:
        parts.insert(0, random.choice(ENVELOPES))
    while random.random() < 0.3:
        parts.insert(random.randint(0, len(parts)), random.choice(DAMAGE))
    return "".join(parts)


@pytest.mark.parametrize("envelopes", [0, 0.02, 0.3])
def test_quick_and_careful_agree(envelopes):
    random = Random(0)
    for _ in range(60):
        quick, careful = Cleaner(), Cleaner()
        number = 1
        for _ in range(6):
            lines = [random_line(random, envelopes) for _ in range(random.randint(1, 60))]
            expected = [
                entry for each in enumerate(lines, number) for entry in careful.carefully(*each)
            ]
            assert quick.quickly(Block(number, lines)) == expected
            number += len(lines) - (random.random() < 0.2)  # a long line goes on in the next block
        assert quick.finish() == careful.finish()
