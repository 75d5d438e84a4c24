"""A replica dies, freezes or loses its link."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.chaos import faults
from benchmarks.chaos.load import ask, model, steady
from benchmarks.chaos.subject import Order
from ensemble_runtime.errors import UnavailableError
from tests.serving import eventually, python_model, serve, service

X = np.array([[1, Order.ANSWER]], np.float64)


def test_with_two_replicas_no_fault_loses_a_request_and_the_replica_rejoins():
    figures = faults.run(rounds=1)
    assert list(figures["outcomes"]) == ["right"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def served(folder):
    """A quorum of `victim` and `other`. While the file `down` is there, `victim` cannot load."""
    victim = model(expose=True, options={"folder": str(folder)}, batching={"maxBatchSize": 1})
    victim["code"] += f"\nwhile Path({str(folder)!r}, 'down').exists():\n    time.sleep(0.01)\n"
    tensor = "FP64 batch 2"
    other = python_model(
        "other", "predict = lambda x: x * 4", {"x": tensor}, {"y": tensor}, colocateWith="router"
    )
    with serve(
        service({"models": [victim, other], "combine": {"method": "mean", "minMembers": 1}}), True
    ) as served:
        yield served


def test_without_its_only_replica_a_model_is_named_in_a_503_or_left_out_of_a_quorum(served, folder):
    alone = f"{served.url}/v2/models/victim"
    with steady(alone, 4) as caller:
        eventually(lambda: caller.outcomes["right"])
        (folder / "down").touch()
        faults.kill(served, "victim-0")
        eventually(lambda: caller.outcomes["503"])
        with pytest.raises(UnavailableError, match="model 'victim' has no replica"):
            served.call({"x": X}, model="victim")
        partial = served.call({"x": X})
        assert (partial.outputs["y"].tolist(), partial.parameters["missing_members"]) == (
            (4 * X).tolist(),
            "victim",
        )

        (folder / "down").unlink()
        eventually(lambda: ask(alone) == "right")
    assert caller.outcomes.keys() == {"right", "503"}
    whole = served.call({"x": X})
    assert (whole.outputs["y"].tolist(), "missing_members" in whole.parameters) == ((3 * X).tolist(), False)


def events(served, orders):
    data = [[number, order] for number, order in enumerate(orders)]
    request = {"inputs": [{"name": "x", "datatype": "FP64", "shape": [len(orders), 2], "data": data}]}
    with served.http.stream("POST", f"{served.url}/v2/models/victim/infer_stream", json=request) as reply:
        yield from (json.loads(line.removeprefix("data: ")) for line in reply.iter_lines() if line)


def test_a_stream_whose_model_raises_ends_with_the_error_even_if_its_text_is_not_unicode(served):
    before = faults.losses(served)
    first, *_, last = events(served, [Order.ANSWER] * 8 + [Order.RAISE_BAD_TEXT])
    assert first["outputs"][0]["data"] == [0, 2 * Order.ANSWER]
    assert (last["status"], "refused <8> in caf?.txt" in last["error"]) == (500, True)
    assert faults.losses(served) == before


def test_a_stream_whose_replica_dies_ends_with_an_error_that_names_the_model(served):
    stream = events(served, [Order.ANSWER, Order.WAIT])
    assert next(stream)["parameters"]["row_offset"] == 0
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, stream)
        faults.kill(served, "victim-0")
        (last,) = rest.result()
    assert (last["status"], "'victim'" in last["error"]) == (503, True)
