"""Passes share the process's GPU, but recording a CUDA graph needs it alone.

PyTorch allows no other CUDA work on any thread during a recording, on pain of wrong numbers.
"""

import contextlib
import contextvars
import inspect
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")


class Gate:
    def __init__(self, wait_seconds: float = 0.2, pause_seconds: float = 60) -> None:
        self._wait_seconds = wait_seconds
        self._pause_seconds = pause_seconds
        self._changed = threading.Condition()
        self._users = 0
        self._is_claimed = False
        self._next_claim_time = 0.0
        self._is_inside = contextvars.ContextVar("is_inside", default=False)  # for a thread, or a task

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """It may be nested, and then counts once: a recording must not wait for its own pass."""
        if self._is_inside.get():
            yield
            return
        with self._changed:
            self._changed.wait_for(lambda: not self._is_claimed)
            self._users += 1
        self._is_inside.set(True)
        try:
            yield
        finally:
            self._is_inside.set(False)
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[bool]:
        """Within `shared`: hold new passes back, and wait for the others to end. Gives whether they did."""
        with self._changed:
            claims = not self._is_claimed and time.monotonic() >= self._next_claim_time
            self._is_claimed |= claims
        if not claims:
            yield False
            return
        try:
            yield self._others_end()
        finally:
            with self._changed:
                self._is_claimed = False
                self._changed.notify_all()

    def _others_end(self) -> bool:
        with self._changed:
            if self._changed.wait_for(lambda: self._users <= 1, self._wait_seconds):
                return True
            # Beside a model with long passes, every attempt would only hold up the quick ones.
            self._next_claim_time = time.monotonic() + self._pause_seconds
            return False


GATE = Gate()


def gated(work: Callable[P, T], device: str) -> Callable[P, T]:
    """For all that a model does on its device, whichever library does it. `work` may be `async`."""
    if device != "cuda":
        return work
    if not inspect.iscoroutinefunction(work):
        return GATE.shared()(work)

    async def shared(*args: P.args, **keywords: P.kwargs) -> Any:
        with GATE.shared():
            return await work(*args, **keywords)

    return cast(Callable[P, T], shared)
