"""Write the folder of a small model for Triton's Python backend."""

import textwrap

MODEL = """
import json
import numpy as np
import triton_python_backend_utils as pb

def answer(value):
    return pb.InferenceResponse([pb.Tensor("y", value)])

class TritonPythonModel:
    def initialize(self, args):
        self.args = args

    def execute(self, requests):
        self.count = len(requests)
        return [self.respond(r, pb.get_input_tensor_by_name(r, "x").as_numpy()) for r in requests]

    def respond(self, request, x):
        return answer(x)
"""


def write(folder, config, methods="", version=1):
    """`methods` replace those of MODEL."""
    (folder / str(version)).mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.pbtxt").write_text(config)
    (folder / f"{version}/model.py").write_text(MODEL + textwrap.indent(textwrap.dedent(methods), "    "))
    return folder
