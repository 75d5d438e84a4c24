"""Which rows go into the next pass, and when. A function of the queue and the time: no I/O, no clock.

The call whose turn it is always goes next, so nothing starves; the rest of the batch is whatever suits it.
A call that does not fit is sliced. If its requests are larger than a batch, what is left of it goes to the
back, so that they take turns with the others.
"""

import itertools
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from ensemble_runtime.batching.padding import FURTHER_GROWTH, MOST_GROWTH, Extent
from ensemble_runtime.batching.similar import similar
from ensemble_runtime.servable import Spread
from ensemble_runtime.tensors import Tensors

# How many batches' worth of waiting calls are searched for rows of a similar shape.
_LOOK_AHEAD = 8


class Policy(NamedTuple):
    delay: float = 0.0  # seconds
    preferred: tuple[int, ...] = ()
    max_queued_rows: int = 1_000_000
    is_second_queue: bool = False  # in a model's pod, where routers have merged and padded the calls already
    slices: bool = True  # if not, a batch ends before a request that does not fit, unless that is its first
    max_rows: int = sys.maxsize  # where the deadline allows fewer than the model takes; see `sizes.py`
    weigh: Callable[[Tensors], int] | None = None  # how many rows each of these counts as


@dataclass(slots=True, eq=False)
class Waiting:
    rows: int
    request_rows: int  # of each of its requests
    key: Hashable
    extent: Extent
    rank: float  # lower goes first
    arrived: float
    taken: int
    spread: Spread | None = field(default=None, kw_only=True)  # of its last request, once that is sliced
    weight: int = field(default=1, kw_only=True)  # how many rows each of its rows counts as


W = TypeVar("W", bound=Waiting)


class Queue(Generic[W]):
    def __init__(self, policy: Policy, max_rows: int) -> None:
        self._policy = policy
        self.max_rows = max_rows
        self._by_rank: dict[float, OrderedDict[W, None]] = {}
        self._by_key: dict[Hashable, OrderedDict[W, None]] = {}
        self.rows = 0

    def add(self, call: W) -> None:
        if call.rank not in self._by_rank:
            self._by_rank[call.rank] = OrderedDict()
        if call.key not in self._by_key:
            self._by_key[call.key] = OrderedDict()
        self._by_rank[call.rank][call] = self._by_key[call.key][call] = None
        self.rows += call.rows - call.taken

    def remove(self, call: W) -> None:
        """Forget the rows of a call that are still waiting."""
        if call.taken == call.rows:
            return
        ranked, keyed = self._by_rank[call.rank], self._by_key[call.key]
        del ranked[call], keyed[call]
        if not ranked:
            del self._by_rank[call.rank]
        if not keyed:
            del self._by_key[call.key]
        self.rows -= call.rows - call.taken
        call.taken = call.rows

    def rows_ahead(self, rank: float, rows: int) -> int:
        """How many waiting rows would go before the last row of a new call, given that slices take turns."""
        calls = sum(len(line) for other, line in self._by_rank.items() if other <= rank)
        return min(self.rows, calls * max(rows, self.max_rows))

    def due(self) -> float:
        """When the next batch should go at the latest. The queue must not be empty."""
        oldest = min(next(iter(line)).arrived for line in self._by_rank.values())
        return oldest + self._policy.delay

    def take(
        self, now: float, overhead: float, passes: int = 1, cuts: bool = True
    ) -> list[tuple[W, int, int]]:
        """The next batch as (call, first row, end row), or nothing if it is worth waiting.

        `overhead` is the fixed cost of a pass in positions: rows that are left out save their padding, and
        share the cost of another pass with others. The batch may hold the rows of several `passes`.
        Unless it `cuts`, a request that would fit in the next batch is not cut to fill this one.
        """
        in_order = (call for rank in sorted(self._by_rank) for call in self._by_rank[rank])
        head = next(_unpaused(in_order), None)
        if head is None:
            return []
        room = self.max_rows * passes
        if self._policy.delay and now < self.due():
            early = self._early_batch()
            if early is None:
                return []
            head, room = early
        line: Iterable[W] = _unpaused(self._by_key[head.key])
        if len(self._by_rank) > 1:
            line = sorted(line, key=lambda call: call.rank)
        if head.extent:
            growth = FURTHER_GROWTH if self._policy.is_second_queue else MOST_GROWTH
            rows = room // head.weight
            line = similar(head, itertools.islice(line, _LOOK_AHEAD * rows), rows, overhead, growth)
        size = min(room, self.max_rows)
        batch: list[tuple[W, int, int]] = []
        for call in line:
            stop = min(call.rows, call.taken + room // call.weight)
            if stop == call.taken:
                break
            stays_whole = not self._policy.slices or (not cuts and call.request_rows * call.weight <= size)
            if stays_whole and (extra := stop % call.request_rows):
                if stop - extra > call.taken:
                    batch.append((call, call.taken, stop - extra))
                batch = batch or [(call, call.taken, call.taken + call.request_rows)]
                break
            batch.append((call, call.taken, stop))
            room -= (stop - call.taken) * call.weight
        for call, _, stop in batch:
            if stop < call.rows and call.request_rows * call.weight <= self.max_rows:
                self.rows -= stop - call.taken
                call.taken = stop
                continue
            self.remove(call)
            if stop < call.rows:
                call.taken = stop
                self.add(call)
        return batch

    def _early_batch(self) -> tuple[W, int] | None:
        """The head and the size of a batch that is full, or of a preferred size, if there is one."""
        sizes = (*self._policy.preferred, self.max_rows)
        for line in self._by_key.values():
            rows = sum(call.rows - call.taken for call in itertools.islice(_unpaused(line), self.max_rows))
            if reached := [size for size in sizes if size <= min(rows, self.max_rows)]:
                return min(_unpaused(line), key=lambda call: call.rank), max(reached)
        return None


def _unpaused(calls: Iterable[W]) -> Iterator[W]:
    return (call for call in calls if not (call.spread and call.spread.is_paused))
