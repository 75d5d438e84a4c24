"""Inference over HTTP: read the body within the limits, hand it to the endpoint, write the answer."""

import asyncio
import contextlib

import orjson
from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from ensemble_runtime import limits
from ensemble_runtime.activity import Activity
from ensemble_runtime.errors import InvalidError, ServingError, TooLargeError
from ensemble_runtime.protocol import rest
from ensemble_runtime.protocol.messages import Request
from ensemble_runtime.server.endpoint import Endpoint
from ensemble_runtime.server.pod import Pod

_JSON = {"Content-Type": "application/json"}
_EVENTS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}


async def infer(pod: Pod, endpoint: Endpoint, http: web.BaseRequest) -> web.StreamResponse:
    request, charged = await _receive(pod.activity, endpoint, http)
    try:
        data, header_length = rest.encode_response(await endpoint.infer(request, http.headers), request)
    finally:
        pod.activity.release(charged)
        pod.activity.end()
    if header_length is None:
        return web.Response(body=data, headers=_JSON)
    return web.Response(body=data, headers={rest.HEADER_LENGTH: str(header_length)})


async def infer_stream(pod: Pod, endpoint: Endpoint, http: web.BaseRequest) -> web.StreamResponse:
    """Server-sent events, each a whole response in JSON. An error before the first has its own status."""
    request, charged = await _receive(pod.activity, endpoint, http)
    events = web.StreamResponse(headers=_EVENTS)
    try:
        # The margin lets the deadline's own error through; after it, a reader that has stopped is cut off.
        async with (
            asyncio.timeout(pod.timeout + 1),
            contextlib.aclosing(endpoint.stream(request, http.headers)) as stream,
        ):
            async for response, _ in stream:
                event = b"data: %b\n\n" % rest.encode_response(response, None).data
                await events.prepare(http)
                await events.write(event)
    except TimeoutError:
        if http.transport:
            http.transport.abort()
    except ServingError as error:
        if not events.prepared:
            raise
        await events.write(b"data: %b\n\n" % orjson.dumps({"error": str(error), "status": error.status}))
    finally:
        pod.activity.release(charged)
        pod.activity.end()
    return events


async def _receive(activity: Activity, endpoint: Endpoint, http: web.BaseRequest) -> tuple[Request, int]:
    """The request, and the bytes that it is charged until the caller ends it."""
    activity.begin()
    charged = 0
    try:
        # A small body has nearly always come with its headers.
        whole = http.content.is_eof() and "Content-Encoding" not in http.headers
        body = http.content.read_nowait() if whole else await _read(activity, http)
        activity.charge(len(body) + limits.REQUEST_OVERHEAD_BYTES)
        charged = len(body) + limits.REQUEST_OVERHEAD_BYTES
        return rest.decode_request(body, http.headers.get(rest.HEADER_LENGTH)), charged
    except BaseException as error:
        activity.release(charged)
        activity.end()
        if isinstance(error, ServingError):
            endpoint.refused(error)
        raise


async def _read(activity: Activity, http: web.BaseRequest) -> bytes:
    """Bytes are charged as they come, not as they are declared: promising many must not starve others."""
    _check_size(http.content_length or 0)
    activity.check_room(http.content_length or 0)
    if http.headers.get("Expect", "").lower() == "100-continue" and http.version == HttpVersion11:
        await http.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        http.writer.output_size = 0  # or aiohttp would take the response to have begun
    chunks, size, loop = [], 0, asyncio.get_running_loop()
    try:
        async with asyncio.timeout(limits.BODY_STALL_SECONDS) as stall:
            while chunk := await http.content.readany():
                _check_size(size + len(chunk))
                activity.charge(len(chunk))
                size += len(chunk)
                chunks.append(chunk)
                # Each byte buys a little time, so a trickle cannot hold its memory for ever.
                earned = (stall.when() or 0) + len(chunk) / limits.SLOWEST_BYTES_A_SECOND
                stall.reschedule(min(earned, loop.time() + limits.BODY_STALL_SECONDS))
        return b"".join(chunks)
    except TimeoutError:
        raise InvalidError(f"the body stalled after {size} bytes") from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise InvalidError("the body cannot be read: check its Content-Encoding and its length") from None
    finally:
        activity.release(size)


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise TooLargeError(f"the body is larger than the limit of {limits.BODY_BYTES // limits.MIB} MiB")
