"""The manual's links lead somewhere, and its page of options is the code's."""

import re
import runpy
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """These are the anchors that GitHub gives the headings."""
    found = tokens(page)
    titles = (found[at + 1].content for at, t in enumerate(found) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    parts = (child for token in tokens(page) for child in token.children or ())
    return [url for part in parts if (url := part.attrGet("href") or part.attrGet("src"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_exists(page):
    for link in map(urlsplit, links(page)):
        if not link.scheme:
            target = page.parent / link.path if link.path else page
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in anchors(target), link.geturl()


def test_the_readme_links_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in links(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_the_page_of_options_is_current():
    script = runpy.run_path(str(ROOT / "scripts/write_options.py"))
    written = script["PAGE"].read_text(encoding="utf-8")
    assert written == script["page"](), "Run: python scripts/write_options.py"
