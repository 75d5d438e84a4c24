"""ONNX, run by onnxruntime, which optimises every graph: `compile` adds nothing to it."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnxruntime

from ensemble_runtime.errors import InvalidError, LoadError
from ensemble_runtime.models.analysis.onnx import facts
from ensemble_runtime.models.analysis.onnx.walk import follow_rows
from ensemble_runtime.models.compiling.session_options import options_for
from ensemble_runtime.models.interface import Loaded, Setup
from ensemble_runtime.models.signatures.independence import batch_dim, decide, refuse_dropout
from ensemble_runtime.signature import ANY, BATCH, Dim, Signature, TensorType
from ensemble_runtime.spec.model import Tensor
from ensemble_runtime.tensors import Array, Tensors

log = logging.getLogger(__name__)

_DATATYPES = {
    "float16": "FP16",
    "float": "FP32",
    "double": "FP64",
    "bool": "BOOL",
    "string": "BYTES",
    **{f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


def load(setup: Setup) -> Loaded:
    if setup.model.precision != "native":
        raise LoadError("an ONNX graph fixes its own precision; convert the file, and remove `precision`")
    session = _session(setup)
    graph = _graph(setup)
    found = Signature(
        _types(session.get_inputs(), graph.graph.input, setup.model.inputs),
        _types(session.get_outputs(), graph.graph.output, setup.model.outputs),
    )
    refuse_dropout(setup, facts.live_dropout(graph), fix="Export it in evaluation mode")
    decision = decide(setup.model, found, lambda guess: follow_rows(graph, guess, _fixed_rows(found, guess)))
    signature = decision.signature
    names = [(theirs.name, ours.name) for theirs, ours in zip(found.inputs, signature.inputs, strict=True)]

    def forward(inputs: Tensors) -> Any:
        return tuple(session.run(None, {theirs: _decoded(ours, inputs[ours]) for theirs, ours in names}))

    fixed = _fixed_rows(found, signature)
    if fixed:
        log.warning(
            "%s was exported for batches of exactly %d rows, so its passes keep to that. "
            "To lift the limit, export it with a dynamic first axis",
            *(setup.model.name, fixed),
        )
    on_cpu = setup.device == "cpu"
    tolerance = Loaded.tolerance if on_cpu else 2e-2
    return Loaded(
        signature,
        forward,
        inline=on_cpu and facts.cost_follows_shapes(graph),
        min_rows=fixed or decision.least_rows,
        max_rows=fixed,
        tolerance=tolerance,
        independent=decision.shown,
        pure=True,
        note=decision.note,
        looser=_without_hints(signature, setup),
    )


def _graph(setup: Setup) -> onnx.ModelProto:
    graph = onnx.load(setup.file(".onnx"), format="protobuf", load_external_data=False)
    return onnx.inliner.inline_local_functions(graph) if graph.functions else graph


def _fixed_rows(found: Signature, signature: Signature) -> int | None:
    rows = batch_dim(found, signature)
    return rows if isinstance(rows, int) and rows != ANY else None


def _without_hints(signature: Signature, setup: Setup) -> Signature:
    """onnxruntime does not hold outputs to the sizes in the file, and exporters get them wrong."""
    written = {tensor.name for tensor in setup.model.outputs if tensor.shape is not None}

    def size(dim: Dim) -> Dim:
        return dim if dim in (BATCH, *signature.padded_dims) else ANY

    outputs = (
        t if t.name in written else replace(t, shape=tuple(map(size, t.shape))) for t in signature.outputs
    )
    return replace(signature, outputs=tuple(outputs))


def _session(setup: Setup) -> Any:
    provider = f"{setup.device.upper()}ExecutionProvider"
    no_gpu = LoadError(
        "onnxruntime cannot use the GPU; install onnxruntime-gpu in its place, or set device: cpu"
    )
    if provider not in onnxruntime.get_available_providers():
        raise no_gpu
    options = options_for(setup.threads)
    session = onnxruntime.InferenceSession(setup.file(".onnx"), options, [provider], enable_fallback=False)
    if provider not in session.get_providers():
        raise no_gpu
    return session


def _types(tensors: list[Any], stored: Iterable[Any], written: list[Tensor]) -> tuple[TensorType, ...]:
    """onnxruntime reports a tensor of unknown rank as a scalar, so there the manifest gives the rank."""
    shapeless = {tensor.name for tensor in stored if not tensor.type.tensor_type.HasField("shape")}
    ranks = {tensor.name: len(tensor.shape or ()) for tensor in written if tensor.name in shapeless}
    return tuple(replace(t, shape=t.shape or (ANY,) * ranks.get(t.name, 0)) for t in map(_type, tensors))


def _type(tensor: Any) -> TensorType:
    datatype = _DATATYPES.get(tensor.type.removeprefix("tensor(").removesuffix(")"))
    if datatype is None:
        raise LoadError(
            f"{tensor.name!r} is a {tensor.type}, which cannot be served; export plain tensors "
            "(with skl2onnx, set zipmap to False)"
        )
    shape = (dim if isinstance(dim, int) or str(dim or "").isidentifier() else ANY for dim in tensor.shape)
    return TensorType(tensor.name, datatype, tuple(shape))


def _decoded(name: str, array: Array) -> Array:
    if not array.dtype.hasobject:
        return array
    try:
        return np.array([value.decode() for value in array.flat], object).reshape(array.shape)
    except UnicodeDecodeError:
        raise InvalidError(f"input {name!r} is not UTF-8 text") from None
