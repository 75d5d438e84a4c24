"""An empty grpcio handler, which shows the most that a Python server on grpcio can answer."""

import pickle
import sys
from pathlib import Path

from benchmarks.harness import wire, workloads
from benchmarks.sides import Config, Launch, Tuned

TUNED: Tuned = {("tabular", "empty"): {}}


def launch(config: Config, work: workloads.Workload, scratch: Path) -> Launch:
    codec = wire.Grpc()
    requests = work.requests()
    answers = {}
    for request, answer in zip(requests, work.reference(requests), strict=True):
        _, body = codec.encode(dict(zip(work.inputs, request, strict=True)))
        answers[body] = codec.encode_answer(answer)
    file = scratch / "answers.pickle"
    file.write_bytes(pickle.dumps(answers))
    return [sys.executable, "-m", "benchmarks.sides.grpcio_app", str(config["port"] + 1), file], {}
