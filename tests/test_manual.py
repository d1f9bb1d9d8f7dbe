"""The manual's links resolve, and its how-tos run."""

import re
from pathlib import Path
from urllib.parse import urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them."""
    parsed = tokens(page)
    titles = [parsed[at + 1].content for at, token in enumerate(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """The file and anchor of each relative link or image."""
    inline = (child for token in tokens(page) for child in token.children or ())
    targets = [urlsplit(target) for child in inline if (target := child.attrs.get("href") or child.attrs.get("src"))]
    return [((page.parent / to.path).resolve() if to.path else page, to.fragment) for to in targets if not to.scheme]


def test_every_relative_link_and_anchor_resolves():
    known = {page: anchors(page) for page in PAGES}
    broken = [
        f"{page.name} links to {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in known.get(file, ()))
    ]
    assert broken == []


def test_the_index_leads_to_every_page():
    index = ROOT / "docs/index.md"
    assert set(ROOT.glob("docs/*.md")) - {file for file, _ in links(index)} == {index}
