"""One served name. Every transport hands its requests to this, so they all behave alike."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass

from ensemble_runtime import limits
from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.errors import (
    DeadlineError,
    InvalidError,
    OverloadedError,
    ServingError,
    as_serving_error,
    listed,
)
from ensemble_runtime.graph.broadcast import broadcast
from ensemble_runtime.graph.door import keeps_rows, queues_of_bundles, with_door
from ensemble_runtime.graph.graph import Graph
from ensemble_runtime.graph.nodes import ModelNode
from ensemble_runtime.observability import metrics, tracing
from ensemble_runtime.protocol.messages import Parameters, Request, Response
from ensemble_runtime.requests import failures
from ensemble_runtime.requests.deadlines import Deadlines
from ensemble_runtime.requests.top_classes import TopClasses
from ensemble_runtime.servable import Answer, Call, Emit
from ensemble_runtime.tensors import Tensors, scalar

log = logging.getLogger(__name__)

_OUTCOMES = ("ok", "cancelled", *(error.kind for error in ServingError.__subclasses__()))
_SECONDS_BETWEEN_LOGS = 0.1
_SECONDS_WITHOUT_BUNDLES = 10


@dataclass(slots=True)
class Exchange:
    """A request that has begun."""

    request: Request
    call: Call
    answer: Answer
    started: float
    timeout: float | None  # the transport's


class Endpoint:
    def __init__(self, name: str, graph: Graph, revision: str, timeout: float, door: bool) -> None:
        self.name, self.graph, self.signature = name, graph, graph.signature
        self.keeps_rows = keeps_rows(graph.plan)
        self._servable = with_door(graph) if door else graph
        self._timeout, self._loop = timeout, asyncio.get_running_loop()
        self._parameters: Parameters = {"revision": revision}
        self._scalars = [tensor for tensor in self.signature.inputs if not tensor.shape]
        self._outputs = {tensor.name: tensor for tensor in self.signature.outputs}
        self._counts = {outcome: metrics.REQUESTS.labels(name, outcome) for outcome in _OUTCOMES}
        self._seconds = metrics.REQUEST_SECONDS.labels(name)
        self._deadlines = Deadlines()
        self._next_log = 0.0
        self._rows_first = {tensor.name for tensor in self.signature.inputs if tensor.batch_axis == 0}
        # A trace follows one request.
        self._queues = [] if tracing.is_on() else queues_of_bundles(graph, self._servable)
        self._bundles_from = 0.0
        takes_strings = any(tensor.datatype == "BYTES" for tensor in self.signature.inputs)
        self.long_bytes = limits.LONG_STRINGS_BYTES if takes_strings else limits.LONG_BYTES
        models = [node.model for node in graph.plan.nodes if isinstance(node, ModelNode)]
        self._delays = any(isinstance(model, Batcher) and model.policy.delay for model in models)

    async def infer(
        self, request: Request, headers: Mapping[str, str], timeout: float | None = None
    ) -> Response:
        exchange = self.begin(request, headers, timeout)
        try:
            return self.response(exchange, await exchange.answer)
        except ServingError as error:
            raise self.explained(exchange, as_serving_error(error)) from None
        finally:
            self.end(exchange)

    async def stream(
        self, request: Request, headers: Mapping[str, str], timeout: float | None = None
    ) -> AsyncGenerator[tuple[Response, bool]]:
        """Slices with `row_offset`, then the other outputs, each with whether it is the last."""
        slices: asyncio.Queue[tuple[int, Tensors] | None] = asyncio.Queue()

        async def emit(offset: int, tensors: Tensors) -> None:
            slices.put_nowait((offset, tensors))
            await slices.join()

        exchange = self.begin(request, headers, timeout, emit)
        exchange.answer.add_done_callback(lambda _: slices.put_nowait(None))
        try:
            while (item := await slices.get()) is not None:
                piece = self.response(exchange, item[1])
                piece.parameters = {**self._parameters, "row_offset": item[0]}
                yield piece, False
                slices.task_done()
            last = self.response(exchange, exchange.answer.result())
        except ServingError as error:
            raise self.explained(exchange, as_serving_error(error)) from None
        finally:
            self.end(exchange)
        yield last, True

    def begin(
        self,
        request: Request,
        headers: Mapping[str, str],
        timeout: float | None = None,
        emit: Emit | None = None,
        callers: int = 1,
        earlier: Exchange | None = None,
    ) -> Exchange:
        """Start a request, for `end` to follow. `headers` may carry a trace; `timeout` is the transport's.

        A bundle has several `callers`. Where one has failed, it is `earlier` to each of its requests.
        """
        started, span = time.perf_counter(), tracing.accept(self.name, headers)
        latest = self._loop.time() + self._timeout
        call = Call(
            latest if timeout is None else min(latest, self._loop.time() + timeout),
            emit=emit,
            span=span,
            regrouped=callers > 1,
            callers=callers,
        )
        if earlier:
            started, call.deadline = earlier.started, earlier.call.deadline
            # Any of them may have ended a replica, whichever of the steps' errors came first.
            call.suspect = not isinstance(earlier.answer.exception(), OverloadedError)
            call.begun = call.suspect or earlier.call.begun
        try:
            if request.parameters or request.outputs is not None:
                self._read_options(request, call)
            top = self._top_classes(request) if request.outputs else None
            if top and emit:
                call.emit = top.before(emit)
            if self.signature.broadcast_inputs:
                request.inputs = broadcast(self.signature, request.inputs)
            answer = (self.graph if emit else self._servable).infer(request.inputs, call)
            if top:
                answer = top.after(answer, call)
        except Exception as error:
            if callers > 1:  # each of them is begun again
                raise
            told = self._explained(as_serving_error(error), request, call, timeout)
            self._record(request, told.kind, started, call)
            raise told from None
        self._deadlines.watch(answer, call, in_order=call.deadline == latest)
        return Exchange(request, call, answer, started, timeout)

    def end(self, exchange: Exchange) -> None:
        """Abandon the work if it is still going on, and count the request."""
        answer = exchange.answer
        self._deadlines.forget(answer)
        if answer.cancel() or answer.cancelled():
            outcome = "cancelled"
        elif (error := answer.exception()) is None:
            outcome = "ok"
        else:
            outcome = self.explained(exchange, error).kind if isinstance(error, ServingError) else "model"
        if exchange.call.callers == 1 or outcome in ("ok", "cancelled", "deadline"):
            self._record(exchange.request, outcome, exchange.started, exchange.call)
        else:  # each of them is begun again, and while the cause lasts, every bundle would be run twice
            self._bundles_from = self._loop.time() + _SECONDS_WITHOUT_BUNDLES

    def explained(self, exchange: Exchange, error: ServingError) -> ServingError:
        """The error as its caller is to see it."""
        if exchange.call.callers > 1 and isinstance(error, OverloadedError):
            return error  # each of them is begun again
        return self._explained(error, exchange.request, exchange.call, exchange.timeout)

    def _explained(
        self, error: ServingError, request: Request, call: Call, timeout: float | None
    ) -> ServingError:
        if not isinstance(error, OverloadedError | DeadlineError):
            return error
        parameter = _whole(request.parameters, "timeout") / 1e6 or None
        limit = failures.limit_of(self._timeout, parameter, timeout)
        return failures.explained(error, call, now=self._loop.time(), limit=limit, delays=self._delays)

    def bundle_size(self, request: Request) -> int:
        """How many requests just like this one are worth beginning as one."""
        queues, inputs = self._queues, request.inputs
        if not queues or self._loop.time() < self._bundles_from or not all(q.flow.is_quick for q in queues):
            return 1
        rows = [len(a) if a.ndim and name in self._rows_first else 0 for name, a in inputs.items()]
        # Unequal rows may be a broadcast input, which would lose its place among the merged ones.
        return max(min([q.max_rows for q in queues]) // rows[0], 1) if len(set(rows)) == 1 and rows[0] else 1

    def fits_one_pass(self, request: Request) -> bool:
        """Whether the request is known to be too small for a stream to gain anything."""
        if not self.keeps_rows:
            return False
        return all(
            sum(request.inputs[tensor.name].shape[tensor.batch_axis :][:1]) <= self.graph.max_rows
            for tensor in self.signature.inputs
            if tensor.batch_axis is not None and tensor.name in request.inputs
        )

    def refused(self, error: ServingError) -> None:
        """Count a request that a transport could not even read."""
        self._counts[error.kind].inc()

    def _read_options(self, request: Request, call: Call) -> None:
        if parameters := request.parameters:
            call.priority = _whole(parameters, "priority")
            if microseconds := _whole(parameters, "timeout"):
                call.deadline = min(call.deadline, self._loop.time() + microseconds / 1e6)
            for tensor in self._scalars:
                if tensor.name in parameters:
                    if tensor.name in request.inputs:
                        raise InvalidError(
                            f"input {tensor.name!r} came as a tensor and as a parameter; give one"
                        )
                    request.inputs[tensor.name] = scalar(
                        tensor.name, tensor.datatype, parameters[tensor.name]
                    )
        if request.outputs is not None:
            if unknown := [name for name in request.outputs if name not in self._outputs]:
                raise InvalidError(
                    f"unknown output {listed(unknown)}; the outputs are {listed(self._outputs)}"
                )
            if list(request.outputs) != list(self._outputs):
                call.outputs = tuple(request.outputs)

    def response(self, exchange: Exchange, outputs: Tensors) -> Response:
        request, call, parameters = exchange.request, exchange.call, self._parameters
        if call.missing:
            parameters = {**parameters, "missing_members": ",".join(sorted(call.missing))}
        if call.outputs is not None:
            outputs = {name: outputs[name] for name in call.outputs if name in outputs}
        return Response(self.name, outputs, parameters, request.id)

    def _top_classes(self, request: Request) -> TopClasses | None:
        counts = [
            (self._outputs[name], count)
            for name, own in (request.outputs or {}).items()
            if (count := _whole(own, "classification"))
        ]
        return TopClasses(counts) if counts else None

    def _record(self, request: Request, outcome: str, started: float, call: Call) -> None:
        now, span = time.perf_counter(), call.span
        self._counts[outcome].inc(call.callers)
        self._seconds.observe(now - started, call.callers)
        if span is not None:
            span.set_attribute("ensemble.request.id", (request.id or "")[:128])
            tracing.end(span, outcome)
        # Only the kind of an error is logged: its text may quote the caller's data.
        if outcome not in ("ok", "cancelled", "invalid") and now >= self._next_log:
            self._next_log = now + _SECONDS_BETWEEN_LOGS
            fields = {"model": self.name, "outcome": outcome, "request_id": (request.id or "")[:128]}
            log.warning("a request failed", extra={"fields": fields | tracing.log_fields(span)})


def _whole(parameters: Parameters, name: str) -> int:
    value = parameters.get(name, 0)
    if type(value) is not int or not 0 <= value < 2**63:
        raise InvalidError(f"parameter {name!r}: expected a whole number of 0 or more, but got {value!r:.80}")
    return value
