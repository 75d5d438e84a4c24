"""Stop libraries from contacting their makers unless the user asks for it."""

import os

# Most libraries read their switch once, when they are imported.
SWITCHES = {
    "DO_NOT_TRACK": "1",  # a convention that several libraries follow
    "ORT_DISABLE_TELEMETRY": "1",  # onnxruntime
    "HF_HUB_DISABLE_TELEMETRY": "1",  # huggingface_hub, and so transformers, sentence-transformers and timm
    "USE_HUB_KERNELS": "0",  # transformers would download code from the hub, even for a local model
    "DISABLE_SAFETENSORS_CONVERSION": "1",  # transformers would send a model's name to a conversion service
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # We do not import the rest, but a Python model may.
    "YOLO_OFFLINE": "true",  # Ultralytics
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "PYANNOTE_METRICS_ENABLED": "false",
    "HAYSTACK_TELEMETRY_ENABLED": "false",
    "TABPFN_DISABLE_TELEMETRY": "1",
    "ANONYMIZED_TELEMETRY": "false",  # Chroma
}


def turn_off() -> None:
    """Set each switch that the environment does not set already."""
    for name, value in SWITCHES.items():
        os.environ.setdefault(name, value)
