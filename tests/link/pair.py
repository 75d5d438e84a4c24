"""A router's pool and real replicas in one event loop, joined by real sockets."""

import asyncio
import contextlib

import numpy as np
from aiohttp import web

from ensemble_runtime.batching.sizes import Measured
from ensemble_runtime.link import frames
from ensemble_runtime.link.discovery import Discovery
from ensemble_runtime.link.pool import LinkedModel
from ensemble_runtime.link.server import LinkServer
from ensemble_runtime.requests.admission import Admission
from ensemble_runtime.requests.keys import Keys
from ensemble_runtime.servable import Call
from ensemble_runtime.signature import Signature, TensorType
from ensemble_runtime.spec.placement import LINK_PROTOCOL, Link

BYTES = Signature(
    (TensorType("x", "UINT8", ("batch", "size")),), (TensorType("y", "UINT8", ("batch", "size")),)
)


async def until(check):
    async with asyncio.timeout(60):
        while not check():
            await asyncio.sleep(0.005)


class Echo:
    """A replica. It answers at once, or when the test says so if it `holds`."""

    def __init__(self, digest="one", revision="r", holds=False, max_rows=32):
        self.holds, self.sizes, self.calls, self.answers = holds, [], [], []
        offer = frames.Offer(digest, BYTES, max_rows, 1, measured=Measured(max_rows, 0.01, 8))
        hello = frames.Hello(LINK_PROTOCOL, "s", revision, {"m": offer})
        self.admission = Admission(Keys(None), ["m"])
        self.link_server = LinkServer(hello, {"m": self}, self.admission, Keys(None), key_grace_seconds=1)

    @property
    def transport(self):
        (channel,) = self.link_server._channels
        return channel.transport

    def infer(self, inputs, call):
        self.sizes.append(inputs["x"].size)
        self.calls.append(call)
        self.answers.append(answer := asyncio.get_running_loop().create_future())
        if not self.holds:
            answer.set_result({"y": inputs["x"]})
        return answer


@contextlib.asynccontextmanager
async def linked(*replicas, admitted=None):
    """Gives the pool. Each replica gets its `server`."""
    loop, addresses = asyncio.get_running_loop(), []
    async with contextlib.AsyncExitStack() as stack:
        for replica in replicas:
            replica.server = web.Server(replica.link_server.serve, handler_cancellation=True)
            port = await loop.create_server(replica.server, "127.0.0.1", 0)
            stack.push_async_callback(replica.server.shutdown, 1)
            stack.push_async_callback(until, lambda replica=replica: not replica.link_server._tasks)
            stack.callback(port.close)
            addresses.append(f"127.0.0.1:{port.sockets[0].getsockname()[1]}")
        link = Link(models=["m"], revision="r", addresses=addresses)
        discovery = Discovery("s", link, Keys(None), changed=lambda: None)
        pool = discovery.pool
        running = asyncio.create_task(discovery.run())
        stack.push_async_callback(asyncio.wait, [running])
        stack.callback(running.cancel)
        await until(lambda: len(pool.active) == (len(replicas) if admitted is None else admitted))
        yield pool


def pattern(size):
    return np.resize(np.arange(251, dtype=np.uint8), (1, size))


def send(pool, size=1, seconds=600, **call):
    deadline = asyncio.get_running_loop().time() + seconds
    return LinkedModel("m", pool).infer({"x": pattern(size)}, Call(deadline, **call))
