"""Requests past each limit, and the costliest ones within them, to a server whose memory is capped."""

import contextlib
import gzip
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from http.client import HTTPConnection
from typing import NamedTuple

import numpy as np
import orjson
import psutil

from benchmarks.chaos.load import Figures, ask, model
from benchmarks.chaos.watch import MIB, resident_mib, watching
from ensemble_runtime import limits
from ensemble_runtime.protocol import rest
from ensemble_runtime.protocol.messages import Request
from ensemble_runtime.tensors import strings
from tests.serving import Served, serve, service

CAP = 6  # times the size of a body, on top of what the idle server has


class Case(NamedTuple):
    body: Callable[[int], bytes]  # given about how many bytes to fill
    status: int
    says: str
    headers: dict[str, str] = {}
    model: str = "test"


def _many(item: bytes, size: int) -> bytes:
    return (item + b",") * (size // (len(item) + 1)) + item


def _tensor(shape: object, data: bytes, datatype: str = "FP64") -> bytes:
    shape = shape if isinstance(shape, bytes) else orjson.dumps(shape)
    return b'{"inputs":[{"name":"x","datatype":"%b","shape":%b,"data":%b}]}' % (
        datatype.encode(),
        shape,
        data,
    )


def _binary(shape: list[int], datatype: str, size: int, name: str = "x") -> bytes:
    tensor = {"name": name, "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": size}}
    return orjson.dumps({"inputs": [tensor]}).ljust(200) + bytes(size)


def _parameters(size: int) -> bytes:
    block = b",".join(b'"@%x":0' % index for index in range(10_000))
    blocks = [block.replace(b"@", b"%04x" % index) for index in range(size // (len(block) + 30_000))]
    return b'{"inputs":[],"parameters":{%b}}' % b",".join(blocks)


_BINARY = {rest.HEADER_LENGTH: "200"}
_OUTLINE = "apart from the tensors' `data`"
CASES = {
    "a long body": Case(lambda _: bytes(limits.BODY_BYTES + 1), 413, "limit of 128 MiB"),
    "a gzip bomb": Case(
        lambda _: gzip.compress(bytes(limits.BODY_BYTES + 1), 1),
        413,
        "limit of 128 MiB",
        {"Content-Encoding": "gzip"},
    ),
    "an unknown encoding": Case(
        lambda _: b"{}", 400, "use gzip, deflate or none", {"Content-Encoding": "br"}
    ),
    "deep JSON": Case(lambda size: b'{"other":' + b"[" * size, 400, "nests too deeply"),
    "deep data": Case(lambda _: _tensor([1], b"[" * 33 + b"1" + b"]" * 33), 400, "deeper than 32"),
    "many tensors": Case(
        lambda size: b'{"inputs":[%b]}' % _many(b'{"name":"","datatype":"","shape":[]}', size), 400, "1024"
    ),
    "many parameters": Case(_parameters, 413, _OUTLINE),
    "many outputs": Case(
        lambda size: b'{"inputs":[],"outputs":[%b]}' % _many(b'{"name":""}', size), 413, _OUTLINE
    ),
    "a high rank": Case(lambda _: _tensor([1] * 33, b"[1]"), 400, "limit of 32"),
    "a huge rank": Case(lambda size: _tensor(b"[%b]" % _many(b"999", size), b"[1]"), 413, _OUTLINE),
    "a huge shape": Case(lambda _: _tensor([2**40, 2**40], b"[1]"), 400, "at most 2,147,483,648 elements"),
    "a huge shape of nothing": Case(lambda _: _tensor([0, 2**62], b"[]"), 400, "at most 2,147,483,648"),
    "many rows": Case(lambda _: _binary([10**6 + 1, 2], "FP64", 16 * 10**6 + 16), 413, "1,000,000", _BINARY),
    "fewer bytes than the shape": Case(
        lambda _: _binary([2**30, 2], "FP64", 16), 400, "but 16 came", _BINARY
    ),
    "fewer values than the shape": Case(lambda _: _tensor([2**30, 2], b"[1,2]"), 400, "2 values came"),
    "more values than the shape": Case(
        lambda size: _tensor([1, 2], b"[%b]" % _many(b"0", size)), 400, "place of 2"
    ),
    "more lists than the shape": Case(
        lambda size: _tensor([1, 2], b"[%b]" % _many(b"[0]", size)), 400, "nest as"
    ),
    "empty lists for strings": Case(
        lambda size: _tensor([1], b"[%b]" % _many(b"[]", size), "BYTES"), 400, "nest as"
    ),
    "more strings than the shape": Case(
        lambda size: _tensor([1], b"[%b]" % _many(b'"ab"', size), "BYTES"), 400, "more values came than 1"
    ),
    "many strings": Case(
        lambda size: _tensor([size // 5 + 1], b"[%b]" % _many(b'"ab"', size), "BYTES"), 413, "2,097,152"
    ),
    "many binary strings": Case(lambda size: _binary([size // 4], "BYTES", size), 413, "2,097,152", _BINARY),
    "a thin image that fills many tiles": Case(
        lambda _: _binary([1, 200_000, 3], "FP32", 2_400_000, "image"),
        400,
        "pixels of tiles",
        _BINARY,
        "tile",
    ),
    # Within every limit, so it is read in full before the model's signature refuses it.
    "a list for each value": Case(
        lambda size: _tensor([size // 4 + 1, 1], b"[%b]" % _many(b"[0]", size), "FP32"), 400, "but got FP32"
    ),
}


@contextlib.contextmanager
def capped(size: int) -> Iterator[Served]:
    """Past the cap an allocation fails, and the request with a 500."""
    tile = {"name": "tile", "uri": "builtin://tile", "options": {"size": 1000}, "expose": True}
    with serve(service({"models": [model(), tile], "steps": [{"name": "one", "model": "victim"}]})) as served:
        process = psutil.Process(served.process.pid)
        most = process.memory_info().data + max(CAP * size, limits.BODY_BYTES + 96 * MIB)
        process.rlimit(psutil.RLIMIT_DATA, (most, most))
        yield served


def refuse(served: Served, case: Case, body: bytes) -> float:
    """The seconds until the refusal, the upload included."""
    with contextlib.closing(HTTPConnection(served.url.removeprefix("http://"))) as http:
        started = time.perf_counter()
        http.request("POST", f"/v2/models/{case.model}/infer", body, case.headers)
        reply = http.getresponse()
        seconds, text = time.perf_counter() - started, reply.read().decode()
    assert (reply.status, case.says in text, len(text) < 1000) == (case.status, True, True), text[:1000]
    assert ask(served.model_url) == "right"
    return seconds


def _request(array: np.ndarray, binary: bool) -> rest.Body:
    return rest.encode_request(Request({"x": array}, {}), binary)


def _pictures(count: int) -> np.ndarray:
    return np.random.default_rng(0).random((count, 224, 224, 3), np.float32)


def _sentences(count: int) -> np.ndarray:
    return strings([f"sentence number {index}" for index in range(10_000 * count)], [-1])


def _nested(count: int) -> rest.Body:
    data = orjson.dumps(_pictures(count), option=orjson.OPT_SERIALIZE_NUMPY)
    return rest.Body(_tensor([count, 224, 224, 3], data, "FP32"), None)


USUAL: dict[str, Callable[[int], rest.Body]] = {
    "a picture in flat JSON": lambda times: _request(_pictures(times), False),
    "a picture in nested JSON": _nested,
    "10,000 sentences in JSON": lambda times: _request(_sentences(times), False),
    "10,000 sentences in binary": lambda times: _request(_sentences(times), True),
}


def _decode(body: rest.Body) -> None:
    rest.decode_request(body.data, None if body.header_length is None else str(body.header_length))


def peak_bytes(body: rest.Body) -> int:
    tracemalloc.start()
    try:
        _decode(body)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _growth(make: Callable[[int], rest.Body]) -> str:
    one, ten = make(1), make(10)
    seconds = [min(timeit.repeat(lambda body=body: _decode(body), number=1, repeat=5)) for body in (one, ten)]  # type: ignore[misc]
    return f"time x{seconds[1] / seconds[0]:.1f}, memory x{peak_bytes(ten) / peak_bytes(one):.1f}"


def run(size: int = limits.BODY_BYTES - MIB) -> Figures:
    seconds, mib, probes = {}, [], []
    with capped(size) as served:
        idle = resident_mib(served)
        for name, case in CASES.items():
            body = case.body(size)
            with watching(served, 0.02) as vitals:
                seconds[name] = round(refuse(served, case, body), 2)
            mib += vitals.mib
            probes += vitals.seconds
    return {
        f"seconds to refuse, with bodies of up to {size // MIB} MiB": seconds,
        "most memory above idle, MiB": round(max(mib) - idle),
        "slowest probe or scrape, ms": round(1000 * max(probes)),
        "reading 10 times as much": {name: _growth(make) for name, make in USUAL.items()},
    }
