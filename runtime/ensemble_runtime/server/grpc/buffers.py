"""Estimates what grpcio has buffered for each connection, and chooses the reads to refuse. It has no I/O.

The bytes that came on a connection, less the messages read from it, are parts of messages still arriving.
Nothing tells which of the connection's calls they belong to.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ensemble_runtime import limits

_HEADER_BYTES = 4096  # allowed for each message, or a busy connection's headers would add up to a large one


@dataclass(slots=True, eq=False)
class Read:
    """A wait for one message."""

    began_at: int  # as a count of its connection's bytes
    checks: int = 0  # how many have found it waiting

    @property
    def is_slow(self) -> bool:
        """A small message has come by the second check."""
        return self.checks > 1


class Connection:
    def __init__(self) -> None:
        self.reads: dict[Read, None] = {}  # oldest first
        self.buffered = 0
        self._received = 0
        self._consumed = 0  # these two count from the last measurement
        self._messages = 0
        self._progress_at = 0.0
        self._buffered_at_progress = 0

    def begin(self) -> Read:
        read = Read(self._received)
        self.reads[read] = None
        return read

    def end(self, read: Read, size: int | None) -> None:
        """A message of that size has come, or the call has ended without one."""
        if size is not None:
            self._consumed += size
            self._messages += 1
        elif read in self.reads:  # whatever came while it waited may have been its own, and is now freed
            self.buffered -= min(self._received - read.began_at, limits.BODY_BYTES, self.buffered)
        self.reads.pop(read, None)

    def measure(self, received: int, now: float) -> None:
        """Take note of how many bytes have come in all."""
        if received < self._received:  # a new connection has the address of an old one
            self._received = self.buffered = 0
            for read in self.reads:
                read.began_at = 0
        growth = received - self._received - self._consumed
        if growth > 0:
            growth = max(growth - self._messages * _HEADER_BYTES, 0)
        since_oldest = received - min([read.began_at for read in self.reads], default=received)
        self.buffered = max(min(self.buffered + growth, since_oldest, len(self.reads) * limits.BODY_BYTES), 0)
        self._received = received
        self._consumed = 0
        self._messages = 0
        if abs(self.buffered - self._buffered_at_progress) >= limits.CROWDED_BYTES_A_SECOND:
            self._progress_at = now
            self._buffered_at_progress = self.buffered

    def is_stalled(self, now: float) -> bool:
        return now - self._progress_at > limits.CROWDED_STALL_SECONDS

    def shrink(self, room: int) -> list[Read]:
        """Give up slow reads until the rest fit in `room`. Each is taken to hold an equal part."""
        slow = [read for read in self.reads if read.is_slow]
        refused = []
        while slow and self.buffered > max(room, limits.REQUEST_OVERHEAD_BYTES):
            self.buffered -= self.buffered // len(slow)
            # The oldest may be nearly done, or an idle stream. The newest may be a small call that is late.
            read = slow.pop((len(slow) - 1) // 2)
            del self.reads[read]
            refused.append(read)
        return refused


def reads_to_refuse(connections: Sequence[Connection], room: int, now: float) -> list[Read]:
    """Room goes to small messages first, then to the fullest connections, and last to stalled ones."""

    def rank(connection: Connection) -> tuple[bool, bool, int]:
        is_large = connection.buffered > limits.SMALL_BYTES
        return is_large, is_large and connection.is_stalled(now), -connection.buffered

    if sum([connection.buffered for connection in connections]) <= room:
        return []
    refused = []
    for connection in sorted(connections, key=rank):
        refused += connection.shrink(room)
        room -= connection.buffered
    return refused
