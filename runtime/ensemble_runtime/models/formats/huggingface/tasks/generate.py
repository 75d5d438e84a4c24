"""`task: generate`: a language model's whole reply, from its own `generate` with its saved settings."""

import inspect
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
from ensemble_runtime.tensors import Array, strings

log = logging.getLogger(__name__)

_NEW_TOKENS = 256  # where the repository does not say
_CALL_TOKENS = 1024  # the padding that is worth one call less, since each call takes many steps
# Saved settings that read the prompt's padding as if it were text.
_READ_PADDING = {
    "decoder": ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "forced_bos_token_id"),
    "encoder-decoder": ("encoder_no_repeat_ngram_size",),
}


class _Checkpoint(transformers.StoppingCriteria):
    def __call__(self, input_ids: Any, *_: Any, **__: Any) -> Any:
        watchdog.checkpoint()
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


CHECKPOINTS = transformers.StoppingCriteriaList([_Checkpoint()])  # one after each token


class Generate(Task):
    inputs = (per_row("text"),)
    outputs = (per_row("text"),)
    quick = {"max_new_tokens": 4, "do_sample": False}

    def __init__(self, pretrained: Pretrained) -> None:
        self._setup = pretrained.setup
        self._model = pretrained.model
        self._tokenizer = pretrained.tokenizer
        self._continues = not pretrained.config.is_encoder_decoder  # its reply follows the prompt's tokens
        self._positions = text.most_tokens(self._model, text.NO_LIMIT)
        self._pads_safely = self._padding_is_safe()
        self._is_alone = False
        # In half precision, rounding differs enough between batches to change the likeliest token.
        is_half = self._model.dtype.itemsize < 4
        self._greedy_is_alone = is_half and self._setup.model.precision == "native"
        self.pads = not is_half  # the warm-up would take that rounding for an effect of the padding
        if self._greedy_is_alone:
            log.warning(
                "%s writes one reply at a time unless it samples, because in half precision a batch can "
                "change it. To share calls, set `precision`: fp32 avoids that, and bf16 or fp16 accepts it",
                self._setup.model.name,
            )

        most = pretrained.most_tokens
        if self._continues:
            most = min(most, self._positions - 1)
            self._tokenizer.truncation_side = "left"  # the reply goes on from the end
        self._limit = text.Limit(
            most, pretrained.repository.options["truncate"], self._tokenizer.truncation_side
        )

        saved = self._model.generation_config
        self._ends = np.atleast_1d([] if saved.eos_token_id is None else saved.eos_token_id).tolist()
        by_length = saved.max_length - 1 if saved.max_length and not self._continues else None
        self.settings = (
            setting(
                "max_new_tokens", min(saved.max_new_tokens or by_length or _NEW_TOKENS, limits.NEW_TOKENS)
            ),
            setting("do_sample", bool(saved.do_sample)),
            setting("temperature", float(saved.temperature or 1)),
            *([setting("chat", True)] if self._tokenizer.chat_template else []),
        )

    def examples(self, rows: int) -> Sequence[Array]:
        return [strings(text.examples(rows, self._limit.most // 2), [rows])]

    def stop_sharing(self) -> None:
        self._is_alone = True

    def run(
        self, texts: Array, max_new_tokens: int, do_sample: bool, temperature: float, chat: bool = False
    ) -> Sequence[Array]:
        if not 1 <= max_new_tokens <= limits.NEW_TOKENS:
            raise InvalidError(f"max_new_tokens must be from 1 to {limits.NEW_TOKENS:,}")
        if do_sample and not 0.001 <= temperature < math.inf:
            raise InvalidError(
                "temperature must be at least 0.001; for the likeliest text, set do_sample to false"
            )
        sampling = {"do_sample": do_sample, **({"temperature": temperature} if do_sample else {})}
        prompts = [self._prompt(each, chat) for each in texts]
        alone = self._is_alone or (self._greedy_is_alone and not do_sample)
        replies: dict[int, str] = {}
        for rows, new_tokens in self._calls(list(map(len, prompts)), max_new_tokens, alone):
            tokens = self._generate([prompts[row] for row in rows], max_new_tokens=new_tokens, **sampling)
            replies.update(zip(rows, map(self._reply, tokens), strict=True))
        return [strings([replies[row] for row in range(len(texts))], [len(texts)])]

    def _padding_is_safe(self) -> bool:
        saved = self._model.generation_config
        if any(
            getattr(saved, name)
            for name in _READ_PADDING["decoder" if self._continues else "encoder-decoder"]
        ):
            return False
        # These kinds of rotary positions change with the length of the longest row.
        rope = str(getattr(self._model.config.get_text_config(), "rope_parameters", ""))
        if "dynamic" in rope or "longrope" in rope:
            return False
        # Padding goes before a decoder's prompt, and would move each token to another position.
        return not self._continues or "position_ids" in inspect.signature(self._model.forward).parameters

    def _prompt(self, file: bytes, chat: bool) -> list[int]:
        prompt = self._limit.decoded(file)
        if chat:
            messages = [{"role": "user", "content": prompt}]
            prompt = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        tokens = self._tokenizer(
            prompt, truncation=True, max_length=self._limit.max_length, add_special_tokens=not chat
        )
        ids: list[int] = tokens["input_ids"]
        if not ids and (start := self._model.generation_config.bos_token_id) is not None:
            ids = [start]  # as `generate` does without a prompt
        self._limit.check({"input_ids": [ids]})
        return ids

    def _calls(self, lengths: list[int], max_new_tokens: int, alone: bool) -> Iterator[tuple[list[int], int]]:
        """The rows of each call, and how many tokens they have room for."""
        alike = defaultdict(list)
        for row, length in enumerate(lengths):
            room = min(max_new_tokens, self._positions - (length if self._continues else 1))
            alike[room, row if alone else 0 if self._pads_safely else length].append(row)
        for (room, _), rows in alike.items():
            for group in text.groups([lengths[row] for row in rows], _CALL_TOKENS):
                yield [rows[index] for index in group], room

    def _generate(self, prompts: list[list[int]], **settings: Any) -> list[list[int]]:
        longest = max(map(len, prompts))
        ids = torch.empty(len(prompts), longest, dtype=torch.int64)
        mask = torch.zeros_like(ids)
        for row, prompt in enumerate(prompts):
            place = slice(longest - len(prompt), None) if self._continues else slice(len(prompt))
            # The padding repeats a token of the prompt, since a repetition penalty would count any other.
            ids[row] = prompt[0]
            ids[row, place] = torch.tensor(prompt)
            mask[row, place] = 1
        borrow_threads(self._setup)
        device = self._model.device
        sequences = self._model.generate(
            input_ids=ids.to(device),
            attention_mask=mask.to(device),
            stopping_criteria=CHECKPOINTS,
            tokenizer=self._tokenizer,  # for saved `stop_strings`
            num_return_sequences=1,
            return_dict_in_generate=False,
            **settings,
        )
        new: list[list[int]] = sequences[:, longest if self._continues else 1 :].tolist()
        return new

    def _reply(self, tokens: list[int]) -> str:
        """A row that has ended is filled up until the others have too."""
        length = next((place + 1 for place, token in enumerate(tokens) if token in self._ends), len(tokens))
        return str(self._tokenizer.decode(tokens[:length], skip_special_tokens=True))
