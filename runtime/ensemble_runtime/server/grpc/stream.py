"""ModelStreamInfer. Requests run together and are answered in order, as Triton's are."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, TypeAlias

import grpc

from ensemble_runtime import limits
from ensemble_runtime.errors import DeadlineError, ServingError, UnavailableError, as_serving_error
from ensemble_runtime.protocol import protobuf
from ensemble_runtime.protocol.messages import Response
from ensemble_runtime.requests.admission import Ticket, off_loop
from ensemble_runtime.server.grpc.infer import decode, seconds_for_message
from ensemble_runtime.server.grpc.reader import Reader
from ensemble_runtime.server.grpc.status import Context, Headers, text_of
from ensemble_runtime.server.pod import Pod
from ensemble_runtime.tensors import is_long

_Answer: TypeAlias = asyncio.Task[None]  # serves one request

_MOST_REQUESTS = 256  # in flight on one stream; the next is not read until one has been answered


class Stream:
    def __init__(self, pod: Pod, reader: Reader, context: Context, headers: Headers) -> None:
        self._pod = pod
        self._reader = reader
        self._context = context
        self._headers = headers
        self._write_seconds = seconds_for_message(pod)
        self._answers: dict[_Answer, Ticket] = {}  # oldest first
        self._write_failed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def serve(self, closing: asyncio.Future[None]) -> None:
        """When the port is `closing`, answer what has been read, and tell the caller to go elsewhere."""
        self._pod.admission.check_key(self._headers)
        reading = asyncio.create_task(self._read_requests())
        try:
            await asyncio.wait([reading, closing, self._write_failed], return_when=asyncio.FIRST_COMPLETED)
            if self._context.done():  # a message was refused as it arrived, so nothing more can be written
                await reading
            reading.cancel()
            while self._answers and not self._write_failed.done():
                oldest = next(iter(self._answers))
                await asyncio.wait([oldest, self._write_failed], return_when=asyncio.FIRST_COMPLETED)
            if self._write_failed.done():
                raise DeadlineError("the stream's answers were not read in time")
            if reading.cancelling():
                raise UnavailableError(
                    "this replica is stopping; open a new stream for what it has not answered"
                )
            with contextlib.suppress(grpc.aio.BaseError):
                await reading
        finally:
            for task in (reading, *self._answers):
                task.cancel()

    async def _read_requests(self) -> None:
        admission = self._pod.admission
        while True:
            try:
                data = await self._reader.read(self._context)
            except ServingError:
                with admission.admit(self._headers):  # which counts the request
                    raise
            if data is None:
                return
            size = len(data)
            # This checks the key again, which may have been removed since the last message.
            ticket = admission.admit(self._headers, seconds=self._context.time_remaining())
            earlier = next(reversed(self._answers), None)
            answer = asyncio.create_task(self._answer(ticket, data, earlier))
            answer.add_done_callback(self._answered)
            self._answers[answer] = ticket
            del data
            while self._must_wait(size):
                await asyncio.wait([next(iter(self._answers))])

    def _must_wait(self, size: int) -> bool:
        """A refusal in the middle of a message ends the stream, so wait for room for another as large."""
        if self._answers and size > limits.LONG_BYTES:
            return self._pod.admission.room_for_large < 2 * size  # the last one is yet to be charged
        return len(self._answers) >= _MOST_REQUESTS

    async def _answer(self, ticket: Ticket, data: bytes, earlier: _Answer | None) -> None:
        try:
            await self._infer(ticket, data, earlier)
        except (TimeoutError, grpc.aio.BaseError):
            raise  # the caller has stopped reading, or has gone
        except Exception as error:
            failure = as_serving_error(error)
        else:
            ticket.close("ok")
            return
        del data  # it is no longer charged for, and its error may wait long for its turn
        ticket.close(failure.kind)
        await self._write(earlier, protobuf.encode_streamed_error, text_of(failure), ticket.id or "")

    async def _infer(self, ticket: Ticket, data: bytes, earlier: _Answer | None) -> None:
        endpoint, request = await decode(self._pod, ticket, data)
        seconds = self._context.time_remaining()
        if endpoint.fits_one_pass(request):  # Triton's clients count on one message for such a request
            response = await endpoint.infer_lingering(request, ticket.span, seconds)
            response.parameters = {**response.parameters, "row_offset": 0}
            await self._write_response(earlier, response, True)
            return
        async with contextlib.aclosing(endpoint.stream(request, ticket.span, seconds)) as slices:
            async for response, is_last in slices:
                await self._write_response(earlier, response, is_last)

    async def _write_response(self, earlier: _Answer | None, response: Response, last: bool) -> None:
        await self._write(earlier, protobuf.encode_streamed, response, last, long=is_long(response.outputs))

    async def _write(
        self,
        earlier: _Answer | None,
        encode: Callable[..., bytes],
        *parts: Any,
        long: bool = False,
    ) -> None:
        if earlier and not earlier.done():
            await earlier
        async with asyncio.timeout(self._write_seconds):
            # Encoded only now, so that no copy waits for its turn.
            await self._context.write(await off_loop(encode, *parts) if long else encode(*parts))

    def _answered(self, answer: _Answer) -> None:
        self._answers.pop(answer).close("cancelled")  # unless it has been closed already
        if not answer.cancelled() and answer.exception() and not self._write_failed.done():
            self._write_failed.set_result(None)
