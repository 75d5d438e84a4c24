"""`task: generate`: a language model's whole reply, from its own `generate` with its saved settings."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ensemble_runtime.models.formats.huggingface import text
from ensemble_runtime.models.formats.huggingface.pretrained import Pretrained
from ensemble_runtime.models.formats.huggingface.tasks.task import per_row, setting
from ensemble_runtime.models.formats.huggingface.tasks.writing import WritingTask
from ensemble_runtime.tensors import Array, strings

_CALL_TOKENS = 1024  # the padding that is worth one call less, since each call takes many steps
# Saved settings that read the prompt's padding as if it were text.
_READ_PADDING = {
    "decoder": ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "forced_bos_token_id"),
    "encoder-decoder": ("encoder_no_repeat_ngram_size",),
}


class Generate(WritingTask):
    inputs = (per_row("text"),)
    measurable = False  # rows share the cost of each new token, and samples write only a few

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__(pretrained)
        self._pads_safely = self._padding_is_safe()
        # The warm-up would take the rounding of half precision for an effect of the padding.
        self.pads = self.model.dtype.itemsize >= 4
        if self.tokenizer.chat_template:
            self.settings = (*self.settings, setting("chat", True))

        most = pretrained.most_tokens
        if self.continues:
            most = min(most, self.positions - 1)
            self.tokenizer.truncation_side = "left"  # the reply goes on from the end
        self._limit = text.Limit(
            most, pretrained.repository.options["truncate"], self.tokenizer.truncation_side
        )

    def examples(self, rows: int) -> Sequence[Array]:
        return [strings(text.examples(rows, self._limit.most // 2), [rows])]

    def run(self, texts: Array, chat: bool = False, **settings: Any) -> Sequence[Array]:
        self.check(settings)
        prompts = [self._prompt(each, chat) for each in texts]
        replies: dict[int, str] = {}
        for rows in self._calls(list(map(len, prompts)), settings["max_new_tokens"], self.is_alone(settings)):
            written = self.write(self._padded([prompts[row] for row in rows]), settings)
            replies.update(zip(rows, written, strict=True))
        return [strings([replies[row] for row in range(len(texts))], [len(texts)])]

    def _padding_is_safe(self) -> bool:
        saved = self.model.generation_config
        if any(
            getattr(saved, name) for name in _READ_PADDING["decoder" if self.continues else "encoder-decoder"]
        ):
            return False
        # These kinds of rotary positions change with the length of the longest row.
        rope = str(getattr(self.model.config.get_text_config(), "rope_parameters", ""))
        if "dynamic" in rope or "longrope" in rope:
            return False
        # Padding goes before a decoder's prompt, and would move each token to another position.
        return not self.continues or "position_ids" in inspect.signature(self.model.forward).parameters

    def _prompt(self, file: bytes, chat: bool) -> list[int]:
        prompt = self._limit.decoded(file)
        if chat:
            messages = [{"role": "user", "content": prompt}]
            prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        tokens = self.tokenizer(
            prompt, truncation=True, max_length=self._limit.max_length, add_special_tokens=not chat
        )
        ids: list[int] = tokens["input_ids"]
        if not ids and (start := self.model.generation_config.bos_token_id) is not None:
            ids = [start]  # as `generate` does without a prompt
        self._limit.check({"input_ids": [ids]})
        return ids

    def _calls(self, lengths: list[int], max_new_tokens: int, alone: bool) -> Iterator[list[int]]:
        """The rows of each call, which all have room for the same number of tokens."""
        alike = defaultdict(list)
        for row, length in enumerate(lengths):
            room = min(max_new_tokens, self.positions - (length if self.continues else 1))
            alike[room, row if alone else 0 if self._pads_safely else length].append(row)
        for rows in alike.values():
            for group in text.groups([lengths[row] for row in rows], _CALL_TOKENS):
                yield [rows[index] for index in group]

    def _padded(self, prompts: list[list[int]]) -> dict[str, torch.Tensor]:
        longest = max(map(len, prompts))
        ids = torch.empty(len(prompts), longest, dtype=torch.int64)
        mask = torch.zeros_like(ids)
        for row, prompt in enumerate(prompts):
            place = slice(longest - len(prompt), None) if self.continues else slice(len(prompt))
            # The padding repeats a token of the prompt, since a repetition penalty would count any other.
            ids[row] = prompt[0]
            ids[row, place] = torch.tensor(prompt)
            mask[row, place] = 1
        return {"input_ids": ids, "attention_mask": mask}
