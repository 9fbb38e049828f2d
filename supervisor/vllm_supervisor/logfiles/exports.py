"""Recognise and read the exports in which a record is not simply a line: JSON, YAML and tables."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from vllm_supervisor.logfiles.decoding import numbered_lines, split_lines
from vllm_supervisor.logfiles.fields import (
    LARGEST_RECORD,
    MESSAGES,
    Record,
    field_name,
    origin_of,
    record_of,
)
from vllm_supervisor.logfiles.text import RECORD_START
from vllm_supervisor.logfiles.times import nanoseconds
from vllm_supervisor.model.states import UsageError

Lines = Iterable[tuple[int, str]]

UNKNOWN_SHAPE = (
    "it is a JSON or CSV export in which no message is found, as it is empty, wrapped or of an "
    "unknown shape; save the messages alone, one on each line (`jq -r` does that for JSON)"
)
_MAX_TITLE = 30  # lines above an export; Logs Insights puts its query there
_MAX_YAML_DEPTH = 64
_JSON_START = re.compile(
    r'\s*+(?:\[\s*+(?:\{\s*+"|\[\s*+[{"\d]|["\]])|\{\r?\n\s*+"'
    r'|\{\s*+"(?:status|data|events|results|entries|queryLanguage|next\w*Token|logEvents)":'
    r'|\{"(?:insertId|textPayload|jsonPayload|logStreamName)":)'  # JSON lines, in any order
)
_JSON_LINE = re.compile(
    r'\s*+(?:[\]{}"]|\[\s*+(?:[\[\]{"]|$)|(?:[\d.eE+-]++|true|false|null),?$|$)'
)
_YAML_START = re.compile(
    r"(?:---\r?\n)?(?:insertId|httpRequest|errorGroups|jsonPayload|textPayload):\s"
    r"|---\r?\n(?:labels|logName|resource):\s"
)
_AWS_EVENT = re.compile(r"EVENTS\t(?:\d{20,}\t\d{13}\t([^\t]*)|\d{13})\t")
_AWS_END = re.compile(r"\t(\d{13}) *$", re.MULTILINE)
_COLUMN = r'"?@?[A-Za-z_][\w ./@-]*+"?'
_CSV_HEADER = re.compile(rf'{_COLUMN}([,;\t])(?:{_COLUMN}\1)*+{_COLUMN}|"?@message"?')
_LOGGED = re.compile(rf'{RECORD_START.pattern}|Traceback \(|File "|Error: ')
_TABLE_RULE = re.compile(r"[-|: ]*")


def read_export(head: str, pieces: Iterator[str]) -> Iterator[Record] | None:
    """Return the records if the text, which begins with `head`, is an export of this kind."""
    start = 0
    for number, line in enumerate(head.split("\n", _MAX_TITLE)[:_MAX_TITLE], 1):
        if _AWS_EVENT.match(line):
            return _aws_text(_lines(pieces, number))
        if _LOGGED.search(line) and not _JSON_START.match(line):
            break  # a log, and no title
        if _JSON_START.match(head, start) and _is_one_document(head[start:]):
            from vllm_supervisor.logfiles.json_exports import JsonExport

            first = next(pieces)[start:]
            return JsonExport(chain([first], pieces), number).records()
        if _YAML_START.match(head, start):
            return _yaml(_lines(pieces, number))
        if line.startswith("|") and "@message" in line:
            return _markdown(_lines(pieces, number))
        if (header := _CSV_HEADER.fullmatch(line.rstrip())) and _is_table(head[start:], header):
            return _csv(_lines(pieces, number), header[1] or ",", number)
        start += len(line) + 1
    return None


def _lines(pieces: Iterator[str], first: int) -> Iterator[tuple[int, str]]:
    return islice(numbered_lines(split_lines(pieces)), first - 1, None)


def _is_one_document(text: str) -> bool:
    """Tell an export from the journal's pretty form, and from a log that begins with some JSON."""
    first, *others = text.strip().splitlines()
    if '"__REALTIME_TIMESTAMP"' in text and first == "{":
        return False
    # The last line may be incomplete, or the shell's prompt.
    is_json = all(_JSON_LINE.match(line) for line in others[:-1])
    return is_json and not any(RECORD_START.match(line) for line in others[-1:])


def _is_table(text: str, header: re.Match[str]) -> bool:
    """Tell a table from a sentence with commas, and from `nvidia-smi`'s table above a log."""
    try:
        names, *rows = filter(None, csv.reader(text.splitlines(), delimiter=header[1] or ","))
    except csv.Error:
        return False
    known = {field_name(name) for name in names}
    if not known.isdisjoint(MESSAGES) and (len(names) == 1 or not rows or len(rows[0]) > 1):
        return True
    return len(rows) > 1 and all(len(row) == len(names) for row in rows[:-1])


def _csv(lines: Lines, delimiter: str, first: int) -> Iterator[Record]:
    csv.field_size_limit(LARGEST_RECORD)
    reader = csv.reader((f"{text}\n" for _, text in lines), delimiter=delimiter, strict=True)
    number = first
    try:
        names = [field_name(name) for name in next(reader)]
        number += 1
        for row in reader:
            if any(row):
                record = record_of(dict(zip(names, row, strict=True)), number)
                if record is None:
                    raise UsageError(UNKNOWN_SHAPE)
                yield record._replace(is_spread=True)
            number = first + reader.line_num
    except (csv.Error, ValueError):
        raise _broken("a CSV", number) from None


def _grouped(lines: Lines, start: re.Pattern[str]) -> Iterator[tuple[int, str]]:
    """Join each line that matches `start` with the lines after it that do not."""
    first = size = 0
    held: list[str] = []
    for number, text in lines:
        if held and start.match(text):
            yield first, "\n".join(held)
            held, size = [], 0
        if not held:
            first = number
        held.append(text.removesuffix("\r"))
        if (size := size + len(text) + 1) > LARGEST_RECORD:
            raise _broken("an", first)
    if held:
        yield first, "\n".join(held)


def _aws_text(lines: Lines) -> Iterator[Record]:
    """Read `--output text`, where the time follows the message, however many lines that has."""
    for number, text in _grouped(lines, _AWS_EVENT):
        event, end = _AWS_EVENT.match(text), _AWS_END.search(text)
        if not (event and end):
            raise _broken("a CloudWatch", number)
        origin = origin_of({"logstream": event[1] or ""})
        yield Record(text[event.end() : end.start()], nanoseconds(end[1]), origin, number, True)


def _markdown(lines: Lines) -> Iterator[Record]:
    """Read a table of Logs Insights. A "|" in a message is not always escaped."""
    rows = _grouped(lines, re.compile(r"\||-{3,}\r?$"))
    names = [field_name(name) for name in next(rows)[1].strip().strip("|").split("|")]
    if "message" not in names:
        raise UsageError(UNKNOWN_SHAPE)
    before = names.index("message")
    for number, row in rows:
        if _TABLE_RULE.fullmatch(row.partition("\n")[0]):
            continue
        *left, rest = row[1:].split("|", before)
        message, *right = rest.rsplit("|", len(names) - before)
        if len(left) + len(right) != len(names) or not row.rstrip().endswith("|"):
            raise _broken("a Markdown", number)
        message = message.removeprefix(" ").replace("\\|", "|")
        cells = [*map(str.strip, left), message, *map(str.strip, right[:-1])]
        if record := record_of(dict(zip(names, cells, strict=True)), number):
            yield record._replace(is_spread=True)


def _yaml(lines: Lines) -> Iterator[Record]:
    """Read what `gcloud logging read` prints, from the parser's events, which keep text as text."""
    import yaml

    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    for number, document in _grouped(lines, re.compile(r"---\r?$")):
        fields: dict[str, str] = {}
        places: dict[str, tuple[int, bool]] = {}
        path: list[str | None] = []  # the key at each level; None while a key is awaited
        try:
            for event in yaml.parse(document, loader):
                if isinstance(event, yaml.CollectionStartEvent):
                    path.append(None)
                    if len(path) > _MAX_YAML_DEPTH:
                        raise _broken("a YAML", number)
                elif isinstance(event, yaml.CollectionEndEvent):
                    path[-2:] = [None] if len(path) > 1 else []
                elif isinstance(event, yaml.ScalarEvent) and path:
                    if path[-1] is None:
                        path[-1] = field_name(event.value)
                        continue
                    name, path[-1] = ".".join(map(str, path)), None
                    is_literal = event.style == "|"  # its text begins on the next line
                    line = event.start_mark.line if event.start_mark else 0
                    fields[name], places[name] = event.value, (line + is_literal, is_literal)
        except yaml.YAMLError:
            raise _broken("a YAML", number) from None
        if record := record_of(fields):
            offset, is_spread = next(places[name] for name in MESSAGES if name in places)
            yield record._replace(number=number + offset, is_spread=is_spread)


def _broken(kind: str, number: int) -> UsageError:
    return UsageError(
        f"it is {kind} export whose record at line {number} is cut short, wrapped or too long; "
        "export it again, straight to a file"
    )
