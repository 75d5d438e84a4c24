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

    def end(self) -> None:
        self._ended += 1

    def check_room(self, size: int) -> None:
        if self.bytes + size > limits.BYTES_IN_FLIGHT:
            raise OverloadedError("the server holds as many requests as it can; try again shortly")

    def charge(self, size: int) -> None:
        self.check_room(size)
        self.bytes += size

    def release(self, size: int) -> None:
        self.bytes -= size

    async def quiet(self, seconds: float) -> None:
        """Return once nothing new has arrived for that long."""
        loop = asyncio.get_running_loop()
        seen, since = self._begun, loop.time()
        while loop.time() - since < seconds:
            await asyncio.sleep(_POLL_SECONDS)
            if seen != self._begun:
                seen, since = self._begun, loop.time()

    async def finished(self) -> None:
        # The last poll also gives the last replies time to leave.
        while True:
            idle = self._begun == self._ended
            await asyncio.sleep(_POLL_SECONDS)
            if idle:
                return
