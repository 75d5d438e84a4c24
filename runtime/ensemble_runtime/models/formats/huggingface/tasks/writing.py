"""What the tasks that write a text token by token share."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError
from ensemble_runtime.models.formats.huggingface import text
from ensemble_runtime.models.formats.huggingface.hosting import borrow_threads
from ensemble_runtime.models.formats.huggingface.pretrained import Pretrained
from ensemble_runtime.models.formats.huggingface.tasks.task import Task, per_row, setting
from ensemble_runtime.models.running import watchdog

log = logging.getLogger(__name__)

_NEW_TOKENS = 256  # where the repository does not say


class _Checkpoint(transformers.StoppingCriteria):
    def __call__(self, input_ids: Any, *_: Any, **__: Any) -> Any:
        watchdog.checkpoint()
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


CHECKPOINTS = transformers.StoppingCriteriaList([_Checkpoint()])  # one after each token


def must_write_alone(pretrained: Pretrained) -> bool:
    """In half precision, rounding differs enough between batches to change the likeliest token."""
    manifest = pretrained.setup.model
    if pretrained.model.dtype.itemsize >= 4 or manifest.precision != "native":
        return False
    log.warning(
        "%s writes one text at a time unless it samples, because in half precision a batch can "
        "change it. To share calls, set `precision`: fp32 avoids that, and bf16 or fp16 accepts it",
        manifest.name,
    )
    return True


class WritingTask(Task):
    """Calls a model's own `generate`, with its saved settings where a request has none."""

    outputs = (per_row("text"),)
    quick = {"max_new_tokens": 4, "do_sample": False}

    def __init__(self, pretrained: Pretrained) -> None:
        self.model = pretrained.model
        self.tokenizer = pretrained.tokenizer
        self.continues = not pretrained.config.is_encoder_decoder  # its reply follows the prompt's tokens
        self.positions = text.most_tokens(self.model, text.NO_LIMIT)
        self._setup = pretrained.setup
        self._is_alone = False
        self._greedy_is_alone = must_write_alone(pretrained)

        saved = self.model.generation_config
        self._ends = np.atleast_1d([] if saved.eos_token_id is None else saved.eos_token_id).tolist()
        self._most_beams = max(limits.BEAMS, saved.num_beams or 1)
        by_length = saved.max_length - 1 if saved.max_length and not self.continues else None
        new_tokens = saved.max_new_tokens or by_length or _NEW_TOKENS
        self.settings = (
            setting("max_new_tokens", min(new_tokens, limits.NEW_TOKENS)),
            setting("num_beams", saved.num_beams or 1),
            setting("repetition_penalty", float(saved.repetition_penalty or 1)),
            setting("do_sample", bool(saved.do_sample)),
            setting("temperature", float(saved.temperature or 1)),
            setting("top_k", 50 if saved.top_k is None else max(saved.top_k, 0)),
            setting("top_p", 1.0 if saved.top_p is None else float(saved.top_p)),
        )

    def stop_sharing(self) -> None:
        self._is_alone = True

    def is_alone(self, settings: Mapping[str, Any]) -> bool:
        return self._is_alone or (self._greedy_is_alone and not settings["do_sample"])

    def check(self, settings: Mapping[str, Any]) -> None:
        ranges: dict[str, tuple[float, float]] = {
            "max_new_tokens": (1, limits.NEW_TOKENS),
            "num_beams": (1, self._most_beams),
            "repetition_penalty": (0.01, 100),
            "top_k": (0, 1_000_000),
            "top_p": (0, 1),
        }
        for name, (least, most) in ranges.items():
            if not least <= settings[name] <= most:
                raise InvalidError(f"{name} must be from {least:,} to {most:,}")
        if settings["do_sample"] and not 0.001 <= settings["temperature"] < math.inf:
            raise InvalidError(
                "temperature must be at least 0.001; for the likeliest text, set do_sample to false"
            )

    def write(self, inputs: Mapping[str, torch.Tensor], settings: Mapping[str, Any]) -> list[str]:
        """A text for each row, from one call of the model."""
        start = inputs["input_ids"].shape[1] if self.continues else 1
        borrow_threads(self._setup)
        sequences = self.model.generate(
            **{name: tensor.to(self.model.device) for name, tensor in inputs.items()},
            **{**settings, "max_new_tokens": min(settings["max_new_tokens"], self.positions - start)},
            stopping_criteria=CHECKPOINTS,
            tokenizer=self.tokenizer,  # for saved `stop_strings`
            num_return_sequences=1,
            return_dict_in_generate=False,
        )
        return list(map(self._reply, sequences[:, start:].tolist()))

    def _reply(self, tokens: list[int]) -> str:
        """A row that has ended is filled up until the others have too."""
        length = next((place + 1 for place, token in enumerate(tokens) if token in self._ends), len(tokens))
        return str(self.tokenizer.decode(tokens[:length], skip_special_tokens=True))
