"""Decides when an upload or a download has been too slow for too long."""

from ensemble_runtime import limits


class TransferTimer:
    """A transfer loses a second at each tick, and earns one for each second's worth of bytes."""

    def __init__(self) -> None:
        self.moved_bytes = 0  # in either direction, since the last tick
        self._seconds_left: float = limits.BODY_STALL_SECONDS

    def restart(self) -> None:
        self._seconds_left = limits.BODY_STALL_SECONDS

    def tick(self, is_strict: bool) -> bool:
        """Whether the time is up. `is_strict` is for a transfer that holds memory which others need."""
        rate = limits.CROWDED_BYTES_A_SECOND if is_strict else limits.SLOWEST_BYTES_A_SECOND
        most = limits.CROWDED_STALL_SECONDS if is_strict else limits.BODY_STALL_SECONDS
        self._seconds_left = min(self._seconds_left + self.moved_bytes / rate, most) - 1
        return self._seconds_left <= 0
