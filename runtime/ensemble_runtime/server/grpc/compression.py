"""Decompresses a gRPC message piece by piece. grpcio would fill memory with it before we could charge."""

import io
import zlib
from collections.abc import Callable

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError, TooLargeError
from ensemble_runtime.requests.admission import off_loop

_FIRST_PIECE_BYTES = 2**16  # worth no trip to a thread


class MessageTooLargeError(TooLargeError):
    """gRPC has a status of its own for this."""


def is_compressed(data: bytes) -> bool:
    """grpcio hides the message's flag, but no request of ours can begin as gzip or zlib data does.

    To protobuf, gzip's first byte is a wire type that does not exist. zlib's is a varint in an odd-numbered
    field, and all of ours with such numbers are strings or messages.
    """
    return len(data) > 1 and (data[0] == 0x1F or data[0] & 0x0F == zlib.DEFLATED)


async def decompress(data: bytes, charge: Callable[[int], None], limit: int = limits.BODY_BYTES) -> bytes:
    """`charge` is told the size of each piece, and may refuse it."""
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # takes a gzip header or a zlib one
    source = io.BytesIO(data)

    def inflate(size: int) -> bytes:
        packed = inflater.unconsumed_tail or source.read(size)
        piece = inflater.decompress(packed, size)
        if not (packed or piece):
            raise zlib.error
        return piece

    with io.BytesIO() as message:
        try:
            while not inflater.eof:
                is_first = not source.tell()
                piece = inflate(_FIRST_PIECE_BYTES) if is_first else await off_loop(inflate, limits.MIB)
                if message.tell() + len(piece) > limit:
                    raise MessageTooLargeError(f"the message is over {limit:,} bytes once decompressed")
                charge(len(piece))
                message.write(piece)
            if inflater.unused_data or source.read(1):
                raise zlib.error
        except zlib.error:
            raise InvalidError("the message is neither protobuf nor valid gzip or deflate data") from None
        return message.getvalue()
