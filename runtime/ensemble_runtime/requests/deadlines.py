"""Fails each request at its deadline, saying where it was."""

import asyncio

from ensemble_runtime.errors import DeadlineError, listed
from ensemble_runtime.servable import Answer, Call


class Deadlines:
    """A timer for each request would show in the throughput. Those that end in order share one."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._in_order: dict[Answer, Call] = {}
        self._shared: asyncio.TimerHandle | None = None
        self._own: dict[Answer, asyncio.TimerHandle] = {}

    def watch(self, answer: Answer, call: Call, in_order: bool) -> None:
        """`in_order` says that no call watched so far ends later."""
        if not in_order:
            self._own[answer] = self._loop.call_at(call.deadline, _expire, answer, call)
            return
        self._in_order[answer] = call
        if self._shared is None:
            self._arm(call.deadline)

    def forget(self, answer: Answer) -> None:
        if self._in_order.pop(answer, None) is None:
            self._own.pop(answer).cancel()
        elif self._shared and not self._in_order:
            self._shared.cancel()
            self._shared = None

    def _arm(self, deadline: float) -> None:
        self._shared = self._loop.call_at(deadline, self._ring, deadline)

    def _ring(self, now: float) -> None:
        self._shared = None
        for answer, call in self._in_order.items():
            if call.deadline > max(now, self._loop.time()):
                self._arm(call.deadline)
                return
            _expire(answer, call)


def _expire(answer: Answer, call: Call) -> None:
    if not answer.done():
        steps = call.steps or (call.batch.steps if call.batch else ())
        where = f"in step {listed(steps)}" if steps else "in the queue"
        answer.set_exception(DeadlineError(f"the deadline passed while the request was {where}"))
