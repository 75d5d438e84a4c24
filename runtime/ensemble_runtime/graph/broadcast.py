"""An input of one row that goes with every row of the others, as a query does with its passages.

The row is repeated before anything merges, slices or selects rows, so that none of those need know.
"""

from ensemble_runtime import limits
from ensemble_runtime.errors import TooLargeError
from ensemble_runtime.signature import Signature
from ensemble_runtime.tensors import Array, Tensors


def broadcast(signature: Signature, inputs: Tensors) -> Tensors:
    """`inputs` are stacked. Those that do not fit the signature are left for `check_inputs` to refuse."""
    for tensor in signature.broadcast_inputs:
        row, dim = inputs.get(tensor.name), tensor.shape[0]
        if row is None or row.shape[1:2] != (1,) or not isinstance(dim, str):
            continue
        others = [inputs[t.name] for t in signature.inputs if t.shape[:1] == (dim,) and t.name in inputs]
        count = next((other.shape[1] for other in others if other.shape[1:2] not in ((), (1,))), 1)
        if count != 1:
            inputs = inputs | {tensor.name: _repeated(tensor.name, row, count)}
    return inputs


def _repeated(name: str, row: Array, count: int) -> Array:
    # A link sends every copy, so this may be no larger than what the caller could have sent.
    size = row.nbytes + (sum(map(len, row.flat)) if row.dtype == object else 0)
    if size * count > limits.BODY_BYTES:
        raise TooLargeError(
            f"input {name!r}, repeated for each of {count:,} rows, is over the limit of "
            f"{limits.BODY_BYTES // limits.MIB} MiB; shorten it, or send fewer rows"
        )
    return row.repeat(count, axis=1)
