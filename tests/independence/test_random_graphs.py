"""When a graph is said to show that its rows are independent, running it never says otherwise.

For a long run, set RANDOM_GRAPHS to the number of graphs of each format, and RANDOM_GRAPHS_SEED to the seed
of the first. Each graph has the next seed, so a failure is repeated with its seed and a count of 1.
"""

import os
from collections import Counter

import numpy as np
import pytest
from torch._export.verifier import SpecViolationError

from ensemble_runtime.models import formats
from ensemble_runtime.models.interface import Setup
from ensemble_runtime.spec.model import Model
from tests.independence.corpus import plain
from tests.independence.random_graph import MisfitError
from tests.independence.random_onnx import OnnxGraph
from tests.independence.random_pt2 import TorchGraph

COUNT = int(os.environ.get("RANDOM_GRAPHS", "0"))
FIRST_SEED = int(os.environ.get("RANDOM_GRAPHS_SEED", "0"))
# Rows and length. Mistaking one axis for another goes unseen, or is only possible, where their sizes match.
SIZES = ((2, 4), (3, 3), (4, 4), (6, 5), (9, 2), (24, 3))


def is_shown(path):
    """By the analysis alone, so that the warm-up cannot hide a mistake in it."""
    signature = formats.load(Setup(Model(name="m", uri=str(path)), path)).signature
    return signature.batched and all(t.batch_axis == 0 for t in (*signature.inputs, *signature.outputs))


def dependence_in(graph, framework):
    """How a row's answer was seen to change with the rows beside it, or None if it never did."""
    compared = 0
    for rows, length in SIZES:
        batch = graph.inputs(rows, length)
        try:
            (together,) = framework(batch)
        except Exception:  # the graph does not take these sizes, so there is no answer to get wrong
            continue
        if together.shape[:1] != (rows,):
            return f"{rows} rows give the shape {together.shape}"
        allowed = rounding_of(graph, framework, batch, together)
        # Longer slices too, because an export may rule out the smallest sizes.
        tails = [(rows - count, rows) for count in (2, 3, 7) if count < rows]
        for start, end in [(row, row + 1) for row in range(rows)] + tails:
            place = f"rows {start}:{end} of {rows}, at length {length},"
            try:
                (alone,) = framework([array[start:end] for array in batch])
            except Exception as error:
                if "Guard failed" in str(error):  # a size that the export ruled out
                    continue
                return f"{place} fail alone: {error}"
            share = together[start:end]
            if (
                end == start + 1 and alone.shape == share.shape[1:]
            ):  # squeezed; it is served with a second row
                alone = alone[None]
            if alone.shape != share.shape or (np.abs(alone - share) > allowed[start:end]).any():
                return f"{place} give\n{alone}\nalone, but\n{share}\nin the batch"
            compared += 1
    graph.need(compared)
    return None


def rounding_of(graph, framework, batch, answer):
    """Kernels round differently at each size, and a near tie in a sort or a comparison magnifies that."""
    allowed = 1e-4 * (1 + np.abs(answer))
    for _ in range(6):
        nudged = [array * graph.rng.normal(1, 1e-6, array.shape).astype(np.float32) for array in batch]
        allowed = allowed + 4 * np.abs(framework(nudged)[0] - answer).max()
    return allowed


@pytest.mark.timeout(0 if COUNT else 300)
@pytest.mark.parametrize(("kind", "usual_count"), [(OnnxGraph, 400), (TorchGraph, 60)], ids=["onnx", "pt2"])
def test_a_graph_that_is_shown_never_mixes_rows(kind, usual_count, tmp_path):
    count = COUNT or usual_count
    path = tmp_path / f"model{kind.suffix}"
    seen, wrong = Counter(), []
    for seed in range(FIRST_SEED, FIRST_SEED + count):
        try:
            graph = kind(seed).grow()
            graph.save(path)
            dependence = dependence_in(graph, plain(path))
        except (MisfitError, SpecViolationError):  # torch cannot read back every program that it saves
            continue
        try:
            shown = is_shown(path)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{graph}")
            raise
        seen.update(built=1, shown=shown, mixing=bool(dependence))
        if shown and dependence:
            wrong.append(f"seed {seed} is shown, but {dependence}\n{graph}")

    print(f"of {count} graphs: {dict(seen)}")
    assert not wrong, f"{len(wrong)} wrong. The shortest:\n\n" + "\n\n".join(sorted(wrong, key=len)[:5])
    if count >= usual_count:
        assert seen["shown"] > count / 5
        assert seen["mixing"] > count / 5
