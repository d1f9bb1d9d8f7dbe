"""The manual's links resolve, and its how-tos run."""

import re
import shlex
from pathlib import Path
from urllib.parse import urlsplit

from markdown_it import MarkdownIt

from flows.cli.arguments import parse
from tests.support.files import write, write_lines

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
    assert not broken, "\n".join(broken)


def test_the_index_leads_to_every_page():
    index = ROOT / "docs/index.md"
    assert set(ROOT.glob("docs/*.md")) - {file for file, _ in links(index)} == {index}


def test_the_how_tos_run(cli, serve, tiny_model, monkeypatch):
    """Evals run for real and training as a dry run. Commands that need an earlier run or a server are only parsed."""
    url = serve(lambda _: "It is 12.").url
    monkeypatch.setenv("MY_KEY", "unused")
    write_lines("problems.jsonl", [{"question": f"What is {n} + {12 - n}?", "answer": "12"} for n in range(13)])
    write_lines("chats.jsonl", [{"messages": [{"role": role, "content": "Hi"} for role in ("user", "assistant")]}])
    commands = []
    for block in (token.content for token in tokens(ROOT / "docs/how-to.md") if token.type == "fence"):
        text = block.replace("http://127.0.0.1:8000/v1", url)
        text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model))
        if name := re.match(r"# (\S+)\n", text):
            write(name[1], text)
        commands += [shlex.split(line, comments=True) for line in re.findall("^rollflow (.*)", text, re.MULTILINE)]

    for command in commands:
        parse(command)
    evals = [cli(*command, "--json").json for command in commands if command[0] in ("eval", "nightly")]
    assert [summary["envs"]["problems"]["mean_reward"] for summary in evals] == [1, 1, 1]
    previews = {file.stem: cli("train", file, "--dry-run", "--json").json for file in Path().glob("*.toml")}
    methods = {name: preview["config"]["training"]["method"] for name, preview in previews.items()}
    assert methods == {"distil": "sft", "chats": "sft", "grpo": "grpo", "pool": "sft"}
