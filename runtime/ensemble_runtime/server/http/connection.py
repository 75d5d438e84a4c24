"""An HTTP connection: whether the fast path or aiohttp reads it, and when it ends.

Bytes go to the fast path until it meets a request that it does not take, and calls `hand_over`. Then they go
to aiohttp, until that has answered every request that has come. This needs undocumented parts of aiohttp's
`RequestHandler` and `Server`, which no other file uses. pyproject.toml allows only the tested minor release.

aiohttp bounds neither the time that a request takes to arrive, nor the time that a response waits to be
read, nor the number of connections. A timer for each request would show in the throughput, so one sweep
looks at every connection each second. Limits count sweeps, so a stall of the server costs a caller nothing.
"""

import asyncio
import resource
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from aiohttp.helpers import rfc822_formatted_time
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError
from ensemble_runtime.requests.admission import Admission
from ensemble_runtime.server.http.fast_path import Connection, FastPath
from ensemble_runtime.server.http.framing import RequestCounter
from ensemble_runtime.server.http.half_close import HalfClosedTransport
from ensemble_runtime.server.http.slow_transfers import TransferTimer

_HALF_CLOSED_POLL_SECONDS = 0.05


class _Connection(web.RequestHandler):
    def __init__(self, server: "Server", admission: Admission) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=2**30,  # never: aiohttp would take a connection on the fast path for idle
            auto_decompress=False,  # it would inflate even a body that has been refused, and never yield
        )
        self.idle_sweeps = 0  # since the latest request came or was answered
        self._server = server
        self._admission = admission
        self._fast_path: FastPath | None = server.fast_path(self)  # None once the connection is lost
        self._handed_over: RequestCounter | None = None  # set while aiohttp has the connection
        self._body: StreamReader = EMPTY_PAYLOAD  # of aiohttp's latest request
        self._writer: Any = None  # of the response, while aiohttp handles a request
        self._in_head = False  # whether aiohttp has only part of a request's head
        self._pipelined = b""  # what came while the fast path was answering
        self._held_bytes = 0  # charged for a response that the caller is slow to read
        self._unsent_bytes = 0  # of that response, at the last sweep
        self._transfer = TransferTimer()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._transport: Any = transport  # aiohttp clears `self.transport` while it is still closing
        self._server.admit(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._server.open.pop(self, None)
        self._release_response()
        if self._fast_path:
            self._fast_path.abandon()
        self._fast_path = self._writer = None
        self._hand_back()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        fast_path = self._fast_path
        if self._handed_over and data and self._handed_over.is_idle and self._body.is_eof():
            self._hand_back()
        if fast_path is None or not data:  # aiohttp passes no data when it resumes with what it has buffered
            super().data_received(data)
        elif self._handed_over:
            self._transfer.moved_bytes += len(data)
            self.hand_over(data)
        elif fast_path.ticket:  # it is answering the request before this one
            self._pipelined += data
            self._transport.pause_reading()
        elif self._held_bytes:  # aiohttp knows how to wait for a caller who does not read
            fast_path.raw += data
            fast_path.leave()
        else:
            self.idle_sweeps = self.idle_sweeps if fast_path.raw else 0
            fast_path.feed(data)

    def hand_over(self, data: bytes) -> None:
        if self._handed_over is None:
            self._handed_over = RequestCounter()
        if self._writer is None and self._body.is_eof():
            self._in_head = True
        for piece in self._handed_over.feed(data):
            super().data_received(piece)

    def _hand_back(self) -> None:
        if self._handed_over:
            self._handed_over.stop()  # it and its parser refer to each other
        self._handed_over = None
        self._in_head = False

    def answered(self, head: str, body: bytes) -> None:
        self.idle_sweeps = 0
        if not self._transport.is_closing():
            start = f"{head}Date: {rfc822_formatted_time()}\r\n\r\n".encode()
            self._transport.writelines((start, body))
            if data := self._pipelined:
                self._pipelined = b""
                self._transport.resume_reading()
                self.hand_over(data)
            elif isinstance(self._transport, HalfClosedTransport):
                self._transport.close()

    def begin_request(self, body: StreamReader, writer: Any) -> None:
        self._body = body
        self._writer = writer
        self._in_head = False
        self._transfer.restart()
        self.idle_sweeps = 0

    def log_access(self, request: web.BaseRequest, response: web.StreamResponse, time: float | None) -> None:
        """aiohttp calls this once it has written a response."""
        self._writer = None
        self.idle_sweeps = 0
        if self._handed_over:
            self._handed_over.count_answer(keeps_alive=bool(response.keep_alive))
        if isinstance(self._transport, HalfClosedTransport) and not self._owes_answer:
            self._transport.close()

    def eof_received(self) -> bool:  # type: ignore[override]
        """The caller will send no more. Stay open if it may still be waiting for an answer."""
        if not self._owes_answer:
            return False
        if not isinstance(self._transport, HalfClosedTransport):
            self._transport = self.transport = HalfClosedTransport(self._transport)  # type: ignore[assignment]
            self._watch_half_closed()
        return True

    @property
    def _is_answering(self) -> bool:
        """Whether the fast path or aiohttp has a whole request in hand."""
        is_fast = self._fast_path is not None and self._fast_path.ticket is not None
        return is_fast or (self._writer is not None and self._body.is_eof())

    @property
    def _owes_answer(self) -> bool:
        return self._is_answering or any(body.is_eof() for _, body in self._messages)  # aiohttp's queue

    @property
    def is_computing(self) -> bool:
        """Whether the caller is waiting for the server, rather than sending, reading or idle."""
        return self._is_answering and not self._held_bytes

    def _watch_half_closed(self) -> None:
        if self._transport.is_closing() or not self._owes_answer:
            self._transport.close()
            return
        if not (self._writer and self._writer.output_size):
            self._transport.send_first_byte()
        if self._transport.is_closing() or self._transport.was_reset():
            self.drop()
        else:
            self._loop.call_later(_HALF_CLOSED_POLL_SECONDS, self._watch_half_closed)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._held_bytes = self._unsent_bytes = self._transport.get_write_buffer_size()
        self._admission.hold(self._held_bytes)

    def resume_writing(self) -> None:
        self._release_response()
        super().resume_writing()

    def _release_response(self) -> None:
        if self._held_bytes:
            self._admission.release(self._held_bytes)
            self._transfer.moved_bytes += self._unsent_bytes
            self._held_bytes = self._unsent_bytes = 0

    def sweep(self, crowded: bool) -> None:
        self.idle_sweeps += 1
        if self._fast_path and self._fast_path.raw and self.idle_sweeps > 1:
            self._fast_path.leave()  # the fast path does not time a request that is slow to arrive
        if self._held_bytes:
            unsent = self._transport.get_write_buffer_size()
            self._transfer.moved_bytes += max(self._unsent_bytes - unsent, 0)
            self._unsent_bytes = unsent
        if self._held_bytes or ((self._writer or self._in_head) and not self._is_answering):
            self._end_if_too_slow(crowded)
        else:
            self._transfer.restart()
            if self.idle_sweeps > limits.IDLE_CONNECTION_SECONDS and not self._is_answering:
                self.drop()
        self._transfer.moved_bytes = 0

    def _end_if_too_slow(self, crowded: bool) -> None:
        is_large = self._held_bytes > 0 or self._body.total_bytes > limits.SMALL_BYTES
        if not self._transfer.tick(is_strict=crowded and is_large):
            return
        if self._writer and not self._held_bytes:  # an upload, whose caller can still be told
            self._body.set_exception(InvalidError(f"the body stalled after {self._body.total_bytes} bytes"))
        else:
            self.drop()

    def drop(self) -> None:
        self._server.open.pop(self, None)
        self._transport.abort()


class Server(web.Server):
    def __init__(
        self,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        admission: Admission,
        fast_path: Callable[[Connection], FastPath],
    ) -> None:
        super().__init__(handler, request_factory=self._request, handler_cancellation=True)
        self._admission = admission
        self.fast_path = fast_path
        self.open: dict[_Connection, None] = {}
        self._sweep()

    def __call__(self) -> web.RequestHandler:
        return _Connection(self, self._admission)

    def _request(self, message: Any, body: Any, connection: Any, writer: Any, task: Any) -> web.BaseRequest:
        connection.begin_request(body, writer)
        return web.BaseRequest(message, body, connection, writer, task, self._loop)

    def admit(self, connection: _Connection) -> None:
        """At the limit, drop the connections that have been idle longest: many, so that sorting is rare."""
        self.open[connection] = None
        # The rest of the descriptors are for links, gRPC and the models' files.
        most = min(limits.CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4)
        if len(self.open) > most:
            waiting = sorted((c for c in self.open if not c.is_computing), key=lambda c: -c.idle_sweeps)
            for stale in waiting[: 1 + most // 16]:
                stale.drop()

    def _sweep(self) -> None:
        self._loop.call_later(1, self._sweep)
        crowded = self._admission.crowded
        for connection in list(self.open):
            connection.sweep(crowded)
