"""Puts the page together, and writes it without holding the transcripts in memory."""

import base64
import hashlib
import json
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from blocks.data.results import Results
from blocks.data.results.comparison import flipped_tasks, match_envs
from blocks.files import replacing
from flows.report.figures import Pairing
from flows.report.overview import sections, to_html
from flows.report.packing import Packer, pack
from flows.report.sources import GATE_SIDES, Source
from rollflow.digests import digest
from rollflow.secrets import redact
from rollflow.statistics import pair_tasks

FORMAT = 1
_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = ("data.js", "elements.js", "transcript.js", "lists.js", "navigation.js", "follow.js")


def write_page(path: Path, sources: list[Source], pairings: list[Pairing], version: str = "") -> int:
    """Gives the number of transcripts in it. With a `version`, the page polls what `write_update` writes."""
    style, script, packer = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS)), Packer()
    # A page opened from disk can read another file only as a script.
    scripts = _hash(script) + (" 'strict-dynamic'" if version else "")
    policy = (
        f"default-src 'none'; script-src {scripts}; style-src {_hash(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
    pieces = _template("page.html").generate(
        format=FORMAT,
        version=version,
        updates=quote(updates_path(path).name, errors="surrogateescape"),
        title=" and ".join(dict.fromkeys(source.name for source in sources)),
        runs=[source.prefix + source.folder.id for source in sources if source.folder],
        policy=policy,
        style=style,
        script=script,
        overview=_overview(sources, pairings),
        blocks=packer.blocks(group for source in sources for group in source.sets()),
        index=lambda: pack({"rows": packer.rows, "flips": list(_flips(sources, pairings))}),
    )
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(pieces)
    return len(packer.rows)


def version_of(sources: list[Source]) -> str:
    """Changes when a run has stored more transcripts."""
    return digest([(source.status, source.folder and source.folder.record().get("lines")) for source in sources])


def updates_path(page: Path) -> Path:
    return page.with_name(f"{page.name}.live.js")


def write_update(page: Path, sources: list[Source], pairings: list[Pairing], version: str) -> None:
    update = {"version": version, "time": time.time(), "overview": _overview(sources, pairings)}
    with replacing(updates_path(page)) as temporary:
        temporary.write_text(f"globalThis.rollflowUpdate = {json.dumps(update)};\n")


def _overview(sources: list[Source], pairings: list[Pairing]) -> str:
    return _template("overview.html").render(sections=list(sections(sources, pairings)), to_html=to_html)


def _flips(sources: list[Source], pairings: list[Pairing]) -> Iterator[dict[str, Any]]:
    def between(pair: str, sets: list[str], envs: list[tuple[Results, Results]]) -> Iterator[dict[str, Any]]:
        for before, after in envs:
            for flip in flipped_tasks(pair_tasks(before.outcomes(), after.outcomes())):
                yield flip | {"pair": pair, "sets": sets, "envs": [before.env, after.env]}

    for pairing in pairings:
        a, b = pairing.sides
        pair = "A to B, held-out" if pairing.is_held_out else "A to B"
        yield from between(pair, [a.name, b.name], match_envs(a.envs, b.envs))
    for source in sources:
        for gate, envs in source.gates():
            yield from between(gate, [f"{gate} {side}" for side in GATE_SIDES], envs)


@cache
def _template(name: str) -> jinja2.Template:
    return jinja2.Template(_asset(name), autoescape=True, undefined=jinja2.StrictUndefined, finalize=_masked)


def _masked(value: Any) -> Any:
    return redact(value) if type(value) is str else value


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _hash(inline: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"
