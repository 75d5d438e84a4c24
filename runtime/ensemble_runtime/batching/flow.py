"""Flow control: what a batcher refuses, and how much it keeps in flight, going by its recent batches."""

import math
from typing import Any

from ensemble_runtime.batching.policy import Policy, Queue
from ensemble_runtime.errors import OverloadedError, TooLateError
from ensemble_runtime.servable import Servable
from ensemble_runtime.signature import ANY, BATCH, Signature

_WEIGHT = 0.1  # of the newest batch, in a moving average
# Under overload the queue grows until it refuses. At the whole deadline, half of its calls would be late.
_USABLE_SHARE = 0.8
_SLOW_SECONDS = 0.01  # beside a pass this long, crossing a link costs little
# A quick model is handed this much work at a time, because handing it over costs more than a pass.
_HANDED_SECONDS = 0.004
_MOST_HANDED_PASSES = 32
_MOST_PASSES_PER_CALL = 8  # an urgent request waits for all of them if the model suddenly slows
_CALLS_PER_POD = 64  # from all routers together; the queue in a model's pod must have room for them


class Flow:
    def __init__(self, inner: Servable, policy: Policy, queue: Queue[Any], linked: bool) -> None:
        self._inner = inner
        self._policy = policy
        self._queue = queue
        self._linked = linked
        self._seconds = 0.0  # of a batch, from its start to its answer
        self._interval = 0.0  # between the ends of batches, while every instance is busy
        self._batch_rows = float(queue.max_rows)  # while others wait; a lone call says nothing of this
        self._handed_passes = 1  # how many take about _HANDED_SECONDS
        self._seconds_left = math.inf  # of the latest request that was admitted
        self._most_passes_per_call = 1
        if linked and not policy.delay and has_equal_rows(inner.signature):
            room = policy.max_queued_rows // (_CALLS_PER_POD * queue.max_rows)
            self._most_passes_per_call = max(min(room, _MOST_PASSES_PER_CALL), 1)

    @property
    def instances(self) -> int:
        """How many batches are computed at once. Over a link, as many again wait in the model's pod."""
        return max(self._inner.max_in_flight // 2, 1) if self._linked else self._inner.max_in_flight

    @property
    def cuts_requests(self) -> bool:
        """Not across replicas: if two were lost, a request with rows on both would be taken for the cause."""
        return not self._linked or self.instances == 1

    def record_batch(self, seconds: float, rows: int, backlog: bool, in_flight: int) -> None:
        """`in_flight` batches shared these seconds. `backlog` says that other rows were left waiting."""
        weight = _WEIGHT if self._seconds else 1
        self._interval += (seconds / in_flight - self._interval) * weight
        self._seconds += (seconds - self._seconds) * weight
        if backlog:
            self._batch_rows += (rows - self._batch_rows) * _WEIGHT

    def record_cancelled(self, seconds: float, rows: int, backlog: bool, in_flight: int) -> None:
        """A batch that was cut short shows only that batches can take at least this long."""
        self.record_batch(max(seconds, self._seconds), rows, backlog, in_flight)

    def record_model_time(self, seconds: float, rows: int) -> None:
        """One slow pass lowers the amount handed over at once. Only full, quick passes raise it again."""
        if seconds:
            max_rows = self._queue.max_rows
            fitting = int(_HANDED_SECONDS / seconds * max(rows / max_rows, 1))
            grown = self._handed_passes + (rows >= max_rows)
            self._handed_passes = max(min(fitting, grown, _MOST_HANDED_PASSES), 1)

    def admit(
        self, count: int, rows: int, rank: float, seconds_left: float, running: int
    ) -> tuple[int, OverloadedError | None]:
        """How many of `count` requests of `rows` each may queue, and why the rest may not."""
        refusal = None
        while count and (reason := self._refusal((count - 1) * rows, rows, rank, seconds_left, running)):
            refusal = reason
            count -= 1
        if count:
            self._seconds_left = seconds_left
        return count, refusal

    def _refusal(
        self, rows_before: int, rows: int, rank: float, seconds_left: float, running: int
    ) -> OverloadedError | None:
        """Refuse now what would wait and then miss its deadline. An empty queue admits any one request."""
        queued = self._queue.rows + rows_before
        if not queued:
            return None
        if queued + rows > self._policy.max_queued_rows:
            return OverloadedError(f"the queue is full, with {queued} rows")
        usable = seconds_left * _USABLE_SHARE
        if (queued + rows + 1) * self._seconds <= usable:  # even at one row a batch
            return None
        ahead = self._queue.rows_ahead(rank, rows) + rows_before
        # Not rounded up to whole rounds, because batches that overlap end one after another.
        batches = running + math.ceil((ahead + rows) / self._batch_rows)
        wait = max(batches * self._interval, self._seconds)
        # Rows that an idle instance or the very next batch can take are never refused: they hardly wait.
        room = max(self.instances - running, 1) * self._queue.max_rows
        if ahead and ahead + rows > room and wait > usable:
            return TooLateError(f"the queue is {wait:.2f}s long, past the deadline")
        return None

    def in_flight_limit(self) -> int:
        """How many batches to keep in flight. None is sent ahead that would end after its deadline."""
        limit = self._inner.max_in_flight
        if not self._inner.signature.batched:  # its calls gain nothing by waiting here
            limit *= self._handed_passes
        usable = _USABLE_SHARE * self._seconds_left
        if (limit + 1) * self._interval > usable:
            return max(int(usable / self._interval) - 1 if usable > 0 else 0, self.instances)
        return limit

    def passes_per_call(self, free: int) -> int:
        """How many passes' rows to send over a link in the next of `free` calls."""
        backlog = self._queue.rows // (free * self._queue.max_rows)
        return max(min(backlog, self._most_passes_per_call, self._handed_passes), 1)

    def hold_until(self, running: int) -> float:
        """A part-filled batch that would only wait behind a slow pass waits here instead, and grows.

        It waits no longer than such a pass takes: that one may be stuck, while another replica is idle.
        """
        is_slow = self._linked and self._interval > _SLOW_SECONDS
        if is_slow and running >= self.instances and self._queue.rows < self._queue.max_rows:
            return self._queue.due() + self._seconds
        return -math.inf


def has_equal_rows(signature: Signature) -> bool:
    """Where rows differ in size, the time of the last ones says little of the next."""
    return signature.batched and all(
        tensor.datatype != "BYTES" and tensor.wire_shape.count(ANY) == tensor.shape.count(BATCH)
        for tensor in signature.inputs
    )
