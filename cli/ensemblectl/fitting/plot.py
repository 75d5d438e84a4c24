"""A plot of cost against quality, as SVG. All pure."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

from ensemblectl.fitting.figures import Point
from ensemblectl.fitting.summary import percent
from ensemblectl.tables import duration

_WIDTH, _HEIGHT = 800, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 705, 20, 330
_LINE_HEIGHT = 14


class Axis(NamedTuple):
    """The vertical one. The horizontal one is always the cost."""

    title: str
    value: Callable[[Point], float | None]
    is_share: bool
    bound: float | None = None  # drawn as a line


class Mark(NamedTuple):
    label: str
    point: Point
    style: str


def svg_of(axis: Axis, marks: Sequence[Mark], lines: Mapping[str, Sequence[Point]]) -> str:
    """`lines` are by their style."""
    points = [*(mark.point for mark in marks), *(point for line in lines.values() for point in line)]
    values = [axis.value(point) or 0.0 for point in points]
    x_ticks = _ticks(0, max(point.seconds_per_row for point in points))
    y_ticks = _ticks(min(values), max(*values, axis.bound or 0))

    def x_of(seconds: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * seconds / x_ticks[-1], 1)

    def y_of(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    def place(point: Point) -> tuple[float, float]:
        return x_of(point.seconds_per_row), y_of(axis.value(point) or 0.0)

    parts = [
        _text(
            (_LEFT + _RIGHT) / 2,
            _HEIGHT - 6,
            "compute a request, as predicted from the members' costs",
            "middle",
        )
    ]
    for tick in x_ticks:
        parts.append(f'<path class="grid" d="M{x_of(tick)} {_TOP}V{_BOTTOM}"/>')
        parts.append(_text(x_of(tick), _BOTTOM + 20, duration(tick) if tick else "0", "middle"))
    for tick in y_ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {y_of(tick)}H{_RIGHT}"/>')
        parts.append(_text(_LEFT - 8, y_of(tick) + 4, percent(tick) if axis.is_share else f"{tick:g}", "end"))
    if axis.bound:
        parts.append(f'<path class="bound" d="M{_LEFT} {y_of(axis.bound)}H{_RIGHT}"/>')
        parts.append(_text(_RIGHT + 6, y_of(axis.bound) + 4, f"bound {percent(axis.bound)}", "start"))
    for style, line in lines.items():
        corners = " ".join(f"{x},{y}" for x, y in map(place, line))
        parts.append(f'<polyline class="{style}" points="{corners}"/>')
    parts += _labelled(marks, [place(mark.point) for mark in marks])
    label = escape(f"{axis.title}, against the compute for a request")
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">{"".join(parts)}</svg>'


def _labelled(marks: Sequence[Mark], places: Sequence[tuple[float, float]]) -> Iterator[str]:
    """A label moves up until it covers no other. The last marks matter most, so they choose first."""
    taken: list[tuple[float, float, float]] = []
    for mark, (x, y) in reversed(list(zip(marks, places, strict=True))):
        left, right, base = x + 8, x + 8 + 8 * len(mark.label), y - 7
        while any(left < end and start < right and abs(base - at) < _LINE_HEIGHT for start, end, at in taken):
            base -= _LINE_HEIGHT / 2
        taken.append((left, right, base))
        circle = f'<circle cx="{x}" cy="{y}" r="{7 if mark.style == "chosen" else 4.5}"/>'
        yield f'<g class="{mark.style}">{circle}{_text(left, base, mark.label, "start")}</g>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(text)}</text>'


def _ticks(low: float, high: float) -> list[float]:
    """About six round numbers that enclose the range."""
    span = high - low or abs(high) / 10 or 1
    power = 10.0 ** math.floor(math.log10(span / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= span)
    first = math.floor(low / step)
    return [number * step for number in range(first, max(math.ceil(high / step), first + 1) + 1)]
