"""Draws the lifecycle in docs/concepts.md from the table of edges: `make docs`."""

from pathlib import Path

from vllm_supervisor.control.phases import EDGES, EDGES_FROM_ANY

PAGE = Path(__file__).parents[1] / "docs/concepts.md"
BEGIN, END = "<!-- lifecycle: made by `make docs` -->\n", "<!-- end of lifecycle -->"


def diagram() -> list[str]:
    arrows = [f"    {old.__name__} --> {new.__name__}" for old in EDGES for new in EDGES[old]]
    return ["```mermaid", "stateDiagram-v2", "    [*] --> Pending", *arrows, "```"]


def table() -> list[str]:
    def row(name: str, meaning: str, edges: dict[type, str]) -> str:
        ends = "<br>".join(f"`{new.__name__}`: {when}" for new, when in edges.items())
        return f"| {name} | {meaning} | {ends} |"

    rows = [row(f"`{old.__name__}`", old.__doc__, edges) for old, edges in EDGES.items()]
    head = ["| Phase | What it means | What follows, and when |", "|---|---|---|"]
    return [*head, *rows, row("Any but `Done`", "These are not drawn above.", EDGES_FROM_ANY)]


def page() -> str:
    before, _, rest = PAGE.read_text().partition(BEGIN)
    drawn = "\n".join(["", *diagram(), "", *table(), "", ""])
    return before + BEGIN + drawn + rest[rest.index(END) :]


if __name__ == "__main__":
    PAGE.write_text(page())
