from __future__ import annotations  # Triton adds the classes to pb_utils only after it imports this file

import json

import numpy as np
import triton_python_backend_utils as pb_utils
from images import pixels_of


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self.side = int(config["parameters"]["side"]["string_value"])
        output = pb_utils.get_output_config_by_name(config, "PIXELS")
        self.dtype = pb_utils.triton_string_to_numpy(output["data_type"])

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        responses = []
        for request in requests:
            images = pb_utils.get_input_tensor_by_name(request, "IMAGE").as_numpy()
            try:
                pixels = np.stack([pixels_of(row[0], self.side) for row in images]).astype(self.dtype)
            except OSError:
                error = pb_utils.TritonError("IMAGE is not an image", pb_utils.TritonError.INVALID_ARG)
                responses.append(pb_utils.InferenceResponse(output_tensors=[], error=error))
            else:
                responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("PIXELS", pixels)]))
        return responses
