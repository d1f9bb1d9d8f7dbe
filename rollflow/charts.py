"""Charts as markdown images. Each is an SVG in a data URI, and is empty when there is nothing to draw."""

import base64
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import TypeGuard

from rollflow import markdown
from rollflow.secrets import redact

_COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777")
_INK, _FAINT, _GRID = "#1f2937", "#6b7280", "#e5e7eb"
_WIDTH, _ROW, _CHARACTER = 580, 28, 7
_CURVE_WIDTH = 480  # Two fit side by side in the report.
_MOST_POINTS, _MOST_DOTS, _LONGEST_LABEL = 400, 40, 34

Points = Sequence[tuple[float, float]]
Series = Mapping[str, Sequence[tuple[float, float | None]]]
Estimates = Mapping[str, tuple[float | None, Sequence[float] | None]]
"""By name: a value, and its interval."""


def line_chart(series: Series, x_label: str = "step") -> str:
    finite = {name: [(x, y) for x, y in points if _is_drawable(y)] for name, points in series.items()}
    lines = {name: points for name, points in finite.items() if points}
    if not lines:
        return ""
    parts, left, top = [], 64.0, 22
    for index, name in enumerate(lines):
        width = 34 + _CHARACTER * len(_label(name))
        if left + width > _CURVE_WIDTH:
            left, top = 64, top + 20
        parts += [_line(left, top - 4, left + 14, top - 4, _colour(index), 3), _text(left + 20, top, name, "start")]
        left += width

    top, bottom = top + 18, top + 208
    xs, ys = zip(*(point for points in lines.values() for point in points), strict=True)
    x_ticks = [x for x in _ticks(xs, whole=all(x == int(x) for x in xs)) if min(xs) <= x <= max(xs)] or [xs[0]]
    y_ticks = _ticks(ys)
    x_at, y_at = _scale(xs, 72, _CURVE_WIDTH - 28), _scale(y_ticks, bottom, top)
    for y in y_ticks:
        parts += [_line(64, y_at(y), _CURVE_WIDTH - 20, y_at(y)), _text(56, y_at(y) + 4, _number(y), "end", _FAINT)]
    parts += [_text(x_at(x), bottom + 20, _number(x), colour=_FAINT) for x in x_ticks]
    parts.append(_text((_CURVE_WIDTH + 44) / 2, bottom + 40, x_label, colour=_FAINT))
    for index, points in enumerate(lines.values()):
        path = " ".join(f"{x_at(x):.1f},{y_at(y):.1f}" for x, y in _thinned(points))
        stroke = f'stroke="{_colour(index)}" stroke-width="2" stroke-linejoin="round"'
        parts.append(f'<polyline points="{path}" fill="none" {stroke}/>')
        if len(points) <= _MOST_DOTS:
            parts += [_dot(x_at(x), y_at(y), _colour(index), 3) for x, y in points]
    return _image(f"{', '.join(lines)} by {x_label}", parts, bottom + 52, _CURVE_WIDTH)


def bar_chart(counts: Mapping[str, int], title: str) -> str:
    if not any(counts.values()):
        return ""
    left = _margin(counts)
    x_at, parts = _scale([0, *counts.values()], left, _WIDTH - 80), []
    for index, (name, count) in enumerate(counts.items()):
        y = 24 + index * _ROW
        parts += [_text(left - 10, y + 4, name, "end"), _line(left, y, x_at(count), y, _COLOURS[0], 18)]
        parts.append(_text(x_at(count) + 8, y + 4, f"{count:,}", "start"))
    return _image(title, parts, 20 + len(counts) * _ROW)


def interval_chart(estimates: Estimates, x_label: str, reference: float = 0.0) -> str:
    """A dot and a bar for each estimate, and a line at `reference`."""
    rows = {
        name: (value, bounds if bounds and all(map(_is_drawable, bounds)) else [value])
        for name, (value, bounds) in estimates.items()
        if _is_drawable(value)
    }
    if not rows:
        return ""
    left, bottom = _margin(rows), 14 + len(rows) * _ROW
    ticks = _ticks([reference, *(bound for _, bounds in rows.values() for bound in bounds)])
    x_at, parts = _scale(ticks, left + 10, _WIDTH - 32), []
    for x in ticks:
        parts += [_line(x_at(x), 10, x_at(x), bottom), _text(x_at(x), bottom + 16, _number(x), colour=_FAINT)]
    parts.append(_line(x_at(reference), 10, x_at(reference), bottom, _FAINT))
    parts.append(_text(_WIDTH / 2, bottom + 36, x_label, colour=_FAINT))
    for index, (name, (value, bounds)) in enumerate(rows.items()):
        y = 26 + index * _ROW
        parts += [_text(left - 10, y + 4, name, "end"), _line(x_at(bounds[0]), y, x_at(bounds[-1]), y, "#93c5fd", 6)]
        parts.append(_dot(x_at(value), y, _COLOURS[0], 5))
    return _image(x_label, parts, bottom + 48)


def sparkline(values: Sequence[float], width: int = 24) -> str:
    """For a terminal. Each mark is the mean of a stretch, on a scale from the lowest to the highest."""
    size = math.ceil(len(values) / width)
    means = [statistics.fmean(values[start : start + size]) for start in range(0, len(values), size)]
    height = _scale(means, 0, 7)
    return "".join("▁▂▃▄▅▆▇█"[round(height(mean))] for mean in means)


def _is_drawable(value: float | None) -> TypeGuard[float]:
    """Stored JSON has null for a number that is not finite. Near the largest float, an axis would overflow."""
    return value is not None and abs(value) < 1e300


def _ticks(values: Sequence[float], whole: bool = False) -> list[float]:
    """Round numbers, from at or below the lowest value to at or above the highest."""
    low, high = min(values), max(values)
    if math.isclose(low, high):
        low, high = min(low, 0), max(high, 0) if high else 1
    unit = 10 ** math.floor(math.log10((high - low) / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (unit * factor) <= 6)
    step = max(step, 1) if whole else step
    return [n * step for n in range(math.floor(round(low / step, 6)), math.ceil(round(high / step, 6)) + 1)]


def _scale(values: Sequence[float], start: float, end: float) -> Callable[[float], float]:
    low, span = min(values), max(values) - min(values)
    return lambda value: start + ((value - low) / span if span else 0.5) * (end - start)


def _thinned(points: Points) -> Points:
    """Keeps the lowest and the highest point of each stretch, so that no spike is lost."""
    size = math.ceil(2 * len(points) / _MOST_POINTS)
    stretches = (range(start, min(start + size, len(points))) for start in range(0, len(points), size))
    kept = {pick(stretch, key=lambda at: points[at][1]) for stretch in stretches for pick in (min, max)}
    return [points[at] for at in sorted({0, *kept, len(points) - 1})]


def _number(value: float) -> str:
    return f"{value:,.10g}"


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _label(words: str, limit: int = _LONGEST_LABEL) -> str:
    # XML has no control characters, and a secret could not be found again in base64.
    words = "".join(character if character.isprintable() else " " for character in redact(words))
    return words if len(words) <= limit else f"{words[: limit // 2]}…{words[1 - limit // 2 :]}"


def _margin(rows: Mapping[str, object]) -> float:
    return 28 + _CHARACTER * max(len(_label(name)) for name in rows)


def _text(x: float, y: float, words: str, anchor: str = "middle", colour: str = _INK) -> str:
    words = escape(_label(words, 80 if anchor == "middle" else _LONGEST_LABEL))
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str = _GRID, width: int = 1) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{colour}" stroke-width="{width}"/>'


def _dot(x: float, y: float, colour: str, radius: int) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius}" fill="{colour}"/>'


def _image(description: str, parts: list[str], height: int, width: int = _WIDTH) -> str:
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
        f'<rect width="100%" height="100%" rx="8" fill="white"/>{"".join(parts)}</svg>'
    )
    return f"![{markdown.escape(description)}](data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()})"
