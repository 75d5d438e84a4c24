"""Inference over gRPC: read a message within the limits, hand it to the endpoint, write the answer."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any, TypeAlias

import grpc

from ensemble_runtime import limits
from ensemble_runtime.errors import (
    DeadlineError,
    InvalidError,
    ServingError,
    UnauthorizedError,
    UnavailableError,
    as_serving_error,
)
from ensemble_runtime.protocol import protobuf
from ensemble_runtime.protocol.messages import Request, Response
from ensemble_runtime.requests.admission import Ticket, off_loop
from ensemble_runtime.requests.endpoint import Endpoint
from ensemble_runtime.server.pod import Pod
from ensemble_runtime.tensors import is_long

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
        self._pod = pod
        self._patience = max(pod.timeout + 1, limits.BODY_STALL_SECONDS)  # with a caller, for one message
        self._readers: set[asyncio.Task[None]] = set()

    async def unary(self, context: Context, headers: Headers) -> bytes:
        with self._pod.admission.admit(headers, seconds=context.time_remaining()) as ticket:
            endpoint, request = await self._decode(ticket, await read(context, self._patience))
            response = await endpoint.infer_lingering(request, ticket.span, context.time_remaining())
            if is_long(response.outputs):
                return await off_loop(protobuf.encode_response, response)
            return protobuf.encode_response(response)

    async def stream(self, context: Context, headers: Headers) -> None:
        """Requests run together, and are answered in the order in which they came, as Triton's are."""
        self._pod.admission.check_key(headers)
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
                self._pod.admission.check_key(headers)  # it may have been removed by now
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
            if isinstance(refusal := reader.exception(), UnauthorizedError):
                raise refusal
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
        async def write(encode: Callable[..., bytes], *parts: Any, long: bool = False) -> None:
            if earlier and not earlier.done():
                await earlier
            async with asyncio.timeout(self._patience):
                # Encoded only now, so that no copy waits for its turn.
                await context.write(await off_loop(encode, *parts) if long else encode(*parts))

        with self._pod.admission.admit(headers, seconds=context.time_remaining()) as ticket:
            try:
                responses = _responses(*await self._decode(ticket, data), ticket, context)
                async with contextlib.aclosing(responses):
                    async for response, last in responses:
                        await write(protobuf.encode_streamed, response, last, long=is_long(response.outputs))
            except (TimeoutError, grpc.aio.BaseError):
                ticket.close("cancelled")  # the caller has stopped reading, or has gone
                raise
            except Exception as error:
                told = as_serving_error(error)
                ticket.close(told.kind)
                await write(protobuf.encode_streamed_error, text_of(told), ticket.id or "")

    async def _decode(self, ticket: Ticket, data: bytes) -> tuple[Endpoint, Request]:
        # A long message would hold up the loop, and is refused before it is parsed. A short one is parsed
        # first, so that a refusal on a stream can say which request it is for.
        if len(data) > limits.LONG_BYTES:
            ticket.charge(len(data))
            envelope = await off_loop(protobuf.open_request, data)
        else:
            envelope = protobuf.open_request(data)
        ticket.id = envelope.head.id
        ticket.model = envelope.head.model_name
        endpoint = self._pod.endpoint(ticket.model, envelope.head.model_version)
        if len(data) <= limits.LONG_BYTES:
            ticket.charge(len(data))
        return endpoint, await ticket.decode(partial(protobuf.decode_request, envelope), endpoint.long_bytes)


async def _responses(
    endpoint: Endpoint, request: Request, ticket: Ticket, context: Context
) -> AsyncGenerator[tuple[Response, bool]]:
    """Triton's clients count on one message for a request that fits in a batch."""
    if endpoint.fits_one_pass(request):
        response = await endpoint.infer_lingering(request, ticket.span, context.time_remaining())
        response.parameters = {**response.parameters, "row_offset": 0}
        yield response, True
        return
    async with contextlib.aclosing(endpoint.stream(request, ticket.span, context.time_remaining())) as slices:
        async for item in slices:
            yield item
