"""An output's `activation`, and what the warm-up shows an output to hold. Next: `graph/scales.py`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ensemble_runtime.errors import LoadError, ModelError
from ensemble_runtime.signature import Holds, Signature, TensorType
from ensemble_runtime.spec.activation import activation_problem
from ensemble_runtime.spec.model import Tensor
from ensemble_runtime.tensors import FLOATS, Array, Tensors

# Rounding moves a probability, or a sum of them, by far less than this, even in BF16.
_MARGIN = 0.03
# A sigmoid comes this close to both 0 and 1 on large inputs. A regressor's answers seldom do.
_TAIL = 1e-4
# Fewer different values than this may all lie between 0 and 1 by chance.
_LEAST_VALUES = 16


def with_activation(tensor: TensorType, written: Tensor) -> TensorType:
    """The type of an output once the manifest's `activation` is applied to it."""
    if written.activation is None:
        return tensor
    if written.activation == "none":
        return replace(tensor, holds="accepted")
    if tensor.holds == "probabilities":
        raise LoadError(
            f"output {tensor.name!r} holds probabilities already; remove its `activation`, "
            "or serve the logits with `task: raw`"
        )
    return replace(tensor, activation=written.activation, holds="probabilities")


def check_activations(signature: Signature) -> None:
    for tensor in signature.outputs:
        problem = activation_problem(
            tensor.activation,
            datatype=tensor.datatype,
            shape=tensor.shape,
            padded=signature.padded_dims,
            labelled=bool(tensor.labels),
        )
        if problem:
            raise LoadError(f"output {tensor.name!r} is {tensor}: {problem}")


def without_activations(signature: Signature) -> Signature:
    return replace(signature, outputs=tuple(replace(t, activation=None) for t in signature.outputs))


def activated(signature: Signature, outputs: Tensors) -> Tensors:
    """The outputs of a pass, each after its activation. The model's own arrays are left as they are."""
    for tensor in signature.outputs:
        if tensor.activation and outputs[tensor.name].size:
            outputs = outputs | {tensor.name: _activate(tensor, outputs[tensor.name])}
    return outputs


def _activate(tensor: TensorType, logits: Array) -> Array:
    wide: Array = logits.astype(np.float64 if tensor.datatype == "FP64" else np.float32, copy=False)
    # Only numbers up to 0 are exponentiated, so nothing overflows. NaN stays NaN, as in the frameworks.
    with np.errstate(all="ignore"):
        if tensor.activation == "sigmoid":
            powers = np.exp(-np.abs(wide))
            return np.asarray(np.where(wide < 0, powers, 1) / (1 + powers), logits.dtype)
        if logits.shape[-1] == 1:
            raise ModelError(
                f"output {tensor.name!r} has one column, whose softmax is always 1; use `activation: sigmoid`"
            )
        powers = np.exp(wide - wide.max(-1, keepdims=True))
        powers /= powers.sum(-1, keepdims=True)
        return np.asarray(powers, logits.dtype)


def with_observed_scores(signature: Signature, seen: Sequence[Tensors]) -> Signature:
    """Fill in what each output holds, unless the format or manifest has said.

    `seen` are the warm-up's outputs as the model gave them, before any activation.
    """

    def observed(tensor: TensorType) -> TensorType:
        if tensor.datatype not in FLOATS or (tensor.holds and not tensor.activation):
            return tensor
        arrays = [outputs[tensor.name] for outputs in seen if tensor.name in outputs]
        holds = _verdict(tensor, [array.astype(np.float64) for array in arrays if array.size])
        if tensor.activation and holds == "probabilities":
            raise LoadError(
                f"output {tensor.name!r} holds probabilities already, so a {tensor.activation} would "
                "distort them; remove its `activation`"
            )
        return replace(tensor, holds=tensor.holds or holds)

    return replace(signature, outputs=tuple(map(observed, signature.outputs)))


def _verdict(tensor: TensorType, arrays: Sequence[Array]) -> Holds | None:
    finite = [array[np.isfinite(array)] for array in arrays]
    if not any(values.size for values in finite):
        return None
    values = np.concatenate(finite)
    bounded = values.min() >= -_MARGIN and values.max() <= 1 + _MARGIN
    axes = [axis for axis in range(len(tensor.shape)) if axis != tensor.batch_axis]
    if any(_sums_to_one(arrays, axis) for axis in axes):
        # Shares such as x / x.sum() leave the range only for inputs that no caller would send.
        return "probabilities" if bounded else None
    if not bounded:
        return "unbounded"
    if ((values > 0) & (values < _TAIL)).any() and values.max() > 1 - _TAIL:
        return "probabilities"
    return "bounded" if len(np.unique(values)) >= _LEAST_VALUES else None


def _sums_to_one(arrays: Sequence[Array], axis: int) -> bool:
    if any(array.shape[axis] < 2 for array in arrays):
        return False
    with np.errstate(all="ignore"):
        sums = np.concatenate([array.sum(axis).ravel() for array in arrays])
    sums = sums[np.isfinite(sums)]
    return bool(sums.size and (np.abs(sums - 1) <= _MARGIN).all())
