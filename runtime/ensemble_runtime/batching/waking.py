"""The queue before a model that may have no replica until a request asks for one.

Requests wait in the ordinary queue while the model starts. So its bounds and their deadlines apply, they
share batches afterwards, and the wait is not taken for the time of a pass.
"""

from collections.abc import Callable, Iterable
from typing import Protocol

from ensemble_runtime.batching.batch import Entry
from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.servable import BACKGROUND, Servable


class Sleeper(Protocol):
    """A model pod that may scale to zero; `link/sleep.py` has it."""

    is_wanted: bool

    def holds(self, model: str) -> bool:
        """Whether calls should wait for a replica."""

    def want(self) -> None:
        """Ask for a replica."""

    def count_use(self, change: int) -> None:
        """A group of requests has come (1) or is done (-1)."""

    def at_next_change(self, callback: Callable[[], object]) -> None: ...

    async def until(self, holds: Callable[[], object]) -> None: ...


class WakingBatcher(Batcher):
    def __init__(self, name: str, inner: Servable, policy: Policy, sleeper: Sleeper) -> None:
        super().__init__(name, inner, policy, linked=True)
        self._sleeper = sleeper
        self._awaited: set[Entry] = set()  # by callers; background work neither wakes a model nor keeps it up

    @property
    def is_starting(self) -> bool:
        return self._sleeper.is_wanted and self._sleeper.holds(self.name)

    async def until_awake(self) -> None:
        """Wait for something else to wake the model."""
        await self._sleeper.until(lambda: not self._sleeper.holds(self.name))

    def _enqueue(self, entry: Entry) -> None:
        if entry.rows and entry.call.priority != BACKGROUND:
            self._awaited.add(entry)
            self._sleeper.count_use(1)
            if self._sleeper.holds(self.name):
                self._sleeper.want()
        super()._enqueue(entry)

    def _dispatch(self, at: float = 0.0) -> None:
        if not self._sleeper.holds(self.name):
            super()._dispatch(at)
            return
        self._is_scheduled = False
        if self._queue.rows or self._retries:
            self._sleeper.at_next_change(self._dispatch_soon)
            if self._awaited:  # the last replica left while these were waiting
                self._sleeper.want()

    def _forget(self, entry: Entry, requests: Iterable[int], outcome: str) -> None:
        super()._forget(entry, requests, outcome)
        if not entry.unanswered and entry in self._awaited:
            self._awaited.remove(entry)
            self._sleeper.count_use(-1)
