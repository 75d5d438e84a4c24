"""Pretrained text models on real English, with plain sentence-transformers' answers."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness.workloads import Array, Request, Workload
from benchmarks.prose import paragraphs, sentences
from benchmarks.sides import STATE


class Pretrained(Workload):
    repository: str
    members = 1

    @property
    def folder(self) -> Path:
        return STATE / "models" / self.repository.partition("/")[2]

    def fetch(self) -> None:
        import huggingface_hub

        if not (self.folder / "model.safetensors").exists():
            files = ["*.json", "*.txt", "model.safetensors"]
            huggingface_hub.snapshot_download(self.repository, local_dir=self.folder, allow_patterns=files)

    def exported(self, folder: Path) -> list[Path]:
        return [self.folder]

    def build(self) -> nn.Module:
        raise NotImplementedError("every side loads the downloaded model")

    def example(self) -> tuple[Tensor, ...]:
        raise NotImplementedError("every side loads the downloaded model")


class Sentences(Pretrained):
    """The embedding of one sentence a request."""

    repository = "sentence-transformers/all-MiniLM-L6-v2"
    inputs = {"input": ("str", ())}
    output = (384,)

    @functools.cached_property
    def model(self) -> Any:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(str(self.folder), device="cpu")

    def requests(self) -> list[Request]:
        return [(np.array([sentence]),) for sentence in sentences()]

    def reference(self, requests: Sequence[Request]) -> list[Array]:
        return [self.model.encode(texts.tolist()) for (texts,) in requests]


class Passages(Pretrained):
    """The scores of 32 paragraphs for a short sentence, as logits."""

    repository = "cross-encoder/ms-marco-MiniLM-L6-v2"
    inputs = {"query": ("str", ()), "documents": ("str", (32,))}
    output = (32,)
    checked = 2
    tolerance = 1e-3

    @functools.cached_property
    def model(self) -> Any:
        from sentence_transformers import CrossEncoder

        return CrossEncoder(str(self.folder), device="cpu", activation_fn=torch.nn.Identity())

    def requests(self) -> list[Request]:
        random = np.random.default_rng(0)
        queries = [sentence for sentence in sentences() if len(sentence) < 70][:64]
        passages = paragraphs()
        return [(np.array([query]), random.choice(passages, (1, 32), replace=False)) for query in queries]

    def reference(self, requests: Sequence[Request]) -> list[Array]:
        return [
            self.model.predict([(query.item(), each) for each in passages[0].tolist()], batch_size=1)
            for query, passages in requests
        ]


class UntypedPassages(Passages):
    """The same work, but with the wrong scores that come of dropping `token_type_ids`."""

    @functools.cached_property
    def model(self) -> Any:
        model = Passages().model
        types = model[0].model.bert.embeddings.token_type_embeddings.weight.data
        types[1] = types[0]
        return model
