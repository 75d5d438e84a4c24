"""The blocking client."""

import os
import ssl
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Self, Unpack

from ensemble_runtime.client.background import Background
from ensemble_runtime.client.calls import Calls, HttpRequest, Options, Outputs, message, slices_of
from ensemble_runtime.client.values import Inputs, ProtocolMetadata
from ensemble_runtime.protocol.streams import Frames

_FORKED: dict[int, threading.Lock] = {}  # by process, because a lock may be held at the moment of a fork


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
        self._settings = (url, key, timeout, concurrency, verify)
        self._concurrency = concurrency
        self._start()

    def models(self) -> list[str]:
        """The names that the server answers to."""
        return self._thread.run(self._calls.models())

    def metadata(self, model: str) -> ProtocolMetadata:
        """The model's inputs and outputs."""
        return self._thread.run(self._calls.metadata(model))

    def infer(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> Outputs:
        """Arrays are sent as they are. Lists, numbers and strings take the model's datatypes."""
        return self._thread.run(self._calls.infer(self._message(model, "infer", inputs, options)))

    def submit(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> Future[Outputs]:
        """`infer` in the background. The inputs are copied before it returns, so they may be reused.

        It waits while as many requests are queued as are in flight, so a long loop cannot fill the memory.
        """
        return self._thread.submit(self._message(model, "infer", inputs, options))

    def stream(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> Iterator[Outputs]:
        """Slices as they are computed, each with its `row_offset`, then any other outputs whole."""
        frames = Frames()
        thread = self._thread
        reply = thread.run(self._calls.open(self._message(model, "infer_stream", inputs, options)))
        try:
            while piece := thread.run(self._calls.piece(reply)):
                yield from slices_of(frames, piece)
        finally:
            thread.soon(reply.close)

    def close(self) -> None:
        """Wait for the submitted requests, and close the connections."""
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self._thread.stop(abandon=True)
        self.close()

    def _start(self) -> None:
        self._calls = Calls(*self._settings)
        self._background = Background(self._calls, self._concurrency)
        # On the loop, because the collector may run in a thread that holds a future's lock.
        weakref.finalize(self, self._background.soon, self._background.stop)

    @property
    def _thread(self) -> Background:
        if self._background.process != os.getpid():  # a fork leaves the thread behind, and shares its sockets
            with _FORKED.setdefault(os.getpid(), threading.Lock()):
                if self._background.process != os.getpid():
                    self._start()
        return self._background

    def _message(self, model: str, action: str, inputs: Inputs, options: Options) -> HttpRequest:
        known = self._calls.message_as_known(model, action, inputs, options)
        return known or message(model, action, inputs, self.metadata(model), options)
