"""One end of a link: it writes and reads frames without copying their tensors, and exchanges heartbeats.

A large message is sent in pieces, so that small messages need not wait for it.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.link import frames

BEAT_SECONDS = 0.5
SILENT_BEATS = 10
PIECE_BYTES = 2**20

_SCRATCH_BYTES = 2**16
_HEAD_BYTES = 2**26  # enough for a signature with all its labels
_NOTHING = memoryview(b"")

Received = tuple[frames.Message, memoryview]
Receive = Callable[[frames.Message, memoryview], None]


@dataclass(slots=True)
class _Large:
    """What is still to be sent of a large message."""

    head: frames.Message
    data: list[memoryview]  # in reverse order, so that the next part can be popped
    size: int


class Channel(asyncio.BufferedProtocol):
    def __init__(self, receive: Receive, beat: Callable[[], frames.Beat] = frames.Beat) -> None:
        self.receive = receive  # its owner may replace it after the handshake
        self._next_beat = beat
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[str] = self._loop.create_future()
        self._large: dict[int, _Large] = {}  # by call id
        self._paused = False
        self._piece_is_scheduled = False
        self.silence = 0  # how many beats this end has sent since it last heard from the other

    @property
    def is_silent(self) -> bool:
        return self.silence >= SILENT_BEATS

    async def run(self, is_awaited: Callable[[], bool] = lambda: False) -> str:
        """Send beats until the link ends, and return why. Silence ends it, unless a call `is_awaited`."""
        try:
            # Silence is counted in beats and not in seconds, so that a stall of this process is not
            # blamed on the other end.
            while not self.is_silent or is_awaited():
                self.send(self._next_beat())
                await asyncio.wait([self._ended], timeout=BEAT_SECONDS)
                if self._ended.done():
                    return self._ended.result()
                self.silence += 1
            return f"it was silent for {self.silence * BEAT_SECONDS:g}s"
        finally:
            self._end("it was closed here")

    def send(self, message: frames.Message, data: Sequence[memoryview] = ()) -> None:
        size = sum(map(len, data))
        if size > PIECE_BYTES and isinstance(message, frames.Infer | frames.Result):
            self._large[message.id] = _Large(head=message, data=[*reversed(data)], size=size)
            self._schedule_piece()
        elif not self.transport.is_closing():
            self.transport.writelines([frames.opening(message, size), *data])

    @property
    def sending(self) -> bool:
        return bool(self._large or self.transport.get_write_buffer_size())

    def withdraw(self, id: int) -> None:
        """Stop sending a large message. Otherwise its Cancel would arrive first, and have no effect."""
        if self._large.pop(id, None):
            self.send(frames.Piece(id))

    def _schedule_piece(self) -> None:
        if self._large and not (self._paused or self._piece_is_scheduled):
            self._piece_is_scheduled = True
            self._loop.call_soon(self._send_piece)

    def _send_piece(self) -> None:
        """Send one piece in each turn of the event loop, so that small messages can go in between."""
        self._piece_is_scheduled = False
        if not self._large:
            return
        # The message with the fewest bytes left goes first, so that it never waits for a much larger one.
        id = min(self._large, key=lambda id: self._large[id].size)
        large = self._large[id]
        piece = []
        room = PIECE_BYTES
        while large.data and room:
            data = large.data.pop()
            if len(data) > room:
                large.data.append(data[room:])
                data = data[:room]
            piece.append(data)
            room -= len(data)
            large.size -= len(data)
        self.send(large.head, piece)
        large.head = frames.Piece(id)
        if not large.size:
            del self._large[id]
        self._schedule_piece()

    def _end(self, reason: str) -> None:
        self._large.clear()
        if not self._ended.done():
            self._ended.set_result(reason)
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._reader = Reader()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end("the connection closed")
        # Free the buffers now. A channel and its owner form a reference cycle, and the garbage collector
        # may not run for hours.
        del self._reader

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._reader.buffer()

    def buffer_updated(self, nbytes: int) -> None:
        self.silence = 0
        try:
            for message, data in self._reader.filled(nbytes):
                self.receive(message, data)
        except InvalidError as error:
            self._end(str(error))

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._schedule_piece()


class Reader:
    """Turns the bytes of a link into messages. Tensors are read straight into the memory that they stay in.

    It does no I/O: the socket fills `buffer()`, and reports how many bytes it wrote with `filled()`.
    """

    def __init__(self) -> None:
        self._scratch = memoryview(bytearray(_SCRATCH_BYTES))
        self._used = 0
        self._wanted = _NOTHING  # the part of this frame's data that is still to come
        self._completes: Received | None = None  # the message that this frame completes
        # Large messages by call id, each with the number of its bytes that frames have brought so far.
        self._arriving: dict[int, tuple[Received, int]] = {}

    def buffer(self) -> memoryview:
        return self._wanted or self._scratch[self._used :]

    def filled(self, count: int) -> list[Received]:
        if self._wanted:
            self._wanted = self._wanted[count:]
            return self._completed()
        received: list[Received] = []
        left = self._scratch[: self._used + count]
        needed = 0
        while len(left) >= frames.PREFIX.size and not self._wanted:
            head, size = frames.PREFIX.unpack_from(left)
            if head > _HEAD_BYTES:
                raise InvalidError("not a link frame: its head is too long")
            start = frames.PREFIX.size + head
            if len(left) < start:
                needed = start
                break
            place = self._place(frames.decode(left[frames.PREFIX.size : start]), size)
            here = left[start : start + size]
            if here:
                place[: len(here)] = here
            self._wanted = place[len(here) :]
            left = left[start + len(here) :]
            received += self._completed()
        if needed > len(self._scratch):
            self._scratch = memoryview(bytearray(needed))
        self._scratch[: len(left)] = left
        self._used = len(left)
        return received

    def _completed(self) -> list[Received]:
        if self._wanted:
            return []
        completed = self._completes
        self._completes = None
        self._wanted = _NOTHING  # an empty view would still keep the message's memory alive
        return [completed] if completed else []

    def _place(self, message: frames.Message, size: int) -> memoryview:
        """Return the memory that this frame's data is read into."""
        at = 0
        if isinstance(message, frames.Piece):
            arriving = self._arriving.pop(message.id, None)
            if not size:
                return _NOTHING
            if arriving is None:
                raise InvalidError("not a link frame: it continues no message")
            received, at = arriving
        elif isinstance(message, frames.Infer | frames.Result):
            received = (message, np.empty(frames.size_of(message.tensors), np.uint8).data)
        else:
            received = (message, _NOTHING)
        if at + size > len(received[1]):
            raise InvalidError("not a link frame: it has more data than its message")
        if at + size == len(received[1]):
            self._completes = received
        elif isinstance(message, frames.Infer | frames.Result | frames.Piece):
            self._arriving[message.id] = (received, at + size)
        return received[1][at : at + size]
