"""Real architectures on one GPU, served over HTTP, beside a bare eager loop at its best batch size.

Usage: python -m benchmarks.gpu. The weights are random, which changes no timing and needs no download.
Both sides compute in float32 and start from host memory; the bare loop's pixels are already pinned and its
sentences sorted. A number in a row's name is its `maxBatchSize`, and `graphs` is `compile: true`. The `alone`
rows are compiled too, and send one row at a time, beside the bare loop at that size.
"""

import functools
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.served import Work, main, photo_work, sentences, text_work
from ensemble_runtime.tensors import Array

DEVICE = "cuda"
SIZES = (16, 32, 64, 128, 256)
ON_GPU = {"device": DEVICE}
COMPILED = {**ON_GPU, "compile": True}

folder = tempfile.TemporaryDirectory()


@functools.cache
def saved(name: str) -> str:
    path = Path(folder.name, name)
    torch.manual_seed(0)
    if name == "distilbert":
        words = sorted(set(re.findall(r"\w+|\S", b" ".join(sentences()).decode().lower())))
        vocabulary = {
            word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
        }
        transformers.DistilBertTokenizer(vocab=vocabulary).save_pretrained(path)
        transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig()).save_pretrained(
            path
        )
    else:
        config = transformers.AutoConfig.for_model(name, num_labels=1000)  # ResNet-50, ViT-B/16
        transformers.AutoModelForImageClassification.from_config(config).save_pretrained(path)
        processor = {"image_processor_type": "ViTImageProcessor", "size": 224}
        (path / "preprocessor_config.json").write_text(json.dumps(processor))
    return f"file://{path}"


def pixel_work(names: list[str], **settings: Any) -> Work:
    uris = list(map(saved, names))
    load = transformers.AutoModelForImageClassification.from_pretrained
    models = [load(uri.removeprefix("file://")).to(DEVICE) for uri in uris]

    def bare(rows: Array) -> Array:
        pixels = torch.from_numpy(rows).to(DEVICE, non_blocking=True)
        return torch.stack([model(pixels).logits for model in models]).mean(0).cpu().numpy()

    settings["fields"] = {"task": "raw", **settings["fields"]}
    return Work(uris, "pixel_values", torch.rand(256, 3, 224, 224).pin_memory().numpy(), bare, **settings)


def alone(rows: int) -> dict[str, Any]:
    return {"batch_sizes": [rows], "request_rows": rows, "connections": 1, "fields": COMPILED}


def one_sentence() -> Work:
    work = text_work(saved("distilbert"), DEVICE, **alone(1))
    work.rows = work.rows[:128]
    return work


def busy(most_rows: int = 32, request_rows: int = 1, **fields: Any) -> dict[str, Any]:
    """Enough callers to fill four passes."""
    return {
        "batch_sizes": SIZES,
        "request_rows": request_rows,
        "connections": 4 * most_rows // request_rows,
        "fields": {**ON_GPU, "batching": {"maxBatchSize": most_rows}, **fields},
    }


if __name__ == "__main__":
    both, five = ["resnet", "vit"], ["resnet"] * 5
    works = {
        "resnet-and-vit": lambda: pixel_work(both, **busy()),
        "resnet-and-vit-128": lambda: pixel_work(both, **busy(128)),
        "resnet-and-vit-jpeg": lambda: photo_work(list(map(saved, both)), DEVICE, 256, **busy()),
        "five-resnets": lambda: pixel_work(five, **busy()),
        "five-resnets-128": lambda: pixel_work(five, **busy(128)),
        "five-resnets-graphs": lambda: pixel_work(five, **busy(compile=True)),
        "distilbert": lambda: text_work(saved("distilbert"), DEVICE, split=True, **busy()),
        "distilbert-256": lambda: text_work(saved("distilbert"), DEVICE, split=True, **busy(256)),
        "alone-resnet-and-vit": lambda: pixel_work(both, **alone(1)),
        "alone-five-resnets": lambda: pixel_work(five, **alone(1)),
        "alone-distilbert": one_sentence,
    }
    print(
        torch.cuda.get_device_name(), f"torch {torch.__version__}", f"transformers {transformers.__version__}"
    )
    main(__doc__, works, seconds=3)
