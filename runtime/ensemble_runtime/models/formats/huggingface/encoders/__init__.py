"""Makes a known encoder faster on a CPU. Its own modules still compute it, with its own weights.

`linear.py` gives the linear layers a faster kernel, and `packing.py` leaves out the padding. Each change is
kept only if the encoder then answers a sample as it did before.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from ensemble_runtime.models.compiling.unchanged import UnfitError
from ensemble_runtime.models.formats.huggingface.encoders import linear, packing
from ensemble_runtime.models.formats.huggingface.hosting import tolerance_for
from ensemble_runtime.models.interface import Setup
from ensemble_runtime.models.warmup.comparing import same
from ensemble_runtime.signature import ANY, TensorType
from ensemble_runtime.tensors import Array

log = logging.getLogger(__name__)

KNOWN = (*packing.STACKS, "deberta-v2", "modernbert", "mpnet")
KNOWN_FOR_IMAGES = ("vit", "deit", "dinov2")

_LEAST_WIDTH = 256  # a narrower encoder spends its time in Python, to which these changes add
_SAMPLE_LENGTHS = (3, 9, 9, 20)
_STATES = TensorType("last_hidden_state", "FP32", (ANY, ANY))


def optimize(model: Any, setup: Setup, most_tokens: int = 0) -> None:
    """Change a model of transformers in place, if it is a known encoder or has one under its head."""
    if not _is_eligible(model, setup):
        return
    encoder = model.base_model
    changes: dict[str, Callable[[Any, ExitStack], None]] = {}
    if linear.suits(encoder):
        changes["oneDNN's linear layers"] = linear.prepack
    if packing.suits(encoder):
        changes["packed texts"] = packing.pack

    config = encoder.config
    takes_images = config.model_type in KNOWN_FOR_IMAGES
    sample = _image_sample(config) if takes_images else _sample(config.vocab_size, most_tokens)
    original = _states(encoder, sample)
    tolerance = tolerance_for(model, setup)
    for name, change in changes.items():
        try:
            with ExitStack() as undo:
                change(encoder, undo)
                if not same(_STATES, _states(encoder, sample), original, original, tolerance):
                    raise UnfitError("its answers would change")
                undo.pop_all()
        except Exception as error:
            log.warning("%s runs without %s: %s", setup.model.name, name, str(error).partition("\n")[0])
        else:
            log.info("%s runs with %s, and gives the same answers as before", setup.model.name, name)


def _is_eligible(model: Any, setup: Setup) -> bool:
    if setup.device != "cpu" or not setup.model.options.get("optimize", True):
        return False
    if setup.model.precision == "int8":  # onnxruntime takes all its passes
        return False
    is_known = model.config.model_type in (*KNOWN, *KNOWN_FOR_IMAGES)
    is_unchanged = type(model).__module__.startswith("transformers.")
    return is_known and is_unchanged and model.config.hidden_size >= _LEAST_WIDTH


def _sample(vocabulary: int, most_tokens: int) -> dict[str, torch.Tensor]:
    lengths = np.minimum(_SAMPLE_LENGTHS, most_tokens)
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.random.default_rng(0).integers(vocabulary, size=mask.shape)
    return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask).long()}


def _image_sample(config: Any) -> dict[str, torch.Tensor]:
    shape = (1, config.num_channels, *np.broadcast_to(config.image_size, 2))
    return {"pixel_values": torch.from_numpy(np.random.default_rng(0).standard_normal(shape, np.float32))}


def _states(encoder: Any, sample: dict[str, torch.Tensor]) -> Array:
    """Of the real tokens. Those of the padding are never read."""
    with torch.inference_mode():
        states: torch.Tensor = encoder(**sample)[0]
        real = states[sample["attention_mask"].bool()] if "attention_mask" in sample else states[0]
        return real.float().numpy()
