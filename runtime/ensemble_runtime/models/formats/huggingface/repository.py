"""A downloaded repository: its settings, its task, and which library loads it. Nothing here holds weights."""

import json
import re
from collections.abc import Sequence
from typing import Any

import transformers

from ensemble_runtime.errors import LoadError, listed
from ensemble_runtime.models.formats.huggingface.architectures import task_of
from ensemble_runtime.models.interface import Setup
from ensemble_runtime.models.torch_hosts.precision import PRECISIONS

_RAW_INPUTS = re.compile(r"\w*(input_(ids|values|features)|_mask|pixel_values|token_type_ids)")
_RAW_OUTPUTS = re.compile(r"\w*(logits|hidden_state|pred_boxes)")
# Where CrossEncoder kept its activation in config.json, before it wrote a modules.json.
_CROSS_ENCODER_KEYS = ("sbert_ce_default_activation_function", "sentence_transformers")
NEEDS_TRUST = "it needs code from its repository; read that, then set options.trustRemoteCode"

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()


class Repository:
    def __init__(self, setup: Setup) -> None:
        if setup.path is None or not any((setup.path / n).is_file() for n in ("config.json", "modules.json")):
            raise LoadError("a Hugging Face model is a folder with a config.json, but there is none")
        self.setup = setup
        self.path = setup.path
        self.options = setup.options(truncate=False, trustRemoteCode=False, optimize=True)
        self.trusted: bool = self.options["trustRemoteCode"]
        self.load_options = {"trust_remote_code": self.trusted, "local_files_only": True}
        self.dtype = PRECISIONS.get(setup.model.precision, "auto")
        self.config = self.read("config.json")
        known = self.config.get("model_type") in transformers.CONFIG_MAPPING
        if "auto_map" in self.config and not (self.trusted or known):
            raise LoadError(NEEDS_TRUST)
        self.has_modules = (self.path / "modules.json").is_file()
        # The class of sentence-transformers that saved it, if that is recorded.
        self.saved_by = self.read("config_sentence_transformers.json").get("model_type")
        self.architecture = self._architecture()
        self.task = setup.model.task or self._usual_task()

    def read(self, name: str) -> Any:
        """A JSON file of the repository; empty if there is none."""
        return json.loads((self.path / name).read_bytes()) if (self.path / name).is_file() else {}

    @property
    def is_timm(self) -> bool:
        return "pretrained_cfg" in self.config

    @property
    def is_for_sentence_transformers(self) -> bool:
        """That library also embeds with a plain text encoder, for which it chooses a pooling."""
        if self.task != "embed":
            return self.task == "rerank"
        if self.has_modules:
            return True
        if self.is_timm or self.architecture.endswith(("WithProjection", "TextModel")):
            return False
        # A class from the repository's own code is unknown here, and is told by its processor.
        model_class = getattr(transformers, self.architecture, None)
        images = self.read("preprocessor_config.json") or "vision_config" in self.config
        return getattr(model_class, "main_input_name", "input_ids") == "input_ids" and not images

    def chosen(self, kinds: Sequence[str]) -> str | None:
        """Which of `text` and `image` the manifest's `inputs` ask for, where a model can take both."""
        named = [tensor.name for tensor in self.setup.model.inputs if tensor.name in kinds]
        if len(named) > 1:
            raise LoadError(f"it embeds {listed(named)} separately; list the model once for each")
        return named[0] if named else None

    def _architecture(self) -> str:
        if names := self.config.get("architectures"):
            return str(names[0])
        if self.is_timm:
            return (
                "TimmWrapperForImageClassification" if self.config.get("num_classes") else "TimmWrapperModel"
            )
        return "AutoModel"

    def _usual_task(self) -> str:
        manifest = self.setup.model
        if any(_RAW_INPUTS.fullmatch(tensor.name) for tensor in manifest.inputs):
            return "raw"
        if self._is_cross_encoder():
            return "rerank"
        task = task_of(self.architecture)
        if task == "classify":
            names = self.config.get("label2id") or {}
            return "zero-shot" if any(name.lower().startswith("entail") for name in names) else task
        if task == "embed" or self.has_modules:
            return "embed"
        return "raw" if any(_RAW_OUTPUTS.fullmatch(tensor.name) for tensor in manifest.outputs) else task

    def _is_cross_encoder(self) -> bool:
        """One label does not show it: a regressor of single texts has one too."""
        if self.saved_by:
            return bool(self.saved_by == "CrossEncoder")
        # transformers records a `problem_type` when it trains a model, which may have begun as a reranker.
        if not self.architecture.endswith("ForSequenceClassification") or self.config.get("problem_type"):
            return False
        model = self.setup.model
        name = (model.uri or "").lower() if model.scheme == "hf" else ""
        named = name.startswith("hf://cross-encoder/") or "rerank" in name
        return named or any(key in self.config for key in _CROSS_ENCODER_KEYS)


def refuse_unset(names: Sequence[str]) -> None:
    if names:
        raise LoadError(f"its weights do not match its config.json; these would be random: {listed(names)}")
