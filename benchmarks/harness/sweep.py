"""Latency against throughput as the connections grow, drawn as an SVG."""

import math
from collections.abc import Callable

from benchmarks.harness import table
from benchmarks.harness.load import Load, Sample
from benchmarks.harness.pairs import Servers

_COLOURS = ("#0072b2", "#d55e00", "#56b4e9", "#e69f00", "#009e73")  # distinct to the colour-blind too
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 540, 40, 340


def measure(servers: Servers, seconds: int) -> dict[str, list[Sample]]:
    for sides in table.SWEEP.values():
        for side in sides:
            servers[side].prepare(Load())
    lines: dict[str, list[Sample]] = {name: [] for name in table.SWEEP}
    for connections in table.SWEEP_CONNECTIONS:
        for name, sides in table.SWEEP.items():
            samples = [servers[side].measure(Load(connections), seconds) for side in sides]
            lines[name].append({"connections": connections, **max(samples, key=lambda sample: sample["rps"])})
    return lines


def plot(lines: dict[str, list[Sample]]) -> str:
    points = [point for line in lines.values() for point in line]
    x, x_ticks = _log_axis([point["rps"] for point in points], _LEFT, _RIGHT)
    y, y_ticks = _log_axis([point["p50_ms"] for point in points], _BOTTOM, _TOP)
    connections = ", ".join(map(str, table.SWEEP_CONNECTIONS))
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 390"',
        'font-family="sans-serif" font-size="12">',
        '<rect width="760" height="390" fill="white"/>',
        _text(300, 22, f"Three small networks, at {connections} connections"),
        _text(300, 378, "requests a second"),
        f'<g transform="rotate(-90)">{_text(-190, 18, "median latency in ms")}</g>',
    ]
    for tick in x_ticks:
        parts.append(f'<path d="M{x(tick)} {_TOP}V{_BOTTOM}" stroke="#ddd"/>')
        parts.append(_text(x(tick), _BOTTOM + 16, f"{tick:,g}"))
    for tick in y_ticks:
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 6, y(tick) + 4, f"{tick:,g}", "end"))
    for index, ((name, line), colour) in enumerate(zip(lines.items(), _COLOURS, strict=True)):
        places = [(x(point["rps"]), y(point["p50_ms"])) for point in line]
        legend = _TOP + 10 + 22 * index
        path = f"M{_RIGHT + 16} {legend}h18M" + " ".join(f"{across},{up}" for across, up in places)
        parts.append(f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{across}" cy="{up}" r="3" fill="{colour}"/>' for across, up in places]
        parts.append(_text(_RIGHT + 40, legend + 4, name, "start"))
    return "\n".join([*parts, "</svg>\n"])


def _log_axis(values: list[float], start: int, end: int) -> tuple[Callable[[float], int], list[float]]:
    marks = [digit * 10.0**power for power in range(-3, 8) for digit in (1, 2, 5)]
    low, high = max(m for m in marks if m <= min(values)), min(m for m in marks if m > max(values))

    def place(value: float) -> int:
        return round(start + (end - start) * math.log(value / low, high / low))

    return place, [mark for mark in marks if low <= mark <= high]


def _text(x: int, y: int, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'
