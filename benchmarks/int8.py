"""Real models with `precision: int8`, beside the same models with default settings: speed and agreement.

Usage: python -m benchmarks.int8 [ROW...]. Both run in this process on one thread, in turn, and are timed in
CPU time from texts or JPEG files to answers.
"""

import argparse
import asyncio
import time
from collections.abc import Callable

import numpy as np

from benchmarks.served import photos, sentences
from ensemble_runtime.models.running.runner import Runner
from ensemble_runtime.tensors import Array, Tensors, strings
from tests.models.loading import load, run


def texts() -> Tensors:
    return {"text": sentences()[:128]}


def pairs() -> Tensors:
    """Passages of three sentences. Every fourth query is the start of its passage, and so is relevant."""
    found = sentences()
    passages = [b" ".join(found[start : start + 3]) for start in range(0, 192, 3)]
    queries = [b" ".join(passages[row - row % 4].split()[:6]) for row in range(64)]
    return {"text": strings(queries, [64]), "text_pair": strings(passages, [64])}


MODELS: dict[str, tuple[str, Callable[[], Tensors]]] = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", texts),
    "e5": ("intfloat/e5-small-v2", texts),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", texts),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", pairs),
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", texts),
    "vit": ("google/vit-base-patch16-224", lambda: {"image": photos(8)}),
}


async def timed(runners: list[Runner], inputs: Tensors, rows: int) -> tuple[list[Array], Array]:
    """Each runner's answers, and its rows a second."""
    count = len(next(iter(inputs.values())))
    answers: list[list[Array]] = [[] for _ in runners]
    seconds = np.zeros(len(runners))
    for start in range(0, count, rows):
        batch = {name: array[start : start + rows] for name, array in inputs.items()}
        for index, runner in enumerate(runners):
            started = time.process_time()
            outputs = await run(runner, **batch)
            seconds[index] += time.process_time() - started
            answers[index].append(outputs[runner.signature.outputs[0].name])
    return [np.concatenate(each) for each in answers], count / seconds


def agreement(output: str, ours: Array, theirs: Array) -> str:
    if output == "embedding":
        cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
        return f"cosine {cosines.mean():.4f}, at least {cosines.min():.4f}"
    changes = abs(ours - theirs).reshape(len(ours), -1).max(1)
    said = f"scores move by {changes.mean():.4f}, at most {changes.max():.4f}"
    if output == "score":
        return f"{said}, in a range of {np.ptp(theirs):.1f}"
    return f"{said}; the same label for {np.sum(ours.argmax(1) == theirs.argmax(1))} of {len(ours)}"


async def compare(title: str) -> None:
    name, make_inputs = MODELS[title]
    inputs = make_inputs()
    rows = min(32, len(next(iter(inputs.values()))))
    model = {"name": title, "uri": f"hf://{name}", "batching": {"maxBatchSize": rows}}
    runners = [await load(model), await load(model, precision="int8")]
    (original, batched), batch_rates = await timed(runners, inputs, rows)
    (_, alone), lone_rates = await timed(runners, inputs, 1)
    for way, (before, after) in {f"{rows} a pass": batch_rates, "alone": lone_rates}.items():
        print(f"{title}, {way}: {before:.1f} to {after:.1f} rows/s, {after / before:.2f}x")
    print(f"{title}: {agreement(runners[0].signature.outputs[0].name, batched, original)}")
    print(f"{title}: alone and in a batch differ by at most {abs(alone - batched).max():.1e}", flush=True)
    for runner in runners:
        runner.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(MODELS)}; by default all")
    for title in parser.parse_args().rows or MODELS:
        asyncio.run(compare(title))
