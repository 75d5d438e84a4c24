"""Whether to batch a model whose artifact does not say that its rows are independent."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.analysis.values import Finding
from ensemble_runtime.models.interface import Setup
from ensemble_runtime.models.signatures.declared import resized, signature_of
from ensemble_runtime.signature import ANY, BATCH, Dim, Signature, TensorType
from ensemble_runtime.spec.model import Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decision:
    signature: Signature
    shown: bool = False  # by the graph, and not only promised by the manifest
    note: str | None = None  # why it is not batched, and how the manifest can say that it may be
    least_rows: int = 1


def decide(model: Model, found: Signature, follow_rows: Callable[[Signature], Finding]) -> Decision:
    """`found` is the artifact's signature. An axis that it merely calls `batch` promises nothing."""
    own = found.unbatched()
    has_batch = found.batched and all(BATCH in tensor.shape for tensor in found.outputs)
    guess = found if has_batch else _guessed(own, model)
    signature = signature_of(model, guess)
    if not signature.batched:
        unasked = not guess.batched and any(ANY in tensor.wire_shape for tensor in own.inputs)
        return Decision(signature, note="its inputs and outputs have no axis in common" if unasked else None)
    try:
        finding = follow_rows(signature)
    except Exception as error:  # a graph that runs must be served, whatever it does to the analysis
        log.debug("the graph of %s cannot be read", model.name, exc_info=True)
        finding = Finding(f"its graph cannot be read ({type(error).__name__})")
    if finding.obstacle is None:
        return Decision(signature, shown=True, least_rows=finding.least_rows)
    if any(BATCH in (tensor.shape or ()) for tensor in (*model.inputs, *model.outputs)):
        log.info("%s is batched as its manifest says, although %s", model.name, finding.obstacle)
        return Decision(signature)
    note = f"{finding.obstacle}. If its rows are independent, promise it with {_promise(signature)}"
    return Decision(signature_of(model, own), note=note)


def batch_dim(found: Signature, signature: Signature) -> Dim | None:
    """What the artifact has where the signature has `batch`: a number if it was exported at a fixed size."""
    pairs = zip(found.inputs, signature.inputs, strict=True)
    return next((a.shape[b.batch_axis] for a, b in pairs if b.batch_axis is not None), None)


def refuse_dropout(setup: Setup, dropout: str | None, fix: str) -> None:
    if not setup.options(allowRandom=False)["allowRandom"] and dropout:
        raise LoadError(
            f"it was saved in training mode, so {dropout} would change every answer at random. {fix}; "
            "or, if that is meant, set `options: {allowRandom: true}`"
        )


def _promise(signature: Signature) -> str:
    tensor = next(tensor for tensor in signature.inputs if BATCH in tensor.shape)
    return f"`inputs: [{{name: {json.dumps(tensor.name)}, shape: [{', '.join(map(str, tensor.shape))}]}}]`"


def _guessed(found: Signature, model: Model) -> Signature:
    """With `batch` on the axis that would hold the rows, if there is one."""
    inputs = [tensor for tensor in found.inputs if tensor.shape]
    if not inputs:
        return found
    first = {tensor.shape[0] if tensor.shape else 0 for tensor in (*inputs, *found.outputs)}
    named = [dim for tensor in inputs for dim in tensor.shape if isinstance(dim, str)]
    shared = [dim for dim in named if all(tensor.shape.count(dim) == 1 for tensor in found.outputs)]
    # Two towers, say, each with its own number of rows.
    separate = len({tensor.shape[:1] for tensor in found.outputs} & {(dim,) for dim in named}) > 1
    if (all(isinstance(dim, str) or dim == ANY for dim in first) and not separate) or first == {1}:
        guess = _batch_first(found)
    elif shared and all(tensor.shape.count(shared[0]) < 2 for tensor in inputs):
        guess = resized(found, {shared[0]: BATCH})
    elif len(first) == 1 and 0 not in first:
        guess = _batch_first(found)
    else:
        return found
    axes = {tensor.batch_axis for tensor in guess.inputs}
    written = [tensor.shape.index(BATCH) for tensor in model.inputs if tensor.shape and BATCH in tensor.shape]
    return guess if set(written) <= axes else found


def _batch_first(found: Signature) -> Signature:
    def each(tensors: tuple[TensorType, ...]) -> tuple[TensorType, ...]:
        return tuple(replace(t, shape=(BATCH, *t.shape[1:])) if t.shape else t for t in tensors)

    return Signature(each(found.inputs), each(found.outputs))
