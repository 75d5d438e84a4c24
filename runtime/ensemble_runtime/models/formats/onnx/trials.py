"""Tests a file's shape annotations on a few passes, since exporters get them wrong and nothing checks them.

Tensors have the file's names here.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from ensemble_runtime.models.warmup.acceptance import FREE_SIZES, MOST_ELEMENTS
from ensemble_runtime.models.warmup.comparing import same
from ensemble_runtime.models.warmup.samples import Samples
from ensemble_runtime.signature import ANY, Dim, Signature, TensorType
from ensemble_runtime.tensors import Tensors

Shapes: TypeAlias = dict[str, tuple[int, ...]]  # by tensor

_MOST_TRIED = 16  # of the inputs or axes that are tried one by one
_TOLERANCE = 1e-3


class _Pass(NamedTuple):
    inputs: Shapes
    outputs: Shapes


class Trials:
    def __init__(self, inputs: Sequence[TensorType], run: Callable[[Tensors], dict[str, Any]]) -> None:
        self._inputs = inputs
        self._run = run
        self._passes: list[_Pass] = []
        self._tried: list[Shapes] = []
        self.refusal: Exception | None = None  # the latest
        if not any(tensor.is_json or tensor.lenient for tensor in inputs):
            self._find_sizes()

    @property
    def has_run(self) -> bool:
        return bool(self._passes)

    def untied(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        """Frees each size that shares its name with an earlier one, though the graph lets the two differ."""
        places = [(t.name, axis, dim) for t in inputs for axis, dim in enumerate(t.shape)]
        repeats = [
            (name, axis)
            for index, (name, axis, dim) in enumerate(places)
            if axis and isinstance(dim, str) and any(dim == earlier for _, _, earlier in places[:index])
        ]
        free = [place for place in repeats[:_MOST_TRIED] if self.has_run and self._may_differ(*place)]
        return tuple(
            replace(t, shape=tuple(ANY if (t.name, axis) in free else d for axis, d in enumerate(t.shape)))
            for t in inputs
        )

    def corrected(self, output: TensorType, inputs: Sequence[TensorType]) -> TensorType:
        """The output, with those of its annotated sizes that every pass bore out."""
        if not self.has_run or output.is_json:
            return output
        shapes = [one.outputs[output.name] for one in self._passes]
        if len(set(map(len, shapes))) > 1:
            return replace(output, shape=(ANY,), lenient="rank")
        has_rank = len(output.shape) == len(shapes[0]) and not output.lenient
        hints = output.shape if has_rank else (ANY,) * len(shapes[0])
        by_axis = zip(hints, zip(*shapes, strict=True), strict=True)
        shape = [hint if self._holds(hint, sizes, inputs) else ANY for hint, sizes in by_axis]
        first = next((tensor for tensor in inputs if tensor.shape), None)
        rows = [one.inputs[first.name][:1] for one in self._passes] if first else None
        if first and not has_rank and rows == [sizes[:1] for sizes in shapes]:
            shape[0] = first.shape[0]
        return replace(output, shape=tuple(shape), lenient=None)

    def broadcasts(self, names: Sequence[str], outputs: Sequence[TensorType]) -> bool:
        """Whether one row of these inputs gives what that row gives when it is repeated for every row."""
        if not self.has_run:
            return False
        inputs = self._samples(self._passes[0].inputs)
        short = {name: inputs[name][:1] for name in names}
        repeated = {name: row.repeat(len(inputs[name]), axis=0) for name, row in short.items()}
        given = self._attempt(inputs | short)
        expected = given and self._attempt(inputs | repeated)
        if not given or not expected:
            return False
        return all(same(t, given[t.name], expected[t.name], expected[t.name], _TOLERANCE) for t in outputs)

    def _find_sizes(self) -> None:
        """Runs two passes that differ in every free size, as far as the graph takes them."""
        for rows in (2, 1):
            for free in FREE_SIZES:
                for by_name in (True, False):
                    if self._takes(self._shapes(rows, free, by_name)):
                        larger = ((rows + 1, 2 * free), (rows + 1, free), (rows, 2 * free))
                        any(self._takes(self._shapes(*sizes, by_name)) for sizes in larger)
                        return

    def _shapes(self, rows: int, free: int, by_name: bool) -> Shapes:
        """A free first axis gets `rows`, and with `by_name` so does any axis that shares its name."""
        firsts = {tensor.shape[0] for tensor in self._inputs if tensor.shape} - {ANY}

        def size(axis: int, dim: Dim) -> int:
            if isinstance(dim, int) and dim != ANY:
                return dim
            return rows if axis == 0 or (by_name and dim in firsts) else free

        return {t.name: tuple(size(axis, dim) for axis, dim in enumerate(t.shape)) for t in self._inputs}

    def _may_differ(self, name: str, axis: int) -> bool:
        """Both ways, since a graph may read only the start of a longer tensor. A 1 would be broadcast."""
        shapes = self._passes[-1].inputs
        shape = shapes[name]
        sizes = {max(shape[axis] // 2, 2), 2 * shape[axis]} - {shape[axis]}
        return all(self._takes(shapes | {name: (*shape[:axis], size, *shape[axis + 1 :])}) for size in sizes)

    def _holds(self, hint: Dim, sizes: Sequence[int], inputs: Sequence[TensorType]) -> bool:
        if isinstance(hint, int):
            return set(sizes) == {hint}
        return all(
            one.inputs[tensor.name][tensor.shape.index(hint)] == size
            for tensor in inputs
            if hint in tensor.shape
            for one, size in zip(self._passes, sizes, strict=True)
        )

    def _takes(self, shapes: Shapes) -> bool:
        if shapes in self._tried or sum(map(math.prod, shapes.values())) > MOST_ELEMENTS:
            return False
        self._tried.append(shapes)
        outputs = self._attempt(self._samples(shapes))
        if outputs:
            self._passes.append(
                _Pass(shapes, {n: getattr(value, "shape", ()) for n, value in outputs.items()})
            )
        return bool(outputs)

    def _samples(self, shapes: Shapes) -> Tensors:
        sized = tuple(replace(tensor, shape=shapes[tensor.name]) for tensor in self._inputs)
        return Samples(Signature(sized, ()), sizes={}, free=0).make(rows=0)

    def _attempt(self, inputs: Tensors) -> dict[str, Any] | None:
        try:
            return self._run(inputs)
        except Exception as error:  # onnxruntime's errors share no other base
            self.refusal = error
            return None
