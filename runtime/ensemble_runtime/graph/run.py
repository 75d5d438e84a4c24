"""One call's way through a graph. A step starts the moment its inputs exist.

A step's result is its tensors or its error. An error flows on like any result, so a quorum can absorb it,
and fails the call when it reaches an output. Whatever can no longer matter is cancelled. Callbacks, and
not a task for each step, because a task costs more than a small model.
"""

import asyncio
import time
from functools import partial
from typing import NamedTuple, TypeAlias

from prometheus_client import Histogram

from ensemble_runtime import metrics, tracing
from ensemble_runtime.errors import DeadlineError, ServingError, UnavailableError, as_serving_error
from ensemble_runtime.graph import cascade
from ensemble_runtime.graph.nodes import CombineNode, ModelNode, Node, Partial, Wire
from ensemble_runtime.graph.stream import stream_rows
from ensemble_runtime.graph.watch import Watch
from ensemble_runtime.servable import Answer, Call
from ensemble_runtime.spec.service import REQUEST
from ensemble_runtime.tensors import Array, Tensors

Result: TypeAlias = Tensors | Partial | ServingError


class Route(NamedTuple):
    nodes: list[Node]
    readers: dict[str, list[Node]]
    outputs: dict[str, Wire]
    ends: set[str]  # the steps that the outputs come from
    timers: dict[str, Histogram]
    watch: Watch


class Run:
    __slots__ = ("_call", "_results", "_route", "_running", "_timers", "answer")

    def __init__(self, route: Route, inputs: Tensors, call: Call) -> None:
        self._route, self._call = route, call
        self._results: dict[str, Result] = {}
        self._running: dict[str, Answer] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        call.steps = self._running
        self.answer: Answer = asyncio.get_running_loop().create_future()
        self.answer.add_done_callback(self._abandon)
        self._settle(REQUEST, inputs)

    def _settle(self, name: str, result: Result) -> None:
        route, results = self._route, self._results
        if self.answer.done():
            return
        results[name] = result
        if name in route.ends:
            if isinstance(result, ServingError):
                self.answer.set_exception(result)
                return
            if results.keys() >= route.ends:
                self._respond()
                return
        for node in route.readers.get(name, ()):
            if node.name not in results and node.name not in self._running and not self.answer.done():
                self._advance(node)

    def _advance(self, node: Node) -> None:
        try:
            if isinstance(node, ModelNode):
                result = self._start(node)
            elif isinstance(node, CombineNode):
                result = self._combine(node)
            else:
                raise UnavailableError("its model has not been reached yet")
        except Exception as error:
            result = as_serving_error(error).within(f"step {node.name!r}")
        if result is not None:
            early = not all(map(self._results.__contains__, node.reads))
            self._settle(node.name, result)
            if early:
                self._prune()

    def _start(self, node: ModelNode) -> Result | None:
        sources = [self._results.get(read) for read in node.reads]
        for source in sources:
            if isinstance(source, ServingError):
                return source
        if None in sources:
            return None
        inputs = dict(node.defaults)
        for name, wire in node.inputs.items():
            array = self._read(wire, required=name not in node.defaults)
            if array is not None:
                inputs[name] = array
        matched = None
        if node.when:
            tested = self._read(node.when.wire, required=True)
            assert tested is not None
            matched, inputs = cascade.select(node.when, tested, node.model.signature, inputs)
            if len(matched) and not matched.any():
                return Partial(matched, {})

        outer, loop = self._call, self.answer.get_loop()
        call = Call(outer.deadline, outer.priority, None, outer.retry, outer.suspect)
        if node.timeout:
            call.deadline = min(call.deadline, loop.time() + node.timeout)
        if outer.span is not None:
            call.span = tracing.child(f"step {node.name}", outer.span)
        started = time.perf_counter()
        if outer.emit and self._streams(node):
            names = {
                name: wire.tensor for name, wire in self._route.outputs.items() if wire.step == node.name
            }
            keep = bool(self._route.readers.get(node.name))
            answer: Answer = loop.create_task(stream_rows(node.model, inputs, call, outer.emit, names, keep))
        else:
            answer = node.model.infer(inputs, call)
        if call.span is not None:
            tracing.end_with(call.span, answer)
        if node.timeout:
            self._timers[node.name] = loop.call_later(node.timeout, self._time_out, node)
        self._running[node.name] = answer
        answer.add_done_callback(partial(self._finish, node.name, matched, started))
        return None

    def _streams(self, node: Node) -> bool:
        return isinstance(node, ModelNode) and node.name in self._route.ends and node.model.signature.batched

    def _read(self, wire: Wire, required: bool) -> Array | None:
        tensors = self._results[wire.step]
        assert isinstance(tensors, dict)
        array = tensors.get(wire.tensor)
        if array is None and required:
            raise UnavailableError(f"{wire.step}.{wire.tensor} is missing")
        return array

    def _finish(self, name: str, matched: Array | None, started: float, answer: Answer) -> None:
        error = None if answer.cancelled() else answer.exception()
        self._route.timers[name].observe(time.perf_counter() - started)  # also if it was cut short
        if name not in self._running:
            return
        self._stop(name)
        if error is not None:
            self._settle(name, as_serving_error(error).within(f"step {name!r}"))
        else:
            self._settle(name, answer.result() if matched is None else Partial(matched, answer.result()))

    def _time_out(self, node: ModelNode) -> None:
        self._stop(node.name)
        self._settle(node.name, DeadlineError(f"step {node.name!r}: no answer within its {node.timeout:g}s"))

    def _combine(self, node: CombineNode) -> Result | None:
        answered: dict[int, Tensors | Partial] = {}
        failed: dict[str, ServingError] = {}
        waiting = False
        for index, read in enumerate(node.reads):
            result = self._results.get(read)
            if result is None:
                waiting = True
            elif isinstance(result, ServingError):
                failed[read] = result
            else:
                answered[index] = result
                # What a fallback's later members say cannot change an answer that is already whole.
                whole = node.method == "fallback" and not waiting and not isinstance(result, Partial)
                if whole and len(answered) >= node.quorum:
                    break
        if len(node.reads) - sum([read in failed for read in node.reads]) < node.quorum:
            return next(iter(failed.values()))
        if waiting:
            return None
        for member in failed:
            metrics.ABSENT.labels(node.name, member).inc()
            self._call.missing = dict.fromkeys([*self._call.missing, member])
        if node.method == "fallback":
            return {joint.type.name: cascade.fall_back(joint, answered) for joint in node.joints}
        combined = {}
        for joint in node.joints:
            arrays = {
                index: array
                for index in answered
                if (name := joint.tensors[index]) is not None
                and (array := self._read(Wire(node.reads[index], name), node.method != "all")) is not None
            }
            if arrays:
                combined[joint.type.name] = array = joint.join(arrays)
                self._route.watch.compare(node, joint, arrays, array)
        return combined

    def _respond(self) -> None:
        streamed = {node.name for node in self._route.nodes if self._streams(node)} if self._call.emit else ()
        outputs = {
            name: array
            for name, wire in self._route.outputs.items()
            if wire.step not in streamed and (array := self._read(wire, required=False)) is not None
        }
        if not self._running:
            self.answer.remove_done_callback(self._abandon)
        self.answer.set_result(outputs)

    def _prune(self) -> None:
        """Stop the steps that only settled steps would have read."""
        wanted = set(self._route.ends)
        for node in reversed(self._route.nodes):
            if node.name in self._results:
                continue
            if node.name in wanted:
                wanted.update(node.reads)
            else:
                self._stop(node.name)
                self._results[node.name] = UnavailableError(f"step {node.name!r} was not needed")

    def _stop(self, name: str) -> None:
        if name in self._running:
            self._running.pop(name).cancel()
        if name in self._timers:
            self._timers.pop(name).cancel()

    def _abandon(self, _: Answer) -> None:
        for name in list(self._running):
            self._stop(name)
        # An error holds its traceback, and that this run: let go, so that the tensors are freed at once.
        self._results.clear()
