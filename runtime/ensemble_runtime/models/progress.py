"""What a load is doing, logged at intervals so that a long one is not taken for a hung one."""

import logging
import threading
import time
from typing import Self

log = logging.getLogger(__name__)

EVERY_SECONDS = 15.0


class Progress:
    """While its context lasts, a thread logs `stage`, which any other thread may set."""

    def __init__(self, name: str, stage: str) -> None:
        self.stage = stage
        self._name = name
        self._started = time.monotonic()
        self._ended = threading.Event()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def __enter__(self) -> Self:
        threading.Thread(target=self._report, name=f"progress-{self._name}", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    def _report(self) -> None:
        while not self._ended.wait(EVERY_SECONDS):
            log.info("%s, after %.0fs: %s", self._name, self.seconds, self.stage)
