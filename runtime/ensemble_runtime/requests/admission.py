"""What a pod has in flight: the bound on it, and the wait for it to end when the pod drains."""

import asyncio

from ensemble_runtime import limits
from ensemble_runtime.errors import OverloadedError

_POLL_SECONDS = 0.05


class Activity:
    def __init__(self) -> None:
        self.draining = False
        self.bytes = 0
        self._begun = self._ended = 0

    def begin(self) -> None:
        self._begun += 1

    def end(self, charged: int = 0) -> None:
        self._ended += 1
        self.bytes -= charged

    @property
    def crowded(self) -> bool:
        """Whether what a slow caller holds may soon be missed by another."""
        return self.bytes > limits.BYTES_IN_FLIGHT // 2

    def check_room(self, size: int, held: int = 0) -> None:
        """For `size` more bytes of a request that has `held` already. Large ones leave room for small."""
        kept = limits.BYTES_KEPT_FOR_SMALL if size + held > limits.SMALL_BYTES else 0
        if self.bytes + size + kept > limits.BYTES_IN_FLIGHT:
            raise OverloadedError("the server holds as many requests as it can; try again shortly")

    def charge(self, size: int, held: int = 0) -> None:
        self.check_room(size, held)
        self.bytes += size

    def hold(self, size: int) -> None:
        """Count bytes that it is too late to refuse, so that the next request is refused instead."""
        self.bytes += size

    def release(self, size: int) -> None:
        self.bytes -= size

    async def quiet(self, seconds: float) -> None:
        """Return once nothing has been in flight for that long. Polls are counted: the loop may stall."""
        polls = 0
        while polls * _POLL_SECONDS < seconds:
            ended = self._ended
            await asyncio.sleep(_POLL_SECONDS)
            polls = polls + 1 if self._begun == ended else 0

    async def finished(self) -> None:
        await self.quiet(_POLL_SECONDS)  # which gives the last replies time to leave
