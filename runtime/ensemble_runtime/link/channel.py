"""One end of a link: sends many messages a frame, keeps large ones out of the way, and notices silence."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator

from aiohttp import ClientWebSocketResponse, WSMsgType, web

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.link import frames

BEAT_SECONDS = 0.5
SILENT_BEATS = 10
PIECE_BYTES = 2**20
FRAME_BYTES = 16 * PIECE_BYTES  # no frame of ours comes near it
MESSAGE_BYTES = 2**31


class Channel:
    def __init__(self, socket: ClientWebSocketResponse | web.WebSocketResponse) -> None:
        self._socket = socket
        self._small: deque[tuple[frames.Message, int]] = deque()
        self._large: deque[Iterator[frames.Piece]] = deque()
        self._work = asyncio.Event()
        self._silence = 0

    def send(self, message: frames.Message, size: int = 0) -> None:
        """`size` is that of its tensors."""
        if size > PIECE_BYTES:
            self._large.append(_pieces(message))
        else:
            self._small.append((message, size))
        self._work.set()

    async def run(self, receive: Callable[[frames.Message], None]) -> str:
        """Carry messages both ways until the link ends, and say why it did."""
        tasks = [asyncio.create_task(work) for work in (self._read(receive), self._write(), self._beat())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        except (ConnectionError, InvalidError) as error:
            return str(error)
        finally:
            for task in tasks:
                if not task.cancel():
                    task.exception()  # marks it as seen

    async def _read(self, receive: Callable[[frames.Message], None]) -> str:
        pieces: list[memoryview] = []
        while (frame := await self._socket.receive()).type is WSMsgType.BINARY:
            self._silence = 0
            for message in frames.decode(frame.data):
                if not isinstance(message, frames.Piece):
                    receive(message)
                    continue
                pieces.append(message.data)
                if len(pieces) > MESSAGE_BYTES // PIECE_BYTES + 1:
                    raise InvalidError("a message is too large for the link")
                if message.last:
                    for whole in frames.decode(b"".join(pieces)):
                        receive(whole)
                    pieces.clear()
            del frame  # or an idle link would hold its last tensors
        return "the connection closed"

    async def _write(self) -> str:
        small, large = self._small, self._large
        while True:
            await self._work.wait()
            messages, total = [], 0
            while small and total < PIECE_BYTES:
                message, size = small.popleft()
                messages.append(message)
                total += size + 256
            if large:
                messages.append(piece := next(large[0]))
                if piece.last:
                    large.popleft()
            if not small and not large:
                self._work.clear()
            await self._socket.send_bytes(frames.encode(messages))
            if small or large:
                await asyncio.sleep(0)  # lets small messages in between the pieces

    async def _beat(self) -> str:
        # Beats are counted, not timed: if this process stalls, that is no fault of the other.
        while self._silence < SILENT_BEATS:
            await asyncio.sleep(BEAT_SECONDS)
            self._silence += 1
            self.send(frames.Beat())
        return f"it was silent for {BEAT_SECONDS * SILENT_BEATS:g}s"


def _pieces(message: frames.Message) -> Iterator[frames.Piece]:
    data = memoryview(frames.encode([message]))
    for start in range(0, len(data), PIECE_BYTES):
        yield frames.Piece(data[start : start + PIECE_BYTES], start + PIECE_BYTES >= len(data))
