"""Write a log as log stores export it, and as consoles show it."""

import csv
import io
import json
from datetime import UTC, datetime
from typing import NamedTuple

import yaml


class Event(NamedTuple):
    ms: int
    text: str
    pod: str = "llm-0"
    stream: str = "stdout"

    def time(self, timespec="milliseconds", zone="Z", sep="T"):
        moment = datetime.fromtimestamp(self.ms / 1000, UTC).replace(tzinfo=None)
        return moment.isoformat(sep, timespec) + zone

    @property
    def labels(self):
        return {"container": "vllm", "pod": self.pod, "stream": self.stream}

    @property
    def ns(self):
        return f"{self.ms}000000"


def lines(rows):
    return "".join(f"{row}\n" for row in rows)


def table(names, rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([names, *rows])
    return text.getvalue()


def logcli(events):
    labels = [f'{{pod="{e.pod}", stream="{e.stream}"}}' for e in events]
    width = max(map(len, labels))
    return lines(
        [
            "2026/03/04 11:00:00 http://localhost:3100/loki/api/v1/query_range?direction=BACKWARD",
            '2026/03/04 11:00:00 Common labels: {container="vllm"}',
            *(
                f"{e.time('seconds')} {own:{width}} {e.text}"
                for e, own in zip(events, labels, strict=True)
            ),
        ]
    )


def loki_api(events, **dumps):
    streams = {}
    for e in events:
        streams.setdefault(e[2:], {"stream": e.labels, "values": []})["values"].append(
            [e.ns, e.text]
        )
    data = {"resultType": "streams", "result": list(streams.values()), "stats": {"summary": {}}}
    return json.dumps({"status": "success", "data": data}, **dumps)


def grafana_text(events):
    preamble = [
        'Common labels: {"container":"vllm"}',
        "Line limit: 1000",
        'Total bytes processed: "1 MB"',
        "",
        "",
    ]
    return lines([*preamble, *(f"{e.ms}\t{e.time()}\t{e.text}" for e in events)])


def grafana_json(events, **dumps):
    return json.dumps(
        [{"line": e.text, "timestamp": e.ns, "fields": e.labels} for e in events], **dumps
    )


def fluent_bit(e):
    pod = {"pod_name": e.pod, "container_name": "vllm"}
    record = {"time": e.time(), "stream": e.stream, "_p": "F", "log": e.text, "kubernetes": pod}
    return e._replace(text=json.dumps(record), pod="node-1")


def aws_json(events, with_stream=True):
    records = [
        ({"logStreamName": e.pod} if with_stream else {})
        | {"timestamp": e.ms, "message": e.text, "ingestionTime": e.ms}
        for e in events
    ]
    return json.dumps({"events": records, "nextForwardToken": "f/1"}, indent=4)


def aws_tail(events):
    return lines(
        f"{e.time('microseconds', '+00:00')} ecs/{e.pod}/{'0a' * 16} {e.text}" for e in events
    )


def insights(e):
    return {"@timestamp": e.time(zone="", sep=" "), "@message": e.text, "@logStream": e.pod}


def insights_markdown(events):
    preamble = [
        "**CloudWatch Logs Insights**  ",
        "region: us-east-1  ",
        "query-string:",
        "```",
        "fields @timestamp, @message, @logStream",
        "| sort @timestamp desc",
        "```",
        "---",
    ]
    rows = [insights(events[0]), ["---"] * 3, *(insights(e).values() for e in events)]
    return lines([*preamble, *(f"| {' | '.join(row)} |" for row in rows), "---"])


def google(e, structured=False):
    payload = {"jsonPayload": {"message": e.text}} if structured else {"textPayload": e.text}
    return payload | {
        "insertId": "a1",
        "logName": f"projects/p/logs/{e.stream}",
        "resource": {
            "labels": {"container_name": "vllm", "pod_name": e.pod},
            "type": "k8s_container",
        },
        "timestamp": e.time(),
    }


def gcloud(events, structured=False):
    records = [google(e, structured) for e in events]
    return yaml.dump_all(
        records, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper), explicit_start=True
    )


def journal(events):
    def entry(e):
        prefix = f"Mar 04 {e.time('seconds', '')[11:]} gpu1 {e.pod}[7]: "
        return prefix + e.text.replace("\n", "\n" + " " * len(prefix))

    return lines(map(entry, events))


# These name the pod of each line.
WITH_ORIGINS = {
    "logcli": logcli,
    "logcli jsonl": lambda es: lines(
        json.dumps({"labels": e.labels, "line": e.text, "timestamp": e.time()}) for e in es
    ),
    "loki api": loki_api,
    "loki api, pretty": lambda es: loki_api(es, indent=2),
    "grafana json": grafana_json,
    "grafana json, pretty": lambda es: grafana_json(es, indent=2),
    "grafana csv": lambda es: table(
        ["labels", "Time", "Line", "tsNs", "id"],
        ([json.dumps(e.labels), e.time("seconds", "", " "), e.text, e.ns, "1_a"] for e in es),
    ),
    "grafana csv for excel": lambda es: (
        "\ufeffsep=;\r\n"
        + table(
            ["Time", "Line", "pod"],
            ([e.ms, e.text, e.pod] for e in es),
            delimiter=";",
            quoting=csv.QUOTE_ALL,
        )
    ),
    "aws tail": aws_tail,
    "aws tail of fluent-bit": lambda es: aws_tail(map(fluent_bit, es)),
    "filter-log-events": aws_json,
    "filter-log-events of fluent-bit": lambda es: aws_json(map(fluent_bit, es)),
    "filter-log-events text": lambda es: lines(
        f"EVENTS\t{'3' * 56}\t{e.ms}\t{e.pod}\t{e.text}\t{e.ms}" for e in es
    ),
    "insights csv": lambda es: table(insights(es[0]), (insights(e).values() for e in es)),
    "insights json": lambda es: json.dumps(list(map(insights, es)), indent=4),
    "insights json of fluent-bit": lambda es: json.dumps(
        [insights(e) | {"@message": json.loads(e.text)} for e in map(fluent_bit, es)], indent=4
    ),
    "insights markdown": insights_markdown,
    "get-query-results": lambda es: json.dumps(
        {
            "results": [[{"field": k, "value": v} for k, v in insights(e).items()] for e in es],
            "status": "Complete",
        },
        indent=4,
    ),
    "gcloud": gcloud,
    "gcloud, jsonPayload": lambda es: gcloud(es, structured=True),
    "gcloud json": lambda es: json.dumps(list(map(google, es)), indent=2),
    "google json lines": lambda es: lines(json.dumps(google(e, structured=True)) for e in es),
    "logs explorer csv": lambda es: table(
        ["insertId", "jsonPayload.message", "resource.labels.pod_name", "textPayload", "timestamp"],
        (["a1", "", e.pod, e.text, e.time()] for e in es),
    ),
    "journal": journal,
}
EXPORTS = WITH_ORIGINS | {
    "logcli --no-labels": lambda es: lines(f"{e.time('seconds', '+01:00')} {e.text}" for e in es),
    "raw": lambda es: lines(e.text for e in es),
    "grafana txt": grafana_text,
    "aws tail short": lambda es: lines(f"{e.time('seconds', '')} {e.text}" for e in es),
    "get-log-events": lambda es: aws_json(es, with_stream=False),
    "get-log-events text": lambda es: lines(
        ["b/1\tf/2", *(f"EVENTS\t{e.ms}\t{e.text}\t{e.ms}" for e in es)]
    ),
    "cloudwatch csv": lambda es: table(["timestamp", "message"], (e[:2] for e in es)),
    "s3": lambda es: lines(f"{e.time()} {e.text}" for e in es),
}


def _rows(text, width):
    return [
        line[at : at + width]
        for line in text.splitlines()
        for at in range(0, len(line) or 1, width)
    ]


def _words(text, width):
    """Wrap as `fold -s` does."""
    for line in text.splitlines():
        while len(line) > width:
            end = line.rfind(" ", 0, width) + 1 or width
            yield line[:end]
            line = line[end:]
        yield line


CONSOLES = {
    "columns": lambda text, width: lines(_rows(text, width)),
    "columns, stripped": lambda text, width: lines(row.rstrip() for row in _rows(text, width)),
    "columns, padded": lambda text, width: lines(row.ljust(width) for row in _rows(text, width)),
    "words": lambda text, width: lines(_words(text, width)),
    "words, stripped": lambda text, width: lines(row.rstrip() for row in _words(text, width)),
}


def cut(text, width, mark="", tail=0):
    """Cut lines off at the width. The journal keeps a `tail` of each behind its ellipsis."""
    return lines(
        line[: width - len(mark) - tail] + mark + line[len(line) - tail :]
        if len(line) > width
        else line
        for line in text.splitlines()
    )
