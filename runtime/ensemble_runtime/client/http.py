"""The clients' way to a server: HTTP, with binary tensors."""

import asyncio
import contextlib
import errno
import os
import re
import ssl
import urllib.request
from collections.abc import AsyncGenerator, Mapping
from typing import Any, NamedTuple, cast
from urllib.parse import quote

import aiohttp
import orjson
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from ensemble_runtime.client import KEY_VARIABLE
from ensemble_runtime.client.calls import Outputs, Transport
from ensemble_runtime.client.records import Answer, Prediction
from ensemble_runtime.client.records_json import body_with_files, plain_body
from ensemble_runtime.client.values import ProtocolMetadata
from ensemble_runtime.errors import BY_STATUS, DeadlineError, InvalidError, ModelError, UnavailableError
from ensemble_runtime.protocol import rest, streams
from ensemble_runtime.protocol.messages import Request

_CONNECT_SECONDS = 10.0
_IDLE_SECONDS = 4  # below uvicorn's 5: a loop that was busy has not seen the server hang up
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")
_SHORT_BYTES = 2**16
_PIECE_BYTES = 2**20
_ALIGNMENT = 16


class HttpRequest(NamedTuple):
    method: str
    path: str
    headers: Mapping[str, str] = {}
    body: bytes | None = None


class Http(Transport[HttpRequest]):
    def __init__(
        self, url: str, key: str | None, timeout: float | None, verify: ssl.SSLContext | None
    ) -> None:
        super().__init__()
        if timeout is not None and not timeout > 0:
            raise InvalidError(f"timeout must be above 0, or None for no limit, not {timeout}")
        try:
            base = URL(url if "://" in url else f"http://{url}")
        except ValueError:
            base = URL()
        if base.scheme not in ("http", "https") or not base.host or "@" in base.raw_authority or base.query:
            raise InvalidError("the server's address must look like http://localhost:8000")
        self._address = str(base.with_fragment(None)).rstrip("/")
        self._timeout = timeout
        self._verify = verify
        self._headers = {}  # not the session's own, which aiohttp would show to a proxy
        if key := (os.environ.get(KEY_VARIABLE, "") if key is None else key).strip():
            if not (key.isascii() and key.isprintable()):
                raise InvalidError("the key must be one line of ASCII text")
            self._headers["authorization"] = f"Bearer {key}"
        # Found once: aiohttp's `trust_env` looks again for each request, on a thread.
        direct = _LOOPBACK.fullmatch(base.host) or urllib.request.proxy_bypass(f"{base.host}:{base.port}")
        proxy = None if direct else urllib.request.getproxies().get(base.scheme)
        self._proxy = proxy and (proxy if "://" in proxy else f"http://{proxy}")
        self._loop: asyncio.AbstractEventLoop | None = None  # the session's
        self._keeper: AsyncGenerator[None] | None = None

    async def models(self) -> list[str]:
        return [model["name"] for model in await self._json(HttpRequest("POST", "/v2/repository/index"))]

    async def metadata(self, model: str) -> ProtocolMetadata:
        metadata: ProtocolMetadata = await self._json(HttpRequest("GET", _path(model)))
        self.known[model] = metadata
        return metadata

    def pack(self, model: str, request: Request, headers: Mapping[str, str]) -> HttpRequest:
        body = rest.encode_request(request)
        if body.header_length is not None:
            headers = {**headers, rest.HEADER_LENGTH: str(body.header_length)}
        return HttpRequest("POST", f"{_path(model)}/infer", headers, body.data)

    async def infer(self, message: HttpRequest) -> Outputs:
        reply = await self._open(message)
        # Spaces before the JSON align the tensors, so that the caller's arrays need not be copied out.
        length = reply.headers.get(rest.HEADER_LENGTH)
        body = bytearray()
        if length and length.isdecimal() and len(length) < 12:
            body += b" " * (-int(length) % _ALIGNMENT)
            length = str(int(length) + len(body))
        return Outputs(rest.decode_response(cast(bytes, await self._read(reply, body)), length))

    async def stream(self, message: HttpRequest) -> AsyncGenerator[Outputs]:
        frames = streams.Frames()
        headers = {**message.headers, "accept": streams.FRAMES}
        reply = await self._open(message._replace(path=f"{message.path}_stream", headers=headers))
        with contextlib.closing(reply):
            while piece := await self._piece(reply):
                for response in frames.feed(piece):
                    if response.outputs:  # the last is empty where every output was streamed
                        yield Outputs(response)

    async def predict(self, prediction: Prediction) -> Answer | list[Answer]:
        model, records, query, headers = prediction
        body = plain_body(records) or body_with_files(records, await self._described(model))
        path = f"/predict/{quote(model, safe='')}".rstrip("/") + (query and f"?{query}")
        answers: Answer | list[Answer] = await self._json(
            HttpRequest("POST", path, {"content-type": "application/json", **headers}, body)
        )
        return answers

    async def _described(self, model: str) -> ProtocolMetadata:
        """Without a name, the service, which a router lists first."""
        if model not in self.known:
            self.known[model] = await self.metadata(model or (await self.models())[0])
        return self.known[model]

    def addressed(self, asked: HttpRequest) -> tuple[URL, dict[str, str]]:
        """The request's whole URL, and its headers with the key."""
        return URL(self._address + asked.path, encoded=True), {**self._headers, **asked.headers}

    async def _open(self, asked: HttpRequest) -> aiohttp.ClientResponse:
        """A successful reply, to be closed. To close it early hangs up, which stops the server's work."""
        if self._loop is not asyncio.get_running_loop():
            await self._connect()
        url, headers = self.addressed(asked)
        body = asked.body
        try:
            reply = await self._session.request(
                asked.method,
                url,
                headers=headers,
                data=_Long(body, self._timeout) if body and len(body) > _SHORT_BYTES else body,
                allow_redirects=False,
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._typed(error) from None  # aiohttp's error may hold the key and a proxy's password
        if reply.status == 200:
            return reply
        self.known.clear()  # a new revision may have another signature
        said = await self._read(reply, bytearray())
        try:
            text = str(orjson.loads(said)["error"])
        except (ValueError, LookupError, TypeError):
            text = f"{self._address} answered {reply.status} {reply.reason}: {_quoted(said)}"
        other = (
            InvalidError if reply.status < 500 else UnavailableError if reply.status == 502 else ModelError
        )
        raise BY_STATUS.get(reply.status, other)(text)

    async def _piece(self, reply: aiohttp.ClientResponse) -> bytes:
        """More of the body; nothing at its end."""
        try:
            return await reply.content.readany()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._typed(error) from error

    async def close(self) -> None:
        self._loop = None
        if self._keeper:
            await self._keeper.aclose()

    async def _connect(self) -> None:
        connect = min(self._timeout or _CONNECT_SECONDS, _CONNECT_SECONDS)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=self._verify or True
            ),
            timeout=aiohttp.ClientTimeout(connect=connect, sock_read=self._timeout),
            proxy=self._proxy,
            read_bufsize=_PIECE_BYTES,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
        )
        self._loop = asyncio.get_running_loop()
        self._keeper = _keeping(self._session)
        await anext(self._keeper)

    async def _read(self, reply: aiohttp.ClientResponse, body: bytearray) -> bytearray:
        with contextlib.closing(reply):
            while piece := await self._piece(reply):
                body += piece
        return body

    async def _json(self, asked: HttpRequest) -> Any:
        said = await self._read(await self._open(asked), bytearray())
        try:
            return orjson.loads(said)
        except orjson.JSONDecodeError:
            raise InvalidError(f"this is not an inference server: it answered {_quoted(said)}") from None

    def _typed(self, error: Exception) -> Exception:
        if isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ConnectionTimeoutError):
            return DeadlineError(f"{self._address} did not answer within the client's timeout")
        why = str(error) or type(error).__name__
        if isinstance(error, aiohttp.ClientResponseError):  # these two quote a proxy's URL, password and all
            why = f"{error.status} {error.message}"
        elif isinstance(error, aiohttp.InvalidURL):
            why = "its address, or the proxy's, is not valid"
        elif isinstance(error, aiohttp.ClientConnectorError) and error.errno == errno.ECONNREFUSED:
            why = f"nothing is listening on port {error.port} of {error.host}"
        return UnavailableError(f"no answer from {self._address}: {why}")


class _Long(aiohttp.Payload):
    """Written in pieces, each within the timeout: aiohttp's own begins only once all has been sent."""

    def __init__(self, data: bytes, timeout: float | None) -> None:
        super().__init__(data)
        self._data = memoryview(data)
        self._timeout = timeout

    @property
    def size(self) -> int:
        return len(self._data)

    @property
    def autoclose(self) -> bool:
        return True

    async def write(self, writer: AbstractStreamWriter) -> None:
        writer.send_headers()  # or they would be joined to the first piece, which copies it
        transport = writer.transport
        try:
            for at in range(0, len(self._data), _PIECE_BYTES):
                async with asyncio.timeout(self._timeout):
                    await writer.write(self._data[at : at + _PIECE_BYTES])
        except (TimeoutError, asyncio.CancelledError):
            if transport:
                transport.abort()  # to close it would wait for the server to take what is buffered
            raise

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._data, encoding, errors)


async def _keeping(session: aiohttp.ClientSession) -> AsyncGenerator[None]:
    """asyncio closes a generator, and so the session, when it is dropped or its loop ends."""
    async with session:
        yield


def _path(model: str) -> str:
    return f"/v2/models/{quote(model, safe='')}"


def _quoted(said: bytearray) -> str:
    return repr(said[:200].decode(errors="replace"))
