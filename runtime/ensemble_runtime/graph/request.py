"""The tensors that a request must bring, worked out from the steps that read them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from ensemble_runtime.errors import LoadError
from ensemble_runtime.graph.cascade import implied_type
from ensemble_runtime.graph.combine import common_shape
from ensemble_runtime.scalars import Scalar, fits
from ensemble_runtime.signature import ANY, Signature, TensorType
from ensemble_runtime.spec.service import REQUEST
from ensemble_runtime.spec.step import Step
from ensemble_runtime.spec.wiring import source_of


def with_inputs_mapped(steps: list[Step], models: Mapping[str, Signature]) -> list[Step]:
    """A step without `inputs` reads the request's tensors of the same names.

    LightGBM saves a column's spaces as underscores, so a tabular model reads `a b` for `a_b` if another does.
    """
    unmapped = {s.name: models[s.name] for s in steps if s.inputs is None and s.name in models}
    spaced = {n.replace(" ", "_"): n for each in unmapped.values() for n in each.nullable_inputs if " " in n}

    def mapped(step: Step) -> Step:
        signature = unmapped[step.name]
        columns = signature.nullable_inputs
        respelled = {name: spaced[name] for name in columns & spaced.keys() if spaced[name] not in columns}
        inputs = {t.name: f"{REQUEST}.{respelled.get(t.name, t.name)}" for t in signature.inputs}
        return step.model_copy(update={"inputs": inputs})

    return [mapped(step) if step.name in unmapped else step for step in steps]


def request_types(steps: list[Step], models: Mapping[str, Signature]) -> dict[str, TensorType]:
    readers: dict[str, list[tuple[str, TensorType]]] = defaultdict(list)
    for step in steps:
        for tensor in models[step.name].inputs if step.name in models else ():
            source, name = source_of((step.inputs or {}).get(tensor.name, ""))
            if source == REQUEST and name:
                readers[name].append((step.name, tensor))
    types = {name: _agreed(name, found) for name, found in readers.items()}
    for dim in {dim for tensor in types.values() for dim in tensor.shape if isinstance(dim, str)}:
        if not _steps_tie(dim, types, readers):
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
    datatypes = {tensor.datatype for tensor in tensors}
    needs_strings = any(tensor.datatype == "BYTES" and not tensor.takes_numbers for tensor in tensors)
    takes_numbers = any(tensor.takes_numbers for tensor in tensors) and not needs_strings
    if takes_numbers and len(datatypes) > 1:
        numbers = datatypes - {"BYTES"}
        datatypes = numbers if len(numbers) == 1 else {"FP64"}
    if shape is None or len(datatypes) > 1:
        described = "; ".join(f"step {step!r} takes {tensor}" for step, tensor in readers)
        raise LoadError(f"no tensor can be {REQUEST}.{name} for every step that reads it: {described}")
    datatype = datatypes.pop()
    have_defaults = all(tensor.default is not None for tensor in tensors)
    default = _shown_default(tensors, datatype) if have_defaults else None
    return TensorType(
        name,
        datatype,
        shape,
        default=default,
        defaults_differ=have_defaults and any(tensor.default != default for tensor in tensors),
        optional=not have_defaults and not any(tensor.is_required for tensor in tensors),
        broadcast=any(tensor.broadcast for tensor in tensors),
        is_json=any(tensor.is_json for tensor in tensors),
        media=next((tensor.media for tensor in tensors if tensor.media), None),
        is_text=any(tensor.is_text for tensor in tensors),
        nullable=any(tensor.nullable for tensor in tensors),
        takes_numbers=takes_numbers,
        keeps_numbers=takes_numbers and any(tensor.keeps_numbers for tensor in tensors),
        lenient=tensors[0].lenient if len({tensor.lenient for tensor in tensors}) == 1 else None,
    )


def _shown_default(tensors: list[TensorType], datatype: str) -> Scalar:
    """A default that the request's datatype can hold. Each model still gets its own."""
    for tensor in tensors:
        if tensor.default is not None and (tensor.datatype == datatype or fits(datatype, tensor.default)):
            return tensor.default
    return 0


def _steps_tie(
    dim: str, types: Mapping[str, TensorType], readers: Mapping[str, list[tuple[str, TensorType]]]
) -> bool:
    """A dimension's name belongs to one model. It holds for the request only if the steps tie every use.

    One step ties the uses that it reads, and two steps that read one tensor tie all of theirs.
    """
    tying = [
        {step for step, taken in readers[name] if taken.shape[axis] == dim}
        for name, tensor in types.items()
        for axis, own in enumerate(tensor.shape)
        if own == dim
    ]
    tied = set(tying[0])
    while further := [steps for steps in tying if steps & tied and not steps <= tied]:
        tied.update(*further)
    return all(steps & tied for steps in tying)
