"""What the two ends of a link say to each other.

A frame is two lengths, a message in MessagePack, and raw data: the message's tensors, or the start of them.
"""

import struct
from typing import TypeAlias

import msgspec

from ensemble_runtime.batching.sizes import Measured
from ensemble_runtime.errors import InvalidError, TooLargeError
from ensemble_runtime.signature import Signature
from ensemble_runtime.tensors import DATATYPES, Tensors, check_header, from_bytes, to_bytes

MESSAGE_BYTES = 2**31
PREFIX = struct.Struct("<II")  # the lengths of the message and of the data

_ALIGNMENT = 16
_GAP = memoryview(bytes(_ALIGNMENT))

Listed: TypeAlias = list[tuple[str, str, tuple[int, ...], int]]  # name, datatype, shape, bytes


class _Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    """New fields go last, with a default: a router and its models may run different releases."""


class Offer(msgspec.Struct, frozen=True, eq=False):
    digest: str
    signature: Signature
    max_rows: int
    instances: int = msgspec.field(name="passes")
    calls_per_pass: int = 1  # more for a model that takes whole requests, which a router sends one by one
    measured: Measured | None = None

    def __eq__(self, other: object) -> bool:
        """Replicas measure different sizes, and each slices a call that is larger than its own."""
        same = ("digest", "signature", "instances", "calls_per_pass")
        return isinstance(other, Offer) and all(getattr(self, name) == getattr(other, name) for name in same)


class Hello(_Message):
    """A replica's first message."""

    protocol: int
    service: str
    revision: str
    offers: dict[str, Offer]
    notes: dict[str, str] = {}  # why each of these models is not batched, though it might have been


class Infer(_Message):
    id: int
    model: str
    tensors: Listed
    seconds_left: float  # a duration, because the clocks of the two pods differ
    priority: int
    suspect: bool
    trace: dict[str, str] | None
    regrouped: bool = True
    requests: int = 1


class Cancel(_Message):
    id: int


class Failure(_Message):
    id: int
    status: int
    message: str
    name: str = ""  # of the error's type


class Result(_Message):
    id: int
    tensors: Listed
    seconds: float
    failures: list[Failure] = []  # of single requests, each with its place in the call as its `id`


class Drain(_Message):
    """The replica is about to stop: send it work only if there is no other."""


class Beat(_Message):
    """A heartbeat. Both ends send it, so that each notices when the other stops responding."""

    # From a replica: the models whose instances have all been in the same pass since the last beat.
    stuck: tuple[str, ...] = ()
    # From a router: its current keys, so that the link stays open when keys are rotated.
    authorizations: tuple[str, ...] = ()
    # From a replica: the id of each call that is in a pass, and whether several requests share that pass.
    running: dict[int, bool] | None = None


class Piece(_Message):
    """More of the data of a call's message. One with no data withdraws the message."""

    id: int


Message: TypeAlias = Hello | Infer | Cancel | Result | Failure | Drain | Beat | Piece

_encode = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(Message)


def opening(message: Message, size: int) -> bytes:
    """Return the start of a frame, which `size` bytes of data must follow."""
    head = _encode(message)
    return PREFIX.pack(len(head), size) + head


def decode(head: memoryview) -> Message:
    try:
        message: Message = _decoder.decode(head)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidError(f"not a link frame: {error}") from None
    return message


def pack(tensors: Tensors) -> tuple[Listed, list[memoryview]]:
    """Return a description of the tensors, and views of their bytes with padding that aligns each."""
    listed = []
    data = []
    for name, array in tensors.items():
        raw = memoryview(to_bytes(array))
        listed.append((name, DATATYPES[array.dtype], array.shape, len(raw)))
        data += [part for part in (raw, _GAP[: -len(raw) % _ALIGNMENT]) if part]
    size_of(listed)  # raises if they are too large
    return listed, data


def unpack(listed: Listed, data: memoryview) -> Tensors:
    tensors = {}
    at = 0
    for name, datatype, shape, size in listed:
        check_header(name, datatype, shape)
        tensors[name] = from_bytes(name, datatype, shape, data[at : at + size])
        at += size + -size % _ALIGNMENT
    return tensors


def size_of(listed: Listed) -> int:
    total = sum([size + -size % _ALIGNMENT for _, _, _, size in listed])
    if not 0 <= total <= MESSAGE_BYTES:
        raise TooLargeError(f"{total:,} bytes of tensors are more than one pass can carry between pods")
    return total
