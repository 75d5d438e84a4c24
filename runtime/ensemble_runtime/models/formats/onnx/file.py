"""An ONNX file, and the few edits that serving it can need. Only `quantise` changes its answers."""

import contextlib
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.analysis.onnx.facts import nodes_of, reads_of
from ensemble_runtime.models.compiling.quantising import quantise
from ensemble_runtime.signature import ANY, Dim


class OnnxFile:
    """Edits stay in memory. onnxruntime's own `.ort` form cannot be read, so its graph is empty here."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_readable = path.suffix != ".ort"
        self.is_edited = False
        self.model = _read(path) if self.is_readable else onnx.ModelProto()
        self.labels: dict[str, tuple[str, ...]] = {}  # by output
        self._graph = self.model.graph
        self._replace_zip_maps()
        if sys.platform == "linux":
            self._set_locale()

    def inlined(self) -> onnx.ModelProto:
        return onnx.inliner.inline_local_functions(self.model) if self.model.functions else self.model

    def input_shapes(self) -> dict[str, tuple[Dim, ...] | None]:
        """None where the rank is not given. Weights that are listed as inputs are left out."""
        weights = {tensor.name for tensor in self._graph.initializer}
        return {value.name: _shape(value) for value in self._graph.input if value.name not in weights}

    def output_shapes(self) -> dict[str, tuple[Dim, ...] | None]:
        return {value.name: _shape(value) for value in self._graph.output}

    def require_inputs(self, names: Collection[str]) -> None:
        """Of the inputs that have a stored value, let these come from the request instead."""
        inputs = {value.name for value in self._graph.input if value.name in names}
        self._remove(self._graph.initializer, [tensor.name in inputs for tensor in self._graph.initializer])

    def keep_outputs(self, names: Collection[str]) -> None:
        """Drop the others, and the nodes that only they need, since onnxruntime runs every node."""
        if all(value.name in names for value in self._graph.output):
            return
        self._remove(self._graph.output, [value.name not in names for value in self._graph.output])
        makers = {name: node for node in self._graph.node for name in node.output}
        needed: set[str] = set()
        pending = list(names)
        while pending:
            name = pending.pop()
            if name and name not in needed:
                needed.add(name)
                pending += reads_of(makers[name]) if name in makers else []
        self._remove(self._graph.node, [needed.isdisjoint(node.output) for node in self._graph.node])

    def annotate_inputs(self, shapes: Mapping[str, Sequence[Dim]]) -> None:
        """Set these inputs' shapes, which onnxruntime enforces, and have it work out all others anew."""
        for value in self._graph.input:
            if value.name in shapes:
                # With no names, since onnxruntime reuses a buffer wherever the names of two shapes agree.
                sizes = [dim if isinstance(dim, int) and dim != ANY else None for dim in shapes[value.name]]
                value.type.CopyFrom(
                    onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, sizes)
                )
        del self._graph.value_info[:]
        for value in self._graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        self.is_edited = True

    def quantise(self) -> None:
        self.model = self.inlined()
        self._graph = self.model.graph
        quantise(self.model, self.path.parent)
        self.is_edited = True

    def _replace_zip_maps(self) -> None:
        """A ZipMap only pairs a classifier's scores with its classes, which `labels` does for a tensor."""
        makers = {name: node for node in self._graph.node for name in node.output}
        reads = [name for node in self._graph.node for name in reads_of(node)]
        for output in self._graph.output:
            node = makers.get(output.name) if output.name not in reads else None
            while node and node.op_type == "Identity" and reads.count(node.input[0]) == 1:
                node = makers.get(node.input[0])
            if node and node.op_type == "ZipMap":
                (classes,) = (list(a.strings or a.ints) for a in node.attribute if a.strings or a.ints)
                self.labels[output.name] = tuple(
                    c.decode() if isinstance(c, bytes) else str(c) for c in classes
                )
                node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output, node.name))
                scores = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, len(classes)])
                output.type.CopyFrom(scores)
                inner = self._graph.value_info
                self._remove(inner, [value.type.HasField("sequence_type") for value in inner])
                if all(entry.domain not in ("", "ai.onnx") for entry in self.model.opset_import):
                    self.model.opset_import.append(onnx.helper.make_opsetid("", 13))
                self.is_edited = True

    def _set_locale(self) -> None:
        """onnxruntime changes the case of text by the en_US locale, which slim images do not have."""
        for node in nodes_of(self._graph):
            if node.op_type == "StringNormalizer" and all(a.name != "locale" for a in node.attribute):
                node.attribute.append(onnx.helper.make_attribute("locale", "C.UTF-8"))
                self.is_edited = True

    def _remove(self, entries: Any, unwanted: Sequence[bool]) -> None:
        for index in reversed(range(len(unwanted))):
            if unwanted[index]:
                del entries[index]
                self.is_edited = True


def _read(path: Path) -> onnx.ModelProto:
    with contextlib.suppress(DecodeError):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if model.graph.output:
            return model
    raise LoadError(f"{path.name!r} is not a whole ONNX file; it is corrupt, or was cut short")


def _shape(value: onnx.ValueInfoProto) -> tuple[Dim, ...] | None:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return dims_of(dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in tensor.shape.dim)


def dims_of(sizes: Iterable[int | str | None]) -> tuple[Dim, ...]:
    """A formula such as `past + 1` is a free size too."""
    return tuple(
        max(size, ANY) if isinstance(size, int) else size if size and size.isidentifier() else ANY
        for size in sizes
    )
