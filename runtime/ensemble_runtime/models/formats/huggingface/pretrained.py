"""A model that transformers loads, and what prepares its inputs."""

import importlib.util
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.formats.huggingface.architectures import task_of
from ensemble_runtime.models.formats.huggingface.repository import Repository, refuse_unset
from ensemble_runtime.models.formats.huggingface.text import most_tokens, refuse_empty_tokenizer
from ensemble_runtime.models.torch_hosts.hosted import device_of
from ensemble_runtime.models.torch_hosts.precision import weights_of, widen

_KINDS = {"input_ids": "text", "pixel_values": "image"}
_NEEDS_TIMM = "it needs timm, which is missing; run: pip install 'ensemble-serving[timm]'"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TOWERS = {"text": "get_text_features", "image": "get_image_features"}


class Pretrained:
    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.setup = repository.setup
        self.model, self.has_pooler = _load(repository)
        widen(weights_of(self.model), self.setup)
        self.config = self.model.config
        self.kind = _KINDS.get(str(self.model.main_input_name))
        self.has_towers = all(hasattr(self.model, method) for method in _TOWERS.values())
        self._forward = self.model
        if self.has_towers and repository.task == "embed":
            self.kind = repository.chosen(list(_TOWERS))
            if self.kind is None:
                raise LoadError(
                    "it embeds both texts and images; choose with `inputs: [{name: text}]` or "
                    "`inputs: [{name: image}]`, and list the model twice to serve both"
                )
            self._forward = getattr(self.model, _TOWERS[self.kind])
        elif self.has_towers and repository.task == "raw":  # its own forward needs both
            self.kind = None

    @cached_property
    def tokenizer(self) -> Any:
        repository = self.repository
        tokenizer = transformers.AutoTokenizer.from_pretrained(repository.path, **repository.load_options)
        refuse_empty_tokenizer(tokenizer)
        return tokenizer

    @cached_property
    def image_processor(self) -> Any:
        return self._processor(AutoImageProcessor)

    @cached_property
    def feature_extractor(self) -> Any:
        return self._processor(transformers.AutoFeatureExtractor)

    def _processor(self, auto_class: Any) -> Any:
        repository = self.repository
        if not repository.is_timm and not any(map(repository.read, _PROCESSOR_FILES)):
            raise LoadError(f"its {_PROCESSOR_FILES[0]} is missing; save the processor beside the model")
        return auto_class.from_pretrained(repository.path, **repository.load_options)

    @cached_property
    def most_tokens(self) -> int:
        return most_tokens(self.model, self.tokenizer.model_max_length)

    @property
    def channels(self) -> int:
        if self.repository.is_timm:
            return int(self.config.pretrained_cfg.get("input_size", [3])[0])
        return getattr(self.config, "num_channels", 3)

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(str(label) for _, label in sorted(self.config.id2label.items()))

    def tensors(self, values: Any) -> dict[str, torch.Tensor]:
        """Run the model, with floats in its own precision."""
        dtype = self.model.dtype
        result = self._forward(**{n: v.to(dtype) if v.is_floating_point() else v for n, v in values.items()})
        return {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}


def _load(repository: Repository) -> tuple[Any, bool]:
    """The model, and whether the weights include its pooler's."""
    task = repository.task
    name = repository.architecture
    if task not in ("embed", "raw") and task_of(name) != ("classify" if task == "zero-shot" else task):
        raise LoadError(f"a {name} is not made for `task: {task}`; use `task: {task_of(name)}`")
    if repository.is_timm and not importlib.util.find_spec("timm"):
        raise LoadError(_NEEDS_TIMM)
    if task == "embed" and not name.endswith(("WithProjection", "TextModel")):
        name = "AutoModel"  # without the head that it was trained with
    remote = repository.config.get("auto_map", {}) if repository.trusted else {}
    name = next((auto for auto, target in remote.items() if target.endswith(f".{name}")), name)
    if not hasattr(transformers, name):
        raise LoadError(f"transformers {transformers.__version__} has no {name}")
    options = repository.load_options | _timm_settings(repository)
    try:
        model, report = getattr(transformers, name).from_pretrained(
            repository.path, dtype=repository.dtype, output_loading_info=True, **options
        )
    except ImportError as error:  # as for DETR, whose backbone is timm's
        if "timm" in str(error):
            raise LoadError(_NEEDS_TIMM) from None
        raise
    # wav2vec2 and its kin use that one only in training, and are often saved without it.
    missing = sorted(key for key in report["missing_keys"] if not key.endswith("masked_spec_embed"))
    if name == "VisionEncoderDecoderModel":  # its decoder reads every patch, and never the encoder's pooler
        missing = [key for key in missing if not key.startswith("encoder.pooler.")]
    pooler = [key for key in missing if key.startswith("pooler.")]
    refuse_unset([key for key in missing if task != "embed" or key not in pooler])
    if task not in ("generate", "transcribe"):
        model.config.use_cache = False
    model.config.return_dict = True
    return model.eval().requires_grad_(False).to(device_of(repository.setup)), not pooler


def _timm_settings(repository: Repository) -> dict[str, Any]:
    """timm saves `num_classes` among a model's arguments too, and transformers would then pass it twice."""
    if not repository.is_timm:
        return {}
    arguments = repository.config.get("model_args") or {}
    return {"model_args": {name: value for name, value in arguments.items() if name != "num_classes"}}
