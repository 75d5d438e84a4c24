"""The blocking client."""

import contextlib
import ssl
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, Unpack

import httpx

from ensemble_runtime.client.values import Inputs, Metadata
from ensemble_runtime.client.wire import Options, Outputs, Wire, json_of, outputs_of, slices_of
from ensemble_runtime.protocol.streams import Frames


class Client:
    """Calls a server at `url`, such as `http://localhost:8000`. Threads may share one.

    `key` is a bearer key, by default $ENSEMBLE_KEY. `timeout` is the longest silence, in seconds.
    `concurrency` is how many submitted requests are in flight at once. Failures are raised as the
    subclasses of `ensemble_runtime.errors.ServingError`.
    """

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
        self._idle: list[httpx.HTTPTransport] = []
        self._thread = threading.local()
        self._workers = ThreadPoolExecutor(
            concurrency, "ensemble-client", setattr, (self._thread, "ours", True)
        )
        self._room = threading.Semaphore(2 * concurrency)

    def models(self) -> list[str]:
        """The names that the server answers to."""
        return [model["name"] for model in json_of(self._send(self._wire.index()))]

    def metadata(self, model: str) -> Metadata:
        """The model's inputs and outputs."""
        metadata: Metadata = json_of(self._send(self._wire.metadata(model)))
        self._wire.known[model] = metadata
        return metadata

    def infer(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> Outputs:
        """Arrays are sent as they are. Lists, numbers and strings take the model's datatypes."""
        return self._infer(self._request(model, "infer", inputs, options))

    def submit(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> Future[Outputs]:
        """`infer` in the background. The inputs are copied before it returns, so they may be reused.

        It waits while as many requests are queued as are in flight, so a long loop cannot fill the memory.
        """
        future = self._workers.submit(self._infer, self._request(model, "infer", inputs, options))
        if not hasattr(self._thread, "ours"):  # a callback that waited would hold up what it waits for
            self._room.acquire()
            future.add_done_callback(lambda _: self._room.release())
        return future

    def stream(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> Iterator[Outputs]:
        """Slices as they are computed, each with its `row_offset`, then any other outputs whole."""
        frames = Frames()
        with self._exchange(self._request(model, "infer_stream", inputs, options)) as reply:
            for chunk in reply.iter_bytes():
                yield from slices_of(frames, chunk)

    def close(self) -> None:
        """Wait for the submitted requests, and close the connections."""
        self._workers.shutdown()
        while self._idle:
            self._idle.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, model: str, action: str, inputs: Inputs, options: Options) -> httpx.Request:
        if request := self._wire.infer_as_known(model, action, inputs, options):
            return request
        return self._wire.infer(model, action, inputs, self.metadata(model), options)

    def _infer(self, request: httpx.Request) -> Outputs:
        return outputs_of(self._send(request))

    def _send(self, request: httpx.Request) -> httpx.Response:
        with self._exchange(request) as reply:
            reply.read()
        return reply

    @contextlib.contextmanager
    def _exchange(self, request: httpx.Request) -> Iterator[httpx.Response]:
        try:
            transport = self._idle.pop()
        except IndexError:
            transport = httpx.HTTPTransport(**self._wire.transport_options)
        try:
            with self._wire.typed_errors(), contextlib.closing(transport.handle_request(request)) as reply:
                if reply.status_code != 200:
                    reply.read()
                yield self._wire.check(reply)
        finally:
            self._idle.append(transport)
