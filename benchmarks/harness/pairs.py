"""Measures rows: the sides take turns, because a shared machine's speed drifts within minutes."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

from benchmarks.harness.floor import Floor
from benchmarks.harness.load import Load, Sample
from benchmarks.harness.server import Server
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
            self._running[side.name] = Floor(side) if side.server == "bare" else Server(side, overrides)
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
        if self.row.load.connections == 1:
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
        if sampling := self.settings[0].get("sampling"):
            traced = self.ours[-1]["traced_share"]
            met = met and traced > sampling / 2  # spans that were never made or sent cost nothing
            notes.append(f"{traced:.2%} traced")
        if row.load.weight or row.load.shadow:
            notes.append(f"the candidate got {_median(self.ours, 'candidate_share'):.1%}")
        if row.load.pause_ms:
            notes.append(
                f"medians {_median(self.ours, 'p50_ms'):.2f} / {_median(self.theirs, 'p50_ms'):.2f} ms"
            )
        if (other := max(sample.get("other_cores", 0) for sample in self.ours + self.theirs)) > 0.2:
            notes.append(f"other work took {other:.1f} cores")
        return "; ".join(["MISS" if not met else "met" if row.target else "-", *notes])

    def __str__(self) -> str:
        row, ratios, both = self.row, self.ratios, (self.ours, self.theirs)
        lone = row.load.connections == 1
        cells = [
            row.name,
            *(f"{_median(s, 'p50_ms'):.2f} ms" if lone else _rate(_median(s, "rps")) for s in both),
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
            " / ".join(f"{_median(s, 'p99_ms'):.1f}" if "p99_ms" in s[0] else "-" for s in both),
            f"{row.target:g}x{', p99 no worse' if row.p99 else ''}" if row.target else "-",
            self.verdict,
        ]
        return f"| {' | '.join(cells)} |"


@dataclass
class _Turns:
    server: Server | Floor
    load: Load
    samples: list[Sample] = field(default_factory=list)


def compare(rows: list[Row], servers: Servers, pairs: int, seconds: int) -> list[Result]:
    """The rows put the same load on our side, which runs once a round, amid their peers."""
    ours = _Turns(servers[rows[0].ours], rows[0].load)
    peers = [_Turns(servers[row.peer], row.load.plain()) for row in rows]
    order = [*peers[: len(peers) // 2], ours, *peers[len(peers) // 2 :]]
    for side in order:
        side.server.prepare(side.load)
    for _ in range(pairs):
        for side in order:
            side.samples.append(side.server.measure(side.load, seconds))
        order.reverse()
    return [
        Result(row, ours.samples, peer.samples, [ours.server.settings, peer.server.settings])
        for row, peer in zip(rows, peers, strict=True)
    ]


def _rate(rate: float) -> str:
    return f"{rate:,.{int(rate < 100)}f}/s"


def _median(samples: list[Sample], key: str) -> float:
    return statistics.median(sample[key] for sample in samples)
