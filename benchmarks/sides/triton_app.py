"""Every Python-backend model of the repository; its name says which stage it is."""

import json
import os
import site
from typing import Any

import triton_python_backend_utils as pb

for folder in os.environ["BENCH_PATH"].split(":"):  # the stub sees neither the venv nor PYTHONPATH
    site.addsitedir(folder)

from benchmarks.harness.workloads import Batched  # noqa: E402
from benchmarks.sides.inside import WORK  # noqa: E402


class TritonPythonModel:
    run: Batched

    def initialize(self, args: dict[str, str]) -> None:
        name, config = args["model_name"], json.loads(args["model_config"])
        self.inputs = [tensor["name"] for tensor in config["input"]]
        self.output = config["output"][0]["name"]
        if name == "pre":
            self.run = lambda batch: [WORK.pre(*request)[0] for request in batch]
        elif name == "post":
            self.run = lambda batch: [WORK.post(outputs) for outputs in batch]
        elif name == "single":
            self.run = WORK.fused()
        else:
            self.run = WORK.member(int(name.removeprefix("member")))

    def execute(self, requests: list[Any]) -> list[Any]:
        batch = [[pb.get_input_tensor_by_name(r, name).as_numpy() for name in self.inputs] for r in requests]
        return [pb.InferenceResponse([pb.Tensor(self.output, answer)]) for answer in self.run(batch)]
