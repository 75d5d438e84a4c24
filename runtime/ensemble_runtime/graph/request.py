"""The tensors that a request must bring, worked out from the steps that read them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.errors import LoadError
from ensemble_runtime.graph.cascade import implied_type
from ensemble_runtime.graph.combine import common_shape
from ensemble_runtime.signature import ANY, TensorType
from ensemble_runtime.spec.service import REQUEST
from ensemble_runtime.spec.step import Step
from ensemble_runtime.spec.wiring import source_of


def request_types(steps: list[Step], models: Mapping[str, Batcher]) -> dict[str, TensorType]:
    readers: dict[str, list[tuple[str, TensorType]]] = defaultdict(list)
    for step in steps:
        for tensor in models[step.name].signature.inputs if step.name in models else ():
            reference = (
                f"{REQUEST}.{tensor.name}" if step.inputs is None else step.inputs.get(tensor.name, "")
            )
            source, name = source_of(reference)
            if source == REQUEST and name:
                readers[name].append((step.name, tensor))
    types = {name: _agreed(name, found) for name, found in readers.items()}
    for dim in {dim for tensor in types.values() for dim in tensor.shape if isinstance(dim, str)}:
        if not _one_step_ties(dim, types, readers):
            types = {
                n: replace(t, shape=tuple(ANY if d == dim else d for d in t.shape)) for n, t in types.items()
            }
    for step in steps:
        if step.when:
            source, name = source_of(step.when.tensor)
            if source == REQUEST and name:
                types.setdefault(name, implied_type(name, step.when))
    return types


def _agreed(name: str, readers: list[tuple[str, TensorType]]) -> TensorType:
    tensors = [tensor for _, tensor in readers]
    shape = common_shape([tensor.shape for tensor in tensors])
    if shape is None or len({tensor.datatype for tensor in tensors}) > 1:
        described = "; ".join(f"step {step!r} takes {tensor}" for step, tensor in readers)
        raise LoadError(f"no tensor can be {REQUEST}.{name} for every step that reads it: {described}")
    optional = all(tensor.default is not None for tensor in tensors)
    default = tensors[0].default if optional else None
    broadcast = any(tensor.broadcast for tensor in tensors)
    is_json = any(tensor.is_json for tensor in tensors)
    return TensorType(name, tensors[0].datatype, shape, default=default, broadcast=broadcast, is_json=is_json)


def _one_step_ties(
    dim: str, types: Mapping[str, TensorType], readers: Mapping[str, list[tuple[str, TensorType]]]
) -> bool:
    """A dimension's name belongs to one model. It holds for the request only if one step ties every use."""
    tying = [
        {step for step, taken in readers[name] if taken.shape[axis] == dim}
        for name, tensor in types.items()
        for axis, own in enumerate(tensor.shape)
        if own == dim
    ]
    return bool(set.intersection(*tying))
