"""A request that fits a signature, for a person to start from."""

import json
import math
import shlex
from typing import Any

import numpy as np

from ensemble_runtime.protocol.rest import HEADER_LENGTH
from ensemble_runtime.signature import ANY, Signature, TensorType
from ensemble_runtime.tensors import DTYPES

_MOST_WRITTEN = 16  # elements; a larger example is sent as zero bytes


def example_shape(tensor: TensorType) -> list[int]:
    return [1 if size == ANY else size for size in tensor.wire_shape]


def example_data(tensor: TensorType) -> Any:
    """Nested as its shape says; None where it is too large to write out."""
    if tensor.default is not None:
        return tensor.default
    shape = example_shape(tensor)
    if math.prod(shape) > _MOST_WRITTEN:
        return None
    return np.full(shape, {"BYTES": "some text", "BOOL": True}.get(tensor.datatype, 1)).tolist()


def example_bytes(tensor: TensorType) -> int:
    """The size of an example of zeros. An empty string is the four bytes of its length."""
    each = 4 if tensor.datatype == "BYTES" else DTYPES[tensor.datatype].itemsize
    return each * math.prod(example_shape(tensor))


def is_image(tensor: TensorType) -> bool:
    """A guess: the protocol has one datatype for text and for files."""
    return tensor.datatype == "BYTES" and "image" in tensor.name and math.prod(example_shape(tensor)) == 1


def curl(signature: Signature, key: bool) -> str:
    """A POSIX shell command, less the URL at its end, which only the browser knows."""
    inputs, writers = [], []
    for tensor in signature.inputs:
        if tensor.default is not None:
            continue
        entry: dict[str, Any] = {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": example_shape(tensor),
        }
        if is_image(tensor):
            inputs.append(entry | {"parameters": {"binary_data_size": "SIZE"}})
            writers += ["""perl -e 'print pack "V", -s "photo.jpg"'""", "cat photo.jpg"]
        elif (data := example_data(tensor)) is None:
            inputs.append(entry | {"parameters": {"binary_data_size": example_bytes(tensor)}})
            writers.append(f"head -c {example_bytes(tensor)} /dev/zero")
        else:
            inputs.append(entry | {"data": data if tensor.shape else [data]})
    body = shlex.quote(json.dumps({"inputs": inputs}))  # ASCII, so the shell's count of it is in bytes
    command = 'curl -H "Authorization: Bearer $KEY"' if key else "curl"
    if not writers:
        return f"{command} -H 'Content-Type: application/json' \\\n  -d {body} \\\n "
    body = body.replace('"binary_data_size": "SIZE"', "\"binary_data_size\": '$(($(wc -c <photo.jpg) + 4))'")
    return (
        f"json={body}\n"
        f'{{ printf %s "$json"; {"; ".join(writers)}; }} |\n'
        f'  {command} -H "{HEADER_LENGTH}: ${{#json}}" --data-binary @- \\\n '
    )
