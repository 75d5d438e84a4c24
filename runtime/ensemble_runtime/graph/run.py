"""One call's way through a graph. A step starts the moment its inputs exist.

A step's result is its tensors or its error. An error flows on like any result, so a quorum can absorb it,
and fails the call when it reaches an output. Whatever can no longer matter is cancelled. Callbacks, and
not a task for each step, because a task costs more than a small model.
"""

import asyncio
import time
from functools import partial
from typing import Any

import numpy as np

from ensemble_runtime.errors import (
    DeadlineError,
    OverloadedError,
    ServingError,
    TooLateError,
    UnavailableError,
    as_serving_error,
)
from ensemble_runtime.graph import cascade
from ensemble_runtime.graph.axes import fit_empty
from ensemble_runtime.graph.broadcast import broadcast
from ensemble_runtime.graph.members import gather, required
from ensemble_runtime.graph.nodes import CombineNode, ModelNode, Node, Partial, Result
from ensemble_runtime.graph.route import Route
from ensemble_runtime.graph.stream import stream_rows
from ensemble_runtime.observability import metrics, tracing
from ensemble_runtime.servable import Answer, Call
from ensemble_runtime.spec.service import REQUEST
from ensemble_runtime.tensors import Array, Tensors


class Run:
    __slots__ = ("_admitted", "_call", "_given", "_results", "_route", "_running", "_timers", "answer")

    def __init__(self, route: Route, inputs: Tensors, call: Call) -> None:
        self._route, self._given, self._call = route, inputs, call
        self._results: dict[str, Result] = {}
        self._running: dict[str, asyncio.Future[Any]] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._admitted = 0  # steps that were handed to their models, and not refused
        call.steps = self._running
        self.answer: Answer = asyncio.get_running_loop().create_future()
        self.answer.add_done_callback(self._abandon)
        self._settle(REQUEST, route.defaults | inputs if route.defaults else inputs)

    def _settle(self, name: str, result: Result) -> None:
        route, results = self._route, self._results
        if self.answer.done():
            return
        results[name] = result
        if name in route.ends:
            if isinstance(result, ServingError):
                self._call.begun |= self._admitted > 0
                self.answer.set_exception(result)
                return
            if results.keys() >= route.ends:
                self._respond()
                return
        for source in route.sources.get(name, ()):
            if source in results and all(reader.name in results for reader in route.readers[source]):
                results[source] = {}  # or a long pipeline would hold every step's tensors until it ends
        for node in route.readers.get(name, ()):
            if node.name not in results and node.name not in self._running and not self.answer.done():
                self._advance(node)

    def _advance(self, node: Node, late: bool = False) -> None:
        result: Result | asyncio.Future[Result] | None
        try:
            if isinstance(node, ModelNode):
                result = self._start(node)
            elif isinstance(node, CombineNode):
                result = gather(node, self._results, late, self._call, self._route.watch)
            else:
                raise UnavailableError("its model has not been reached yet")
        except Exception as error:
            result = as_serving_error(error).within(f"step {node.name!r}")
        if result is None:
            return
        if self._timers:
            self._stop(node.name)
        if isinstance(result, asyncio.Future):
            self._running[node.name] = result
            result.add_done_callback(partial(self._combined, node))
        else:
            self._conclude(node, result)

    def _combined(self, node: Node, work: asyncio.Future[Result]) -> None:
        """A combine step that ran on a thread has ended."""
        error = None if work.cancelled() else work.exception()
        if self._running.pop(node.name, None):
            place = f"step {node.name!r}"
            self._conclude(node, work.result() if error is None else as_serving_error(error).within(place))

    def _conclude(self, node: Node, result: Result) -> None:
        early = not all(map(self._results.__contains__, node.reads))
        self._settle(node.name, result)
        if early:
            self._prune()

    def _start(self, node: ModelNode) -> Result | None:
        """The step's result if that is known without its model; None while it waits or runs."""
        results, waiting = self._results, False
        for read in node.reads:
            source = results.get(read)
            if isinstance(source, ServingError):
                return source
            waiting = waiting or source is None
        if waiting:
            return None
        inputs, empty = dict(node.defaults), False
        for name, (step, tensor) in node.inputs.items():
            # The request as it came, since each model has its own defaults.
            source = self._given if step == REQUEST else self._tensors(step)
            if tensor in source or name not in inputs:
                inputs[name] = array = required(source, step, tensor)
                empty = empty or not array.size
        if empty:
            inputs = fit_empty(node.model.signature.inputs, inputs)
        if node.model.signature.broadcast_inputs:
            inputs = broadcast(node.model.signature, inputs)
        if not node.when:
            self._launch(node, inputs, None)
            return None
        step, tensor = node.when.wire
        matched = cascade.matching(node.when, required(self._tensors(step), step, tensor))
        inputs = cascade.select_inputs(node.when, matched, inputs)
        if not (count := np.count_nonzero(matched)):
            return Partial(matched, {})
        self._launch(node, inputs, None if count == matched.size else matched)
        return None

    def _tensors(self, step: str) -> Tensors:
        tensors = self._results[step]
        assert isinstance(tensors, dict)
        return tensors

    def _launch(self, node: ModelNode, inputs: Tensors, matched: Array | None) -> None:
        route, outer, loop = self._route, self._call, self.answer.get_loop()
        for timed in route.clocks.get(node.name, ()):
            begun = timed.name in self._timers or timed.name in self._running or timed.name in self._results
            if timed.timeout and not begun:
                self._timers[timed.name] = loop.call_later(timed.timeout, self._time_out, timed)
        call = Call(outer.deadline, outer.priority, None, outer.retry, outer.suspect, callers=outer.callers)
        call.regrouped = outer.regrouped
        if node.timeout:
            call.deadline = min(call.deadline, loop.time() + node.timeout)
        if outer.span is not None:
            call.span = tracing.child(f"step {node.name}", outer.span)
        started = time.perf_counter()
        if outer.emit and node.name in route.streams:
            names = {name: tensor for name, (step, tensor) in route.outputs.items() if step == node.name}
            keep = node.name in route.readers
            answer: Answer = loop.create_task(stream_rows(node.model, inputs, call, outer.emit, names, keep))
        else:
            try:
                answer = node.model.infer(inputs, call)
            except ServingError as error:  # refused at once: it ends as any failure does, span and all
                answer = loop.create_future()
                answer.set_exception(as_serving_error(error))  # which drops the traceback
        if call.span is not None:
            tracing.end_with(call.span, answer)
        self._running[node.name] = answer
        self._admitted += 1
        if answer.done():  # a short pass, run on the spot
            self._finish(node.name, matched, call, started, answer)
            return
        if node.timeout:
            self._timers[node.name] = loop.call_later(node.timeout, self._time_out, node)
        answer.add_done_callback(partial(self._finish, node.name, matched, call, started))

    def _finish(self, name: str, matched: Array | None, call: Call, started: float, answer: Answer) -> None:
        error = UnavailableError("its call was cancelled") if answer.cancelled() else answer.exception()
        self._route.seconds[name].observe(time.perf_counter() - started)  # also if it was cut short
        if name not in self._running:
            return
        self._stop(name)
        self._call.seconds += call.seconds
        if error is not None:
            if isinstance(error, OverloadedError) and not call.begun:
                self._admitted -= 1
            if isinstance(error, DeadlineError | TooLateError) and call.deadline < self._call.deadline:
                self._call.late_step = name
            self._fail(name, as_serving_error(error))
        else:
            self._settle(name, answer.result() if matched is None else Partial(matched, answer.result()))

    def _time_out(self, node: ModelNode | CombineNode) -> None:
        self._stop(node.name)
        self._call.late_step = node.name
        if isinstance(node, CombineNode):
            self._advance(node, late=True)
        else:
            self._fail(node.name, DeadlineError(f"no answer within its {node.timeout:g}s"))

    def _fail(self, name: str, error: ServingError) -> None:
        if self._call.callers == 1 or isinstance(error, DeadlineError):  # or its requests will be run again
            metrics.STEP_FAILURES.labels(name, error.kind).inc(self._call.callers)
        self._settle(name, error.within(f"step {name!r}"))

    def _respond(self) -> None:
        sent = self._route.streams if self._call.emit else ()
        outputs = {
            name: array
            for name, (step, tensor) in self._route.outputs.items()
            if step not in sent and (array := self._tensors(step).get(tensor)) is not None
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
        for name in [*self._running, *self._timers]:
            self._stop(name)
        # An error holds its traceback, and that this run: let go, so that the tensors are freed at once.
        self._results.clear()
        self._given = {}
