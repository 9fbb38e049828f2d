"""Every link in the manual, and every mention of a page in a shipped file, leads somewhere."""

import re
from functools import cache
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
MENTION = re.compile(rb"\bdocs/[\w-]+\.md(?:#[\w-]+)?")


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """The ids that GitHub gives to the page's headings."""
    found = []
    for index, token in enumerate(tokens(page)):
        if token.type == "heading_open":
            title = "".join(part.content for part in tokens(page)[index + 1].children)
            found.append(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
    return found


def links(page):
    parts = [part for token in tokens(page) for part in token.children or ()]
    targets = [part.attrGet("href") or part.attrGet("src") for part in parts]
    return [target for target in targets if target and "://" not in target]


def exists(link, source, folder):
    name, _, anchor = link.partition("#")
    path = folder / name if name else source
    return path.exists() and (not anchor or anchor in anchors(path))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    assert not [link for link in links(page) if not exists(link, page, page.parent)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_two_headings_share_an_anchor(page):
    found = anchors(page)
    assert not {anchor for anchor in found if found.count(anchor) > 1}


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= set(
        links(ROOT / "README.md")
    )


@pytest.mark.parametrize("folder", ["deploy", "systemd", "policies", "supervisor"])
def test_shipped_files_mention_only_pages_that_exist(folder):
    files = [path for path in (ROOT / folder).rglob("*") if path.is_file()]
    mentions = [
        (path, mention.decode())
        for path in files
        if path.suffix != ".pyc"
        for mention in MENTION.findall(path.read_bytes())
    ]
    assert not [(path, link) for path, link in mentions if not exists(link, path, ROOT)]
