"""Each metric, read where a person reads it: at the router's /metrics, in both placements."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client.openmetrics import parser as openmetrics
from prometheus_client.parser import text_string_to_metric_families

from ensemble_runtime.errors import DeadlineError, InvalidError, ModelError
from tests.serving import eventually, python_model, serve, service

SAME = "def predict(x):\n    assert x.min() >= 0\n    return x"
MOODY = """
import asyncio
async def predict(x):
    await asyncio.sleep(60 if x.max() == 99 else 0)
    return x[:, ::-1] / 2 * (x[:, :1] > 1) + x * (x[:, :1] <= 1)
"""
GATED = """
import os, time
def predict(x):
    while x.max() == 7 and not os.path.exists(os.environ["GATE"]):
        time.sleep(0.005)
    return x
"""
SLOW = "import time\ndef predict(x):\n    time.sleep(0.05)\n    return x"


@pytest.fixture(scope="module", params=[False, True], ids=["one process", "split"])
def served(request, tmp_path_factory):
    # Models share pods so that few processes start.
    beside = {"colocateWith": "same", "expose": True}
    words = {"x": "FP32 batch length"}, {"y": "FP32 batch length"}
    waiting = {"maxQueueDelay": "30s", "maxBatchSize": 2}
    models = [
        python_model("same", SAME, replicas=2, expose=True),
        python_model("moody", MOODY, colocateWith="same"),
        python_model("slow", SLOW, instances=2, batching={"maxBatchSize": 4}, **beside),
        python_model("gated", GATED, batching={"maxBatchSize": 1}, **beside),
        python_model("padded", SAME, *words, batching=waiting, **beside),
    ]
    models[-1]["inputs"][0]["padValue"] = 0
    steps = [
        {"name": "first", "model": "same"},
        {"name": "second", "model": "moody", "timeout": "500ms"},
        {"name": "both", "combine": {"method": "mean", "of": ["first", "second"], "minMembers": 1}},
    ]
    gate = tmp_path_factory.mktemp("gate") / "open"
    with serve(service({"models": models, "steps": steps}), request.param, {"GATE": str(gate)}) as served:
        served.gate, served.split = gate, request.param
        yield served


def samples(served):
    families = text_string_to_metric_families(served.http.get(f"{served.url}/metrics").text)
    return [sample for family in families for sample in family.samples]


def reader(served):
    """Gives a function that sums the matching samples, as they are now."""
    found = samples(served)
    return lambda name, **labels: sum(
        s.value for s in found if s.name == f"ensemble_{name}" and labels.items() <= s.labels.items()
    )


def growth(served):
    before = reader(served)
    return lambda name, **labels: reader(served)(name, **labels) - before(name, **labels)


def test_requests_are_counted_by_outcome_and_timed(served):
    grown = growth(served)
    for _ in range(2):
        served.infer({"x": np.float32([[1, 0]])}, model="same")
    with pytest.raises(ModelError):
        served.infer({"x": np.float32([[-1, 0]])}, model="same")
    with pytest.raises(InvalidError):
        served.infer({"z": np.float32([[1, 0]])}, model="same")
    assert served.http.post(f"{served.url}/v2/models/same/infer", content="{").status_code == 400
    with pytest.raises(DeadlineError):
        served.infer({"x": np.float32([[1, 0]])}, model="padded", parameters={"timeout": 1000})
    counts = [grown("requests_total", model="same", outcome=kind) for kind in ("ok", "model", "invalid")]
    assert counts == [2, 1, 2]
    assert grown("requests_total", model="padded", outcome="deadline") == 1
    assert grown("request_duration_seconds_count", model="same") == 4  # the fifth was never parsed


def test_passes_show_their_rows_and_their_time(served):
    grown, started = growth(served), time.monotonic()
    served.infer({"x": np.ones((10, 2), np.float32)}, model="slow")
    elapsed = time.monotonic() - started
    assert (grown("batch_rows_count", model="slow"), grown("batch_rows_sum", model="slow")) == (3, 10)
    assert grown("batch_rows_bucket", model="slow", le="4.0") == 3
    passing = grown("pass_duration_seconds_sum", model="slow")
    assert 0.15 <= passing <= 3 * elapsed
    assert grown("busy_seconds_total", model="slow") == pytest.approx(passing / 2)  # it has two instances
    step, request = grown("step_duration_seconds_sum", step="slow"), grown("request_duration_seconds_sum")
    assert 0.05 <= step <= request <= elapsed


def test_a_queue_shows_its_depth_and_its_wait(served):
    grown = growth(served)
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(served.infer, {"x": np.full((9, 2), 7, np.float32)}, model="gated")
        try:
            running = 2 if served.split else 1  # each replica runs one row
            eventually(lambda: reader(served)("queued_rows", model="gated") == 9 - running)
            assert reader(served)("in_flight_bytes") > 0
            time.sleep(0.05)
        finally:
            served.gate.touch()
        answer.result()
    assert (reader(served)("queued_rows"), reader(served)("in_flight_bytes")) == (0, 0)
    assert grown("queue_duration_seconds_sum", model="gated") >= 0.049 * (9 - running)


def test_padding_is_counted_once(served):
    grown = growth(served)
    with ThreadPoolExecutor() as threads:
        rows = [{"x": np.ones((1, length), np.float32)} for length in (4, 5)]
        list(threads.map(lambda inputs: served.infer(inputs, model="padded"), rows))
    assert grown("padding_positions_total", model="padded") == 1
    assert grown("batched_positions_total", model="padded") == 10


def test_a_member_shows_how_often_it_disagrees_and_when_it_is_absent(served):
    grown = growth(served)
    served.infer({"x": np.float32([[1, 0], [0, 1], [1, 0], [4, 0]])})  # `moody` turns the last row round
    for member, disagreeing in (("first", 0), ("second", 1)):
        assert grown("compared_rows_total", step="both", member=member) == 4
        assert grown("disagreeing_rows_total", step="both", member=member) == disagreeing
    assert served.call({"x": np.float32([[99, 0]])}).parameters["missing_members"] == "second"
    assert (grown("absent_members_total", member="second"), grown("absent_members_total")) == (1, 1)
    assert (
        grown("step_failures_total", step="second", outcome="deadline") == grown("step_failures_total") == 1
    )
    assert grown("step_duration_seconds_sum", step="second") >= 0.49  # a step that times out counts too


def test_replicas_are_counted_and_named(served):
    assert reader(served)("replicas", model="moody") == (2 if served.split else 1)
    named = {s.labels.get("replica") for s in samples(served) if s.name == "ensemble_batch_rows_sum"}
    assert named == ({"same-0", "same-1"} if served.split else {None})


def test_no_request_can_add_a_series(served):
    before = len(samples(served))
    for path in ("v2/models/other/infer", "v2/models/same/versions/9/infer", "elsewhere"):
        assert served.http.post(f"{served.url}/{path}", json={"inputs": []}).status_code == 404
    assert len(samples(served)) == before


def test_the_strict_format_is_valid_too(served):
    reply = served.http.get(f"{served.url}/metrics", headers={"Accept": "application/openmetrics-text"})
    assert "ensemble_batch_rows" in {f.name for f in openmetrics.text_string_to_metric_families(reply.text)}


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no CUDA device")
def test_gpu_memory_is_what_torch_holds():
    code = "import torch\nheld = torch.empty(2**26, dtype=torch.uint8, device='cuda')\npredict = lambda x: x"
    with serve(service({"models": [python_model("m", code, gpus=1)]})) as served:
        assert 2**26 <= served.metric("ensemble_gpu_memory_bytes", device="cuda:0") < 2**27
