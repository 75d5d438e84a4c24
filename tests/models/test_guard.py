"""Where no sample input can be made, a promise is checked on the first real batches."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ensemble_runtime.batching.batcher import Batcher
from ensemble_runtime.batching.policy import Policy
from ensemble_runtime.tensors import strings
from tests.models.loading import load, run, tensor
from tests.serving import python_model, serve, service

# `float` refuses sample texts, as an image decoder would.
CODE = """
import numpy as np
{prefix}def predict(file):
    with open({log!r}, "a") as log: log.write(f"{{len(file)}} ")
    x = np.float32([float(text) for text in file])
    return {result}
"""


def reading(folder, result, prefix="", name="m", **fields):
    code = CODE.format(result=result, prefix=prefix, log=str(folder / "passes"))
    return python_model(name, code, {"file": "BYTES batch"}, {"y": "FP32 batch"}, **fields)


def files(values):
    return strings(map(str, values), [len(values)])


async def batcher_of(model, **fields):
    return Batcher("m", await load(model, **fields), Policy(delay=0.002))


async def answers(batcher, requests):
    results = await asyncio.gather(*(run(batcher, file=files(values)) for values in requests))
    return [result["y"].tolist() for result in results]


@pytest.mark.parametrize("prefix", ["", "async "])
async def test_callers_of_a_model_that_mixes_rows_get_what_they_would_alone(tmp_path, prefix, caplog):
    batcher = await batcher_of(reading(tmp_path, "x - x.mean()", prefix))
    for _ in range(2):
        assert await answers(batcher, [[1, 3], [10], [100, 300]]) == [[-1, 1], [0], [-100, 100]]
    assert caplog.text.count("m is served unbatched from now on, because its rows affect each other") == 1


async def test_a_request_that_would_be_sliced_is_run_whole(tmp_path):
    batcher = await batcher_of(reading(tmp_path, "x.cumsum()"))
    assert await answers(batcher, [[1] * 100]) == [list(range(1, 101))]


async def test_the_checks_end_once_enough_different_rows_have_passed(tmp_path):
    batcher = await batcher_of(reading(tmp_path, "x * 2"))

    async def passes(values):
        (tmp_path / "passes").write_text("")
        assert await answers(batcher, [[value] for value in values]) == [[2 * value] for value in values]
        return (tmp_path / "passes").read_text().split()

    assert await passes([7] * 4) == ["4", "1", "1", "1", "1"]
    for _ in range(10):  # copies prove nothing, and so neither cost a check nor end them
        assert await passes([7] * 4) == ["4"]
    for _ in range(4):
        assert await passes([1, 2, 3, 4]) == ["4", "1", "1", "1", "1"]
    assert await passes([1, 2, 3, 4]) == ["4"]


async def test_passes_whose_rows_all_get_one_answer_do_not_end_the_checks_so_soon(tmp_path):
    batcher = await batcher_of(reading(tmp_path, "np.maximum(x - 100, 0) / max(x.max() - 100, 1)"))
    for _ in range(10):
        await answers(batcher, [[1], [2], [3], [4]])
    assert await answers(batcher, [[101], [110]]) == [[1], [1]]


async def test_padding_that_no_sample_could_check_is_checked_too():
    code = "def predict(x):\n    assert x[:, 0].min() > 1e6\n    return x.mean(1)"
    model = python_model("m", code, None, {"y": "FP32 batch"})
    batcher = await batcher_of(model, inputs=[tensor("x", "batch", "length", padValue=0)])
    results = await asyncio.gather(*(run(batcher, x=np.full((1, n), 2e6, np.float32)) for n in (3, 4)))
    assert [result["y"].tolist() for result in results] == [[2e6], [2e6]]


@pytest.mark.parametrize("split", [False, True])
def test_it_holds_through_a_router_and_an_ensemble(tmp_path, split):
    models = [reading(tmp_path, "x.cumsum()", name="a"), reading(tmp_path, "x * 0", name="b")]
    requests = [list(range(caller, caller + rows)) for caller in range(20) for rows in (1, 3, 100)]
    with serve(service({"models": models, "combine": {"method": "mean"}}), split=split) as served:
        with ThreadPoolExecutor(16) as pool:
            results = list(pool.map(lambda values: served.infer({"file": files(values)})["y"], requests))
        assert "a is served unbatched from now on" in served.log
    assert [result.tolist() for result in results] == [
        (np.cumsum(values) / 2).tolist() for values in requests
    ]
