"""How named tensors reach a model's arguments, and how what it returns becomes named tensors."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ensemble_runtime.errors import ModelError, listed
from ensemble_runtime.json_values import decode_values, encode_values
from ensemble_runtime.signature import TensorType
from ensemble_runtime.spec.model import Convention
from ensemble_runtime.tensors import DTYPES, Array, Tensors, strings

_POSITION = re.compile(r"(?:^output_|__)([0-9]+)$")  # as the pt2 format and Triton name a tuple's values


class SignatureError(ModelError):
    """The model ran, but what it returned is not what it declared."""


def caller(
    function: Callable[..., Any], convention: Convention, inputs: Sequence[TensorType]
) -> Callable[[Mapping[str, Any]], Any]:
    """Where order counts it is the signature's, never the request's."""
    call = _by_convention(function, convention, [tensor.name for tensor in inputs])
    texts = {tensor.name for tensor in inputs if tensor.is_json}
    if not texts:
        return call
    return lambda values: call({n: decode_values(n, v) if n in texts else v for n, v in values.items()})


def _by_convention(
    function: Callable[..., Any], convention: Convention, names: Sequence[str]
) -> Callable[[Mapping[str, Any]], Any]:
    match convention:
        case "keywords":
            return lambda values: function(**values)
        case "positional":
            return lambda values: function(*[values[name] for name in names])
        case "dict":
            return lambda values: function({name: values[name] for name in names})
        case "list":
            return lambda values: function([values[name] for name in names])


def named(result: Any, outputs: Sequence[TensorType]) -> Mapping[str, Any]:
    """An array, a tuple or a dict, by output name. A list is the values of a lone output.

    Values that are not among `outputs` are left out.
    """
    if isinstance(result, (dict, Mapping)):
        if len(outputs) == 1 and outputs[0].is_json and list(result) != [outputs[0].name]:
            return {outputs[0].name: result}
        if len(result) > len(outputs) and all(tensor.name in result for tensor in outputs):
            return {tensor.name: result[tensor.name] for tensor in outputs}
        return result
    several = isinstance(result, tuple) or (isinstance(result, list) and len(outputs) > 1)
    values = result if several else (result,)
    if len(values) != len(outputs):
        return _by_position(values, outputs)
    return {tensor.name: value for tensor, value in zip(outputs, values, strict=True)}


def _by_position(values: Sequence[Any], outputs: Sequence[TensorType]) -> dict[str, Any]:
    """Nothing but a position in each name can say which values of a longer tuple are meant."""
    places = {tensor.name: int(match[1]) for tensor in outputs if (match := _POSITION.search(tensor.name))}
    if len(values) > len(outputs) == len(places) and max(places.values()) < len(values):
        return {name: values[place] for name, place in places.items()}
    message = f"it returned {len(values)} value(s), but its outputs are {listed(t.name for t in outputs)}"
    if len(values) > len(outputs):
        message += "; to serve only some, end each name with its position, as in scores__0"
    raise SignatureError(message)


def arrays(result: Any, outputs: Sequence[TensorType]) -> Tensors:
    """New arrays, so that a buffer which the model reuses cannot change an earlier answer."""
    if type(result) is np.ndarray and len(outputs) == 1:  # the usual case, which needs no matching of names
        (output,) = outputs
        return {output.name: _array(output, result)}
    declared = {tensor.name: tensor for tensor in outputs}
    return {
        name: _array(declared[name], value) if name in declared else value
        for name, value in named(result, outputs).items()
    }


def _array(output: TensorType, value: Any) -> Array:
    name = output.name
    datatype = output.datatype
    if type(value) is np.ndarray and value.dtype is DTYPES[datatype] and datatype != "BYTES":
        return value.copy()
    if output.is_json:
        try:
            return encode_values(value, len(output.shape))
        except ValueError as error:
            raise SignatureError(f"output {name!r} cannot be written as JSON: {error}") from None
    if isinstance(value, Mapping):
        paths = listed(f"{name}.{key}" for key in value)
        raise SignatureError(
            f"output {name!r} is nested ({paths}); return one flat dict of tensors, "
            "or declare `datatype: JSON`"
        )
    if hasattr(value, "detach"):
        from ensemble_runtime.models.torch_arrays import to_array

        value = to_array(value.detach().cpu())
    if datatype == "BYTES":
        array = np.array(value, dtype=object)
        for element in array.flat:
            if not isinstance(element, str | bytes):
                raise SignatureError(
                    f"output {name!r}: expected bytes or str, but got {type(element).__name__}; "
                    "for other values declare `datatype: JSON`"
                )
        return strings(array.flat, array.shape)
    try:
        array = np.array(value, order="C")
    except (ValueError, TypeError) as error:
        raise SignatureError(f"output {name!r} is not one array: {error}") from None
    if array.dtype == object and not isinstance(value, np.ndarray):
        raise SignatureError(f"output {name!r}: expected an array, but got {type(value).__name__}")
    try:
        return _cast(array, DTYPES[datatype])
    except FloatingPointError:
        raise SignatureError(f"output {name!r} has a value too large for {datatype}; declare FP64") from None


def _cast(array: Array, dtype: np.dtype[Any]) -> Array:
    """Cast where nothing that was meant is lost. The rest is left for the signature to refuse."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "iu" and dtype.kind in "iuf":
        cast = array.astype(dtype)
        return cast if array.size == 0 or (cast == array).all() else array
    if (array.dtype, dtype) == (DTYPES["FP64"], DTYPES["FP32"]):
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            return array.astype(dtype)
    return array.astype(dtype) if np.can_cast(array.dtype, dtype) or array.size == 0 else array
