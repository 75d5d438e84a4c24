"""`classification`: the top classes of each row, for any shape and size."""

import asyncio

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http

from ensemble_runtime.errors import DeadlineError, InvalidError, TooLargeError
from ensemble_runtime.protocol import classification
from ensemble_runtime.protocol.classification import top_classes
from ensemble_runtime.protocol.messages import Request
from ensemble_runtime.tensors import DTYPES, FLOATS
from tests.graph.graphs import build, model, nothing_left, tensor


def sorted_in_python(rows, top):
    def best(row):
        order = sorted(range(len(row)), key=lambda at: (1, 0) if np.isnan(row[at]) else (0, -row[at]))
        return [f"{row[at]:{'f' if isinstance(row[at], float) else 'd'}}:{at}".encode() for at in order[:top]]

    return [best(row) for row in rows.tolist()]


def asking(x, top, **parameters):
    return Request({"x": x}, parameters, {"y": {"classification": top}})


async def classified(output, scores, top):
    return (await top_classes([(output, top)], {"y": scores[None]}))["y"][0]


def echo(shape, **keywords):
    return build({}, a=model(takes=f"x FP32 {shape}", gives=f"y FP32 {shape}", **keywords))


@pytest.mark.parametrize("shape", ["batch 3", "-1 3", "size0 3", "n classes", "2 3"])
async def test_each_row_has_its_own_top_classes_with_or_without_batch(shape):
    scores = np.float32([[0.7, 0.2, 0.1], [0.1, 0.1, 0.8]])
    result = await classified(tensor(f"y FP32 {shape}", labels=("cat", "dog", "owl")), scores, 1)
    assert result.tolist() == [[b"0.700000:0:cat"], [b"0.800000:2:owl"]]


@pytest.mark.parametrize(("shape", "sizes"), [("4", [4]), ("-1", [4]), ("1 4", [1, 4]), ("4 1 1", [4, 1, 1])])
async def test_one_vector_of_scores_is_one_row_as_in_triton(shape, sizes):
    scores = np.int32([1, 5, 10, 4]).reshape(sizes)
    assert (await classified(tensor(f"y INT32 {shape}"), scores, 2)).tolist() == [b"10:2", b"5:1"]


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64", "INT8", "UINT8", "INT64"])
@pytest.mark.parametrize(("rows", "width", "top"), [(40, 60, 3), (400, 30, 7), (1, 3000, 2**62), (0, 5, 1)])
async def test_the_selection_equals_a_full_sort_with_ties_and_nan(datatype, rows, width, top):
    source = np.random.default_rng(0)
    scores = source.integers(-128, 128, (rows, width)) // source.choice([1, 50], (rows, 1))
    if datatype in FLOATS:
        odd = source.random(scores.shape) < source.choice([0, 0.1, 0.99], (rows, 1))
        scores = np.where(odd, source.choice([np.nan] * 20 + [np.inf, -np.inf], scores.shape), scores)
    scores = scores.astype(DTYPES[datatype])
    result = await classified(tensor(f"y {datatype} batch -1"), scores, top)
    assert result.tolist() == sorted_in_python(scores.astype(float) if datatype in FLOATS else scores, top)


async def test_class_numbers_are_not_ranked_as_scores():
    endpoint = build({}, a=model(lambda x: x.argmax(1), gives=tensor("y INT64 batch", labels=("p", "q"))))
    with pytest.raises(InvalidError, match="holds class numbers"):
        await endpoint.infer(asking(np.float32([[0, 1]]), 1))


async def test_an_answer_of_too_many_strings_is_refused():
    with pytest.raises(TooLargeError, match="ask for fewer classes"):
        await echo("n 1000").infer(asking(np.zeros((3000, 1000), np.float32), 10**9), {})


@pytest.fixture
def steps(monkeypatch):
    """The rows of each selection so far."""
    seen, smallest = [], classification._smallest
    monkeypatch.setattr(
        classification, "_smallest", lambda keys, n: seen.append(len(keys)) or smallest(keys, n)
    )
    return seen


async def test_a_long_classification_lets_other_requests_through_and_stops_with_its_caller(steps):
    endpoint = echo("n 10")
    async with nothing_left():
        long = asyncio.create_task(endpoint.infer(asking(np.zeros((200_000, 10), np.float32), 3)))
        while not steps:
            await asyncio.sleep(0)
        short = await endpoint.infer(asking(np.ones((1, 10), np.float32), 1))
        assert short.outputs["y"].tolist() == [[b"1.000000:0"]]
        long.cancel()
        await asyncio.wait([long])
    assert sum(steps) < 100_000


async def test_the_deadline_covers_a_long_classification():
    with pytest.raises(DeadlineError):
        await echo("n 10").infer(asking(np.zeros((200_000, 10), np.float32), 10, timeout=20_000), {})


async def test_each_slice_of_a_stream_is_classified():
    x = np.float32(np.random.default_rng(0).random((70, 3)))
    pieces = {
        piece.parameters["row_offset"]: piece.outputs["y"].tolist()
        async for piece, last in echo("batch 3").stream(asking(x, 2), {})
        if not last
    }
    assert pieces == {start: sorted_in_python(x[start : start + 32], 2) for start in (0, 32, 64)}


@pytest.mark.parametrize("module", [tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def test_a_long_answer_arrives_whole(served, module):
    x = np.float32(np.random.default_rng(0).random((200, 200)))
    address = served.grpc if module is tritonclient.grpc else served.url.removeprefix("http://")
    given = module.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
    with module.InferenceServerClient(address) as client:
        result = client.infer("fp32", [given], outputs=[module.InferRequestedOutput("y", class_count=200)])
    assert result.as_numpy("y").tolist() == sorted_in_python(x, 200)
