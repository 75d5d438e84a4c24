"""What the two ends of a link say to each other. A frame is a MessagePack list of these messages."""

from typing import TypeAlias

import msgspec

from ensemble_runtime.errors import InvalidError, TooLargeError
from ensemble_runtime.signature import Signature
from ensemble_runtime.tensors import DATATYPES, Tensors, check_header, from_bytes, to_bytes

PATH = "/link"
PROTOCOL = 1
MESSAGE_BYTES = 2**31

Packed: TypeAlias = list[tuple[str, str, tuple[int, ...], memoryview]]  # name, datatype, shape, bytes


class _Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    """New fields go last, with a default: a router and its models may run different releases."""


class Offer(msgspec.Struct, frozen=True):
    digest: str
    signature: Signature
    max_rows: int
    passes: int


class Hello(_Message):
    """A replica's first message."""

    protocol: int
    service: str
    revision: str
    offers: dict[str, Offer]


class Infer(_Message):
    id: int
    model: str
    inputs: Packed
    seconds_left: float  # not a time, because the two clocks differ
    priority: int
    suspect: bool
    trace: dict[str, str] | None


class Cancel(_Message):
    id: int


class Result(_Message):
    id: int
    outputs: Packed
    seconds: float


class Failure(_Message):
    id: int
    status: int
    message: str


class Drain(_Message):
    """The replica is about to stop: send it work only if there is no other."""


class Beat(_Message):
    """Sent by both ends, so that silence means death."""

    stuck: tuple[str, ...] = ()  # models whose every instance is in the pass that it was in a beat ago


class Piece(_Message):
    """Part of a call's message that was too large to send in one go. An empty one withdraws the message."""

    id: int
    data: memoryview
    last: bool


Message: TypeAlias = Hello | Infer | Cancel | Result | Failure | Drain | Beat | Piece

encode = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(list[Message])


def decode(frame: bytes) -> list[Message]:
    try:
        return _decoder.decode(frame)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidError(f"not a link frame: {error}") from None


def pack(tensors: Tensors) -> Packed:
    return [(name, DATATYPES[a.dtype], a.shape, memoryview(to_bytes(a))) for name, a in tensors.items()]


def unpack(packed: Packed) -> Tensors:
    tensors = {}
    for name, datatype, shape, data in packed:
        check_header(name, datatype, shape)
        tensors[name] = from_bytes(name, datatype, shape, data)
    return tensors


def size_of(packed: Packed) -> int:
    size = sum([len(tensor[3]) for tensor in packed])
    if size > MESSAGE_BYTES:
        raise TooLargeError(f"{size:,} bytes of tensors are more than one pass can carry between pods")
    return size
