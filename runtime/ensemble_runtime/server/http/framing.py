"""Counts the requests in a stream of HTTP bytes, to find a point at which the fast path can take over."""

from collections.abc import Iterator

import httptools


class RequestCounter:
    def __init__(self) -> None:
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._unfinished = 0
        self._unanswered = 0
        self._length = 0  # of the latest request's body
        self._skipped = 0  # what is left of a body that the parser does not read
        self._saw_upgrade = False  # parsers differ on where such a request ends, so aiohttp must stay

    @property
    def is_idle(self) -> bool:
        """Whether the bytes so far were whole requests, and each has had its answer."""
        return self._parser is not None and not (self._unfinished or self._unanswered or self._saw_upgrade)

    def feed(self, data: bytes) -> Iterator[bytes]:
        """The same bytes, cut after each request for an upgrade: aiohttp drops the rest of such a piece."""
        while data:
            size = min(self._skipped, len(data))
            self._skipped -= size
            size = size or self._parse(data)
            yield data[:size]
            data = data[size:]

    def _parse(self, data: bytes) -> int:
        try:
            if self._parser:
                self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:  # it stops at the end of the head
            self._saw_upgrade = True
            self._skipped = self._length
            return int(upgrade.args[0])
        except httptools.HttpParserError:
            self.stop()
        return len(data)

    def count_answer(self, keeps_alive: bool) -> None:
        self._unanswered -= 1
        if not keeps_alive:
            self.stop()

    def stop(self) -> None:
        """The connection is never idle again, and so stays with aiohttp."""
        self._parser = None

    def on_message_begin(self) -> None:
        self._unfinished += 1
        self._unanswered += 1
        self._length = 0

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-length":
            self._length = int(value)

    def on_message_complete(self) -> None:
        self._unfinished -= 1
