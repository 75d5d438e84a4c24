"""One served name. Every transport hands its requests to this, which gathers like ones into groups.

A trip through the graph costs more in Python than a quick model does, so requests that arrive together and
differ only in their values take one trip. `graph/run.py` splits a group wherever that could change what one
of its requests gets. A group waits here only while more requests are arriving, and never for a busy model.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeAlias, TypeVar

from ensemble_runtime import limits
from ensemble_runtime.batching import rows
from ensemble_runtime.errors import InvalidError, ServingError
from ensemble_runtime.graph.broadcast import broadcast
from ensemble_runtime.graph.explain import NOT_ALLOWED, ExplainedRun
from ensemble_runtime.graph.keeps_rows import aligns_rows, keeps_rows
from ensemble_runtime.graph.nodes import ModelNode
from ensemble_runtime.graph.plan import Plan
from ensemble_runtime.graph.route import Route, route_of
from ensemble_runtime.graph.run import Caller, Job, Run
from ensemble_runtime.graph.stream import Emit
from ensemble_runtime.protocol.classification import top_classes
from ensemble_runtime.protocol.codec import Codec
from ensemble_runtime.protocol.messages import GroupResponse, Parameters, Request, Response
from ensemble_runtime.protocol.row import RowLayout
from ensemble_runtime.requests import failures
from ensemble_runtime.requests.linger import Linger
from ensemble_runtime.requests.options import (
    Options,
    Timeout,
    inputs_of,
    options_of,
    timeout_of,
    with_scalars,
)
from ensemble_runtime.spec.service import REQUEST
from ensemble_runtime.tensors import Tensors, is_long

# Called once, unless the caller leaves first, with an error or a response and the request's place in it.
Reply: TypeAlias = Callable[[GroupResponse | ServingError, int], None]
Finish: TypeAlias = Callable[[Run[Any], Tensors | ServingError], None]

C = TypeVar("C", bound=Codec[Any])

_GROUP_ROWS = 32  # or the largest `maxBatchSize`, if that is more


@dataclass(slots=True, eq=False)
class Pending(Caller):
    """A request that has been submitted."""

    inputs: Any  # its tensors, or the values of its row; None once its group starts
    timeout: Timeout
    reply: Reply

    def leave(self) -> None:
        self.inputs = None
        if self.run:
            self.run.leave(self)


@dataclass(slots=True)
class Group:
    options: Options
    rows_each: int
    capacity: int  # in requests
    opened: int  # how many requests the endpoint had had by then
    callers: list[Pending]
    emit: Emit | None = None
    layout: RowLayout | None = None  # where its requests came as rows


class Endpoint:
    def __init__(self, name: str, plan: Plan, revision: str, timeout: float, explains: bool = False) -> None:
        models = [node.model for node in plan.nodes if isinstance(node, ModelNode)]
        takes_strings = any(tensor.datatype == "BYTES" for tensor in plan.signature.inputs)
        self.name = name
        self.plan = plan
        self.signature = plan.signature
        self.explains = explains  # whether a request may ask for the record of its steps
        self.keeps_rows = keeps_rows(plan)
        # As codecs see it. Row i of an output answers row i of the inputs only if the graph aligns them.
        self.record_signature = plan.signature if aligns_rows(plan) else plan.signature.with_whole_outputs()
        self.max_rows = max((model.max_rows for model in models), default=1)
        self.long_bytes = limits.LONG_STRINGS_BYTES if takes_strings else limits.LONG_BYTES
        self._loop = asyncio.get_running_loop()
        self._parameters: Parameters = {"revision": revision}
        if json_outputs := [tensor.name for tensor in plan.signature.outputs if tensor.is_json]:
            self._parameters["json_outputs"] = ",".join(json_outputs)
        self._counts_tokens = any(model.signature.counts_tokens for model in models)
        self._models = models
        self._default_options = Options()
        self._default_timeout = Timeout(timeout, "`spec.timeout`")
        self._layouts = rows.Layouts(self.signature)
        self._route = lru_cache(256)(partial(route_of, plan))
        self._codecs: dict[type, Any] = {}
        self._groups: dict[Hashable, Group] = {}  # those that have not started, oldest first
        self._arrivals = 0
        self._is_gathering = False
        self._linger = Linger()

    def codec(self, kind: type[C]) -> C:
        if kind not in self._codecs:
            self._codecs[kind] = kind(self.record_signature, self.plan.whole)
        codec: C = self._codecs[kind]
        return codec

    def submit(
        self, request: Request, reply: Reply, span: Any = None, seconds: float | None = None
    ) -> Pending:
        """Serve a request with no task and no future. An invalid one is refused by an exception.

        `reply` may be called before this returns. The caller may have only so many `seconds` left.
        """
        caller = self._add(request, reply, span, seconds)
        if self._groups and not self._is_gathering:
            self._is_gathering = True
            self._loop.call_soon(self._gather, self._arrivals)
        return caller

    async def infer(self, request: Request, span: Any = None, seconds: float | None = None) -> Response:
        answer: asyncio.Future[Response] = self._loop.create_future()
        caller = self.submit(request, partial(_set_response, answer, request), span, seconds)
        try:
            return await answer
        finally:
            caller.leave()
            del answer, caller  # or an error, through its traceback, would keep itself and the request alive

    async def infer_lingering(self, request: Request, span: Any, seconds: float | None) -> Response:
        """`infer` for gRPC, whose calls arrive one at a time."""
        self._linger.call_began()
        try:
            return await self.infer(request, span, seconds)
        finally:
            self._linger.call_ended()

    async def stream(
        self, request: Request, span: Any = None, seconds: float | None = None
    ) -> AsyncGenerator[tuple[Response, bool]]:
        """Slices with `row_offset`, then the other outputs, each with whether it is the last."""
        responses: asyncio.Queue[tuple[GroupResponse | ServingError, bool]] = asyncio.Queue()

        async def emit(offset: int, outputs: Tensors) -> None:
            parameters = {**self._parameters, "row_offset": offset}
            responses.put_nowait((GroupResponse(self.name, outputs, parameters, is_long(outputs)), False))
            await responses.join()

        caller = self._add(request, lambda last, _: responses.put_nowait((last, True)), span, seconds, emit)
        try:
            is_last = False
            while not is_last:
                response, is_last = await responses.get()
                if isinstance(response, ServingError):
                    raise type(response)(*response.args)
                yield response.of_request(0, request.id), is_last
                responses.task_done()
        finally:
            caller.leave()

    def seconds_for(self, request: Request) -> float:
        return timeout_of(request, self._default_timeout, None).seconds

    def for_repeated_rows(self) -> "Endpoint | None":
        """Where the rows of a failed request may run again. A remote call may cost, or have side effects."""
        is_remote = any(model.name.startswith("remote/") for model in self._models)
        return self if self.keeps_rows and not is_remote else None

    def fits_one_pass(self, request: Request) -> bool:
        """Whether the request is known to be too small for a stream to gain anything."""
        return self.keeps_rows and all(
            sum(request.inputs[tensor.name].shape[tensor.batch_axis :][:1]) <= self.max_rows
            for tensor in self.signature.inputs
            if tensor.batch_axis is not None and tensor.name in request.inputs
        )

    def _add(
        self,
        request: Request,
        reply: Reply,
        span: Any,
        seconds: float | None = None,
        emit: Emit | None = None,
    ) -> Pending:
        """Put a request in its group, and start the group if that fills it."""
        inputs, options, timeout = request.inputs, self._default_options, self._default_timeout
        if request.parameters or request.outputs or seconds is not None or request.explain:
            timeout = timeout_of(request, timeout, seconds)
            options = options_of(
                request, self.signature, None if timeout is self._default_timeout else timeout
            )
            inputs = inputs_of(request, self.signature)
        row = request.row
        if row and inputs:  # parameters gave more inputs
            inputs, row = row.tensors() | inputs, None
        if self.signature.scalar_inputs:
            inputs = with_scalars(inputs, self.signature)
        if not self.plan.whole:  # a tensor that is unknown now may be meant for a model that is absent
            inputs = {name: array for name, array in inputs.items() if name in self.plan.types[REQUEST]}
        if self.signature.broadcast_inputs and len({array.shape[:1] for array in inputs.values()}) > 1:
            inputs = rows.of_request(broadcast(self.signature, rows.stack((), inputs, 1)), 0)
        layout = row.layout if row else None
        key: tuple[Hashable, ...] = (options, emit, layout)
        for name, array in inputs.items():
            key += (name, array.shape, array.dtype)
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = self._open(layout.example if layout else inputs, options, emit)
            group.layout = layout
        own = row.values if row else inputs
        caller = Pending(self._loop.time() + timeout.seconds, span, None, own, timeout, reply)
        group.callers.append(caller)
        self._arrivals += 1
        if len(group.callers) == group.capacity:
            del self._groups[key]
            self._start(group)
        return caller

    def _open(self, inputs: Tensors, options: Options, emit: Emit | None) -> Group:
        rows_each = self._layouts.of(inputs).rows  # which checks the shapes, for all that join
        if options.explain and not self.explains:
            raise InvalidError(NOT_ALLOWED)
        size = sum([array.nbytes for array in inputs.values()])
        fitting = min(
            max(self.max_rows, _GROUP_ROWS) // max(rows_each, 1), limits.GROUP_BYTES // max(size, 1)
        )
        capacity = 1 if emit or options.explain else max(fitting, 1)
        return Group(options, rows_each, capacity, self._arrivals, [], emit)

    def _gather(self, seen: int, quiet_turns: int = 0) -> None:
        """Let the loop read more requests, until a turn brings none or a full group's worth has come."""
        oldest = next(iter(self._groups.values()), None)
        has_room = oldest is not None and self._arrivals - oldest.opened < max(self.max_rows, _GROUP_ROWS)
        quiet_turns = 0 if self._arrivals > seen else quiet_turns + 1
        expects_more = not quiet_turns or (self._linger.in_flight and self._linger.goes_on(quiet_turns))
        if has_room and expects_more:
            self._loop.call_soon(self._gather, self._arrivals, quiet_turns)
            return
        self._is_gathering = False
        groups, self._groups = self._groups, {}
        for group in groups.values():
            self._start(group)

    def _start(self, group: Group) -> None:
        waiting = [caller for caller in group.callers if caller.inputs is not None]
        callers = self._admitted(group, self._route(group.options.outputs), waiting)
        if not callers:
            return
        each = [caller.inputs for caller in callers if caller.inputs is not None]
        for caller in callers:
            caller.inputs = None
        if group.layout:
            inputs = group.layout.stack(each)
        elif len(each) == 1:
            inputs = rows.stack((), each[0], 1)
        else:
            inputs = {name: rows.stack_arrays([own[name] for own in each]) for name in each[0]}
        self._run(group, callers, inputs, self._finish)

    def _run(self, group: Group, callers: list[Pending], inputs: Tensors, finish: Finish) -> None:
        classify, emit = None, group.emit
        if group.options.classes:
            types = {tensor.name: tensor for tensor in self.signature.outputs}
            classify = partial(top_classes, [(types[name], count) for name, count in group.options.classes])
            emit = emit and partial(_emit_classified, emit, classify)
        route = self._route(group.options.outputs)
        job = Job(route, tuple(inputs), group.options.priority, finish, classify, emit)
        room = group.options.explain
        run = ExplainedRun(job, callers, self.plan, room) if room else Run(job, callers)
        run.start(inputs)

    def _admitted(self, group: Group, route: Route, callers: list[Pending]) -> list[Pending]:
        """Refuse those that a queue further on would refuse, before any model has worked for them."""
        for step, batcher, same_rows, step_seconds in route.queues:
            if not callers or not group.rows_each:
                break
            count = group.rows_each if same_rows else 1
            if group.emit:  # a stream queues a slice at a time
                count = min(count, batcher.max_rows)
            seconds = min(callers[-1].deadline - self._loop.time(), step_seconds)
            admitted, refusal = batcher.admit(len(callers), count, group.options.priority, seconds)
            if refusal:
                for caller in callers[admitted:]:
                    self._fail(caller, refusal.within(f"step {step!r}"), begun=False)
                callers = callers[:admitted]
        return callers

    def _finish(self, run: Run[Pending], result: Tensors | ServingError) -> None:
        if isinstance(result, ServingError):
            for caller in run.callers:
                self._fail(caller, result, begun=run.steps_begun > 0, late_step=run.late_step)
            return
        parameters = self._parameters
        if run.missing:
            parameters = {**parameters, "missing_members": ",".join(sorted(run.missing))}
        response = GroupResponse(self.name, result, parameters, is_long(result))
        if self._counts_tokens:
            response.tokens = [caller.tokens for caller in run.callers]
        if isinstance(run, ExplainedRun):
            response.steps = run.records()
        for place, caller in enumerate(run.callers):
            caller.run = None
            caller.reply(response, place)

    def _fail(self, caller: Pending, error: ServingError, begun: bool, late_step: str = "") -> None:
        caller.run = None
        told = failures.explained(
            error,
            begun=begun,
            timeout=caller.timeout,
            seconds_left=caller.deadline - self._loop.time(),
            late_step=late_step,
            models=self._models,
        )
        caller.reply(told, 0)


def _set_response(
    answer: asyncio.Future[Response], request: Request, response: GroupResponse | ServingError, place: int
) -> None:
    if answer.cancelled():
        return
    if isinstance(response, ServingError):
        answer.set_exception(response)
    else:
        answer.set_result(response.of_request(place, request.id))


async def _emit_classified(
    emit: Emit, classify: Callable[[Tensors], Any], offset: int, outputs: Tensors
) -> None:
    await emit(offset, await classify(outputs))
