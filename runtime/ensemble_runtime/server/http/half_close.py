"""Tells a caller that has gone from one that has only finished sending, as `nc -N` does.

Both look the same until something is sent to them: a closed socket then replies with a reset. Every HTTP
response starts with the same byte, so that byte can be sent before the answer is known.
"""

import socket
from collections.abc import Iterable
from typing import Any

_FIRST_BYTE = b"H"  # of "HTTP/1.1"


class HalfClosedTransport:
    """Stands in for the transport of a connection whose caller will send no more."""

    def __init__(self, transport: Any) -> None:
        self._transport = transport
        self._sent_early = False

    def send_first_byte(self) -> None:
        """Call this only while a response is owed and none of it has been written."""
        if not self._sent_early:
            self._sent_early = True
            self._transport.write(_FIRST_BYTE)

    def was_reset(self) -> bool:
        """The event loop no longer reads this socket, so it would not notice."""
        return bool(self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

    def write(self, data: bytes) -> None:
        if self._sent_early and data:
            self._sent_early = False
            data = data[len(_FIRST_BYTE) :]
        self._transport.write(data)

    def writelines(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            self.write(piece)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
