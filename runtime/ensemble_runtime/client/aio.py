"""The asyncio client."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Self, Unpack

import httpx

from ensemble_runtime.client.values import Inputs, Metadata
from ensemble_runtime.client.wire import Options, Outputs, Wire, json_of, outputs_of, slices_of
from ensemble_runtime.protocol.streams import Frames


class AsyncClient:
    """`Client` for asyncio. Calls beyond `concurrency` wait their turn; cancelling one abandons its work."""

    def __init__(
        self,
        url: str,
        *,
        key: str | None = None,
        timeout: float | None = 300,
        concurrency: int = 32,
        verify: ssl.SSLContext | None = None,
    ) -> None:
        self._wire = Wire(url, key, timeout, verify)
        self._idle: list[httpx.AsyncHTTPTransport] = []
        self._room = asyncio.Semaphore(concurrency)
        self._submitted: set[asyncio.Task[Outputs]] = set()

    async def models(self) -> list[str]:
        return [model["name"] for model in json_of(await self._send(self._wire.index()))]

    async def metadata(self, model: str) -> Metadata:
        metadata: Metadata = json_of(await self._send(self._wire.metadata(model)))
        self._wire.known[model] = metadata
        return metadata

    async def infer(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> Outputs:
        async with self._room:
            return outputs_of(await self._send(await self._request(model, "infer", inputs, options)))

    def submit(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> asyncio.Task[Outputs]:
        """`infer` as a task. It cannot wait for room, so it copies nothing: leave the arrays as they are."""
        task = asyncio.create_task(self.infer(model, dict(inputs), **options))
        self._submitted.add(task)
        task.add_done_callback(self._submitted.discard)
        return task

    async def stream(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> AsyncGenerator[Outputs]:
        frames = Frames()
        async with self._exchange(await self._request(model, "infer_stream", inputs, options)) as reply:
            async for chunk in reply.aiter_bytes():
                for outputs in slices_of(frames, chunk):
                    yield outputs

    async def close(self) -> None:
        """Wait for the submitted requests, and close the connections."""
        if self._submitted:
            await asyncio.wait(self._submitted)
        while self._idle:
            await self._idle.pop().aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _request(self, model: str, action: str, inputs: Inputs, options: Options) -> httpx.Request:
        if request := self._wire.infer_as_known(model, action, inputs, options):
            return request
        return self._wire.infer(model, action, inputs, await self.metadata(model), options)

    async def _send(self, request: httpx.Request) -> httpx.Response:
        async with self._exchange(request) as reply:
            await reply.aread()
        return reply

    @contextlib.asynccontextmanager
    async def _exchange(self, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        transport = (
            self._idle.pop() if self._idle else httpx.AsyncHTTPTransport(**self._wire.transport_options)
        )
        try:
            with self._wire.typed_errors():
                async with contextlib.aclosing(await transport.handle_async_request(request)) as reply:
                    if reply.status_code != 200:
                        await reply.aread()
                    yield self._wire.check(reply)
        finally:
            self._idle.append(transport)
