"""`embed` and `rerank` with sentence-transformers, which applies every setting that was saved with a model.

The library tokenises and computes. Between the two, `encoding.py` groups the texts by length.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Router, Transformer

from ensemble_runtime.errors import InvalidError, LoadError, listed
from ensemble_runtime.models.formats.huggingface.encoding import Encoder, Prompt
from ensemble_runtime.models.formats.huggingface.hosting import tolerance_for
from ensemble_runtime.models.formats.huggingface.repository import NEEDS_TRUST, Repository, refuse_unset
from ensemble_runtime.models.formats.huggingface.tasks.task import per_row
from ensemble_runtime.models.formats.huggingface.text import refuse_empty_tokenizer
from ensemble_runtime.models.interface import Loaded
from ensemble_runtime.models.signatures.declared import signature_of
from ensemble_runtime.models.torch_hosts.hosted import device_of
from ensemble_runtime.models.torch_hosts.precision import weights_of, widen
from ensemble_runtime.signature import BATCH, TOKEN_COUNTS, Holds, Signature, TensorType
from ensemble_runtime.tensors import Array, Tensors, scalar, strings

PROMPT_NAME = "prompt_name"
MAX_TOKENS_PER_DOC = TensorType("max_tokens_per_doc", "INT64", (), default=0)
# By a reranker's saved activation. The warm-up's unrelated texts all score low, and so would not show it.
_HOLDS_AFTER: dict[type, Holds] = {
    torch.nn.Identity: "logits",
    torch.nn.Sigmoid: "probabilities",
    torch.nn.Softmax: "probabilities",
}

logging.getLogger("sentence_transformers").setLevel(logging.ERROR)


def load(repository: Repository) -> Loaded:
    setup = repository.setup
    reranks = repository.task == "rerank"
    model = _model(repository)
    inputs = _inputs(repository, model)
    prompts = _prompts(model)
    encoder = Encoder(repository, model, prompts.values(), takes_images=inputs[0].name == "image")
    width = encoder.run(encoder.examples(1, len(inputs)), prompts[""]).matrix.shape[1]
    output = _score(model, width) if reranks else TensorType("embedding", "FP32", (BATCH, width))
    settings = _settings(model, encoder, prompts)
    signature = _signature(repository, Signature(inputs, (output,)), settings)
    takes = [tensor.name for tensor in signature.inputs[: len(inputs)]]
    gives = signature.outputs[0].name
    defaults = {
        t.name: scalar(t.name, t.datatype, t.default)
        for t in signature.inputs[len(inputs) :]
        if t.default is not None
    }
    _chosen(prompts, defaults.get(PROMPT_NAME))

    def columns(tensors: Tensors) -> list[Sequence[bytes]]:
        return [list(tensors[name]) for name in takes]

    def forward(tensors: Tensors) -> Tensors:
        tensors = defaults | tensors
        prompt = _chosen(prompts, tensors.get(PROMPT_NAME))
        pair_tokens = int(tensors.get(MAX_TOKENS_PER_DOC.name, 0))
        if pair_tokens < 0:
            raise InvalidError(f"{MAX_TOKENS_PER_DOC.name} is {pair_tokens}; give 0 or more")
        matrix, counts = encoder.run(columns(tensors), prompt, pair_tokens)
        results = {gives: matrix[:, 0] if len(output.shape) == 1 else matrix}
        if encoder.counts_tokens and counts is not None:
            results[TOKEN_COUNTS.name] = counts
        return results

    def example(rows: int) -> Tensors:
        made = zip(takes, encoder.examples(rows, len(takes)), strict=True)
        return defaults | {name: strings(values, [rows]) for name, values in made}

    return Loaded(
        replace(signature, counts_tokens=encoder.counts_tokens),
        forward,
        isolated=True,
        measurable=True,
        instances=encoder.instances,
        tolerance=tolerance_for(model, setup),
        example=example,
        prepare=lambda batches: encoder.prepare(list(map(columns, batches))),
        on_unbatched=encoder.stop_padding,
    )


def _model(repository: Repository) -> Any:
    if repository.saved_by not in (None, "SentenceTransformer", "CrossEncoder"):
        raise LoadError(f"a {repository.saved_by} gives no dense embedding; serve it as a Python model")
    kind = CrossEncoder if repository.task == "rerank" else SentenceTransformer
    try:
        model = kind(
            str(repository.path),
            device=str(device_of(repository.setup)),
            model_kwargs={"dtype": repository.dtype},
            trust_remote_code=repository.trusted,
            local_files_only=True,
        )
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise LoadError(NEEDS_TRUST) from None
        raise
    for module in model.modules():
        if isinstance(module, Transformer):
            _check(module, uses_pooler=kind is CrossEncoder)
    if repository.dtype != "auto":  # `model_kwargs` reaches only the modules that transformers loads
        model.to(repository.dtype)
    widen(weights_of(model), repository.setup)
    return model.eval().requires_grad_(False)


def _check(module: Any, uses_pooler: bool) -> None:
    """The library only logs what is missing, and goes on with random weights or an empty vocabulary."""
    # transformers marks each weight that it has read from a file.
    unset = [name for name, w in module.model.named_parameters() if not hasattr(w, "_is_hf_initialized")]
    refuse_unset([name for name in unset if uses_pooler or not name.startswith("pooler.")])
    if isinstance(tokenizer := module.tokenizer, transformers.PreTrainedTokenizerBase):
        refuse_empty_tokenizer(tokenizer)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # GPT-2 has none


def _inputs(repository: Repository, model: Any) -> tuple[TensorType, ...]:
    if repository.task == "rerank":
        return per_row("text", broadcast=True), per_row("text_pair")
    kinds = [kind for kind in ("text", "image") if model.supports(kind)]
    if not kinds:
        raise LoadError("`task: embed` is for text and images, but this takes neither; use raw")
    return (per_row(repository.chosen(kinds) or kinds[0]),)


def _score(model: Any, width: int) -> TensorType:
    holds = _HOLDS_AFTER.get(type(model.activation_fn))
    if width == 1:
        return TensorType("score", "FP32", (BATCH,), holds=holds)
    names = getattr(model.config, "id2label", {})
    labels = tuple(str(label) for _, label in sorted(names.items())) if len(names) == width else None
    return TensorType("score", "FP32", (BATCH, width), labels=labels, holds=holds)


def _prompts(model: Any) -> dict[str, Prompt]:
    """By name, with the default under "". A Router's route is taken by the name that it has."""
    routes = [name for module in model if isinstance(module, Router) for name in module.sub_modules]
    prompts = {
        name: Prompt(model.prompts.get(name) or "", route=name if name in routes else None)
        for name in (*model.prompts, *routes)
    }
    return prompts | {"": Prompt(model.prompts.get(model.default_prompt_name) or "", route=None)}


def _settings(model: Any, encoder: Encoder, prompts: dict[str, Prompt]) -> list[TensorType]:
    """The scalar inputs that this model has a use for."""
    settings = []
    if len(set(prompts.values())) > 1 or prompts[""].text:
        settings.append(TensorType(PROMPT_NAME, "BYTES", (), default=""))
    # Only a fast tokenizer tells where in a text each token ends.
    if isinstance(model, CrossEncoder) and encoder.counts_tokens and model.tokenizer.is_fast:
        settings.append(MAX_TOKENS_PER_DOC)
    return settings


def _signature(repository: Repository, found: Signature, settings: list[TensorType]) -> Signature:
    """A manifest that renames the other inputs need not list the settings."""
    manifest = repository.setup.model
    names = {tensor.name for tensor in manifest.inputs}
    written = [setting for setting in settings if setting.name in names]
    signature = signature_of(manifest, replace(found, inputs=(*found.inputs, *written)))
    return replace(signature, inputs=(*signature.inputs, *(s for s in settings if s not in written)))


def _chosen(prompts: dict[str, Prompt], given: Array | None) -> Prompt:
    name = "" if given is None else given.item().decode(errors="replace")
    if name not in prompts:
        raise InvalidError(
            f"unknown {PROMPT_NAME} {name!r:.80}; the names are {listed(filter(None, prompts))}"
        )
    return prompts[name]
