"""A queue in front of a servable: calls wait here, and a free pass takes the next batch of them.

The same batcher stands before a loaded model, before the link to a model's replicas, and at the door of a
whole graph. A caller never pays for its batch-mates: a failed batch is split until the guilty call fails
alone, and each call keeps its own deadline.
"""

import asyncio
import math
from collections import deque
from collections.abc import Sequence
from typing import Self

from ensemble_runtime.batching import rows
from ensemble_runtime.batching.batch import Batch, Entry
from ensemble_runtime.batching.flow import Flow
from ensemble_runtime.batching.padding import FURTHER_GROWTH, MOST_GROWTH
from ensemble_runtime.batching.policy import Policy, Queue
from ensemble_runtime.errors import (
    DeadlineError,
    InvalidError,
    MixedRowsError,
    ModelError,
    ServingError,
    UnavailableError,
    as_serving_error,
)
from ensemble_runtime.observability import metrics, tracing
from ensemble_runtime.servable import Answer, Call, Servable
from ensemble_runtime.tensors import Tensors


class Batcher:
    def __init__(
        self, name: str, inner: Servable, policy: Policy, ahead: bool = False, behind: Sequence[Self] = ()
    ) -> None:
        """`ahead` says that `inner` has a queue of its own, where half of its passes only wait to be at hand.

        A door has the batchers of its graph `behind` it.
        """
        self._ahead = ahead
        self.name, self.signature, self._inner, self.policy = name, inner.signature, inner, policy
        self.max_rows = inner.max_rows if self.signature.batched else 1
        self._loop = asyncio.get_running_loop()
        self._queue: Queue[Entry] = Queue(policy if self.signature.batched else Policy(), self.max_rows)
        self.flow: Flow = Flow(inner, policy, self._queue, ahead, [batcher.flow for batcher in behind])
        self._pace = self.flow.pace
        self._entries: dict[Answer, Entry] = {}
        self._again: deque[Batch] = deque()
        # One that went straight has no batch, only its count of rows and its call.
        self._running: dict[Answer, Batch | tuple[int, Call]] = {}
        self._scheduled = False
        self._timer: asyncio.TimerHandle | None = None
        self._layouts = rows.Layouts(self.signature)
        self._waits = metrics.QUEUE_SECONDS.labels(name)
        metrics.QUEUED_ROWS.labels(name).set_function(lambda: self._queue.rows)

    @property
    def max_in_flight(self) -> int:
        """Two for each instance, so that it starts the second with no turn of this loop in between."""
        return self._inner.max_in_flight * (1 if self._ahead else 2)

    @property
    def is_empty(self) -> bool:
        """Whether nothing waits here, so that any call would be admitted."""
        return not self._queue.rows

    def check_room(self, count: int, priority: int, seconds_left: float) -> None:
        """Raise the refusal that a call of so many rows would get now."""
        self.flow.check_room(count, priority or math.inf, seconds_left, len(self._running))

    def infer(self, inputs: Tensors, call: Call) -> Answer:
        layout = self._layouts.of(inputs)
        if not call.retry and self._can_go_straight(layout, call):
            return self._go_straight(inputs, layout.rows, call)
        answer: Answer = self._loop.create_future()
        if not layout.rows:
            wanted = [t for t in self.signature.outputs if call.outputs is None or t.name in call.outputs]
            answer.set_result(rows.empty(wanted, layout.sizes))
            return answer
        now, rank = self._loop.time(), call.priority or math.inf
        if call.suspect:  # a second try has been admitted, and has waited its turn, already
            rank = 0
        else:
            self.flow.admit(layout.rows, rank, call.deadline - now, len(self._running))
        entry = Entry(
            rows=layout.rows,
            key=answer if call.suspect else (layout.key, call.outputs),
            extent=layout.extent,
            growth=MOST_GROWTH if call.retry else FURTHER_GROWTH,
            rank=rank,
            arrived=now,
            taken=0,
            keeps_place=call.callers > 1,
            inputs=inputs,
            call=call,
            layout=layout,
            answer=answer,
        )
        if call.span is not None:
            entry.span = tracing.child(f"queue {self.name}", call.span)
            tracing.end_with(entry.span, answer)
        self._entries[answer] = entry
        self._queue.add(entry)
        answer.add_done_callback(self._abandon)
        self._wake()
        return answer

    def _can_go_straight(self, layout: rows.Layout, call: Call) -> bool:
        """A batch that was gathered further out has no use for an empty queue."""
        fits = layout.rows <= self.max_rows or layout.rows <= self.max_rows * self.flow.stretch
        plain = layout.rows > 0 and fits and not (self.policy.delay or call.span)
        return plain and not (self._queue.rows or self._again) and len(self._running) < self.max_in_flight

    def _go_straight(self, inputs: Tensors, count: int, call: Call) -> Answer:
        self._waits.observe(0)
        answer = self._inner.infer(inputs, call)
        if not answer.done():
            self._running[answer] = count, call
            answer.add_done_callback(self._finish)
        return answer

    def _wake(self) -> None:
        # Soon rather than now, so that the calls that arrive in one turn of the loop go together.
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._gather, 0)

    def _gather(self, seen: int) -> None:
        """Under load, more calls came in while these were being read: take turns until one brings none."""
        if seen < self._queue.rows < self.max_rows and len(self._entries) > 1:
            self._loop.call_soon(self._gather, self._queue.rows)
        else:
            self._scheduled = False
            self._dispatch()

    def _dispatch(self, at: float = 0.0) -> None:
        now = max(self._loop.time(), at)
        self._stop_timer()
        # Counted beforehand: passes that end at once must not keep the loop from its other work.
        passes = self.flow.depth()
        for free in range(passes - len(self._running), 0, -1):
            if self._again:
                self._launch(self._again.popleft(), now)
            elif not self._queue.rows:
                return
            elif (filled := self.flow.fills_until(len(self._running))) <= now and (
                parts := self._queue.take(now, self._pace.overhead, self.flow.share(free))
            ):
                self._waits.observe(now - parts[0][0].arrived)
                self._launch(Batch(parts, parts[0][0].call.suspect, self._queue.rows > 0), now)
            else:
                self._timer = self._loop.call_at(due := max(self._queue.due(), filled), self._dispatch, due)
                return
        if (self._again or self._queue.rows) and len(self._running) < passes:
            self._wake()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _launch(self, batch: Batch, now: float) -> None:
        for entry, _, _ in batch.parts:
            entry.launches += 1
            if entry.call.deadline <= now:
                self._fail(entry, DeadlineError("the deadline passed while it waited"))
        batch.parts = [part for part in batch.parts if not part[0].answer.done()]
        if not batch.parts:
            return
        batch.depth = max(len(self._running) + 1, self.flow.at_once)
        batch.started = now
        batch.share_call(self.name)
        try:
            answer = self._inner.infer(batch.inputs(self.signature), batch.call)
        except Exception as error:
            answer = self._loop.create_future()
            answer.set_exception(error)
        if batch.call.span is not None:
            tracing.end_with(batch.call.span, answer)
        if answer.done():
            self._settle(batch, answer)
        else:
            self._running[answer] = batch
            answer.add_done_callback(self._finish)

    def _finish(self, answer: Answer) -> None:
        batch = self._running.pop(answer)
        if isinstance(batch, Batch):
            self._settle(batch, answer)
        else:
            self.flow.took(batch[0], batch[1].seconds)
        if self._queue.rows or self._again:
            self._dispatch()

    def _settle(self, batch: Batch, answer: Answer) -> None:
        count = batch.count()
        seconds = self._loop.time() - batch.started
        if answer.cancelled():
            self._pace.passed(max(seconds, self._pace.seconds), count, batch.backlog, batch.depth)
            for entry, _, _ in batch.parts:  # they have all left, unless the model cancelled itself
                self._fail(entry, ModelError("the model's work was cancelled"))
            return
        try:
            outputs = answer.result()
            self._pace.passed(seconds, count, batch.backlog, batch.depth)
            self._account(batch, count)
            for entry, own in batch.results(self.signature, outputs):
                del self._entries[entry.answer]
                entry.answer.remove_done_callback(self._abandon)
                entry.answer.set_result(own)
        except Exception as error:
            self._retry(batch, as_serving_error(error))

    def _account(self, batch: Batch, count: int) -> None:
        if batch.padded:
            positions, padding = batch.positions(self.signature)
            metrics.ELEMENTS.labels(self.name).inc(positions)
            metrics.PADDING.labels(self.name).inc(padding)
            self._pace.cost(positions, batch.call.seconds)
        else:
            self.flow.took(count, batch.call.seconds)

    def _retry(self, batch: Batch, error: ServingError) -> None:
        parts = batch.parts
        if isinstance(error, MixedRowsError) and batch.call.regrouped:
            for entry, _, _ in parts:
                self._run_whole(entry, error)
            return
        if isinstance(error, ModelError | InvalidError) and len(parts) > 1:
            self._again += Batch(parts[: len(parts) // 2]), Batch(parts[len(parts) // 2 :])
            return
        lost = isinstance(error, UnavailableError) and self.signature.batched and not batch.suspect
        for part in parts:
            entry = part[0]
            if lost and entry.call.retry and entry.call.callers == 1:
                self._again.append(Batch([part], suspect=True))
            else:
                entry.call.begun |= batch.call.begun or entry.launches > 1
                self._fail(entry, type(error)(*error.args))

    def _run_whole(self, entry: Entry, error: ServingError) -> None:
        if entry.call.regrouped:  # only the batcher that did so can undo it
            self._fail(entry, type(error)(*error.args))
        elif not entry.runs_whole:
            entry.runs_whole = True
            self._queue.remove(entry)
            self._again.append(Batch([(entry, 0, entry.rows)]))

    def _fail(self, entry: Entry, error: ServingError) -> None:
        self._queue.remove(entry)
        if not entry.answer.done():
            entry.answer.set_exception(error)

    def _abandon(self, answer: Answer) -> None:
        """A call has failed, timed out or lost its caller. Drop its rows, and passes that only it wanted."""
        self._queue.remove(self._entries.pop(answer))
        if not self._queue.rows:
            self._stop_timer()
        for running, batch in self._running.items():
            if isinstance(batch, Batch) and not batch.is_wanted():
                running.cancel()
