"""Services to reconcile: each waits once however often it is named, and never runs twice at a time."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable

from ensemble_operator import metrics
from ensemble_operator.api import TRANSIENT
from ensemble_operator.objects import Key

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 60


class WorkQueue:
    def __init__(self) -> None:
        self._line: asyncio.Queue[Key] = asyncio.Queue()
        self._due: set[Key] = set()  # queued, or to be queued again when its run ends
        self._running: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._failures: Counter[Key] = Counter()
        metrics.QUEUED.set_function(self._due.__len__)

    def add(self, key: Key) -> None:
        if key not in self._due and key not in self._running:
            self._line.put_nowait(key)
        self._due.add(key)

    async def work(self, reconcile: Callable[[Key], Awaitable[float | None]]) -> None:
        """One worker. `reconcile` gives the seconds until it wants to look again unprompted, if ever."""
        while True:
            key = await self._line.get()
            self._due.remove(key)
            self._running.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            try:
                with metrics.RECONCILE_SECONDS.time():
                    delay = await reconcile(key)
                del self._failures[key]
            except Exception as error:
                delay = min(_FIRST_RETRY_SECONDS * 2 ** min(self._failures[key], 20), _LONGEST_RETRY_SECONDS)
                self._failures[key] += 1
                metrics.RECONCILE_ERRORS.inc()
                expected = isinstance(error, TRANSIENT)
                log.warning("%s/%s: %r; trying again in %gs", *key, error, delay, exc_info=not expected)
            self._running.remove(key)
            if key in self._due:
                self._line.put_nowait(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
