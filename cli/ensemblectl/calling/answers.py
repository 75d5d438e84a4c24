"""Output tensors for a terminal, for another program, or in a file."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from ensemble_runtime.client.values import ProtocolMetadata
from ensemble_runtime.json_values import encode_values
from ensemble_runtime.protocol.answers import holds_scores, stacked_answers
from ensemble_runtime.protocol.metadata import signature_from, tensor_from
from ensemble_runtime.tensors import DATATYPES, DTYPES, Array, Tensors

_MOST_ROWS = 20


def readable(outputs: Tensors, metadata: ProtocolMetadata, top: int) -> str:
    described = {tensor["name"]: tensor for tensor in metadata["outputs"]}
    lines = []
    for name, array in outputs.items():
        tensor = described.get(name, {})
        lines.append(
            f"{name}  {'JSON' if tensor.get('json') else DATATYPES[array.dtype]} {list(array.shape)}"
        )
        labels = tensor.get("labels")
        array = _portable(array)
        if tensor.get("json"):
            lines += _json_lines(array)
        elif labels and holds_scores(tensor_from(tensor), array):
            lines += _top_labels(array.reshape(-1, len(labels)), labels, top)
        elif labels and array.dtype.kind in "iu":
            table = np.array2string(array, 100, threshold=200, formatter={"int": partial(_class, labels)})
            lines += [f"  {line}" for line in table.splitlines()]
        else:
            table = np.array2string(array, 100, 4, threshold=200, formatter={"object": _text})
            lines += [f"  {line}" for line in table.splitlines()]
    return "\n".join(lines)


def as_json(outputs: Tensors, metadata: ProtocolMetadata, top: int | None) -> str:
    """With `top`, each row of labelled scores becomes its best labels, as `/predict` gives them."""
    values = {name: _portable(array).tolist() for name, array in outputs.items()}
    for tensor in signature_from(metadata).outputs:
        if top and tensor.name in outputs and holds_scores(tensor, outputs[tensor.name]):
            (ranked,) = stacked_answers([tensor], {tensor.name: outputs[tensor.name][None]}, 1, None, top)
            values.update(ranked)
    try:
        return json.dumps(values, default=bytes.decode, allow_nan=False)
    except ValueError:
        raise click.ClickException(
            "the outputs hold NaN, infinity or bytes that are not text, which JSON cannot carry; use --output"
        ) from None


def save(outputs: Tensors, metadata: ProtocolMetadata, path: Path) -> None:
    """`np.load` reads the file without pickle, so BYTES and JSON become fixed-width strings."""
    as_text = {tensor["name"] for tensor in metadata["outputs"] if tensor.get("json")}
    outputs = {name: encode_values(a, a.ndim) if name in as_text else a for name, a in outputs.items()}
    try:
        with zipfile.ZipFile(path, "w") as archive:  # np.savez would trip over an output named `file`
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _fixed_width(name, array) if array.dtype == object else _portable(array))
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None


def _fixed_width(name: str, array: Array) -> Array:
    if not any(value.endswith(b"\0") for value in array.flat):
        return array.astype(bytes)
    if len({len(value) for value in array.flat}) > 1:  # NumPy's strings drop the zeros at their end
        raise click.ClickException(f"a .npz file cannot hold the bytes of {name!r} exactly; send one row")
    return np.array(array.tolist(), f"V{len(array.flat[0])}")


def _portable(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype == DTYPES["BF16"] else array


def _class(labels: Sequence[str], number: int) -> str:
    return repr(labels[number]) if 0 <= number < len(labels) else str(number)


def _top_labels(rows: Array, labels: Sequence[str], top: int) -> Iterator[str]:
    for index, row in enumerate(rows[:_MOST_ROWS]):
        if len(rows) > 1:
            yield f"  row {index}"
        for place in np.argsort(-row.astype(float), kind="stable")[:top]:
            label = labels[place]
            yield f"  {row[place]:8.4f}  {label if label.isprintable() else repr(label)}"
    if len(rows) > _MOST_ROWS:
        yield f"  ... and {len(rows) - _MOST_ROWS} more rows; see --json and --output"


def _json_lines(values: Array) -> Iterator[str]:
    """A line for each value, or for each dict in a list of them."""
    for index, value in enumerate(values.flat[:_MOST_ROWS]):
        if values.size > 1:
            yield f"  row {index}"
        are_records = isinstance(value, list) and value and all(isinstance(each, dict) for each in value)
        for each in value if are_records else [value]:
            text = json.dumps(each, ensure_ascii=False)
            yield f"  {text if text.isprintable() else json.dumps(each)}"
    if values.size > _MOST_ROWS:
        yield f"  ... and {values.size - _MOST_ROWS} more rows; see --json and --output"


def _text(value: Any) -> str:
    try:
        return repr(value.decode())
    except UnicodeDecodeError:
        return f"<{len(value)} bytes>"
