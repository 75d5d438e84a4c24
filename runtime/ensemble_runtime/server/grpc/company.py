"""Lets gRPC requests go on together.

grpcio hands over a backlog one message at a time, with turns of the loop in between. Each would find the
models free and travel alone, and a pass costs far more than a row.
"""

import asyncio

_QUIET_SECONDS, _LONGEST_SECONDS = 0.002, 0.01  # uvloop's timers may ring up to 1 ms early
_ENOUGH = 32


class Company:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.in_flight = 0  # gRPC requests, as their transport counts them
        self._waiting: list[asyncio.Future[None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._callers = 1  # the most in flight since a wait was last in vain

    async def gathered(self) -> None:
        """Returns once all the callers of late are here, or enough are, or no more come."""
        self._callers = max(self._callers, self.in_flight)
        if self._callers == 1:
            return
        self._waiting.append(turn := self._loop.create_future())
        if len(self._waiting) >= min(self._callers, _ENOUGH):
            self._go()
        elif self._timer is None:
            self._look(0, self._loop.time() + _LONGEST_SECONDS)
        await turn

    def _look(self, seen: int, until: float) -> None:
        if len(self._waiting) > seen and self._loop.time() + _QUIET_SECONDS / 2 < until:
            self._timer = self._loop.call_later(_QUIET_SECONDS, self._look, len(self._waiting), until)
        else:
            self._callers = max(self.in_flight, 1)
            self._go()

    def _go(self) -> None:
        if self._timer:
            self._timer.cancel()
        waiting, self._waiting, self._timer = self._waiting, [], None
        for turn in waiting:
            if not turn.cancelled():
                turn.set_result(None)
