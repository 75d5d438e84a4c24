"""Counts the requests in a stream of HTTP bytes, to find a point at which the fast path can take over."""

import httptools


class RequestCounter:
    def __init__(self) -> None:
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._begun = 0
        self._complete = 0
        self._answered = 0

    @property
    def is_idle(self) -> bool:
        """Whether the bytes so far were whole requests, and each has had its answer."""
        return self._parser is not None and self._begun == self._complete == self._answered

    def feed(self, data: bytes) -> None:
        if self._parser is None:
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.stop()  # parsers differ on where a request ends if it asks for an upgrade

    def count_answer(self) -> None:
        self._answered += 1

    def stop(self) -> None:
        """The connection is never idle again, and so stays with aiohttp."""
        self._parser = None

    def on_message_begin(self) -> None:
        self._begun += 1

    def on_message_complete(self) -> None:
        self._complete += 1
