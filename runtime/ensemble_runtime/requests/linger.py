"""Whether an endpoint gives the event loop more turns to bring gRPC calls, before it starts their groups.

grpcio delivers a backlog one call at a time, with several turns of the loop in between. Each call would
travel alone, and a trip through the graph costs far more than a row. No timer is used, and the turns of an
idle loop take microseconds.
"""

import asyncio
import math
import os

_QUIET_TURNS = 32
_QUIET_SECONDS = 0.002  # for a loop that is busy with other work, and so has long turns
_YIELD_TURN = 10


class Linger:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.in_flight = 0
        self._overlapped_at = -math.inf
        self._until = -math.inf

    def call_began(self) -> None:
        """More calls are expected only if this one overlaps another, or has come right after such calls."""
        now = self._loop.time()
        if self.in_flight or now - self._overlapped_at < _QUIET_SECONDS:
            self._until = now + _QUIET_SECONDS
        self.in_flight += 1

    def call_ended(self) -> None:
        self.in_flight -= 1
        if self.in_flight:
            self._overlapped_at = self._loop.time()

    def goes_on(self, quiet_turns: int) -> bool:
        """Whether to take another turn, after so many have brought no request."""
        if quiet_turns >= _QUIET_TURNS or self._loop.time() >= self._until:
            return False
        if quiet_turns == _YIELD_TURN:
            os.sched_yield()  # the thread of grpcio that has the next call may be waiting for this core
        return True
