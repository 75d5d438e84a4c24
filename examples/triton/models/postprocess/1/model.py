from __future__ import annotations  # Triton adds the classes to pb_utils only after it imports this file

from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        path = Path(args["model_repository"], args["model_version"], "labels.txt")
        self.labels = np.array(path.read_text("utf-8").split(), dtype=object)
        pb_utils.Logger.log_info(f"{args['model_name']} has {len(self.labels)} labels")

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        return [self.respond(request) for request in requests]

    def respond(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        logits = pb_utils.get_input_tensor_by_name(request, "LOGITS").as_numpy()
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        label = pb_utils.Tensor("LABEL", self.labels[logits.argmax(axis=1, keepdims=True)])
        confidence = pb_utils.Tensor("CONFIDENCE", 1 / powers.sum(axis=1, keepdims=True))
        return pb_utils.InferenceResponse(output_tensors=[label, confidence])

    def finalize(self) -> None:
        pb_utils.Logger.log_info("postprocess has finished")
