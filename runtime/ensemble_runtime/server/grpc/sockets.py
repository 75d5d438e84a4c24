"""Asks Linux how many bytes have come on each of grpcio's connections. grpcio itself does not tell."""

import socket
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

_BYTES_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received of struct tcp_info, in linux/tcp.h


class Sockets:
    """This process's connections on one port. On other systems than Linux it finds none."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._found: dict[tuple[str, int], int] = {}  # descriptors, by the address of the peer

    def __len__(self) -> int:
        return len(self._found)

    def __contains__(self, peer: str) -> bool:
        return _address_of(peer) in self._found

    def scan(self) -> None:
        self._found = {}
        for path in Path("/proc/self/fd").glob("*"):
            if connection := self._ask(int(path.name)):
                self._found[connection[0]] = int(path.name)

    def bytes_received(self, peers: Iterable[str]) -> dict[str, int]:
        """For those of grpcio's peers that are still connected."""
        counts = {}
        has_scanned = False
        for peer in peers:
            count = self._count(peer)
            if count is None and not has_scanned:
                has_scanned = True
                self.scan()
                count = self._count(peer)
            if count is not None:
                counts[peer] = count
        return counts

    def _count(self, peer: str) -> int | None:
        address = _address_of(peer)
        connection = self._ask(self._found[address]) if address in self._found else None
        return connection[1] if connection and connection[0] == address else None

    def _ask(self, descriptor: int) -> tuple[tuple[str, int], int] | None:
        """The peer's address and the bytes received, if the descriptor is a connection on our port."""
        try:
            # With this type, Python leaves the descriptor in the mode that it is in.
            borrowed = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
        except OSError:
            return None
        try:
            local: Any = borrowed.getsockname()
            if not isinstance(local, tuple) or local[1] != self._port:
                return None
            host, port, *_ = borrowed.getpeername()
            info = borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
            return (host.removeprefix("::ffff:"), port), _BYTES_RECEIVED.unpack(info)[0]
        except (OSError, struct.error):
            return None
        finally:
            borrowed.detach()


def _address_of(peer: str) -> tuple[str, int]:
    """The address in grpcio's name for a peer, such as `ipv4:10.0.0.1:5000` or `ipv6:%5B::1%5D:5000`."""
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return host.strip("[]").partition("%")[0], int(port) if port.isdecimal() else 0
