"""How long an endpoint waits for more gRPC calls before it starts their groups.

grpcio delivers a backlog one call at a time, with turns of the loop in between. Without a wait each would
travel alone, and a trip through the graph costs far more than a row.
"""

import asyncio
from collections.abc import Callable

_QUIET_SECONDS = 0.002  # uvloop's timers may ring up to 1 ms early
_LONGEST_SECONDS = 0.01


class Linger:
    def __init__(self, start_groups: Callable[[], None]) -> None:
        self._start_groups = start_groups
        self._loop = asyncio.get_running_loop()
        self._in_flight = 0
        self.waiting = 0
        self._expected = 1  # the most calls in flight at this endpoint, since a wait last found no more
        self._timer: asyncio.TimerHandle | None = None

    def call_began(self) -> None:
        """Start the groups if every call that is expected has come, and otherwise wait for more."""
        self._in_flight += 1
        self.waiting += 1
        self._expected = max(self._expected, self._in_flight)
        if self.waiting >= self._expected:
            self._start_groups()
        elif self._timer is None:
            self._wait(0, self._loop.time() + _LONGEST_SECONDS)

    def call_ended(self) -> None:
        self._in_flight -= 1

    def stop(self) -> None:
        """Nothing waits any more."""
        self.waiting = 0
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _wait(self, seen: int, until: float) -> None:
        if self.waiting > seen and self._loop.time() + _QUIET_SECONDS / 2 < until:
            self._timer = self._loop.call_later(_QUIET_SECONDS, self._wait, self.waiting, until)
        else:
            self._expected = max(self._in_flight, 1)
            self._start_groups()
