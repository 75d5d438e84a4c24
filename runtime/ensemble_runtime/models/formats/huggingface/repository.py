"""Opens a downloaded transformers repository: its task, its model, and what prepares the model's inputs."""

import json
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from ensemble_runtime.errors import LoadError, listed
from ensemble_runtime.models.format import Setup
from ensemble_runtime.models.torch_host import PRECISIONS, device_of, weights_of, widen

_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification", "ForImageClassificationWithTeacher")
_ENCODERS = ("Model", "ForMaskedLM", "ForPreTraining")
_NO_LIMIT = 1_000_000

transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]


class Repository:
    def __init__(self, setup: Setup) -> None:
        if setup.path is None or not (setup.path / "config.json").is_file():
            raise LoadError("a Hugging Face model is a folder with a config.json, but there is none")
        self.setup, self.path = setup, setup.path
        self.options = setup.options(truncate=False, trustRemoteCode=False)
        self._from = {"trust_remote_code": self.options["trustRemoteCode"], "local_files_only": True}
        config = self.read("config.json")
        if "auto_map" in config and not self.options["trustRemoteCode"]:
            if config.get("model_type") not in transformers.CONFIG_MAPPING:
                raise LoadError(
                    "it needs code from its repository; read that, then set options.trustRemoteCode"
                )
            del config["auto_map"]
        self._architecture = (config.get("architectures") or ["AutoModel"])[0]
        self.task = setup.model.task or self._usual_task()
        self.model = self._load(config.get("auto_map", {}))
        self.saved = widen(weights_of(self.model), setup)
        self.config = self.model.config
        self.kind = {"input_ids": "text", "pixel_values": "image"}.get(str(self.model.main_input_name))

    def read(self, name: str) -> Any:
        """A JSON file of the repository; empty if there is none."""
        return json.loads((self.path / name).read_bytes()) if (self.path / name).is_file() else {}

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.path, **self._from)
        # Without its files, transformers makes one that knows only its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise LoadError("its tokenizer's files are missing; save the tokenizer beside the model")
        return tokenizer

    @cached_property
    def image_processor(self) -> Any:
        return AutoImageProcessor.from_pretrained(self.path, **self._from)

    @cached_property
    def most_tokens(self) -> int:
        positions = getattr(self.config, "max_position_embeddings", None) or -1
        # RoBERTa and its kin count positions from after the padding's.
        table = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        if (padding := getattr(table, "padding_idx", None)) is not None:
            positions -= padding + 1
        return int(min(self.tokenizer.model_max_length, positions if positions > 0 else _NO_LIMIT))

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(str(label) for _, label in sorted(self.config.id2label.items()))

    def _usual_task(self) -> str:
        if self._architecture.endswith(_CLASSIFIERS):
            return "classify"
        encodes = self._architecture.endswith(_ENCODERS) and not self._architecture.endswith("LMHeadModel")
        return "embed" if encodes or self.read("modules.json") else "raw"

    def _load(self, remote: dict[str, str]) -> Any:
        if self.task == "classify" and not self._architecture.endswith(_CLASSIFIERS):
            raise LoadError(
                f"a {self._architecture} is no classifier of texts or images; use `task: raw` or embed"
            )
        name = "AutoModel" if self.task == "embed" else self._architecture
        name = next((auto for auto, target in remote.items() if target.endswith(f".{name}")), name)
        if not hasattr(transformers, name):
            raise LoadError(f"transformers {transformers.__version__} has no {name}")
        dtype = PRECISIONS.get(self.setup.model.precision, "auto")
        model, report = getattr(transformers, name).from_pretrained(
            self.path, dtype=dtype, output_loading_info=True, **self._from
        )
        missing = sorted(report["missing_keys"])
        self.has_pooler = not any(key.startswith("pooler.") for key in missing)
        if unset := [key for key in missing if self.task != "embed" or not key.startswith("pooler.")]:
            raise LoadError(
                f"its weights do not match its config.json; these would be random: {listed(unset)}"
            )
        model.config.use_cache = False
        model.config.return_dict = True
        return model.eval().requires_grad_(False).to(device_of(self.setup))

    def tensors(self, values: Any) -> dict[str, torch.Tensor]:
        """Run the model, with floats in its own precision."""
        dtype = self.model.dtype
        result = self.model(**{n: v.to(dtype) if v.is_floating_point() else v for n, v in values.items()})
        return {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}
