"""Callers of the subject model, each of which checks its answer against its own request."""

import asyncio
import contextlib
import itertools
import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import orjson
import uvloop

from benchmarks.chaos import subject
from benchmarks.chaos.subject import Order
from tests.serving import python_model

Figures = dict[str, object]
numbers = itertools.count(7_000_000_001)  # no two requests are alike


def model(name: str = "victim", **fields: Any) -> dict[str, Any]:
    code, tensor = Path(subject.__file__).read_text(), "FP64 batch 2"
    return python_model(name, code, {"x": tensor}, {"y": tensor}, entrypoint="Subject", **fields)


def body_of(number: int, order: Order = Order.ANSWER, rows: int = 1, **parameters: object) -> bytes:
    tensor = {"name": "x", "datatype": "FP64", "shape": [rows, 2], "data": [number, order] * rows}
    return orjson.dumps({"inputs": [tensor], "parameters": parameters})


class Reply(NamedTuple):
    status: int
    head: bytes
    body: bytes


class Caller:
    """HTTP with kept-alive connections, by hand: a client library would cost more than the server does."""

    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self.outcomes: Counter[str] = Counter()
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)  # by outcome

    async def post(self, body: bytes, action: str = "infer", headers: str = "") -> Reply:
        url = self._url
        reader, writer = (
            self._idle.pop() if self._idle else await asyncio.open_connection(url.hostname, url.port)
        )
        try:
            start = f"POST {url.path}/{action} HTTP/1.1\r\nHost: {url.netloc}\r\n{headers}"
            writer.write(f"{start}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            head, answer = await reader.readuntil(b"\r\n\r\n"), b""
            if length := re.search(rb"Content-Length: (\d+)", head):
                answer = await reader.readexactly(int(length[1]))
            else:
                while chunk := (await reader.readexactly(int(await reader.readline(), 16) + 2))[:-2]:
                    answer += chunk
        except BaseException:
            writer.transport.abort()
            raise
        if b"Connection: close" in head:
            writer.close()
        else:
            self._idle.append((reader, writer))
        return Reply(int(head[9:12]), head, answer)

    async def ask(self, order: Order = Order.ANSWER, rows: int = 1, **parameters: object) -> str:
        """One request. Its outcome is `right`, an error's status, or what was wrong with the reply."""
        number, started = next(numbers), time.perf_counter()
        try:
            outcome = _judge(await self.post(body_of(number, order, rows, **parameters)), number, order, rows)
        except (OSError, asyncio.IncompleteReadError):
            outcome = "no reply"
        self.outcomes[outcome] += 1
        self.seconds[outcome].append(time.perf_counter() - started)
        return outcome

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()


def _judge(reply: Reply, number: int, order: Order, rows: int) -> str:
    answer = orjson.loads(reply.body)
    if reply.status == 200:
        return "right" if answer["outputs"][0]["data"] == [2 * number, 2 * order] * rows else "a wrong answer"
    if reply.status in (429, 503) and b"Retry-After" not in reply.head:
        return "no Retry-After"
    if re.findall(r"<(\d+)>", answer["error"]) not in ([], [str(number)]) or "Traceback" in answer["error"]:
        return "a leak"
    return str(reply.status)


def ask(url: str, order: Order = Order.ANSWER, **parameters: Any) -> str:
    async def once() -> str:
        with contextlib.closing(Caller(url)) as caller:
            return await caller.ask(order, **parameters)

    return asyncio.run(once())


@contextlib.contextmanager
def steady(url: str, callers: int = 16, **parameters: Any) -> Iterator[Caller]:
    """Load in the background: each caller sends its next request as soon as it has an answer."""
    caller, stop = Caller(url), threading.Event()

    async def repeat() -> None:
        while not stop.is_set():
            if await caller.ask(**parameters) != "right":
                await asyncio.sleep(0.01)

    async def run() -> None:
        with contextlib.closing(caller):
            await asyncio.gather(*(repeat() for _ in range(callers)))

    thread = threading.Thread(target=lambda: uvloop.run(run()), daemon=True)
    thread.start()
    try:
        yield caller
        assert thread.is_alive(), "the load ended by itself"
    finally:
        stop.set()
        thread.join()


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[int(share * (len(values) - 1))]
