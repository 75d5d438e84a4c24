"""Many mixed requests, after which every process must be where it was after warming up."""

import asyncio
import contextlib
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
import numpy as np
import orjson
import uvloop
from tritonclient.grpc import service_pb2, service_pb2_grpc

from benchmarks.chaos.load import Caller, Figures, body_of, model, numbers
from benchmarks.chaos.subject import Order
from tests.serving import Served, eventually, python_model, serve, service

_CALLERS = 64
# What may be added after warming up. Keeping one object for each request of the rarest kind would fail a long
# run, and so would two bytes for every request.
_SLACK = {"tasks": 0, "descriptors": 0, "objects": 1500, "allocated KiB": 1024, "resident KiB": 2048}
# An `async` model runs on the server's own event loop, and so can count its tasks. Python's own blocks
# include the objects that the collector does not track, and malloc's bytes include those of C libraries.
_CENSUS = """
import asyncio, ctypes, gc, sys
import numpy as np
class MallocInfo(ctypes.Structure):
    names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()
    _fields_ = [(name, ctypes.c_size_t) for name in names]
libc = ctypes.CDLL(None)
libc.mallinfo2.restype = MallocInfo
async def predict(x):
    gc.collect()
    libc.malloc_trim(0)  # or resident memory would show the busiest moment so far
    info = libc.mallinfo2()
    return np.float64([len(asyncio.all_tasks()), sys.getallocatedblocks(), info.uordblks + info.hblkhd])
"""


class _Mix:
    def __init__(self, served: Served, channel: grpc.aio.Channel) -> None:
        self.caller, self._grpc = Caller(served.model_url), service_pb2_grpc.GRPCInferenceServiceStub(channel)
        self._chance, ask = random.Random(0), self.caller.ask
        # Each kind has its weight, its request, and the outcomes that are right for it.
        self.kinds: dict[str, tuple[float, Callable[[], Awaitable[str]], set[str]]] = {
            "one row": (93.5, ask, {"right"}),
            "100 rows": (0.5, lambda: ask(rows=100), {"right"}),
            "raises": (0.2, lambda: ask(Order.RAISE), {"500"}),
            "malformed": (1, self._malformed, {"400"}),
            "short deadline": (
                2,
                lambda: ask(timeout=self._chance.randint(1, 30_000)),
                {"right", "429", "504"},
            ),
            "cancelled": (1, lambda: self._cancelled(ask(rows=40)), {"right", "left"}),
            "stream": (0.5, self._stream, {"right"}),
            "cancelled stream": (0.3, lambda: self._cancelled(self._stream()), {"right", "left"}),
            "gRPC": (0.8, self._over_grpc, {"right"}),
            "cancelled gRPC": (0.2, lambda: self._cancelled(self._over_grpc()), {"right", "left"}),
        }

    async def _malformed(self) -> str:
        return str((await self.caller.post(body_of(next(numbers))[:-9])).status)

    async def _cancelled(self, request: Awaitable[str]) -> str:
        try:
            return await asyncio.wait_for(request, self._chance.uniform(0.001, 0.03))
        except TimeoutError:
            return "left"

    async def _stream(self) -> str:
        reply = await self.caller.post(body_of(number := next(numbers), rows=70), "infer_stream")
        events = [orjson.loads(event) for event in reply.body.split(b"data: ")[1:]]
        values = [value for event in events for output in event["outputs"] for value in output["data"]]
        return "right" if values == [2 * number, 2 * Order.ANSWER] * 70 else "a wrong answer"

    async def _over_grpc(self) -> str:
        x = np.array([[next(numbers), Order.ANSWER]], np.float64)
        inputs = [{"name": "x", "datatype": "FP64", "shape": x.shape}]
        request = service_pb2.ModelInferRequest(
            model_name="test", inputs=inputs, raw_input_contents=[x.tobytes()]
        )
        reply = await self._grpc.ModelInfer(request)
        return "right" if reply.raw_output_contents == [(2 * x).tobytes()] else "a wrong answer"

    async def send(self, count: int) -> Counter[str]:
        weights = [weight for weight, _, _ in self.kinds.values()]
        plan, outcomes = iter(self._chance.choices(list(self.kinds), weights, k=count)), Counter[str]()

        async def repeat() -> None:
            for name in plan:
                _, request, allowed = self.kinds[name]
                outcome = await request()
                assert outcome in allowed, f"{name}: {outcome}"
                outcomes[f"{name}: {outcome}"] += 1

        with contextlib.closing(self.caller):
            await asyncio.gather(*(repeat() for _ in range(_CALLERS)))
        return outcomes


async def _load(served: Served, count: int) -> Counter[str]:
    async with grpc.aio.insecure_channel(served.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        return await _Mix(served, channel).send(count)


def _census(served: Served) -> dict[str, dict[str, int]]:
    eventually(lambda: not served.metric("ensemble_in_flight_bytes") + served.metric("ensemble_queued_rows"))
    found = {}
    for member, url in {"router-0": served.url, **served.replicas}.items():
        counter = "router-census" if url == served.url else "census"
        request = {"inputs": [{"name": "x", "datatype": "FP64", "shape": [1], "data": [0]}]}
        reply = served.http.post(f"{url}/v2/models/{counter}/infer", json=request).raise_for_status()
        tasks, objects, allocated = reply.json()["outputs"][0]["data"]
        process = served.member(member)
        found[member] = {
            "tasks": int(tasks),
            "descriptors": process.num_fds(),
            "objects": int(objects),
            "allocated KiB": int(allocated) // 1024,
            "resident KiB": process.memory_info().rss // 1024,
        }
    return found


def _counter(name: str, host: str) -> dict[str, Any]:
    return python_model(name, _CENSUS, {"x": "FP64 1"}, {"y": "FP64 3"}, colocateWith=host, expose=True)


def run(requests: int = 1_000_000) -> Figures:
    models = [model(replicas=2), _counter("census", "victim"), _counter("router-census", "router")]
    spec = {"models": models, "steps": [{"name": "double", "model": "victim"}]}
    with serve(service(spec), split=True) as served:
        uvloop.run(_load(served, max(requests // 4, 1500)))
        _census(served)  # it opens connections of its own, which stay
        before = _census(served)
        outcomes = uvloop.run(_load(served, requests))
        after: dict[str, dict[str, int]] = {}

        def settled() -> bool:
            after.update(_census(served))
            return all(
                after[m][what] <= before[m][what] + more for m in before for what, more in _SLACK.items()
            )

        with contextlib.suppress(AssertionError):
            eventually(settled, 20)
        assert settled(), (before, after)
        assert "internal error" not in served.log and "never retrieved" not in served.log
    changes = {m: {what: f"{before[m][what]} -> {after[m][what]}" for what in _SLACK} for m in before}
    return {"requests": outcomes.total(), "outcomes": dict(sorted(outcomes.items())), **changes}
