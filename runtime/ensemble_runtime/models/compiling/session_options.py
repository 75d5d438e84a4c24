"""How onnxruntime is set up, for a compiled model and for the `onnx` format."""

from typing import Any

import onnxruntime

# On a CPU, the fused kernel takes several times as long as an Add and a LayerNormalization.
SLOW_FUSIONS = ["SkipLayerNormFusion"]


def options_for(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # its errors quote a caller's data, and reach us as exceptions anyway
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the server needs the cores too
    return options
