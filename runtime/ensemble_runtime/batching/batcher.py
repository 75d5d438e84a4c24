"""A model's queue: groups of requests wait here, and a free instance takes the next batch of their rows.

The same batcher stands before a loaded model, a link to a model's replicas and a model on another server.
A request never pays for its batch-mates: it is answered as soon as its own rows are done, and a failed batch
is run again in halves until the guilty request fails alone.
"""

import asyncio
from collections import deque
from collections.abc import Iterable

from ensemble_runtime.batching import rows
from ensemble_runtime.batching.batch import (
    Batch,
    Deliver,
    Entry,
    Part,
    is_caused_by_rows,
    parts_of,
    whole_requests,
)
from ensemble_runtime.batching.collector import Collector
from ensemble_runtime.batching.flow import Flow
from ensemble_runtime.batching.padding import PassCost
from ensemble_runtime.batching.policy import Policy, Queue
from ensemble_runtime.errors import (
    DeadlineError,
    InvalidError,
    LostReplicaError,
    MixedRowsError,
    ModelError,
    OverloadedError,
    ServingError,
    as_serving_error,
)
from ensemble_runtime.observability import metrics, tracing
from ensemble_runtime.servable import BACKGROUND, DEFAULT_PRIORITY, Answer, Call, Servable
from ensemble_runtime.tensors import Tensors


class Batcher:
    def __init__(self, name: str, inner: Servable, policy: Policy, linked: bool = False) -> None:
        """`linked` says that `inner` is in other pods, each with a queue of its own."""
        self.name = name
        self.signature = inner.signature
        self._signature = inner.signature  # of what is queued, which differs in `whole_requests.py`
        self.policy = policy
        self.max_rows = min(inner.max_rows, policy.max_rows) if self._signature.batched else 1
        self._inner = inner
        self._loop = asyncio.get_running_loop()
        self._layouts = rows.Layouts(self._signature)
        self._queue: Queue[Entry] = Queue(policy if self._signature.batched else Policy(), self.max_rows)
        self._flow = Flow(inner, policy, self._queue, linked)
        self._pass_cost = PassCost()
        self._retries: deque[Batch] = deque()  # these go before the queue
        self._running: dict[Answer, Batch] = {}
        self._is_scheduled = False
        self._timer: asyncio.TimerHandle | None = None
        self._waits = metrics.QUEUE_SECONDS.labels(name)
        queue = self._queue  # not `self`, or the metric would keep an unloaded model in memory
        metrics.QUEUED_ROWS.labels(name).set_function(lambda: queue.rows)

    @property
    def max_in_flight(self) -> int:
        """Two for each instance, so that the next is at hand when a pass ends."""
        return 2 * self._flow.instances

    @property
    def is_idle(self) -> bool:
        """Whether a pass could start now, with nobody waiting for one."""
        return not (self._queue.rows or self._retries) and len(self._running) < self._flow.instances

    def admit(
        self, count: int, rows_each: int, priority: int, seconds_left: float
    ) -> tuple[int, OverloadedError | None]:
        """How many of `count` requests would be let in now, and why the rest would not."""
        if not rows_each:
            return count, None
        return self._flow.admit(
            count, rows_each, priority or DEFAULT_PRIORITY, seconds_left, len(self._running)
        )

    def submit(self, inputs: Tensors, count: int, call: Call, deliver: Deliver) -> Entry:
        """Queue a group of `count` requests. `deliver` is called later, until each has had its result.

        `inputs` are stacked. For a batched model, those without `batch` must be equal for all requests.
        """
        layout = self._layouts.of(rows.of_request(inputs, 0))
        admitted, refusal = self.admit(count, layout.rows, call.priority, call.deadline - self._loop.time())
        if refusal:
            self._loop.call_soon(deliver, range(admitted, count), refusal)
            inputs = {name: array[: max(admitted, 1)] for name, array in inputs.items()}
        if self._signature.batched:
            inputs = rows.unstack(self._signature.inputs, inputs)
        entry = self._entry(inputs, layout, admitted, call, deliver)
        self._enqueue(entry)
        self._dispatch_soon()
        return entry

    def infer(self, inputs: Tensors, call: Call) -> Answer:
        """One request, or one batch from a router.

        A batch that fails is halved here, beside the model, because crossing a link costs more than a pass.
        """
        layout = self._layouts.of(inputs)
        if not 1 <= call.requests <= max(layout.rows, 1) or layout.rows % call.requests:
            raise InvalidError(f"{call.requests} requests cannot have equal shares of {layout.rows} rows")
        if not call.suspect:  # a second try has been admitted already
            _, refusal = self.admit(1, layout.rows, call.priority, call.deadline - self._loop.time())
            if refusal:
                # A copy, or this frame and the error's traceback would keep each other, and the inputs.
                raise type(refusal)(*refusal.args)
        started = None
        if self._can_skip_queue(layout.rows, call):
            is_shared = call.requests > 1
            own = Call(
                call.deadline, regrouped=call.regrouped or is_shared, is_shared=is_shared, sources=[call]
            )
            started = self._call_model(inputs, own)
            self._waits.observe(0)
            if started.done() and not started.exception():  # a short pass, which ran on the spot
                call.seconds = own.seconds
                return started
        if not self._signature.batched:
            inputs = rows.stack((), inputs, 1)
        elif call.requests > 1:
            layout = layout._replace(rows=layout.rows // call.requests)
        answer: Answer = self._loop.create_future()
        collector = Collector(self._signature.results, call, answer)
        entry = self._entry(inputs, layout, call.requests, call, collector.deliver)
        answer.add_done_callback(lambda _: self.drop(entry, range(call.requests)))
        if started:
            entry.taken = entry.rows
            parts = [whole_requests(entry, range(call.requests))]
            self._follow(
                Batch(parts, suspect=call.suspect, rows=entry.rows, call=own), started, entry.arrived
            )
        else:
            self._enqueue(entry)
        self._dispatch_soon()
        return answer

    def drop(self, entry: Entry, requests: Iterable[int]) -> None:
        """Nobody waits for these requests any more. Cancel the batches that only they wanted."""
        if entry.unanswered:
            self._forget(entry, requests, "cancelled")
            self._cancel_unwanted()

    def _can_skip_queue(self, count: int, call: Call) -> bool:
        """Whether so many rows are a batch that a router has made, and its pass could start now."""
        return (
            self.policy.is_second_queue
            and self.is_idle
            and 0 < count <= self.max_rows
            and call.deadline > self._loop.time()
            and call.span is None
        )

    def _entry(self, inputs: Tensors, layout: rows.Layout, count: int, call: Call, deliver: Deliver) -> Entry:
        return Entry(
            rows=layout.rows * count,
            request_rows=layout.rows,
            key=object() if call.suspect else (layout.key, call.priority == BACKGROUND),
            extent=layout.extent,
            rank=0 if call.suspect else call.priority or DEFAULT_PRIORITY,  # a second try has waited its turn
            arrived=self._loop.time(),
            taken=0,
            inputs=inputs,
            layout=layout,
            call=call,
            deliver=deliver,
            unanswered=set(range(count)),
            spread=call.spreads[0] if call.spreads else None,
            weight=self.policy.weigh(inputs) if self.policy.weigh else 1,
        )

    def _enqueue(self, entry: Entry) -> None:
        if entry.rows:
            if entry.call.span is not None:
                entry.span = tracing.child(f"queue {self.name}", entry.call.span)
            self._queue.add(entry)
        elif count := len(entry.unanswered):
            types = self._signature.results
            outputs = rows.stack(types, rows.empty(types, entry.layout.sizes), count)
            self._loop.call_soon(self._answer, entry, range(count), outputs)

    def _dispatch_soon(self) -> None:
        """Not now, so that the groups that arrive in one turn of the loop can share a batch."""
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self, at: float = 0.0) -> None:
        self._is_scheduled = False
        self._stop_timer()
        now = max(self._loop.time(), at)
        # Counted beforehand: passes that end at once must not keep the loop from its other work.
        limit = self._flow.in_flight_limit()
        for free in range(limit - len(self._running), 0, -1):
            if self._retries:
                self._launch(self._retries.popleft(), now)
            elif not self._queue.rows:
                return
            elif batch := self._next_batch(now, free):
                self._launch(batch, now)
            else:
                due = max(self._queue.due(), self._flow.hold_until(len(self._running)))
                if due > now:  # otherwise every request is paused, until one of its batches ends
                    self._timer = self._loop.call_at(due, self._dispatch, due)
                return
        if (self._retries or self._queue.rows) and len(self._running) < self._flow.in_flight_limit():
            self._dispatch_soon()

    def _next_batch(self, now: float, free: int) -> Batch | None:
        """None if it is worth waiting for more rows."""
        if self._flow.hold_until(len(self._running)) > now:
            return None
        passes = self._flow.passes_per_call(free)
        taken = self._queue.take(now, self._pass_cost.overhead, passes, self._flow.cuts_requests)
        if not taken:
            return None
        first = taken[0][0]
        self._waits.observe(now - first.arrived)
        parts = [part for entry, start, stop in taken for part in parts_of(entry, start, stop)]
        return Batch(parts, suspect=first.call.suspect, backlog=self._queue.rows > 0)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _launch(self, batch: Batch, now: float) -> None:
        for part in batch.parts:
            part.entry.launches += 1
            if part.entry.call.deadline <= now:
                self._answer(part.entry, part.requests, DeadlineError("the deadline passed while it waited"))
        batch.parts = [part for part in batch.parts if part.is_wanted]
        if not batch.parts:
            return
        try:
            inputs = batch.prepare(self.name, self._signature)
        except Exception as error:
            self._retry(batch, as_serving_error(error))
            return
        answer = self._call_model(inputs, batch.call)
        if batch.call.span is not None:
            tracing.end_with(batch.call.span, answer)
        self._follow(batch, answer, now)

    def _call_model(self, inputs: Tensors, call: Call) -> Answer:
        try:
            return self._inner.infer(inputs, call)
        except Exception as error:
            answer: Answer = self._loop.create_future()
            answer.set_exception(as_serving_error(error))
            return answer

    def _follow(self, batch: Batch, answer: Answer, started: float) -> None:
        batch.in_flight = max(len(self._running) + 1, self._flow.instances)
        batch.started = started
        if answer.done():  # a short pass, which ran on the spot
            self._settle(batch, answer)
        else:
            self._running[answer] = batch
            answer.add_done_callback(self._batch_ended)

    def _batch_ended(self, answer: Answer) -> None:
        self._settle(self._running.pop(answer), answer)
        if self._queue.rows or self._retries:
            self._dispatch()

    def _settle(self, batch: Batch, answer: Answer) -> None:
        seconds = self._loop.time() - batch.started
        if answer.cancelled():  # its requests have all left, unless the model cancelled itself
            self._flow.record_cancelled(seconds, batch.rows, batch.backlog, batch.in_flight)
            self._fail(batch, ModelError("the model's work was cancelled"))
            return
        try:
            results = list(batch.results(self._signature, answer.result()))
        except Exception as error:
            self._retry(batch, as_serving_error(error))
            return
        self._flow.record_batch(seconds, batch.rows, batch.backlog, batch.in_flight)
        if batch.padded:
            positions, padding = batch.positions(self._signature)
            # A router has counted the positions that it sent.
            metrics.ELEMENTS.labels(self.name).inc(padding if self.policy.is_second_queue else positions)
            metrics.PADDING.labels(self.name).inc(padding)
            self._pass_cost.record(positions, batch.call.seconds)
        else:
            self._flow.record_model_time(batch.call.seconds, batch.rows)
        for part, result in results:
            if not (part.entry.runs_whole and batch.call.regrouped):  # else each is being run again, alone
                self._answer(part.entry, part.requests, result)

    def _retry(self, batch: Batch, error: ServingError) -> None:
        if isinstance(error, MixedRowsError) and batch.call.regrouped:
            for part in batch.parts:
                self._run_whole(part, error)
        elif is_caused_by_rows(error) and (halves := batch.halves()):
            self._retries += halves
        elif isinstance(error, LostReplicaError) and self._signature.batched and not batch.suspect:
            # Any of them may have ended the replica, so each gets its one retry alone.
            alone = [request for part in batch.parts for request in part.divided(1)]
            self._retries += [Batch([part], is_retry=True, suspect=True) for part in alone]
        else:
            self._fail(batch, error)

    def _run_whole(self, part: Part, error: ServingError) -> None:
        entry = part.entry
        if entry.call.regrouped:  # only the batcher that merged or sliced it can undo that
            self._answer(entry, part.requests, type(error)(*error.args))
        elif not entry.runs_whole:
            entry.runs_whole = True
            self._queue.remove(entry)
            for index in sorted(entry.unanswered):
                self._retries.append(Batch([whole_requests(entry, range(index, index + 1))], is_retry=True))

    def _fail(self, batch: Batch, error: ServingError) -> None:
        for part in batch.parts:
            own = type(error)(*error.args)
            if isinstance(own, OverloadedError):
                own.begun = batch.is_retry or (part.is_slice and part.entry.launches > 1)
            self._answer(part.entry, part.requests, own)
        self._cancel_unwanted()

    def _answer(self, entry: Entry, requests: range, result: Tensors | ServingError) -> None:
        if not entry.unanswered.isdisjoint(requests):
            self._forget(entry, requests, result.kind if isinstance(result, ServingError) else "ok")
            entry.deliver(requests, result)

    def _forget(self, entry: Entry, requests: Iterable[int], outcome: str) -> None:
        entry.unanswered.difference_update(requests)
        if not entry.unanswered:
            self._queue.remove(entry)
            if entry.span is not None:
                tracing.end(entry.span, outcome)

    def _cancel_unwanted(self) -> None:
        if not self._queue.rows:
            self._stop_timer()
        for answer, batch in self._running.items():
            if not any(part.is_wanted for part in batch.parts):
                answer.cancel()
