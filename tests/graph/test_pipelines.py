"""Steps in a row: one-to-many, no rows, scalars and requested outputs."""

import asyncio
import weakref

import numpy as np
import pytest

from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.errors import InvalidError
from tests.graph.graphs import build, call, constant, model, now, only, request, tensor

pytestmark = pytest.mark.looptime

CHAIN = "steps: [{name: one, model: a}, {name: two, model: b, inputs: {x: one}}]"
MEAN = "combine: {method: mean}"
NO_ROWS = np.zeros((0, 2), np.float32)


def detector():
    """x is (count, first value)."""
    return model(lambda x: (x[1] + np.arange(x[0]))[:, None].repeat(2, 1), "x FP32 2", "y FP32 count 2")


async def test_crops_of_different_requests_share_passes_and_return_in_order():
    finder, classifier = detector(), model(lambda x: -x, max_rows=4, seconds=1)
    finder.max_in_flight = 2
    endpoint = build(CHAIN, a=finder, b=classifier)
    three, six = await asyncio.gather(only(endpoint, [3, 10]), only(endpoint, [6, 20]))
    assert three[:, 0].tolist() == [-10, -11, -12]
    assert six[:, 0].tolist() == [-20, -21, -22, -23, -24, -25]
    passes = [[row[0] for row in batch] for batch in classifier.batches]
    assert passes == [[10, 11, 12, 20], [21, 22, 23, 24], [25]]


async def test_with_no_rows_a_batched_model_is_not_called_and_later_steps_still_run():
    spec = CHAIN[:-1] + ", {name: count, model: c, inputs: {x: two}}]\noutputs: {classes: two, found: count}"
    classifier, counter = model(), model(lambda x: len(x), "x FP32 n 2", "y INT64")
    outputs = (await call(build(spec, a=detector(), b=classifier, c=counter), [0, 0])).outputs
    assert (outputs["classes"].shape, outputs["found"].tolist(), classifier.seen) == ((0, 2), 0, [])


@pytest.mark.parametrize("method", ["mean", "median", "vote", "concat"])
async def test_no_rows_pass_through_sizes_that_only_a_pass_would_tell(method):
    spec = f"""
    steps:
      - {{name: free, model: free}}
      - {{name: fixed, model: fixed, inputs: {{x: free}}}}
      - {{name: joined, combine: {{method: {method}, of: [free, fixed]}}}}
    """
    result = await only(build(spec, free=model(gives="y FP32 batch n"), fixed=model()), NO_ROWS)
    assert result.ndim == 2 and len(result) == 0


async def test_a_step_runs_once_for_all_its_readers_and_list_order_means_nothing():
    spec = """
    steps:
      - {name: joined, combine: {method: concat, of: [b, c]}}
      - {name: b, model: b, inputs: {x: a}}
      - {name: c, model: c, inputs: {x: a.y}}
      - {name: a, model: a}
    """
    a, started = model(lambda x: x + 1, seconds=1), now()
    endpoint = build(spec, a=a, b=model(lambda x: x * 2, seconds=1), c=model(lambda x: -x, seconds=1))
    assert (await only(endpoint)).tolist() == [[4, 6, -2, -3]]
    assert (len(a.seen), now() - started) == (1, pytest.approx(2))


async def test_a_step_does_not_wait_for_a_branch_that_it_does_not_read():
    spec = CHAIN[:-1] + ", {name: side, model: c}]\noutputs: {two: two, side: side}"
    started = now()
    await call(build(spec, a=model(seconds=1), b=model(seconds=3), c=model(seconds=3)))
    assert now() - started == pytest.approx(4)


@pytest.mark.parametrize(
    ("spec", "wanted"),
    [(CHAIN + "\noutputs: {early: one, late: two}", "early"), ("combine: {method: all}", "a.y")],
)
async def test_only_the_steps_that_the_requested_outputs_need_are_run(spec, wanted):
    b = model()
    assert list((await call(build(spec, a=model(), b=b), outputs=[wanted])).outputs) == [wanted]
    assert b.seen == []


async def test_requests_for_different_outputs_each_get_their_own():
    endpoint = build("combine: {method: all}", a=constant([1, 1]), b=constant([2, 2]))
    asked = [["a.y"], ["b.y"], ["b.y", "a.y"], None]
    responses = await asyncio.gather(*(call(endpoint, outputs=names) for names in asked))
    got = [[(name, a[0, 0]) for name, a in response.outputs.items()] for response in responses]
    assert got == [[("a.y", 1)], [("b.y", 2)], [("b.y", 2), ("a.y", 1)], [("a.y", 1), ("b.y", 2)]]


def scaled(default):
    return model(lambda x, scale: x * scale, ["x FP32 batch 2", tensor("scale FP32", default=default)])


async def test_each_model_has_its_own_default_and_a_given_scalar_reaches_all():
    endpoint = build(MEAN, a=scaled(1.0), b=scaled(3.0))
    results = await asyncio.gather(
        only(endpoint), only(endpoint, parameters={"scale": 10}), only(endpoint, scale=20), only(endpoint)
    )
    assert [result.tolist() for result in results] == [[[2, 4]], [[10, 20]], [[20, 40]], [[2, 4]]]


async def test_an_output_may_echo_a_default():
    outputs = (await call(build("outputs: {out: a, used: request.scale}", a=scaled(3.0)))).outputs
    assert outputs["used"].tolist() == 3


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"extra": [1]}, "unknown input 'extra'"),
        ({"x": None}, "missing input 'x'"),
        ({"x": [[1, 2, 3]]}, r"expected FP32 \[batch, 2\]"),
    ],
)
async def test_a_wrong_request_is_refused_before_any_step_runs(inputs, message):
    a = model()
    with pytest.raises(InvalidError, match=message):
        await call(build(MEAN, a=a, b=model()), **inputs)
    assert a.seen == []


async def test_requests_are_merged_on_whichever_axis_holds_the_rows():
    shapes = {"takes": "x FP32 2 batch", "gives": "y FP32 batch 2"}
    a = model(lambda x: x.T, **shapes)
    endpoint = build(MEAN, a=a, b=model(lambda x: x.T * 3, **shapes))
    one, two = await asyncio.gather(only(endpoint, [[1], [2]]), only(endpoint, [[3, 5], [4, 6]]))
    assert (one.tolist(), two.tolist(), len(a.seen)) == ([[2, 4]], [[6, 8], [10, 12]], 1)


SQUARE = {"takes": "x FP32 batch n", "gives": "y FP32 batch n"}
TABLE = """
steps: [{name: one, model: a}, {name: two, model: b, inputs: {x: request.x, table: one}}]
"""


@pytest.mark.parametrize(
    ("spec", "a", "b"),
    [
        pytest.param(CHAIN, SQUARE, {"takes": "x FP32 n batch"}, id="columns become rows"),
        pytest.param(MEAN, SQUARE, {"takes": "x FP32 n batch"}, id="the request has rows on two axes"),
        pytest.param(TABLE, {}, {"takes": ["x FP32 batch 2", "table FP32 n 2"]}, id="rows become a table"),
        pytest.param(MEAN, {}, {"takes": "z FP32 batch 2"}, id="nothing ties two counts of rows"),
        pytest.param(CHAIN, {}, {"takes": "x FP32 n 2", "gives": "y FP32 n 2"}, id="an unbatched model"),
        pytest.param(
            TABLE.replace(", table: one", ", table: request.table") + "outputs: {a: one, b: request.table}",
            {},
            {"takes": ["x FP32 batch 2", "table FP32 n 2"]},
            id="an output without rows",
        ),
    ],
)
async def test_a_graph_that_moves_rows_does_not_claim_to_keep_them(spec, a, b):
    assert not build(spec, a=model(**a), b=model(**b)).keeps_rows


async def test_a_lone_request_is_not_refused_for_its_own_slices():
    endpoint = build(MEAN, Policy(max_queued_rows=4), a=model(max_rows=4), b=model(max_rows=4))
    assert len(await only(endpoint, [[1, 2]] * 50)) == 50


async def test_a_steps_output_is_freed_once_the_steps_that_read_it_have_ended():
    outputs, alive = [], []

    def add_one(x):
        stub.seen.clear()
        alive.append(sum(output() is not None for output in outputs))
        result = x + 1
        outputs.append(weakref.ref(result))
        return result

    chain = [
        {"name": f"s{i}", "model": "m", "inputs": {"x": f"s{i - 1}" if i else "request.x"}} for i in range(10)
    ]
    last = {"name": "both", "combine": {"method": "mean", "of": ["s0", "s9"]}}
    stub = model(add_one, seconds=1)
    answer = await build({"steps": [*chain, last]}, m=stub).infer(request(), {})
    assert answer.outputs["y"].tolist() == [[6.5, 7.5]]
    assert max(alive) == 2  # the first, which is read again at the end, and the one before
