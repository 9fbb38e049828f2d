"""Writes docs/runbook.md as the page that Prometheus serves for links in alerts: `make docs`."""

import posixpath
import re
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "docs/runbook.md"
PAGE = ROOT / "deploy/prometheus/assets/runbook.html"

# It loads nothing else, and must be readable on a phone.
HEAD = """\
<!DOCTYPE html>
<!-- Made from docs/runbook.md by `make docs`. -->
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>vllm-supervisor: runbook</title>
<style>
:root { color-scheme: light dark; font: 1rem/1.5 system-ui, sans-serif; }
body { max-width: 50rem; margin: auto; padding: 1rem; overflow-wrap: break-word; }
pre, table { display: block; overflow-x: auto; border-collapse: collapse; }
pre, th, td { padding: 0.3rem 0.6rem; border: 1px solid #8886; text-align: left; }
code, :target { background: #8883; }
pre code { background: none; }
</style>
"""


def anchor(heading: Token) -> str:
    """The same as GitHub's, so that one link fits this page and the Markdown."""
    title = "".join(part.content for part in heading.children or ())
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def name_other_files(parts: list[Token]) -> None:
    """Only this page is served, so a link to another file becomes its path in the repository."""
    path = None
    for part in parts:
        if part.type == "link_open":
            link = str(part.attrs["href"])
            if not link.startswith("#") and "://" not in link:
                path = posixpath.normpath(f"docs/{link}")
                part.type, part.content = "text", ""
        elif part.type == "link_close" and path:
            part.type, part.content, path = "text", f" ({path})", None


def page() -> str:
    markdown = MarkdownIt().enable("table")
    tokens = markdown.parse(SOURCE.read_text())
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            token.attrSet("id", anchor(tokens[index + 1]))
        name_other_files(token.children or [])
    return HEAD + markdown.renderer.render(tokens, markdown.options, {}) + "</html>\n"


if __name__ == "__main__":
    PAGE.write_text(page())
