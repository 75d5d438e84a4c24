"""Turns the bytes of a link into messages. Tensors are read straight into the memory that they stay in.

It does no I/O: the socket fills `buffer()`, and says how far with `filled()`.
"""

import numpy as np

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.link import frames

_SCRATCH_BYTES = 2**16
_HEAD_BYTES = 2**26  # a signature with all its labels
_NOTHING = memoryview(b"")

Received = tuple[frames.Message, memoryview]


class Reader:
    def __init__(self) -> None:
        self._scratch, self._used = memoryview(bytearray(_SCRATCH_BYTES)), 0
        self._wanted = _NOTHING  # the part of this frame's data that is still to come
        self._ending: Received | None = None  # the message that this frame completes
        self._arriving: dict[int, tuple[Received, int]] = {}  # by call, with the bytes that have a place

    def buffer(self) -> memoryview:
        return self._wanted or self._scratch[self._used :]

    def filled(self, count: int) -> list[Received]:
        if self._wanted:
            self._wanted = self._wanted[count:]
            return self._ended()
        received: list[Received] = []
        left, needed = self._scratch[: self._used + count], 0
        while len(left) >= frames.PREFIX.size and not self._wanted:
            head, size = frames.PREFIX.unpack_from(left)
            if head > _HEAD_BYTES:
                raise InvalidError("not a link frame: its head is too long")
            if len(left) < (start := frames.PREFIX.size + head):
                needed = start
                break
            place = self._place(frames.decode(left[frames.PREFIX.size : start]), size)
            if here := left[start : start + size]:
                place[: len(here)] = here
            self._wanted, left = place[len(here) :], left[start + len(here) :]
            received += self._ended()
        if needed > len(self._scratch):
            self._scratch = memoryview(bytearray(needed))
        self._scratch[: len(left)], self._used = left, len(left)
        return received

    def _ended(self) -> list[Received]:
        if self._wanted:
            return []
        ending, self._ending, self._wanted = self._ending, None, _NOTHING
        return [ending] if ending else []

    def _place(self, message: frames.Message, size: int) -> memoryview:
        """Where this frame's data goes."""
        if isinstance(message, frames.Piece):
            arriving = self._arriving.pop(message.id, None)
            if not size:
                return _NOTHING
            if arriving is None:
                raise InvalidError("not a link frame: it continues no message")
            received, at = arriving
        elif isinstance(message, frames.Infer | frames.Result):
            received, at = (message, np.empty(frames.size_of(message.tensors), np.uint8).data), 0
        else:
            received, at = (message, _NOTHING), 0
        if at + size > len(received[1]):
            raise InvalidError("not a link frame: it has more data than its message")
        if at + size == len(received[1]):
            self._ending = received
        elif isinstance(message, frames.Infer | frames.Result | frames.Piece):
            self._arriving[message.id] = received, at + size
        return received[1][at : at + size]
