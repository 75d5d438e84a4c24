"""How often each member disagrees with its ensemble, which tells an owner whether it earns its GPU."""

import time

import numpy as np

from ensemble_runtime.graph.axes import has_columns
from ensemble_runtime.graph.nodes import CombineNode, Joint
from ensemble_runtime.observability import metrics
from ensemble_runtime.tensors import FLOATS, Array

# Comparing costs about as much as combining, and a sample tells the same.
_EVERY_SECONDS = 0.02


class Watch:
    def __init__(self) -> None:
        self._next: dict[str, float] = {}

    def compare(self, node: CombineNode, joint: Joint, arrays: dict[int, Array], result: Array) -> None:
        now = time.monotonic()
        if now < self._next.get(node.name, 0) or node.method not in ("mean", "median", "vote"):
            return
        self._next[node.name] = now + _EVERY_SECONDS
        scores = joint.type.datatype in FLOATS
        if not result.size or (scores and not (has_columns(joint.type) and result.shape[-1] > 1)):
            return  # a regression has no top class
        chosen = result.argmax(-1) if scores else result
        for index, array in arrays.items():
            own = joint.align(index, array)
            differing = np.count_nonzero((own.argmax(-1) if scores else own) != chosen)
            metrics.COMPARED.labels(node.name, node.members[index]).inc(chosen.size)
            metrics.DISAGREED.labels(node.name, node.members[index]).inc(int(differing))
