"""A router's view of a model pod that may scale to zero: whether calls wait for it, and whether it is in use.

A pod may sleep while the operator has a notice or a stored offer for it (`spec/sleep.py`). That is no part
of a router's configuration, so that changing `minReplicas` restarts nothing.
"""

import asyncio
import base64
import logging
from collections.abc import Callable

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.link import frames
from ensemble_runtime.link.pool import Pool
from ensemble_runtime.observability import metrics
from ensemble_runtime.spec.sleep import Notice, Use

log = logging.getLogger(__name__)

_IDLE_SECONDS = 1.0  # a shorter pause is no news to the operator


class Sleep:
    def __init__(self, models: list[str], pool: Pool) -> None:
        self.name = models[0]
        self.notice: Notice | None = None  # None unless the pod may sleep
        self.is_stored = False
        self.is_wanted = False
        self.version = 0  # rises with each change
        self._pool = pool
        self._hello: frames.Hello | None = None  # of the latest replica
        self._loop = asyncio.get_running_loop()
        self._users = 0
        self._used_at = self._loop.time()
        self._was_reported_idle = False
        self._callbacks: set[Callable[[], object]] = set()
        for model in models:
            metrics.ASLEEP.labels(model).set_function(lambda: self.is_asleep)

    @property
    def is_asleep(self) -> bool:
        is_told = self.notice is not None and self.notice.state == "Asleep"
        return is_told and not self.is_wanted and not self._pool.active

    @property
    def is_waking(self) -> bool:
        if self.notice is None or self._pool.active:
            return False
        return self.notice.state == "Waking" or (self.is_wanted and self.notice.state in ("Asleep", "Awake"))

    def holds(self, model: str) -> bool:
        """A draining replica does not count. It may exit as a call reaches it, and not all can be retried."""
        if self.notice is None or self._pool.active:
            return False
        if model in self._pool.optional:  # a quorum waits for a member that starts, not for one in trouble
            return self.is_asleep or self.is_waking
        return self.notice.state != "Failed"

    def want(self) -> None:
        """It stays wanted when its callers give up, so that their next try finds it up."""
        if not self.is_wanted:
            self.is_wanted = True
            log.info("waiting for %s to start", self.name)
            self._changed()

    def count_use(self, change: int) -> None:
        self._users += change
        self._used_at = self._loop.time()
        if self._was_reported_idle:  # the operator must not act on that report
            self._was_reported_idle = False
            self._changed()

    def tell(self, notice: Notice | None, is_stored: bool) -> None:
        if (notice, is_stored) != (self.notice, self.is_stored):
            self.notice = notice
            self.is_stored = is_stored
            self._changed()

    def linked(self, hello: frames.Hello) -> None:
        self._hello = hello
        self.is_wanted = False
        self._used_at = self._loop.time()
        self._changed()

    def use(self) -> Use:
        idle_seconds = 0.0 if self._users else self._loop.time() - self._used_at
        self._was_reported_idle = idle_seconds > _IDLE_SECONDS
        return Use(is_wanted=self.is_wanted, idle_seconds=idle_seconds, offer_bytes=len(self.offer()))

    def offer(self) -> bytes:
        """Empty unless the operator has yet to store it. It is read without a key, so it is shown briefly."""
        if self.notice is None or self.is_stored or self._hello is None:
            return b""
        return base64.b64encode(frames.opening(self._hello, 0)[frames.PREFIX.size :])

    def at_next_change(self, callback: Callable[[], object]) -> None:
        self._callbacks.add(callback)

    def forget(self, callback: Callable[[], object]) -> None:
        self._callbacks.discard(callback)

    async def until(self, holds: Callable[[], object]) -> None:
        while not holds():
            changed = asyncio.Event()
            self.at_next_change(changed.set)
            await changed.wait()

    def _changed(self) -> None:
        self.version += 1
        callbacks, self._callbacks = self._callbacks, set()
        for callback in callbacks:
            callback()


def hello_in(offer: bytes) -> frames.Hello:
    """The reverse of `Sleep.offer`."""
    try:
        hello = frames.decode(memoryview(base64.b64decode(offer)))
    except ValueError as error:
        raise InvalidError(f"not base64: {error}") from None
    if not isinstance(hello, frames.Hello):
        raise InvalidError("not a handshake")
    return hello
