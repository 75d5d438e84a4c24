"""What a graph itself costs, in one process and split. Under a minute: python -m benchmarks.graphs

Fan-out: N members that each wait 100 ms should answer in under 110 ms.
One-to-many: an image of 1,000 patches should cost at most 11 times one of 100, in time and in memory.
Times are medians of lone requests. Memory is how far a fresh service's peak resident size, summed over its
processes, rises for one request. Linux only.
"""

import argparse
import contextlib
import http.client
import io
import re
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil

from ensemble_runtime.protocol import rest
from ensemble_runtime.protocol.messages import Request
from ensemble_runtime.tensors import Tensors
from tests.serving import Served, python_model, serve, service

MEMBERS = (1, 2, 4, 8, 16)
WAITER = "import asyncio\nasync def predict(x):\n    await asyncio.sleep(0.1)\n    return x"
SIDE = 32


@contextlib.contextmanager
def sender(
    served: Served, inputs: Tensors, output: str, expected: np.ndarray
) -> Iterator[Callable[[], float]]:
    """A function that sends one ready-made request, checks the answer and gives the seconds it took."""
    body = rest.encode_request(Request(inputs, {}, {output: {}}))

    def send() -> float:
        started = time.perf_counter()
        connection.request(
            "POST", "/v2/models/test/infer", body.data, {rest.HEADER_LENGTH: body.header_length}
        )
        reply = connection.getresponse()
        data, seconds = reply.read(), time.perf_counter() - started
        assert reply.status == 200, data
        answer = rest.decode_response(data, reply.headers[rest.HEADER_LENGTH]).outputs[output]
        assert np.allclose(answer, expected, atol=1e-5)
        return seconds

    with contextlib.closing(http.client.HTTPConnection(served.url.removeprefix("http://"))) as connection:
        yield send


def verdict(met: bool) -> str:
    return "ok" if met else "MISS"


def fan_out(split: bool, repeats: int) -> Iterator[str]:
    names = [f"m{number}" for number in range(max(MEMBERS))]
    means = [{"name": f"of{n}", "combine": {"method": "mean", "of": names[:n]}} for n in MEMBERS]
    spec = {
        "models": [python_model(name, WAITER, {"x": "FP32 rows 2"}, {"y": "FP32 rows 2"}) for name in names],
        "steps": [*({"name": name, "model": name} for name in names), *means],
        "outputs": {step["name"]: step["name"] for step in means},
    }
    x = np.float32([[1, 2]])
    with serve(service(spec), split) as served:
        for count in MEMBERS:
            with sender(served, {"x": x}, f"of{count}", x) as send:
                took = statistics.median(send() for _ in range(repeats)) * 1000
            yield f"{count:>2} members of 100 ms: {took:.1f} ms  {verdict(took < 110)}"


def peak_bytes(served: Served, reset: bool = False) -> int:
    root, total = psutil.Process(served.process.pid), 0
    for process in (root, *root.children(recursive=True)):
        if reset:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        total += int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024
    return total


def tiling(split: bool, patches: int, repeats: int) -> tuple[float, int]:
    shape = f"FP32 batch {SIDE} {SIDE} 3"
    spec = {
        "models": [
            {"name": "tile", "uri": "builtin://tile", "colocateWith": "router", "options": {"size": SIDE}},
            python_model("net", "def predict(x): return 1 - x", {"x": shape}, {"y": shape}),
            {"name": "stitch", "uri": "builtin://stitch", "colocateWith": "router"},
        ],
        "steps": [
            {"name": "tile", "model": "tile"},
            {"name": "net", "model": "net", "inputs": {"x": "tile.patches"}},
            {"name": "stitch", "model": "stitch", "inputs": {"patches": "net", "grid": "tile.grid"}},
        ],
    }
    image = np.random.default_rng(0).random((10 * SIDE, patches // 10 * SIDE, 3), np.float32)
    with serve(service(spec), split) as served, sender(served, {"image": image}, "image", 1 - image) as send:
        served.infer({"image": image[:SIDE, :SIDE]})
        idle = peak_bytes(served, reset=True)
        send()
        memory = peak_bytes(served) - idle
        return statistics.median(send() for _ in range(repeats)), memory


def one_to_many(split: bool, repeats: int) -> Iterator[str]:
    few, many = (tiling(split, patches, 3 * repeats) for patches in (100, 1000))
    for index, (what, unit, scale) in enumerate((("time", "ms", 1000), ("memory", "MiB", 2**-20))):
        ratio = many[index] / few[index]
        figures = f"{few[index] * scale:.1f} and {many[index] * scale:.1f} {unit}"
        yield f"100 and 1,000 patches, {what}: {figures}, {ratio:.1f}x  {verdict(ratio <= 11)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=11)
    repeats = parser.parse_args().repeats
    for split in (False, True):
        with contextlib.redirect_stdout(io.StringIO()):  # the servers' logs
            lines = [*fan_out(split, repeats), *one_to_many(split, repeats)]
        print("split" if split else "one process", *lines, sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
