"""Requests that are alike, and arrive in the same instant, go through the endpoint as one with more rows.

A batcher would merge them anyway, but only after each had its own future, deadline and place in the queue,
which together cost more than a quick model. If a bundle fails, each of its requests is served by itself.
"""

import asyncio
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, Protocol

from ensemble_runtime.batching import rows
from ensemble_runtime.errors import DeadlineError, ServingError, as_serving_error
from ensemble_runtime.protocol import rest
from ensemble_runtime.protocol.messages import Request
from ensemble_runtime.requests.endpoint import Endpoint, Exchange
from ensemble_runtime.server.http import infer as http_infer


class Caller(Protocol):
    """One of its methods is called for each request, once. If it leaves, it cancels `pending`."""

    pending: "Bundle | asyncio.Task[Any] | None"
    gone: bool

    def answer(self, body: rest.Body) -> None: ...

    def fail(self, error: BaseException) -> None: ...

    def release(self) -> None: ...


class Bundle:
    __slots__ = ("_answer", "_endpoint", "_headers", "callers", "requests", "room")

    def __init__(self, endpoint: Endpoint, headers: Mapping[str, str], room: int) -> None:
        self._endpoint, self._headers, self.room = endpoint, headers, room
        self.callers: list[Caller] = []
        self.requests: list[Request] = []
        self._answer: asyncio.Future[Any] | None = None

    def add(self, caller: Caller, request: Request) -> None:
        self.callers.append(caller)
        self.requests.append(request)
        caller.pending = self

    def cancel(self) -> None:
        """A caller has left. The work goes on while another waits for it."""
        if self._answer and all(caller.gone for caller in self.callers):
            self._answer.cancel()

    def start(self, earlier: Exchange | None = None) -> None:
        endpoint, request, count = self._endpoint, self.requests[0], len(self.requests)
        try:
            if count > 1:
                inputs = rows.merge(endpoint.signature.inputs, [each.inputs for each in self.requests], {})
                request = Request(inputs, request.parameters, request.outputs, request.id)
            exchange = endpoint.begin(request, self._headers, callers=count, earlier=earlier)
        except Exception as error:
            self._fail(as_serving_error(error), None)
            return
        self._answer = exchange.answer
        exchange.answer.add_done_callback(partial(self._reply, exchange))
        if self.callers[0].gone:
            self.cancel()

    def _reply(self, exchange: Exchange, _: object) -> None:
        self._endpoint.end(exchange)
        if exchange.answer.cancelled():
            for caller in self.callers:
                caller.release()
            return
        try:
            response = self._endpoint.response(exchange, exchange.answer.result())
            write = rest.response_writer(response, exchange.request, len(self.requests))
        except Exception as error:
            self._fail(self._endpoint.explained(exchange, as_serving_error(error)), exchange)
            return
        if response.is_long():
            written = http_infer.off_loop(self._bodies, write)
            written.add_done_callback(lambda _: self._deliver(written.result()))
        else:
            self._deliver(self._bodies(write))

    def _bodies(self, write: rest.Writer) -> list[rest.Body | ServingError]:
        bodies: list[rest.Body | ServingError] = []
        for index, request in enumerate(self.requests):
            try:
                bodies.append(write(index, request.id))
            except Exception as error:  # such as a NaN, which JSON cannot carry
                bodies.append(as_serving_error(error))
        return bodies

    def _deliver(self, bodies: list[rest.Body | ServingError]) -> None:
        for caller, body in zip(self.callers, bodies, strict=True):
            if isinstance(body, ServingError):
                caller.fail(body)
            else:
                caller.answer(body)

    def _fail(self, error: ServingError, exchange: Exchange | None) -> None:
        for caller, request in zip(self.callers, self.requests, strict=True):
            if len(self.callers) == 1 or isinstance(error, DeadlineError):
                caller.fail(error)
            else:
                alone = Bundle(self._endpoint, self._headers, 1)
                alone.add(caller, request)
                alone.start(exchange)


class Bundler:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._open: dict[Hashable, Bundle] = {}

    def add(self, caller: Caller, endpoint: Endpoint, request: Request, headers: Mapping[str, str]) -> None:
        # As text, because Python holds 1, 1.0 and true to be equal.
        options = repr((request.parameters, request.outputs)) if request.parameters or request.outputs else ""
        key: tuple[Hashable, ...] = endpoint, options
        for name, array in request.inputs.items():
            key += name, array.shape, array.dtype
        bundle = self._open.get(key)
        if bundle is None:
            bundle = self._open[key] = Bundle(endpoint, headers, endpoint.bundle_size(request))
            if bundle.room > 1:
                self._loop.call_soon(self._gather, key, bundle, 1)
        bundle.add(caller, request)
        if len(bundle.callers) == bundle.room:
            self._open.pop(key).start()

    def _gather(self, key: Hashable, bundle: Bundle, seen: int, quiet: bool = False) -> None:
        """Under load, more requests came in while these were being read: take turns until two bring none.

        One is too few: it may be the turn that answers the last batch, whose callers then come back.
        """
        count = len(bundle.callers)
        if count == bundle.room:
            return
        if count > seen or not quiet:
            self._loop.call_soon(self._gather, key, bundle, count, count == seen)
        else:
            self._open.pop(key).start()
