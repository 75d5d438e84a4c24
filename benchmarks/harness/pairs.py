"""Measures rows: the sides take turns, because a shared machine's speed drifts within minutes."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.harness.floor import Floor
from benchmarks.harness.server import Sample, Server
from benchmarks.harness.table import Row, Side
from benchmarks.sides import Config

HEADER = """\
| row | ours | theirs | median ratio (range) | p99 in ms, ours / theirs | target | result |
|---|---|---|---|---|---|---|"""


class Servers:
    """Starts each side when it is first needed, and leaves it idle between its turns."""

    def __init__(self, overrides: Config) -> None:
        self._overrides = overrides
        self._running: dict[str, Server | Floor] = {}

    def __getitem__(self, side: Side) -> Server | Floor:
        if side.name not in self._running:
            overrides = self._overrides if side.server == "ours" else {}
            self._running[side.name] = Floor(side) if side.server == "torch" else Server(side, overrides)
        return self._running[side.name]

    def keep_only(self, sides: Iterable[Side]) -> None:
        for name in self._running.keys() - {side.name for side in sides}:
            self._running.pop(name).stop()


@dataclass
class Result:
    row: Row
    ours: list[Sample]
    theirs: list[Sample]
    settings: list[Config]

    @property
    def ratios(self) -> list[float]:
        """Above 1 where we are better."""
        pairs = zip(self.ours, self.theirs, strict=True)
        if self.row.connections == 1:
            return [theirs["p50_ms"] / ours["p50_ms"] for ours, theirs in pairs]
        return [ours["rps"] / theirs["rps"] for ours, theirs in pairs]

    @property
    def verdict(self) -> str:
        row, notes = self.row, []
        met = statistics.median(self.ratios) >= (row.target or 0)
        if row.p99 and _median(self.ours, "p99_ms") > _median(self.theirs, "p99_ms"):
            met, notes = False, ["worse p99"]
        for whose, samples in ("our", self.ours), ("their", self.theirs):
            if errors := sum(sample["errors"] for sample in samples):
                met = False  # a side that fails requests is not at its best, so nothing is shown
                notes.append(f"{errors:.0f} of {whose} requests failed")
        if (other := max(sample.get("other_cores", 0) for sample in self.ours + self.theirs)) > 0.2:
            notes.append(f"other work took {other:.1f} cores")
        return "; ".join(["MISS" if not met else "met" if row.target else "-", *notes])

    def __str__(self) -> str:
        row, ratios, both = self.row, self.ratios, (self.ours, self.theirs)
        lone = row.connections == 1
        cells = [
            row.name,
            *(f"{_median(s, 'p50_ms'):.2f} ms" if lone else f"{_median(s, 'rps'):,.0f}/s" for s in both),
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
            " / ".join(f"{_median(s, 'p99_ms'):.1f}" if "p99_ms" in s[0] else "-" for s in both),
            f"{row.target:g}x{', p99 no worse' if row.p99 else ''}" if row.target else "-",
            self.verdict,
        ]
        return f"| {' | '.join(cells)} |"


def compare(rows: list[Row], servers: Servers, pairs: int, seconds: int) -> list[Result]:
    """The rows put the same load on our side, which runs once a round, amid their peers."""
    first, peers = rows[0], [row.peer for row in rows]
    order = [*peers[: len(peers) // 2], first.ours, *peers[len(peers) // 2 :]]
    for side in order:
        servers[side].prepare(first.binary)
    samples: dict[str, list[Sample]] = {side.name: [] for side in order}
    for _ in range(pairs):
        for side in order:
            samples[side.name].append(servers[side].measure(first.connections, first.binary, seconds))
        order.reverse()
    return [
        Result(
            row,
            samples[row.ours.name],
            samples[row.peer.name],
            [servers[s].settings for s in (row.ours, row.peer)],
        )
        for row in rows
    ]


def _median(samples: list[Sample], key: str) -> float:
    return statistics.median(sample[key] for sample in samples)
