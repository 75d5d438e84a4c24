"""Serves a random case with the real endpoint, graph and batchers, and records what each side saw."""

import asyncio
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np

from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.errors import (
    LostReplicaError,
    MixedRowsError,
    ModelError,
    ServingError,
    UnavailableError,
    as_serving_error,
)
from ensemble_runtime.graph.plan import plan_graph
from ensemble_runtime.protocol.messages import Request
from ensemble_runtime.requests.endpoint import Endpoint
from ensemble_runtime.signature import Signature, TensorType
from ensemble_runtime.spec.parse import parse_service
from ensemble_runtime.tensors import DTYPES
from tests.graph.graphs import now
from tests.graph.randomized.cases import SERVICE_TIMEOUT
from tests.graph.randomized.models import IDS_EACH, TYPES, Model
from tests.serving import service

_LINK_SECONDS = 0.0005  # each way


@dataclass
class Ending:
    """What a caller got. It holds no arrays and no exception, so that it keeps no tensor alive."""

    seconds: float
    outputs: dict | None = None
    missing: frozenset = frozenset()
    error: str | None = None  # its kind
    message: str = ""
    shared_a_group: bool = False


class Service:
    def __init__(self, case, linked, tracer):
        self.case = case
        self.endings = defaultdict(list)  # by the request's number
        self.gone = set()  # the requests that have been answered, or have left
        self.work = defaultdict(Counter)  # by model, what it has been given
        self.failed = set()  # the models that have failed a call
        self.refusing = set()  # the models whose queues have refused one
        self.called_too_late = []
        self.events = set()
        self.arrays = []  # weak references to all that requests brought and models made
        self.batchers = []
        self._tracer = tracer
        spec = parse_service(service(case.spec())).spec
        queues = {name: self._queue(model, linked) for name, model in case.models.items()}
        by_step = {step.name: queues[step.model] for step in spec.steps if step.model}
        self._endpoint = Endpoint("test", plan_graph(spec.steps, spec.outputs, by_step), "1", SERVICE_TIMEOUT)

    def _queue(self, model, linked):
        policy = Policy(delay=model.delay, max_queued_rows=model.max_queued_rows)
        if not linked or model.kind == "remote":
            return _WatchedBatcher(self, model, _Link(self, model, [_Instance(self, model)], 0), policy)
        second = policy._replace(delay=0, is_second_queue=True)
        pods = [_WatchedBatcher(self, model, _Instance(self, model), second) for _ in range(model.replicas)]
        return _WatchedBatcher(self, model, _Link(self, model, pods, _LINK_SECONDS), policy, linked=True)

    def array(self, kind, value, length=0):
        datatype, *dims = TYPES[kind].split()
        array = np.array(value, DTYPES[datatype])
        if len(dims) == 2 and not value:
            array = np.empty((0, {"columns": 2, "tokens": length}.get(kind, 3)), array.dtype)
        self.arrays.append(weakref.ref(array))
        return array.T if kind == "columns" else array

    async def send(self, ask):
        await asyncio.sleep(ask.arrives)
        span = self._tracer.start_span("request") if ask.is_traced else None
        calling = asyncio.create_task(self._call(ask, span))
        if ask.leaves:
            seconds, turns = ask.leaves
            await asyncio.wait([calling], timeout=seconds)
            for _ in range(turns):
                await asyncio.sleep(0)
            calling.cancel()
        await asyncio.wait([calling])
        if span:
            span.end()
        assert calling.cancelled() or calling.result() is None

    async def _call(self, ask, span):
        started = now()

        def record(response, shared_a_group=False):
            ending = Ending(now() - started, shared_a_group=shared_a_group)
            if isinstance(response, ServingError):
                ending.error = response.kind
                ending.message = str(response)
            else:
                ending.outputs = self._rows(response.outputs)
                ending.missing = frozenset(
                    filter(None, response.parameters.get("missing_members", "").split(","))
                )
            self.endings[ask.number].append(ending)
            self.gone.add(ask.number)
            return ending

        try:
            if ask.way == "submit":
                await self._submit(ask, span, record)
            elif ask.way == "stream":
                await self._stream(ask, span, record)
            elif ask.way == "infer":
                record(await self._endpoint.infer(self._request(ask), span))
            else:
                request = self._request(replace(ask, timeout=None))
                record(await self._endpoint.infer_lingering(request, span, ask.timeout))
        except ServingError as error:
            record(error)
        except asyncio.CancelledError as error:
            error.__traceback__ = None  # a task keeps this error, whose frames hold the request
            raise
        finally:
            self.gone.add(ask.number)

    async def _submit(self, ask, span, record):
        """With no future in between, a second reply or one after leaving is seen."""
        answered = asyncio.Event()

        def reply(response, place):
            if ask.number in self.gone:
                self.called_too_late.append(("reply", ask.number))
            if isinstance(response, ServingError):
                record(response)
            else:
                record(response.of_request(place, None), any(len(a) > 1 for a in response.outputs.values()))
            answered.set()

        pending = self._endpoint.submit(self._request(ask), reply, span)
        try:
            await answered.wait()
        finally:
            pending.leave()

    async def _stream(self, ask, span, record):
        slices = defaultdict(list)
        responses = self._endpoint.stream(self._request(ask), span)
        try:
            async for response, is_last in responses:
                if is_last:
                    ending = record(response)
                    for name, parts in slices.items():
                        assert name not in ending.outputs
                        ending.outputs[name] = [row for _, rows in sorted(parts) for row in rows]
                        self.events |= {"a stream of several slices"} if len(parts) > 1 else set()
                    return
                for name, rows in self._rows(response.outputs).items():
                    slices[name].append((response.parameters["row_offset"], rows))
                if not ask.timeout:  # a slow reader, who would be late to hear of a deadline
                    await asyncio.sleep(0.001 * (ask.number % 2))
        finally:
            await responses.aclose()

    def _request(self, ask):
        parameters = {"priority": ask.priority} if ask.priority else {}
        if ask.timeout:
            parameters["timeout"] = round(ask.timeout * 1e6)
        inputs = {}
        for name, value in ask.values.items():
            if isinstance(value, int) and ask.scalars_as_parameters:
                parameters[name] = value
            else:
                inputs[name] = self.array(self.case.sent[name], value, ask.length)
        outputs = ask.outputs and {
            n: {"classification": top} if top else {} for n, top in ask.outputs.items()
        }
        return Request(inputs, parameters, outputs)

    def _rows(self, outputs):
        return {name: _as_rows(self.case.outputs[name].kind, array) for name, array in outputs.items()}


def _as_rows(kind, array):
    return (array.T if kind == "columns" else array).tolist()


class _WatchedBatcher(Batcher):
    def __init__(self, service, model, inner, policy, linked=False):
        super().__init__(model.name, inner, policy, linked)
        self._service = service
        service.batchers.append(self)

    def admit(self, *arguments):
        admitted, refusal = super().admit(*arguments)
        if refusal:
            self._service.refusing.add(self.name)
        return admitted, refusal


def _signature(model):
    def tensor(name, rows, **fields):
        datatype, *dims = TYPES[name].replace("ROWS", rows).split()
        shape = [int(dim) if dim.lstrip("-").isdigit() else dim for dim in dims]
        return TensorType(name, datatype, tuple(shape), **fields)

    rows = {"batched": "batch", "remote": "-1"}.get(model.kind, "rows")
    inputs = [
        tensor(
            name,
            rows,
            default=model.defaults.get(name),
            pad_value=0 if name == "tokens" else None,
            broadcast=name == "query",
        )
        for name in model.takes
    ]
    rows = "count" if model.kind == "one-to-many" else rows
    outputs = [
        tensor(name, rows, labels=model.labels if name in ("scores", "classes") else None)
        for name in model.gives
    ]
    return Signature(tuple(inputs), tuple(outputs))


@dataclass
class _Instance:
    """A loaded model."""

    service: Service
    model: Model

    def __post_init__(self):
        self.signature = _signature(self.model)
        self.max_rows = self.model.max_rows
        self.max_in_flight = self.model.instances

    def infer(self, arrays, call):
        sizes = self.signature.check_inputs(arrays)
        inputs = {name: _as_rows(name, array) for name, array in arrays.items()}
        self.service.work[self.model.name].update(self.model.work_in(inputs))
        if self.model.kind == "batched" and any(0 in row for row in inputs.get("tokens", ())):
            self.service.events.add("a padded batch")
        call.seconds = self.model.seconds or 0.0001
        if self.model.seconds is not None:
            return asyncio.create_task(self._later(inputs, sizes, call))
        answer = asyncio.get_running_loop().create_future()
        answer.set_result(self._now(inputs, sizes, call))
        return answer

    async def _later(self, inputs, sizes, call):
        await asyncio.sleep(self.model.seconds * self.service.case.chance.choice([1, 1, 2]))
        return self._now(inputs, sizes, call)

    def _now(self, inputs, sizes, call):
        model = self.model
        # Not every batch shows it, so others may succeed meanwhile.
        if model.fault == "mixes rows" and call.regrouped and self.service.case.chance.random() < 0.4:
            self.service.failed.add(model.name)
            self.service.events.add("mixed rows")
            raise MixedRowsError("its rows affect each other")
        if model.fault_for(inputs["ids"]) == "raises":
            self.service.failed.add(model.name)
            raise ModelError("an unlucky row")
        outputs = model.compute(inputs)
        return {name: self.service.array(name, rows, sizes.get("length")) for name, rows in outputs.items()}


class _Link:
    """The way from the first queue to a model, or to its pods' queues. Calls are lost or held up here."""

    def __init__(self, service, model, replicas, seconds):
        self.signature = replicas[0].signature
        self.max_rows = model.max_rows
        self.max_in_flight = model.instances * (2 * len(replicas) if seconds else 1)
        self._service = service
        self._model = model
        self._replicas = replicas
        self._seconds = seconds

    def infer(self, arrays, call):
        model, service = self._model, self._service
        inputs = {name: arrays[name].tolist() for name in ("ids", "number") if name in arrays}
        work = model.work_in(inputs)
        if model.kind != "batched" and work[0] // IDS_EACH in service.gone:
            service.called_too_late.append((model.name, work))
        fault = model.fault_for(inputs["ids"])
        if model.fault == "loses replicas" and not call.suspect and service.case.chance.random() < 0.3:
            service.events.add("a replica lost by chance")
            fault = "crashes"
        if fault and fault != "raises":
            service.failed.add(model.name)
            if fault != "is down":
                service.work[model.name].update(work)
            return asyncio.create_task(self._fail(fault))
        replica = service.case.chance.choice(self._replicas)
        if self._seconds:
            return asyncio.create_task(self._cross(replica, arrays, call))
        return replica.infer(arrays, call)

    async def _fail(self, fault):
        if fault == "is down":
            raise UnavailableError("it has no replica")
        if fault == "crashes":
            await asyncio.sleep(0.001)
            raise LostReplicaError("it lost a replica")
        await asyncio.Event().wait()

    async def _cross(self, replica, arrays, call):
        await asyncio.sleep(self._seconds)
        own = replace(call, deadline=call.deadline + self._seconds, failures={})
        try:
            outputs = await replica.infer(arrays, own)
        except ServingError as error:
            raise type(error)(str(as_serving_error(error))) from None
        await asyncio.sleep(self._seconds)
        call.seconds = own.seconds
        call.failures = {place: type(error)(str(error)) for place, error in own.failures.items()}
        self._service.events |= {"a batch halved in the model's pod"} if own.failures else set()
        return outputs
