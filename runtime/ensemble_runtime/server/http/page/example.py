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
_FILES = {"image": "photo.jpg", "audio": "speech.wav"}  # by a word in the input's name


def example_shape(tensor: TensorType) -> list[int]:
    return [1 if size == ANY else size for size in tensor.wire_shape]


def example_data(tensor: TensorType) -> Any:
    """Nested as its shape says; None where it is too large to write out."""
    if tensor.default is not None and not tensor.shape:
        return tensor.default
    shape = example_shape(tensor)
    if math.prod(shape) > _MOST_WRITTEN:
        return None
    value = {"BYTES": "some text", "JSON": "{}", "BOOL": True}.get(tensor.manifest_datatype, 1)
    if tensor.nullable and tensor.datatype == "BYTES":
        value = ""  # a missing category, since any text of ours would be an unseen one
    is_missing = tensor.nullable and tensor.default == ""
    return np.full(shape, value if tensor.default is None or is_missing else tensor.default).tolist()


def example_bytes(tensor: TensorType) -> int:
    """The size of an example of zeros. An empty string is the four bytes of its length."""
    each = 4 if tensor.datatype == "BYTES" else DTYPES[tensor.datatype].itemsize
    return each * math.prod(example_shape(tensor))


def has_text_lists(tensor: TensorType) -> bool:
    """Whether a row is several texts, such as candidate labels."""
    return tensor.manifest_datatype == "BYTES" and len(tensor.shape) > 1 and tensor.wire_shape[-1] != 1


def example_file(tensor: TensorType) -> str | None:
    """A guess: the protocol has one datatype for text and for files."""
    if tensor.manifest_datatype != "BYTES" or math.prod(example_shape(tensor)) != 1:
        return None
    return next((file for word, file in _FILES.items() if word in tensor.name), None)


def curl(signature: Signature, key: bool) -> str:
    """A POSIX shell command, less the URL at its end, which only the browser knows."""
    inputs, writers = [], []
    for tensor in signature.inputs:
        if not tensor.is_required:
            continue
        entry: dict[str, Any] = {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": example_shape(tensor),
        }
        if file := example_file(tensor):
            inputs.append(entry | {"parameters": {"binary_data_size": file}})
            writers += [f"""perl -e 'print pack "V", -s "{file}"'""", f"cat {file}"]
        elif (data := example_data(tensor)) is None:
            inputs.append(entry | {"parameters": {"binary_data_size": example_bytes(tensor)}})
            writers.append(f"head -c {example_bytes(tensor)} /dev/zero")
        else:
            inputs.append(entry | {"data": data if tensor.shape else [data]})
    body = shlex.quote(json.dumps({"inputs": inputs}))  # ASCII, so the shell's count of it is in bytes
    command = 'curl -H "Authorization: Bearer $KEY"' if key else "curl"
    if not writers:
        return f"{command} -H 'Content-Type: application/json' \\\n  -d {body} \\\n "
    for file in _FILES.values():
        size = f"'$(($(wc -c <{file}) + 4))'"
        body = body.replace(f'"binary_data_size": "{file}"', f'"binary_data_size": {size}')
    return (
        f"json={body}\n"
        f'{{ printf %s "$json"; {"; ".join(writers)}; }} |\n'
        f'  {command} -H "{HEADER_LENGTH}: ${{#json}}" --data-binary @- \\\n '
    )
