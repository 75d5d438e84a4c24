"""Between a stream's slices and a whole answer, which is what crosses the link and what is compared."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ensemble_runtime import limits
from ensemble_runtime.graph.audit import size_of
from ensemble_runtime.graph.nodes import ModelNode
from ensemble_runtime.graph.route import Route
from ensemble_runtime.graph.stream import Emit
from ensemble_runtime.protocol.messages import Response
from ensemble_runtime.requests.options import Options
from ensemble_runtime.signature import Signature
from ensemble_runtime.tensors import Array, Tensors


class Slices:
    """Keeps what the serving revision streams to a caller, unless that is too much."""

    def __init__(self, signature: Signature, options: Options, emit: Emit) -> None:
        self._axes = _row_axes(signature, options)
        self._emit = emit
        self._kept: defaultdict[str, dict[int, Array]] = defaultdict(dict)
        self._bytes = 0

    async def emit(self, offset: int, outputs: Tensors) -> None:
        self._bytes += sum(map(size_of, outputs.values()))
        if self._bytes > limits.SHADOWED_STREAM_BYTES:
            self._kept.clear()
        else:
            for name, array in outputs.items():
                self._kept[name][offset] = array
        await self._emit(offset, outputs)

    def joined(self) -> Tensors | None:
        """Stacked, as a group of one. None if they were too large, or differ in more than their rows."""
        if self._bytes > limits.SHADOWED_STREAM_BYTES:
            return None
        try:
            return {
                name: np.concatenate([slices[offset] for offset in sorted(slices)], self._axes[name] + 1)
                for name, slices in self._kept.items()
            }
        except ValueError:
            return None


def sliced(
    whole: Response, signature: Signature, route: Route, options: Options
) -> Iterator[tuple[Response, bool]]:
    """The responses in which `Endpoint.stream` would have given this answer."""
    axes = _row_axes(signature, options)
    rest = dict(whole.outputs)
    for node in route.nodes:
        if not isinstance(node, ModelNode) or node.name not in route.streams:
            continue
        own = {name: rest.pop(name) for name, wire in route.outputs.items() if wire.step == node.name}
        count = max(array.shape[axes[name]] for name, array in own.items())
        for start in range(0, max(count, 1), node.model.max_rows):
            rows = slice(start, start + node.model.max_rows)
            outputs = {name: array[(*[slice(None)] * axes[name], rows)] for name, array in own.items()}
            yield replace(whole, outputs=outputs, parameters={**whole.parameters, "row_offset": start}), False
    yield replace(whole, outputs=rest), True


def _row_axes(signature: Signature, options: Options) -> dict[str, int]:
    """Top classes have their rows first."""
    axes = {tensor.name: tensor.row_axis or 0 for tensor in signature.outputs}
    return axes | {name: 0 for name, _ in options.classes}
