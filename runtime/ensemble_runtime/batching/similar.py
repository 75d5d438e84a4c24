"""Chooses waiting rows of similar shapes for one batch, so that little of it is padding."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol, TypeVar

from ensemble_runtime.batching.padding import Extent, Padding, covering, positions

# Padding that is accepted even where a pass costs nothing, as a share of the real positions.
_FREE_PADDING = 0.03


class _Waiting(Protocol):
    extent: Extent
    rows: int
    taken: int


W = TypeVar("W", bound=_Waiting)


def similar(head: W, line: Iterable[W], room: int, overhead: float, growth: float) -> list[W]:
    """`head`, then the calls nearest to it in shape, the cheaper first, for as long as the padding pays."""
    others = [call for call in line if call is not head]
    if all(call.extent == head.extent for call in others):
        return [head, *others]
    chosen = [head]
    batch = Padding(head.extent, growth)
    batch.add(head.extent, min(head.rows - head.taken, room))
    sides = _by_distance(head.extent, others)
    while free := room - batch.rows:
        least, best = math.inf, None
        for side in filter(None, sides):
            call = side[-1]
            waste = batch.waste_with(call.extent, min(call.rows - call.taken, free))
            if waste < least:
                least, best = waste, side
        if best is None or least > overhead / 2 + _FREE_PADDING * batch.real:
            break
        call = best.pop()
        batch.add(call.extent, min(call.rows - call.taken, free))
        chosen.append(call)
    return chosen


def _by_distance(own: Extent, calls: list[W]) -> tuple[list[W], list[W]]:
    """The calls that fit within this extent, and those that would enlarge it.

    Each list is in reverse, so that pop() gives the nearest shape, and among equals the earliest call.
    """
    by_extent: defaultdict[Extent, list[W]] = defaultdict(list)
    for call in reversed(calls):
        by_extent[call.extent].append(call)

    def padding_of_a_pair(extent: Extent) -> int:
        return 2 * positions(covering(own, extent)) - positions(own) - positions(extent)

    within: list[W] = []
    beyond: list[W] = []
    for extent in sorted(by_extent, key=padding_of_a_pair, reverse=True):
        side = within if covering(own, extent) == own else beyond
        side += by_extent[extent]
    return within, beyond
