"""How much a batcher lets into its queue, and how much it keeps in flight, given the pace of its passes."""

import math
from collections.abc import Sequence
from typing import Any, Self

from ensemble_runtime.batching.pace import Pace
from ensemble_runtime.batching.policy import Policy, Queue
from ensemble_runtime.errors import OverloadedError, TooLateError
from ensemble_runtime.servable import Servable
from ensemble_runtime.signature import ANY, BATCH, Signature

# Under overload the queue grows until it refuses. At the whole deadline, half of its calls would be late.
_TRUSTED = 0.8
_LONG_SECONDS = 0.01  # of a pass, beside which the way to the model costs little
_LONGEST_STRETCH = 8  # passes, all of which an urgent call waits for if the model suddenly slows
_SHARERS = 64  # stretched batches from all routers, which the queue in a model's pod must have room for


def _has_equal_rows(signature: Signature) -> bool:
    """Where rows differ in size, the time of the last ones says little of the next."""
    return signature.batched and all(
        tensor.datatype != "BYTES" and tensor.wire_shape.count(ANY) == tensor.shape.count(BATCH)
        for tensor in signature.inputs
    )


class Flow:
    def __init__(
        self, inner: Servable, policy: Policy, queue: Queue[Any], ahead: bool, behind: Sequence[Self]
    ) -> None:
        self._inner, self._policy, self._queue = inner, policy, queue
        self._ahead, self._behind, self._max_rows = ahead, behind, queue.max_rows
        self.pace = Pace(self._max_rows)
        self.at_once = 1  # passes that are computed together, as of the last `depth`
        self._budget = math.inf  # the seconds that the latest call came with
        stretches = ahead and not policy.delay and _has_equal_rows(inner.signature)
        room = policy.max_queued_rows // (_SHARERS * self._max_rows)
        self._longest = max(min(room, _LONGEST_STRETCH), 1) if stretches else 1

    @property
    def is_quick(self) -> bool:
        """Whether its passes are known to be so short that what each call costs here matters."""
        return 0 < self.pace.interval <= _LONG_SECONDS or self.stretch > 1

    @property
    def stretch(self) -> int:
        """How many passes' rows may go in one batch: crossing a link costs more than a quick pass."""
        return min(self._longest, *[flow.stretch for flow in self._behind] or [self.pace.at_a_stretch])

    def took(self, rows: int, seconds: float) -> None:
        """The model's own time. That of a few rows can show only that a full pass is not quick."""
        if seconds:
            self.pace.took(seconds * min(self._max_rows / rows, 1), full=rows >= self._max_rows)

    def admit(self, count: int, rank: float, seconds_left: float, running: int) -> None:
        self.check_room(count, rank, seconds_left, running)
        self._budget = seconds_left

    def check_room(self, count: int, rank: float, seconds_left: float, running: int) -> None:
        """Refuse now what would otherwise wait, and then miss its deadline. An empty queue admits all."""
        queued, trusted = self._queue.rows, seconds_left * _TRUSTED
        if queued and queued + count > self._policy.max_queued_rows:
            raise OverloadedError(f"the queue is full, with {queued} rows")
        if queued and (queued + count + 1) * self.pace.seconds > trusted:
            ahead = self._queue.rows_ahead(rank, count)
            wait = self.pace.wait(ahead + count, running)
            # A place in the very next batch is free. Refusing it would leave the passes nearly empty.
            if ahead and ahead + count > self._max_rows and wait > trusted:
                raise TooLateError(f"the queue is {wait:.2f}s long, past the deadline")

    def depth(self) -> int:
        """How many passes to keep in flight. None is sent ahead that would end after its deadline."""
        passes = self._inner.max_in_flight
        self.at_once = max(passes // 2, 1) if self._ahead else passes
        if not self._inner.signature.batched:  # its calls gain nothing by waiting here
            passes *= self.pace.at_a_stretch
        return max(self.pace.in_time(passes, _TRUSTED * self._budget), self.at_once)

    def share(self, free: int) -> int:
        """Of the backlog, in passes: what the next of so many batches takes."""
        share = self._queue.rows // (free * self._max_rows)
        return min(share, self.stretch) if share > 1 else 1

    def fills_until(self, running: int) -> float:
        """A batch that would only wait behind a long pass may as well wait here, where it grows.

        But not for longer than such a pass takes: that one may be stuck, while another replica is idle.
        """
        waits = self._ahead and running >= self.at_once and self.pace.interval > _LONG_SECONDS
        if waits and self._queue.rows < self._max_rows:
            return self._queue.due() + self.pace.seconds
        return -math.inf
