"""Runs a sentence-transformers model: its own tokenising and its own modules, with our batching between."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modality import infer_modality
from sentence_transformers.base.modules import Router, Transformer

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.models.compiling.int8 import refusal
from ensemble_runtime.models.formats.huggingface import images, text
from ensemble_runtime.models.formats.huggingface.hosting import borrow_threads, host_for
from ensemble_runtime.models.formats.huggingface.repository import Repository
from ensemble_runtime.models.media.images import decoded
from ensemble_runtime.models.torch_hosts.host import Host
from ensemble_runtime.tensors import Array

Columns: TypeAlias = Sequence[Sequence[bytes]]  # the rows of one input, or of the two that make pairs


class Prompt(NamedTuple):
    text: str
    route: str | None  # of a Router, which the library calls the task


class Encoded(NamedTuple):
    matrix: Array  # with a row for each of the inputs' rows
    token_counts: Array | None  # None where the library batches, and so keeps the tokens to itself


class _Pipeline(NamedTuple):
    """What the prompts share that differ only in their tokens."""

    limit: text.Limit
    grouper: text.Grouper
    host: Host


class Encoder:
    def __init__(
        self, repository: Repository, model: Any, prompts: Iterable[Prompt], takes_images: bool
    ) -> None:
        self._repository = repository
        self._model = model
        self._takes_images = takes_images
        self._takes_media = any(model.supports(kind) for kind in ("image", "audio", "video"))
        longest = min(model.max_seq_length or text.NO_LIMIT, text.NO_LIMIT)
        self._limit = text.Limit(longest, repository.options["truncate"])
        self._tokenizing = threading.Lock()  # a tokenizer keeps each call's `max_length` as its own state
        self._shared: dict[str, _Pipeline] = {}
        self._groupers: dict[Any, text.Grouper] = {}
        self._pipelines = {prompt: None if takes_images else self._pipeline(prompt) for prompt in prompts}
        self.instances = max([pipeline.host.instances for pipeline in self._shared.values()], default=1)
        self.counts_tokens = all(self._pipelines.values())

    def examples(self, rows: int, columns: int) -> Columns:
        if self._takes_images:
            return [images.examples(rows)]
        most = min([pipeline.limit.most for pipeline in self._shared.values()], default=text.NO_LIMIT)
        return [text.examples(rows, most // 2, seed=column) for column in range(columns)]

    def run(self, columns: Columns, prompt: Prompt, pair_tokens: int = 0) -> Encoded:
        """With `pair_tokens`, the second text of a pair is cut to so many, and the pair to what fits."""
        if pipeline := self._pipelines[prompt]:
            limit = pipeline.limit.truncating() if pair_tokens else pipeline.limit
            if 0 < pair_tokens < limit.most:
                columns = [columns[0], self._shortened(columns[1], limit, pair_tokens)]
            tokens = self._tokens(columns, prompt, limit)
            return Encoded(pipeline.grouper.run(tokens, pipeline.host), text.counts_of(tokens))
        if self._takes_images:  # one at a time, since decoded images can be large
            matrices = [self._whole([decoded(file, "RGB")], prompt) for file in columns[0]]
            return Encoded(np.concatenate(matrices), None)
        return Encoded(self._whole(self._texts(columns, self._limit), prompt), None)

    def prepare(self, batches: list[Columns]) -> None:
        if self._repository.setup.model.precision == "int8" and not all(self._pipelines.values()):
            raise refusal("sentence-transformers batches its inputs itself, so it cannot be exported")
        for pipeline, prompt in {pipeline: prompt for prompt, pipeline in self._pipelines.items()}.items():
            if pipeline:
                tokens = [self._tokens(batch, prompt, pipeline.limit) for batch in batches]
                pipeline.grouper.prepare(tokens, pipeline.host)

    def stop_padding(self) -> None:
        for grouper in self._groupers.values():
            grouper.stop_padding()

    def _whole(self, inputs: list[Any], prompt: Prompt) -> Array:
        """The library's own batching, for a model that has no padded tokens for us to group."""
        borrow_threads(self._repository.setup)
        call = self._model.predict if isinstance(self._model, CrossEncoder) else self._model.encode
        answer = call(inputs, prompt=prompt.text, show_progress_bar=False, **_routed(prompt))
        return np.asarray(answer, np.float32).reshape(len(inputs), -1)

    def _pipeline(self, prompt: Prompt) -> _Pipeline | None:
        model = self._model
        setup = self._repository.setup
        module: Any = model[0]
        if isinstance(module, Router):
            route = prompt.route or module.default_route
            module = next(module.sub_modules[route].children()) if route else None
        if type(module) is not Transformer or self._takes_media:
            return None
        saved = {**module.processing_kwargs.get("text", {}), **module.processing_kwargs.get("common", {})}
        if saved.get("padding") == "max_length" or module.query_expansion:  # it was trained with that padding
            return None

        sample = [("a", "a") if isinstance(model, CrossEncoder) else "a"]
        features = model.preprocess(sample, prompt=prompt.text, **_routed(prompt))
        names = [name for name, value in features.items() if isinstance(value, torch.Tensor)]
        if "attention_mask" not in names:
            return None
        settings = {name: value for name, value in features.items() if name not in names}
        pools_prompt = all(getattr(each, "include_prompt", True) for each in model.modules())
        if pools_prompt and not self._repository.trusted:  # then no module reads it, and prompts can share
            settings.pop("prompt_length", None)

        key = repr(settings)
        if key not in self._shared:
            by_route = {"query": module.query_length, "document": module.document_length}.get(
                prompt.route or ""
            )
            most = text.most_tokens(
                module.model, saved.get("max_length") or by_route or module.max_seq_length
            )
            limit = text.Limit(most, self._repository.options["truncate"], module.tokenizer.truncation_side)
            if module not in self._groupers:
                tensors = text.token_types(module.model, module.tokenizer, names)
                longest = text.most_tokens(module.model, text.NO_LIMIT)
                self._groupers[module] = text.Grouper(setup, module.model, module.tokenizer, tensors, longest)
            grouper = self._groupers[module]
            host = host_for(partial(self._forward, settings, prompt), setup, grouper.tensors)
            self._shared[key] = _Pipeline(limit, grouper, host)
        return self._shared[key]

    def _forward(self, settings: Mapping[str, Any], prompt: Prompt, values: Mapping[str, Any]) -> Any:
        """The modules, and the last step that `predict` and `encode` each take after them."""
        model = self._model
        features = model({**settings, **values}, **_routed(prompt))
        if isinstance(model, CrossEncoder):
            scores = model.activation_fn(features["scores"].float())
            return scores if scores.ndim == 2 else scores[:, None]
        return features["sentence_embedding"][:, : model.truncate_dim].float()

    def _tokens(self, columns: Columns, prompt: Prompt, limit: text.Limit) -> text.Tokens:
        unpadded = {
            "text": {"padding": False, "max_length": limit.max_length},
            "common": {"return_tensors": None},
        }
        texts = self._texts(columns, limit)
        with self._tokenizing:
            tokens: text.Tokens = self._model.preprocess(
                texts, prompt=prompt.text, processing_kwargs=unpadded, **_routed(prompt)
            )
        limit.check(tokens)
        return tokens

    def _shortened(self, column: Sequence[bytes], limit: text.Limit, most: int) -> list[bytes]:
        """Each text up to the end of its first `most` tokens."""
        texts = [text.from_utf8(each)[: limit.most * text.CHARACTERS_PER_TOKEN] for each in column]
        with self._tokenizing:
            found = self._model.tokenizer(
                texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
        return [
            (each[: spans[most - 1][1]] if len(spans) > most else each).encode()
            for each, spans in zip(texts, found["offset_mapping"], strict=True)
        ]

    def _texts(self, columns: Columns, limit: text.Limit) -> list[Any]:
        texts = [list(map(limit.decoded, column)) for column in columns]
        # A model that also takes media would open a text that names a file, or fetch one that is an address.
        if self._takes_media and any(infer_modality(each) != "text" for column in texts for each in column):
            raise InvalidError("a text is the address of an image, a sound or a video, which is not opened")
        return texts[0] if len(texts) == 1 else list(zip(*texts, strict=True))


def _routed(prompt: Prompt) -> dict[str, str]:
    return {"task": prompt.route} if prompt.route else {}
