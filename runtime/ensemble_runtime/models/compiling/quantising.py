"""Rewrites an ONNX graph so that its linear layers multiply 8-bit integers.

Each column of a weight matrix gets a scale at load, and each row of a layer's input (a token) gets one in
every pass. onnxruntime's own dynamic quantisation has one scale for a whole batch, so its rows would change
each other's answers.

The model's own inputs may be in any units, and an income beside an age would round the age to 0. So a layer
that reads them first multiplies each by its largest weight, which leaves it as large as its effect.
"""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from ensemble_runtime.models.analysis.onnx.facts import name_of, reads_of
from ensemble_runtime.models.compiling.int8 import refusal
from ensemble_runtime.models.compiling.session_options import options_for
from ensemble_runtime.tensors import Array

_MICROSOFT = "com.microsoft"
_LEAST_SIZE = 32  # a narrower layer, such as a classifier's head, would gain nothing for its error
_LEAST_OPSET = 8  # before it, Max could not broadcast
_TINY = 1e-30  # a row of zeros must not be divided by 0
_WITHOUT_UNITS = ("MatMul", "Gemm", "Conv", "LSTM", "GRU", "Shape")  # their outputs mix the features
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)


class _Range(NamedTuple):
    zero_point: int
    lowest: float | None = None  # no value is below it, so only a row's maximum has to be found


_SIGNED = _Range(zero_point=128)
# By the operator that gives a layer its input. These need few of the 256 steps for negative values.
_RANGES = {
    "Relu": _Range(zero_point=0, lowest=0),
    **dict.fromkeys(
        ("Gelu", f"{_MICROSOFT}.Gelu", f"{_MICROSOFT}.BiasGelu", f"{_MICROSOFT}.FastGelu"),
        _Range(zero_point=24, lowest=-0.171),
    ),
}


class _Rows(NamedTuple):
    """The names of a quantised tensor's parts. It stands for (values - zero_point) * step * scales."""

    values: str
    step: str
    zero_point: str
    scales: str


class _Columns(NamedTuple):
    """The names of a quantised weight matrix's parts."""

    values: str
    scales: str
    balance: str | None  # what its rows were divided by, and so what its input must be multiplied by


def quantise(model: onnx.ModelProto, folder: Path | None = None) -> None:
    """Changes the model in place. `folder` holds the weights that are stored outside its file."""
    if not _Rewrite(model, folder).apply():
        raise refusal(f"it has no linear layer with {_LEAST_SIZE} by {_LEAST_SIZE} float32 weights or more")


class _Rewrite:
    def __init__(self, model: onnx.ModelProto, folder: Path | None) -> None:
        self._model = model
        self._graph = graph = model.graph
        self._folder = folder
        self._opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
        self._makers = {name: node for node in graph.node for name in node.output}
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        # The tensors whose features are still in the caller's units.
        self._raw = {
            value.name
            for value in graph.input
            if value.type.tensor_type.elem_type in _FLOATS and value.name not in self._stored
        }
        self._takes_floats = bool(self._raw)
        self._names = (f"int8/{number}" for number in itertools.count())
        self._nodes: list[onnx.NodeProto] = []
        self._rows: dict[str, _Rows] = {}  # layers with one input, such as attention's three, share these
        self._columns: dict[tuple[str, bool, bool], _Columns | None] = {}

    def apply(self) -> bool:
        """Whether any layer was quantised."""
        for node in self._graph.node:
            if name_of(node) not in _WITHOUT_UNITS and self._raw.intersection(node.input):
                self._raw.update(node.output)
            if not self._add_layer(node):
                self._nodes.append(node)
        if not self._rows:
            return False
        if self._opset < _LEAST_OPSET:
            raise refusal(f"its opset is {self._opset}, and must be {_LEAST_OPSET} or later")
        self._store_nodes()
        if all(entry.domain != _MICROSOFT for entry in self._model.opset_import):
            self._model.opset_import.append(helper.make_opsetid(_MICROSOFT, 1))
        self._model.ir_version = max(self._model.ir_version, 4)  # before it, weights had to be inputs too
        return True

    def _add_layer(self, node: onnx.NodeProto) -> bool:
        """Adds the nodes that replace this one, if it is a linear layer."""
        if name_of(node) not in ("MatMul", "Gemm"):
            return False
        settings = _attributes(node)
        if settings.get("transA") or settings.get("alpha", 1) != 1 or settings.get("beta", 1) != 1:
            return False
        source, weight, *bias = filter(None, node.input)
        key = (weight, bool(settings.get("transB")), source in self._raw)
        if key not in self._columns:
            self._columns[key] = self._quantised_columns(*key)
        if (columns := self._columns[key]) is None:
            return False
        if columns.balance:
            source = self._add("Mul", [source, columns.balance])
        if source not in self._rows:
            self._rows[source] = self._quantised_rows(source)
        rows = self._rows[source]
        operands = [rows.values, columns.values, rows.step, columns.scales, rows.zero_point]
        # This operator could apply the rows' scales too, but would round a lone row's differently.
        product = self._add("MatMulIntegerToFloat", operands, domain=_MICROSOFT)
        scaled = self._add("Mul", [product, rows.scales])
        if bias:
            self._add("Add", [scaled, *bias])
        self._nodes[-1].output[0] = node.output[0]
        return True

    def _quantised_columns(self, name: str, transposed: bool, balances: bool) -> _Columns | None:
        matrix = self._matrix(name)
        if matrix is None or min(matrix.shape) < _LEAST_SIZE or not np.isfinite(matrix).all():
            return None
        matrix = matrix.T if transposed else matrix
        balance = None
        if balances:
            largest = np.maximum(np.abs(matrix).max(axis=1), _TINY)
            matrix = matrix / largest[:, None]
            balance = self._constant(largest)
        scales = np.maximum(np.abs(matrix).max(axis=0) / largest_weight(), _TINY)
        values = np.rint(matrix / scales).astype(np.int8)
        return _Columns(self._constant(values), self._constant(scales), balance)

    def _matrix(self, name: str) -> Array | None:
        """The value of a tensor, if it is a constant matrix of float32."""
        tensor = self._stored.get(name)
        if maker := self._makers.get(name):
            settings = _attributes(maker)
            if name_of(maker) in ("Identity", "Transpose"):
                matrix = self._matrix(maker.input[0])
                swaps = name_of(maker) == "Transpose" and settings.get("perm") != [0, 1]
                return matrix.T if swaps and matrix is not None else matrix
            tensor = settings.get("value") if name_of(maker) == "Constant" else None
        if tensor is None or tensor.data_type != onnx.TensorProto.FLOAT or len(tensor.dims) != 2:
            return None
        return numpy_helper.to_array(tensor, str(self._folder or ""))

    def _quantised_rows(self, source: str) -> _Rows:
        maker = self._makers.get(source)
        zero_point, lowest = _RANGES.get(name_of(maker) if maker else "", _SIGNED)
        largest = self._reduce("ReduceMax", self._add("Abs", [source]) if lowest is None else source)
        steps = 255 - zero_point
        scales = self._add("Max", [largest, self._float(-lowest / zero_point * steps if lowest else _TINY)])
        if self._takes_floats:
            # A maximum can pass over a NaN, which would then become an ordinary integer. A sum keeps it.
            nan_or_zero = self._add("Mul", [self._reduce("ReduceSum", source), self._float(0)])
            scales = self._add("Add", [scales, nan_or_zero])
        step = self._float(1 / steps)
        zero = self._constant(np.array(zero_point, np.uint8))
        values = self._add(
            "QuantizeLinear", [self._add("Div", [source, scales]), step, zero], domain=_MICROSOFT
        )
        return _Rows(values, step, zero, scales)

    def _reduce(self, operator: str, source: str) -> str:
        """Along the last axis."""
        if self._opset < (13 if operator == "ReduceSum" else 18):
            return self._add(operator, [source], axes=[-1])
        return self._add(operator, [source, self._constant(np.array([-1], np.int64))])

    def _add(self, operator: str, inputs: Sequence[str], **attributes: Any) -> str:
        name = next(self._names)
        self._nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def _float(self, value: float) -> str:
        return self._constant(np.array(value, np.float32))

    def _constant(self, value: Array) -> str:
        name = next(self._names)
        self._graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def _store_nodes(self) -> None:
        """Leaves out the float weights that nothing reads any more."""
        graph = self._graph
        needed = {value.name for value in graph.output}
        kept = []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                kept.append(node)
                needed.update(reads_of(node))
        count = len(graph.node)
        graph.node.extend(reversed(kept))
        del graph.node[:count]
        unused = self._stored.keys() - needed
        for entries in (graph.initializer, graph.input):
            for index in reversed(range(len(entries))):
                if entries[index].name in unused:
                    del entries[index]


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


@functools.cache
def largest_weight() -> int:
    """127, or 63 on an x86 CPU without VNNI, which adds pairs of products in 16 bits and saturates there."""
    size = 64
    weights = numpy_helper.from_array(np.full((size, size), 127, np.int8), "weights")
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["rows", "weights"], ["sums"])],
        "saturation",
        [helper.make_tensor_value_info("rows", onnx.TensorProto.UINT8, [None, size])],
        [helper.make_tensor_value_info("sums", onnx.TensorProto.INT32, [None, size])],
        [weights],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options_for(1), ["CPUExecutionProvider"]
    )
    # The kernel is chosen by the number of rows as well.
    sums = [session.run(None, {"rows": np.full((rows, size), 255, np.uint8)})[0] for rows in (1, size)]
    return 127 if all((each == 255 * 127 * size).all() for each in sums) else 63
