"""A run of responses in one HTTP body: server-sent events in JSON, or frames with binary tensors.

A frame is the length of its JSON and its whole length, as two little-endian 64-bit numbers, and then a
body of the binary extension. Either way, a failure after the first response is `{"error", "status"}`.
"""

import struct
from collections.abc import Iterator

import orjson

from ensemble_runtime.errors import BY_STATUS, ModelError, ServingError
from ensemble_runtime.protocol import rest
from ensemble_runtime.protocol.messages import Request, Response

FRAMES = "application/vnd.ensemble-serving.frames"
EVENTS = "text/event-stream; charset=utf-8"
# What each form amounts to asking of `rest.encode_response`.
ASKS = {FRAMES: Request({}, {"binary_data_output": True}), EVENTS: None}

_LENGTHS = struct.Struct("<QQ")


def failure(error: ServingError) -> rest.Body:
    return rest.Body(orjson.dumps({"error": str(error), "status": error.status}), None)


def framed(body: rest.Body, form: str) -> bytes:
    if form == EVENTS:
        return b"data: %b\n\n" % body.data
    return _LENGTHS.pack(body.header_length or len(body.data), len(body.data)) + body.data


class Frames:
    """Responses from a body of frames, in whatever pieces it arrives."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, chunk: bytes) -> Iterator[Response]:
        self._pending += chunk
        while len(self._pending) >= _LENGTHS.size:
            json_length, length = _LENGTHS.unpack_from(self._pending)
            if len(self._pending) < (end := _LENGTHS.size + length):
                return
            body = bytes(self._pending[_LENGTHS.size : end])
            del self._pending[:end]
            if body.startswith(b'{"error":'):
                told = orjson.loads(body)
                raise BY_STATUS.get(told["status"], ModelError)(told["error"])
            yield rest.decode_response(body, str(json_length))
