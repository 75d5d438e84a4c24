"""Inference over gRPC: read a message within the limits, hand it to the endpoint, write the answer."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any, TypeAlias

import grpc

from ensemble_runtime import limits
from ensemble_runtime.errors import (
    DeadlineError,
    InvalidError,
    ServingError,
    UnavailableError,
    as_serving_error,
)
from ensemble_runtime.protocol import protobuf
from ensemble_runtime.protocol.messages import Request, Response
from ensemble_runtime.server.endpoint import Endpoint
from ensemble_runtime.server.pod import Pod

Context: TypeAlias = "grpc.aio.ServicerContext[Any, bytes]"
Headers: TypeAlias = dict[str, Any]

_STREAM_REQUESTS = 256  # in flight on one stream; the next is not read until one has been answered
_ERROR_BYTES = 2000  # it travels in a header, and clients drop a call whose headers pass 8 KiB


async def read(context: Context, seconds: float) -> bytes:
    try:
        async with asyncio.timeout(seconds):
            data = await context.read()
    except TimeoutError:
        raise InvalidError(f"the message did not arrive within {seconds:g}s") from None
    if not isinstance(data, bytes):
        raise InvalidError("the call has no message")
    return data


def text_of(error: ServingError) -> str:
    return str(error).encode(errors="replace")[:_ERROR_BYTES].decode(errors="ignore")


class Inference:
    def __init__(self, pod: Pod) -> None:
        self._pod, self._activity = pod, pod.activity
        self._patience = max(pod.timeout + 1, limits.BODY_STALL_SECONDS)  # with a caller, for one message
        self._readers: set[asyncio.Task[None]] = set()

    async def unary(self, context: Context, headers: Headers) -> bytes:
        activity, charged = self._activity, 0
        activity.begin()
        try:
            activity.check_room(limits.REQUEST_OVERHEAD_BYTES)
            data = await read(context, self._patience)
            activity.charge(size := len(data) + limits.REQUEST_OVERHEAD_BYTES)
            charged = size
            endpoint, request = self._decode(protobuf.open_request(data))
            return protobuf.encode_response(await endpoint.infer(request, headers, context.time_remaining()))
        finally:
            activity.release(charged)
            activity.end()

    async def stream(self, context: Context, headers: Headers) -> None:
        """Requests run together, and are answered in the order in which they came, as Triton's are."""
        room, tasks = asyncio.Semaphore(_STREAM_REQUESTS), set[asyncio.Task[None]]()
        stalled = asyncio.get_running_loop().create_future()

        def ended(task: asyncio.Task[None]) -> None:
            tasks.discard(task)
            room.release()
            if not task.cancelled() and task.exception() and not stalled.done():
                stalled.set_result(None)

        async def accept() -> None:
            earlier = None
            while await room.acquire() and isinstance(data := await context.read(), bytes):
                tasks.add(earlier := asyncio.create_task(self._answer(context, headers, data, earlier)))
                earlier.add_done_callback(ended)
                del data

        self._readers.add(reader := asyncio.create_task(accept()))
        try:
            while waiting := [task for task in (reader, *tasks) if not task.done()]:
                await asyncio.wait([waiting[0], stalled], return_when=asyncio.FIRST_COMPLETED)
                if stalled.done():
                    raise DeadlineError("the stream's answers were not read in time")
            if reader.cancelled():
                raise UnavailableError(
                    "this replica is stopping; open a new stream for what it has not answered"
                )
        finally:
            self._readers.discard(reader)
            for task in (reader, *tasks):
                task.cancel()

    def end_streams(self) -> None:
        """Each answers what it has read, and then tells its caller to go elsewhere."""
        for reader in self._readers:
            reader.cancel()

    async def _answer(
        self, context: Context, headers: Headers, data: bytes, earlier: asyncio.Task[None] | None
    ) -> None:
        async def write(reply: bytes) -> None:
            if earlier and not earlier.done():
                await asyncio.wait([earlier])
            async with asyncio.timeout(self._patience):
                await context.write(reply)

        activity, charged, request_id = self._activity, 0, ""
        activity.begin()
        try:
            envelope = protobuf.open_request(data)
            request_id = envelope.head.id
            activity.charge(size := len(data) + limits.REQUEST_OVERHEAD_BYTES)
            charged = size
            async with contextlib.aclosing(
                _responses(*self._decode(envelope), headers, context)
            ) as responses:
                async for response, last in responses:
                    await write(protobuf.encode_streamed(response, last))
        except (TimeoutError, grpc.aio.BaseError):
            raise  # the caller has stopped reading, or has gone
        except Exception as error:
            await write(protobuf.encode_streamed_error(text_of(as_serving_error(error)), request_id))
        finally:
            activity.release(charged)
            activity.end()

    def _decode(self, envelope: protobuf.Envelope) -> tuple[Endpoint, Request]:
        endpoint = self._pod.endpoint(envelope.head.model_name, envelope.head.model_version)
        try:
            return endpoint, protobuf.decode_request(envelope)
        except ServingError as error:
            endpoint.refused(error)
            raise


async def _responses(
    endpoint: Endpoint, request: Request, headers: Headers, context: Context
) -> AsyncGenerator[tuple[Response, bool]]:
    """Triton's clients count on one message for a request that fits in a batch."""
    if endpoint.fits_one_pass(request):
        response = await endpoint.infer(request, headers, context.time_remaining())
        response.parameters = {**response.parameters, "row_offset": 0}
        yield response, True
        return
    async with contextlib.aclosing(endpoint.stream(request, headers, context.time_remaining())) as slices:
        async for item in slices:
            yield item
