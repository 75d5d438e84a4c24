"""One end of a link: sends many messages a frame, keeps large ones out of the way, and notices silence."""

import asyncio
from collections import deque
from collections.abc import Callable

from aiohttp import ClientWebSocketResponse, WSMsgType, web

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.link import frames

BEAT_SECONDS = 0.5
SILENT_BEATS = 10
PIECE_BYTES = 2**20
FRAME_BYTES = 16 * PIECE_BYTES  # no frame of ours comes near it


class Channel:
    def __init__(
        self,
        socket: ClientWebSocketResponse | web.WebSocketResponse,
        beat: Callable[[], frames.Beat] = frames.Beat,
    ) -> None:
        self._socket, self._next_beat = socket, beat
        self._small: deque[tuple[frames.Message, int]] = deque()
        self._large: dict[int, memoryview] = {}  # what is left to send, by call
        self._pieces: dict[int, list[memoryview]] = {}  # what has come so far, by call
        self._work = asyncio.Event()
        self.silence = 0  # in beats

    def send(self, message: frames.Message, size: int = 0) -> None:
        """`size` is that of its tensors."""
        if size > PIECE_BYTES and isinstance(message, frames.Infer | frames.Result):
            self._large[message.id] = memoryview(frames.encode([message]))
        else:
            self._small.append((message, size))
        self._work.set()

    def withdraw(self, id: int) -> None:
        """Stop sending a large message. Its call's Cancel would overtake it, and the work be done anyway."""
        if self._large.pop(id, None) is not None:
            self.send(frames.Piece(id, memoryview(b""), last=True))

    async def run(self, receive: Callable[[frames.Message], None]) -> str:
        """Carry messages both ways until the link ends, and say why it did."""
        tasks = [asyncio.create_task(work) for work in (self._read(receive), self._write(), self._beat())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        except ConnectionError:
            return "the connection closed"
        except InvalidError as error:
            return str(error)
        finally:
            for task in tasks:
                if not task.cancel():
                    task.exception()  # marks it as seen

    async def _read(self, receive: Callable[[frames.Message], None]) -> str:
        while (frame := await self._socket.receive()).type is WSMsgType.BINARY:
            self.silence = 0
            self._unwrap(frame.data, receive)
            del frame  # or an idle link would hold its last tensors
        return "the connection closed"

    def _unwrap(self, frame: bytes, receive: Callable[[frames.Message], None]) -> None:
        for message in frames.decode(frame):
            if not isinstance(message, frames.Piece):
                receive(message)
            elif not message.data:
                self._pieces.pop(message.id, None)
            elif message.last:
                for whole in frames.decode(b"".join([*self._pieces.pop(message.id, ()), message.data])):
                    receive(whole)
            else:
                self._pieces.setdefault(message.id, []).append(message.data)
                # Twice, because a shorter message may come between the pieces of the longest.
                if sum(map(len, self._pieces.values())) > 2 * frames.MESSAGE_BYTES // PIECE_BYTES:
                    raise InvalidError("a message is too large for the link")

    async def _write(self) -> str:
        while True:
            await self._work.wait()
            await self._socket.send_bytes(self._next_frame())
            if self._small or self._large:
                await asyncio.sleep(0)  # lets small messages in between the pieces
            else:
                self._work.clear()

    def _next_frame(self) -> bytes:
        small, large = self._small, self._large
        messages, total = [], 0
        while small and total < PIECE_BYTES:
            message, size = small.popleft()
            messages.append(message)
            total += size + 256
        if large:
            # The one with least left goes first, so that a photo does not wait for a film.
            id = min(large, key=lambda id: len(large[id]))
            data = large.pop(id)
            if rest := data[PIECE_BYTES:]:
                large[id] = rest
            messages.append(frames.Piece(id, data[:PIECE_BYTES], last=not rest))
        return frames.encode(messages)

    async def _beat(self) -> str:
        # Beats are counted, not timed: if this process stalls, that is no fault of the other.
        while self.silence < SILENT_BEATS:
            await asyncio.sleep(BEAT_SECONDS)
            self.silence += 1
            self.send(self._next_beat())
        return f"it was silent for {BEAT_SECONDS * SILENT_BEATS:g}s"
