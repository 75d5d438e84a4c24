"""Inference over gRPC: read a message within the limits, hand it to the endpoint, write the answer."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any, Self, TypeAlias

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
from ensemble_runtime.requests.endpoint import Endpoint
from ensemble_runtime.server.grpc.company import Company
from ensemble_runtime.server.pod import Pod

Context: TypeAlias = "grpc.aio.ServicerContext[Any, bytes]"
Headers: TypeAlias = dict[str, Any]

_STREAM_REQUESTS = 256  # in flight on one stream; the next is not read until one has been answered
_SMALL_BYTES = 2**14  # a larger message is worth a pass of its own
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
        self._company = Company()
        self._readers: set[asyncio.Task[None]] = set()

    async def unary(self, context: Context, headers: Headers) -> bytes:
        with _Admission(self._pod, self._company) as admission:
            self._pod.activity.check_room(limits.REQUEST_OVERHEAD_BYTES)
            endpoint, request = await admission.admit(await read(context, self._patience))
            response = await endpoint.infer(request, headers, context.time_remaining())
            if response.is_long():
                return await asyncio.to_thread(protobuf.encode_response, response)
            return protobuf.encode_response(response)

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
                self._pod.keys.check(headers.get("authorization"))  # it may have been removed by now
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
                await context.write(await asyncio.to_thread(encode, *parts) if long else encode(*parts))

        with _Admission(self._pod, self._company) as admission:
            try:
                responses = _responses(*await admission.admit(data), headers, context)
                async with contextlib.aclosing(responses):
                    async for response, last in responses:
                        await write(protobuf.encode_streamed, response, last, long=response.is_long())
            except (TimeoutError, grpc.aio.BaseError):
                raise  # the caller has stopped reading, or has gone
            except Exception as error:
                await write(protobuf.encode_streamed_error, text_of(as_serving_error(error)), admission.id)


class _Admission:
    """One request's share of what the pod has in flight."""

    def __init__(self, pod: Pod, company: Company) -> None:
        self._pod, self._company, self._charged, self.id = pod, company, 0, ""

    def __enter__(self) -> Self:
        self._pod.activity.begin()
        self._company.in_flight += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._pod.activity.end(self._charged)
        self._company.in_flight -= 1

    async def admit(self, data: bytes) -> tuple[Endpoint, Request]:
        # A long message would hold up the loop, and is refused before it is parsed. A short one is parsed
        # first, so that a refusal on a stream can say which request it is for.
        activity, long = self._pod.activity, len(data) > limits.LONG_BYTES
        size = len(data) + limits.REQUEST_OVERHEAD_BYTES
        if long:
            activity.check_room(size)
        elif len(data) <= _SMALL_BYTES:
            await self._company.gathered()
        envelope = (
            await asyncio.to_thread(protobuf.open_request, data) if long else protobuf.open_request(data)
        )
        self.id = envelope.head.id
        endpoint = self._pod.endpoint(envelope.head.model_name, envelope.head.model_version)
        try:
            activity.charge(size)
            self._charged = size
            decode = protobuf.decode_request
            long = len(data) > endpoint.long_bytes
            request = await asyncio.to_thread(decode, envelope) if long else decode(envelope)
        except ServingError as error:
            endpoint.refused(error)
            raise
        if not envelope.raw:  # a typed integer is one byte on the wire and up to eight in a tensor
            activity.hold(grown := sum(array.nbytes for array in request.inputs.values()))
            self._charged += grown
        return endpoint, request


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
