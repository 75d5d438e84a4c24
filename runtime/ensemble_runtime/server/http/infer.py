"""Inference over HTTP: read the body within the limits, hand it to the endpoint, write the answer."""

import asyncio
import contextlib
import zlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import orjson
from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError, ServingError, TooLargeError, as_serving_error
from ensemble_runtime.protocol import extensions, rest, streams
from ensemble_runtime.protocol.messages import Request, Response
from ensemble_runtime.requests.admission import Activity
from ensemble_runtime.requests.endpoint import Endpoint
from ensemble_runtime.server.http import compression
from ensemble_runtime.server.pod import Pod

# No charset: KServe's client reads an error only under exactly this content type.
JSON = {"Content-Type": "application/json"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_PLAIN = ("", "identity")
_STREAMED_BYTES = 2**16

T = TypeVar("T")

# On the loop, a long body or answer would hold up other callers, probes and heartbeats.
_codecs = ThreadPoolExecutor(2, "codec")


async def infer(pod: Pod, endpoint: Endpoint, http: web.BaseRequest) -> web.StreamResponse:
    request, charged = await _receive(pod.activity, endpoint, http)
    try:
        response = await endpoint.infer(request, http.headers)
        body = await _encode(response, request)
        accepted = http.headers.get("Accept-Encoding", "")
        data, headers = await compression.compressed(body.data, headers_of(body), accepted)
        del response, body
        if len(data) < _STREAMED_BYTES:
            return web.Response(body=data, headers=headers)
        # A Response would copy its body, and an idle connection would keep it until its next request.
        reply = web.StreamResponse(headers=headers)
        reply.content_length = len(data)
        if pod.activity.draining:
            reply.force_close()
        await reply.prepare(http)
        await reply.write(data)
        return reply
    finally:
        pod.activity.end(charged)


async def infer_stream(pod: Pod, endpoint: Endpoint, http: web.BaseRequest) -> web.StreamResponse:
    """Each event or frame is a whole response. An error before the first has its own status."""
    request, charged = await _receive(pod.activity, endpoint, http)
    form = streams.FRAMES if streams.FRAMES in http.headers.get("Accept", "") else streams.EVENTS
    # Without the last of these, nginx may hold the events back until the stream ends.
    headers = {"Content-Type": form, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    events = web.StreamResponse(headers=headers)
    try:
        async with contextlib.aclosing(endpoint.stream(request, http.headers)) as stream:
            async for response, _ in stream:
                event = streams.framed(await _encode(response, streams.ASKS[form]), form)
                await events.prepare(http)
                await events.write(event)
    except Exception as error:
        if not events.prepared or isinstance(error, ConnectionError):
            raise
        await events.write(streams.framed(streams.failure(as_serving_error(error)), form))
    finally:
        pod.activity.end(charged)
    return events


def decode(endpoint: Endpoint, body: bytes, header_length: str | None) -> Request:
    if header_length == "0":
        return extensions.raw_request(endpoint.signature, body)
    return rest.decode_request(body, header_length)


def off_loop(codec: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
    return asyncio.wrap_future(_codecs.submit(codec, *arguments))


def headers_of(body: rest.Body) -> dict[str, str]:
    if body.header_length is None:
        return JSON
    return {"Content-Type": "application/octet-stream", rest.HEADER_LENGTH: str(body.header_length)}


def failure(error: BaseException) -> tuple[int, bytes, dict[str, str]]:
    """The status, body and headers that tell of an error."""
    told = as_serving_error(error)
    return told.status, orjson.dumps({"error": str(told)}), JSON | _ERROR_HEADERS.get(told.status, {})


async def _encode(response: Response, request: Request | None) -> rest.Body:
    if response.is_long():
        return await off_loop(rest.encode_response, response, request)
    return rest.encode_response(response, request)


async def _receive(activity: Activity, endpoint: Endpoint, http: web.BaseRequest) -> tuple[Request, int]:
    """The request, and the bytes that it is charged until the caller ends it."""
    activity.begin()
    charged = 0
    try:
        body = await _read(activity, http)
        activity.charge(len(body) + limits.REQUEST_OVERHEAD_BYTES)
        charged = len(body) + limits.REQUEST_OVERHEAD_BYTES
        header_length = http.headers.get(rest.HEADER_LENGTH)
        if len(body) <= endpoint.long_bytes:
            request = decode(endpoint, body, header_length)
        else:
            request = await off_loop(decode, endpoint, body, header_length)
        if len(body) > limits.REQUEST_OVERHEAD_BYTES:
            # `0,` is two bytes of JSON and up to eight of a tensor.
            grown = max(sum([array.nbytes for array in request.inputs.values()]) - len(body), 0)
            activity.hold(grown)
            charged += grown
        return request, charged
    except BaseException as error:
        activity.end(charged)
        if isinstance(error, ServingError):
            endpoint.refused(error)
        raise


async def _read(activity: Activity, http: web.BaseRequest) -> bytes:
    """Bytes are charged as they come, not as they are declared: promising many must not starve others.

    `connections.py` ends the wait for a body that stalls.
    """
    encoding = http.headers.get("Content-Encoding", "").lower()
    if encoding not in (*_PLAIN, "gzip", "deflate"):
        raise InvalidError(f"Content-Encoding is {encoding!r:.40}; use gzip, deflate or none")
    _check_size(http.content_length or 0)
    activity.check_room(http.content_length or 0)
    waits = http.headers.get("Expect", "").lower() == "100-continue" and http.version == HttpVersion11
    if waits and http.transport:
        # Not through the request's writer, or aiohttp would take the response to have begun.
        http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    chunks: list[bytes] = []
    size = 0
    try:
        async for chunk in http.content.iter_any() if encoding in _PLAIN else _inflated(http):
            _check_size(size + len(chunk))
            activity.charge(len(chunk), size)
            size += len(chunk)
            chunks.append(chunk)
        return b"".join(chunks)
    except (web.RequestPayloadError, HttpProcessingError, zlib.error):
        raise InvalidError("the body cannot be read: check its Content-Encoding and its length") from None
    finally:
        activity.release(size)
        chunks.clear()  # an error's traceback keeps this frame


async def _inflated(http: web.BaseRequest) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # takes a gzip header or a zlib one
    async for packed in http.content.iter_any():
        _check_size(http.content.total_bytes)
        while packed and not inflater.eof:
            yield inflater.decompress(packed, limits.MIB)
            packed = inflater.unconsumed_tail
            await asyncio.sleep(0)
        if inflater.unused_data or (packed and not inflater.eof):
            raise zlib.error
    if not inflater.eof:
        raise zlib.error


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise TooLargeError(f"the body is larger than the limit of {limits.BODY_BYTES // limits.MIB} MiB")
