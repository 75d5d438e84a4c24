"""Requests a second on inputs other than the comparison's, through every interface, with default settings.

    python -m benchmarks.untuned [--seconds 1] [CASE...]

Each case changes one thing from: three MLPs and their mean under `--split`, one row, 64 requests in flight.
JSON and binary are loaded by wrk, gRPC by h2load (Debian's nghttp2-client), and the client by `submit`.
"""

import argparse
import contextlib
import functools
import io
import itertools
import json
import re
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from benchmarks.clients import rate
from benchmarks.harness import wire, workloads
from benchmarks.sides import STATE
from ensemble_runtime import Client
from ensemble_runtime.errors import ServingError
from ensemble_runtime.tensors import Array
from tests.serving import Served, python_model, serve, service


class Case(NamedTuple):
    graph: str = "3 members"
    shape: tuple[int, int] = (1, 64)
    connections: int = 64


CASES = {
    "1 row": Case(),
    "16 rows": Case(shape=(16, 64)),
    "256 rows": Case(shape=(256, 64)),
    "1 connection": Case(connections=1),
    "1,000 connections": Case(connections=1000),
    **{graph: Case(graph) for graph in ("2 members", "16 members", "minMembers", "when", "a Python step")},
    "echo, 1 KB": Case("echo", (1, 256)),
    "echo, 1 MB": Case("echo", (1, 250_000), 8),
    "echo, 20 MB": Case("echo", (1, 5_000_000), 2),
}


def spec_of(graph: str) -> dict[str, Any]:
    if graph == "echo":
        return {"models": [python_model("m", "predict = lambda x: x", *[{"x": "FP32 batch n"}] * 2)]}
    count = int(graph.split()[0]) if graph.endswith("members") else 3
    files = itertools.cycle(workloads.get("tabular").exported(STATE / "models"))
    # Sixteen pods' worth of torch would measure this machine's memory, so they share four.
    models = [
        {"name": f"m{i}", "uri": str(next(files)), "colocateWith": f"m{i % 4}" if i > 3 else None}
        for i in range(count)
    ]
    steps: list[dict[str, Any]] = [{"name": model["name"], "model": model["name"]} for model in models]
    combine: dict[str, Any] = {"method": "mean", "of": [step["name"] for step in steps]}
    if graph == "minMembers":
        combine["minMembers"] = 2
    elif graph == "when":
        steps[1]["when"], steps[2]["when"] = ({"tensor": "m0", "maxBelow": bound} for bound in (0.05, 0.9))
        combine = {"method": "fallback", "of": ["m1", "m2", "m0"]}
    elif graph == "a Python step":  # one without `batch`, so it is called for each request
        code, tensors = "predict = lambda x: x.clip(-3, 3)", {"x": "FP32 rows 64"}
        models.append(python_model("clip", code, tensors, tensors, colocateWith="router"))
        steps = [{"name": "clip", "model": "clip"}, *({**step, "inputs": {"x": "clip"}} for step in steps)]
    return {"models": models, "steps": [*steps, {"name": "all", "combine": combine}]}


def by_wrk(served: Served, codec: wire.Codec, x: Array, connections: int, seconds: int) -> float:
    headers, body = codec.encode({"x": x})
    lines = "".join(
        f"{name}: {value}\r\n" for name, value in {**headers, "Content-Length": len(body)}.items()
    )
    with tempfile.TemporaryDirectory() as folder:
        head = f"POST /v2/models/{served.name}/infer HTTP/1.1\r\nHost: localhost\r\n{lines}\r\n"
        Path(folder, "0").write_bytes(head.encode() + body)
        script = Path(wire.__file__).with_name("load.lua")
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", f"--script={script}"]
        said = subprocess.check_output([*command, served.url, "--", f"{folder}/", "1"], text=True)
    sample = json.loads(said.splitlines()[-1])
    assert not sample["errors"] and not sample["failed"], sample
    return float(sample["rps"])


def by_h2load(served: Served, x: Array, connections: int, seconds: int, stream: bool = False) -> float:
    """Calls on one connection, or one stream, which has as many in flight as the server will read."""
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
    message = service_pb2.ModelInferRequest(
        model_name=served.name, inputs=[tensor], raw_input_contents=[x.tobytes()]
    ).SerializeToString()
    method = f"/inference.GRPCInferenceService/Model{'Stream' * stream}Infer"
    with grpc.insecure_channel(served.grpc, [("grpc.max_receive_message_length", -1)]) as channel:
        answers = list(channel.stream_stream(method)(iter([message])))
    if not stream:
        (wanted,) = served.infer({"x": x}).values()
        (raw,) = service_pb2.ModelInferResponse.FromString(answers[0]).raw_output_contents
        np.testing.assert_allclose(np.frombuffer(raw, np.float32), wanted.ravel(), atol=1e-5)
    failed = failures(served)
    with tempfile.NamedTemporaryFile() as file:
        count = min(connections * 64 // len(x), 10**8 // len(message)) if stream else 1
        Path(file.name).write_bytes((struct.pack(">xI", len(message)) + message) * count)
        command = ["h2load", f"-D{seconds}", f"-m{1 if stream else connections}", f"--data={file.name}"]
        command += ["-Hcontent-type: application/grpc", "-Hte: trailers", f"http://{served.grpc}{method}"]
        said = subprocess.check_output(command, text=True)
    # h2load does not read a gRPC status. So answers are counted by their bytes, and failures by the server.
    assert failures(served) == failed
    return int(re.findall(r"\((\d+)\) data", said)[0]) / sum(5 + len(each) for each in answers) / seconds


def failures(served: Served) -> float:
    total = functools.partial(served.metric, "ensemble_requests_total")
    return sum(total(outcome=error.kind) for error in ServingError.__subclasses__())


def by_client(served: Served, x: Array, connections: int, seconds: int) -> float:
    def start() -> Any:
        future = client.submit(served.name, {"x": x})
        return lambda: x if future.result() else None

    with Client(served.url) as client:
        return rate(start, x, seconds, min(connections, 32))


def measure(served: Served, case: Case, seconds: int) -> list[float]:
    x = np.random.default_rng(0).standard_normal(case.shape, np.float32)
    seconds *= 3 if x.nbytes > 10**7 else 1
    by_wrk(served, wire.OipBinary(), x, case.connections, 1)  # to warm up
    return [
        *(by_wrk(served, codec, x, case.connections, seconds) for codec in (wire.Oip(), wire.OipBinary())),
        by_h2load(served, x, case.connections, seconds),
        by_h2load(served, x, case.connections, seconds, stream=True),
        by_client(served, x, case.connections, seconds),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="; ".join(CASES))
    parser.add_argument("--seconds", type=int, default=1, help="the length of each turn")
    arguments, rows = parser.parse_args(), []
    for graph, names in itertools.groupby(arguments.cases or CASES, lambda name: CASES[name].graph):
        with contextlib.redirect_stdout(io.StringIO()), serve(service(spec_of(graph)), split=True) as served:
            rows += [(name, measure(served, CASES[name], arguments.seconds)) for name in names]
    print("| case | JSON | binary | gRPC | gRPC stream | client |\n|---|---|---|---|---|---|")
    for name, rates in rows:
        print(f"| {name} |", *(f"{each:,.{0 if each >= 10 else 1}f} |" for each in rates))


if __name__ == "__main__":
    main()
