"""A signature as the v2 protocol's metadata gives it, and the way back. Clients ignore what we add."""

from collections.abc import Mapping
from typing import Any, Literal, Required, TypedDict

from ensemble_runtime.scalars import Scalar
from ensemble_runtime.signature import BATCH, ROWS, Dim, Media, Signature, TensorType


class TensorMetadata(TypedDict, total=False):
    """What a `remote` step reads. It leaves out the axis of rows, so that requests are never merged."""

    name: Required[str]
    datatype: Required[str]
    shape: Required[list[int]]
    default: Scalar | None
    defaults_differ: bool
    optional: bool
    labels: list[str] | None
    json: bool
    media: Media | None
    text: bool
    nullable: bool
    takes_numbers: bool
    keeps_numbers: bool
    lenient: Literal["sizes", "rank"]


def tensor_metadata(tensor: TensorType) -> dict[str, Any]:
    """The protocol's three fields, and ours where they apply."""
    ours = {
        "batch_axis": tensor.batch_axis,
        "row_axis": tensor.row_axis if tensor.batch_axis is None else None,
        "default": tensor.default,
        "defaults_differ": tensor.defaults_differ or None,
        "optional": tensor.optional or None,
        "labels": tensor.labels,
        "json": tensor.is_json or None,
        "media": tensor.media,
        "text": tensor.is_text or None,
        "nullable": tensor.nullable or None,
        # Every nullable input of numbers takes those of any datatype, so only the others say that they do.
        "takes_numbers": (tensor.takes_numbers and tensor.datatype == "BYTES") or None,
        "keeps_numbers": tensor.keeps_numbers or None,
        "lenient": tensor.lenient,
    }
    standard = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.wire_shape}
    return standard | {field: value for field, value in ours.items() if value is not None}


def signature_from(metadata: Mapping[str, Any]) -> Signature:
    """For a client that reads and writes records. Of the names of sizes, only those of rows are known."""
    signature = Signature(
        tuple(map(tensor_from, metadata.get("inputs", ()))),
        tuple(map(tensor_from, metadata.get("outputs", ()))),
    )
    return signature.with_whole_outputs() if metadata.get("whole_outputs") else signature


def tensor_from(metadata: Mapping[str, Any]) -> TensorType:
    shape: list[Dim] = list(metadata["shape"])
    for field, dim in (("batch_axis", BATCH), ("row_axis", ROWS)):
        if field in metadata:
            shape[metadata[field]] = dim
    nullable = bool(metadata.get("nullable"))
    return TensorType(
        metadata["name"],
        "JSON" if metadata.get("json") else metadata["datatype"],
        tuple(shape),
        default=metadata.get("default"),
        defaults_differ=bool(metadata.get("defaults_differ")),
        optional=bool(metadata.get("optional")),
        labels=tuple(metadata["labels"]) if metadata.get("labels") else None,
        media=metadata.get("media"),
        is_text=bool(metadata.get("text")),
        nullable=nullable,
        takes_numbers=metadata.get("takes_numbers", nullable and metadata["datatype"] != "BYTES"),
        keeps_numbers=bool(metadata.get("keeps_numbers")),
        lenient=metadata.get("lenient"),
    )
