"""The shapes that an ONNX model is served with: the manifest's, or the file's where trials confirm them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ensemble_runtime.models.formats.onnx.file import OnnxFile
from ensemble_runtime.models.formats.onnx.trials import Trials
from ensemble_runtime.models.signatures.declared import counterparts, served_outputs
from ensemble_runtime.signature import ANY, BATCH, Dim, Signature, TensorType
from ensemble_runtime.spec.model import Model, Tensor

_MOST_BROADCAST_INPUTS = 8


def apply_manifest(file: OnnxFile, model: Model) -> bool:
    """Edits the file to take and give what the manifest lists. True if that changes an input's shape."""
    file.require_inputs([tensor.name for tensor in model.inputs])
    file.keep_outputs(served_outputs(list(file.output_shapes()), model))
    inputs = _contradicted("input", file.input_shapes(), model.inputs)
    if inputs or _contradicted("output", file.output_shapes(), model.outputs):
        file.annotate_inputs(inputs)
    return bool(inputs)


def _contradicted(
    role: str, annotated: Mapping[str, tuple[Dim, ...] | None], written: Sequence[Tensor]
) -> dict[str, tuple[Dim, ...]]:
    shapes = {}
    for name, tensor in counterparts(role, list(annotated), written).items():
        theirs = annotated[name]
        if theirs is not None and tensor.shape is not None and _allowing(theirs, tensor.shape) != theirs:
            shapes[name] = _allowing(theirs, tensor.shape)
    return shapes


def _allowing(theirs: tuple[Dim, ...], ours: Sequence[Dim]) -> tuple[Dim, ...]:
    """The file's shape, free wherever it contradicts ours. A fixed number of rows is no contradiction."""
    if len(theirs) != len(ours):
        return (ANY,) * len(ours)
    pairs = zip(theirs, ours, strict=True)
    return tuple(a if isinstance(a, str) or b in (a, BATCH) else ANY for a, b in pairs)


def allowing_manifest(
    role: str, tensors: Sequence[TensorType], written: Sequence[Tensor]
) -> tuple[TensorType, ...]:
    """The tensors, with shapes that those in the manifest fit."""
    by_name = counterparts(role, [tensor.name for tensor in tensors], written)

    def allowing(tensor: TensorType) -> TensorType:
        ours = by_name.get(tensor.name)
        if ours is None or tensor.is_json:
            return tensor
        if ours.shape is not None:
            return replace(tensor, shape=_allowing(tensor.shape, ours.shape), lenient=None)
        if tensor.lenient and ours.default is not None:  # a default has no other rank to go by
            return replace(tensor, shape=(), lenient=None)
        return tensor

    return tuple(map(allowing, tensors))


def narrowed(inputs: Sequence[TensorType], written: Sequence[Tensor]) -> list[TensorType]:
    """The inputs, with the manifest's fixed sizes and defaults. The graph may take no others."""
    by_name = counterparts("input", [tensor.name for tensor in inputs], written)

    def narrow(tensor: TensorType) -> TensorType:
        ours = by_name.get(tensor.name)
        if ours is None:
            return tensor
        pairs = zip(tensor.shape, ours.shape or tensor.shape, strict=False)
        shape = tuple(b if isinstance(b, int) and b != ANY else a for a, b in pairs)
        return replace(tensor, shape=shape, default=ours.default)

    return list(map(narrow, inputs))


def with_broadcasts(signature: Signature, found: Signature, trials: Trials) -> Signature:
    """Marks the inputs of which onnxruntime takes one row for all, as it does a query for its documents."""
    by_row = [a for a, b in zip(found.inputs, signature.inputs, strict=True) if b.batch_axis == 0]
    if not 1 < len(by_row) <= _MOST_BROADCAST_INPUTS:
        return signature
    # A query may be several tensors, whose first axes the file then names alike.
    alike = {tuple(t.name for t in by_row if t.shape[0] == tensor.shape[0]) for tensor in by_row}
    groups = {(tensor.name,) for tensor in by_row} | (alike if len(alike) > 1 else set())
    names = {name for group in groups if trials.broadcasts(group, found.outputs) for name in group}
    pairs = zip(found.inputs, signature.inputs, strict=True)
    return replace(signature, inputs=tuple(replace(b, broadcast=a.name in names) for a, b in pairs))


def lenient(signature: Signature, model: Model) -> Signature:
    """Holds tensors to no more than the manifest says and batching needs, since trials can miss a case."""
    written = {tensor.name for tensor in (*model.inputs, *model.outputs) if tensor.shape is not None}
    dims = [dim for tensor in signature.inputs for dim in tensor.shape if isinstance(dim, str)]

    def for_input(tensor: TensorType) -> TensorType:
        is_tied = any(dims.count(dim) > 1 for dim in tensor.shape if isinstance(dim, str))
        if tensor.name in written or signature.batched or not is_tied:
            return tensor
        return replace(tensor, lenient="sizes")

    def for_output(tensor: TensorType) -> TensorType:
        if tensor.name in written or tensor.is_json or set(signature.padded_dims) & set(tensor.shape):
            return tensor
        return replace(tensor, lenient="sizes" if signature.batched else "rank")

    return Signature(tuple(map(for_input, signature.inputs)), tuple(map(for_output, signature.outputs)))
