"""With only a `uri`, every model gives its framework's answers, and the ordinary ones still share passes."""

import asyncio

import numpy as np
import pytest

from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.batching.policy import Policy
from tests.independence.corpus import export, plain
from tests.independence.mixing import MIXING
from tests.independence.ordinary import ORDINARY
from tests.models.loading import load, run

# Pairs of a name and a kind of file, for ordinary models whose graph does not show that rows are independent.
NOT_BATCHED = {("embedding_bag", "onnx")}  # torch exports it as a loop over the bags

# The newer ONNX exporter takes a second or two for a model, so only these go through both.
ALSO_WITH_DYNAMO = {
    *("dlrm", "resnet", "unet", "vit", "bert", "multihead_attention", "lstm"),
    *("lag", "running_total", "causal_attention_over_rows", "dynamic_int8_mlp", "first_row_cleared"),
}
MAGNITUDES = (1, 1000, 0.01, 30, 1, 3000, 0.1, 5)  # one for each caller
FREE_SIZES = {"length": 6, "height": 8, "width": 12}


def files_of(models):
    files = [(name, kind) for name, model in models.items() for kind in ("pt2", model.exporter)]
    return files + [(name, "dynamo") for name in models if name in ALSO_WITH_DYNAMO]


def requests_for(model, rows):
    """A request of `rows` rows from each caller, and one that is too long for a single pass."""
    rng = np.random.default_rng(1)
    callers = [model.sample(rng, magnitude, rows=rows, **FREE_SIZES) for magnitude in MAGNITUDES]
    return callers, model.sample(rng, 10, rows=100, **FREE_SIZES)


def agree(model, answer, expected):
    for got, wanted in zip(answer, expected, strict=True):
        if got.shape != wanted.shape or got.dtype != wanted.dtype:
            return False
        if model.steady:
            got, wanted = model.steady(got), model.steady(wanted)
        rounding = 1e-4 * np.abs(wanted).max() + 1e-6
        if not np.allclose(got, wanted, rtol=0, atol=rounding + model.noise):
            return False
    return True


def merging_changes_answers(model, framework, callers):
    merged = framework([np.concatenate(arrays) for arrays in zip(*callers, strict=True)])
    shares = zip(*(np.split(output, len(callers)) for output in merged), strict=True)
    return not all(agree(model, share, framework(own)) for share, own in zip(shares, callers, strict=True))


def slicing_changes_answers(model, framework, request):
    slices = [framework(arrays) for arrays in zip(*(np.split(array, 4) for array in request), strict=True)]
    return not agree(
        model, [np.concatenate(parts) for parts in zip(*slices, strict=True)], framework(request)
    )


def serve(runner):
    # The delay makes calls that arrive together share a pass whenever the signature allows it.
    return Batcher("m", runner, Policy(delay=0.002))


async def ask(batcher, arrays):
    signature = batcher.signature
    outputs = await run(batcher, **dict(zip((t.name for t in signature.inputs), arrays, strict=True)))
    return [outputs[tensor.name] for tensor in signature.outputs]


async def assert_right_answers(model, batcher, framework, callers, long):
    assert agree(model, await ask(batcher, callers[0]), framework(callers[0])), "wrong alone"
    assert agree(model, await ask(batcher, long), framework(long)), "wrong with 100 rows"
    answers = await asyncio.gather(*(ask(batcher, request) for request in callers))
    for answer, request in zip(answers, callers, strict=True):
        assert agree(model, answer, framework(request)), "wrong beside other callers"


@pytest.mark.parametrize(("name", "kind"), files_of(MIXING))
async def test_a_model_that_mixes_rows_gives_no_wrong_answer(name, kind, tmp_path):
    model = MIXING[name]
    path = export(model, kind, tmp_path)
    framework = plain(path)
    callers, long = requests_for(model, rows=9)
    assert merging_changes_answers(model, framework, callers) or slicing_changes_answers(
        model, framework, long
    ), "this model does not belong in the corpus"

    runner = await load(path)
    await assert_right_answers(model, serve(runner), framework, callers, long)
    assert not runner.signature.batched


@pytest.mark.parametrize(("name", "kind"), files_of(ORDINARY))
async def test_an_ordinary_model_is_batched_and_gives_right_answers(name, kind, tmp_path):
    model = ORDINARY[name]
    path = export(model, kind, tmp_path)
    framework = plain(path)
    runner = await load(path)
    batcher = serve(runner)
    for rows in (1, 3):
        await assert_right_answers(model, batcher, framework, *requests_for(model, rows))
    assert runner.signature.batched == ((name, kind) not in NOT_BATCHED)


def test_nine_in_ten_ordinary_models_are_batched_in_every_kind_of_file():
    assert set(files_of(ORDINARY)) >= NOT_BATCHED
    assert len({name for name, _ in NOT_BATCHED}) <= len(ORDINARY) / 10
