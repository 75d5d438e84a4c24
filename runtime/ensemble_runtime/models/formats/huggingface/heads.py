"""From a model's own outputs to `probs` or an `embedding`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ensemble_runtime.errors import LoadError, listed
from ensemble_runtime.models.formats.huggingface.repository import Repository
from ensemble_runtime.models.torch_host import Function
from ensemble_runtime.signature import ANY, BATCH, Holds, TensorType

# By the names in a sentence-transformers repository. Texts are padded on the right.
_POOLING: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "mean": lambda states, mask: states.masked_fill(mask == 0, 0).sum(1) / mask.sum(1),
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "lasttoken": lambda states, mask: states.take_along_dim(mask.sum(1, keepdim=True) - 1, 1)[:, 0],
}


def classify(repository: Repository) -> tuple[Function, TensorType]:
    """As transformers' pipelines do it."""
    labels, problem = repository.labels, getattr(repository.config, "problem_type", None)
    independent = problem == "multi_label_classification" or len(labels) == 1

    def function(values: Mapping[str, Any]) -> torch.Tensor:
        logits = repository.tensors(values)["logits"].float()
        return logits if problem == "regression" else logits.sigmoid() if independent else logits.softmax(-1)

    holds: Holds = "logits" if problem == "regression" else "probabilities"
    return function, TensorType("probs", "FP32", (BATCH, len(labels)), labels=labels, holds=holds)


def embed(repository: Repository) -> tuple[Function, TensorType]:
    """As sentence-transformers does it. Without its settings, a text is the mean of its tokens."""
    modules = {
        module["type"].rpartition(".")[2]: module["path"] for module in repository.read("modules.json")
    }
    settings = repository.read(f"{modules['Pooling']}/config.json") if "Pooling" in modules else {}
    modes = [
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for key, value in settings.items()
        if key.startswith("pooling_mode_") and value
    ] or [str(settings.get("pooling_mode", "mean"))]
    unknown = [*(set(modules) - {"Transformer", "Pooling", "Normalize"}), *(set(modes) - set(_POOLING))]
    if unknown or len(modes) > 1:
        raise LoadError(f"`embed` cannot pool with {listed(unknown or modes)}; serve it as a Python model")

    def function(values: Mapping[str, Any]) -> torch.Tensor:
        result = repository.tensors(values)
        if repository.kind == "text":
            pooled = _POOLING[modes[0]](
                result["last_hidden_state"].float(), values["attention_mask"][..., None]
            )
        elif repository.has_pooler and "pooler_output" in result:
            pooled = result["pooler_output"].flatten(1).float()
        else:
            pooled = result["last_hidden_state"][:, 0].float()
        return torch.nn.functional.normalize(pooled) if "Normalize" in modules else pooled

    config = repository.config
    width = getattr(config, "hidden_size", None) or getattr(config, "hidden_sizes", [ANY])[-1]
    return function, TensorType("embedding", "FP32", (BATCH, width))
