"""Refuse a call before its first step if a queue further on would refuse it.

An overload is then answered with 429, and no model works for a request that another model turns away.
"""

import asyncio
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.errors import OverloadedError
from ensemble_runtime.graph.nodes import CombineNode, ModelNode, Node
from ensemble_runtime.servable import Call
from ensemble_runtime.spec.service import REQUEST


class NeededQueue(NamedTuple):
    step: str
    batcher: Batcher
    same_rows: bool  # whether it is known to get as many rows as the request has
    timeout: float  # the step's own, if it starts with the request


def needed_queues(nodes: Sequence[Node], ends: Collection[str]) -> list[NeededQueue]:
    """The queues that every call must pass. None where there is one model, which can refuse for itself."""
    needed = set(ends)
    for node in reversed(nodes):
        if node.name in needed and _needs_all_that_it_reads(node):
            needed.update(node.reads)
    models = [node for node in nodes if isinstance(node, ModelNode)]
    all_batched = all(node.model.signature.batched for node in models)
    queues = []
    for node in models:
        if node.name in needed and not node.when and isinstance(node.model, Batcher):
            first = set(node.reads) == {REQUEST}
            same_rows = all_batched or (first and node.model.signature.batched)
            timeout = node.timeout if first and node.timeout else math.inf
            queues.append(NeededQueue(node.name, node.model, same_rows, timeout))
    return queues if len(models) > 1 else []


def _needs_all_that_it_reads(node: Node) -> bool:
    return not isinstance(node, CombineNode) or (node.quorum == len(node.members) and not node.when)


def check_queues(queues: Sequence[NeededQueue], rows: int, call: Call) -> None:
    for step, batcher, same_rows, timeout in queues:
        if batcher.is_empty or call.suspect or not rows:
            continue
        count = rows if same_rows else 1
        if call.emit:  # a stream queues a slice at a time
            count = min(count, batcher.max_rows)
        seconds_left = min(call.deadline - asyncio.get_running_loop().time(), timeout)
        try:
            batcher.check_room(count, call.priority, seconds_left)
        except OverloadedError as error:
            raise error.within(f"step {step!r}") from None
