"""The page's first tab: the result, then each stage's artifact as Prefect shows it."""

import re
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml

from flows.report.figures import Pairing
from flows.report.result import Section, comparison_of, differences_of, result_of
from flows.report.sources import Source
from rollflow import markdown
from rollflow.secrets import redact


def sections(sources: list[Source], pairings: list[Pairing]) -> Iterator[Section]:
    yield from (comparison_of(sources, pairing) for pairing in pairings)
    if len(sources) == 2 and (differences := differences_of(sources, is_paired=bool(pairings))):
        yield differences
    yield from map(result_of, sources)
    for source in sources:
        for title, text in source.folder.artifacts() if source.folder else ():
            yield Section(f"{source.prefix}{title}", text)


def to_html(text: str) -> str:
    """Raw HTML and links stay text, and the only images are charts."""
    parser = MarkdownIt("js-default").disable(["link", "autolink", "reference"])
    parser.validateLink = lambda url: url.startswith("data:image/svg+xml;base64,")
    parser.options["highlight"] = _mark_trained
    parser.add_render_rule("table_open", lambda *_: '<div class="table"><table>')
    parser.add_render_rule("table_close", lambda *_: "</table></div>")
    return parser.render(redact(text))


def _mark_trained(code: str, language: str, _: str) -> str:
    if language != "mask":
        return ""
    return re.sub(rf"(?m)^{markdown.TRAINED_MARK}.*$", r'<span class="trained">\g<0></span>', escapeHtml(code))
