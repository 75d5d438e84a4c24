"""What only a real GPU can show. `make test-gpu` runs these."""

import asyncio
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
import torch
from prometheus_client import REGISTRY

from ensemble_runtime.errors import ModelError
from ensemble_runtime.tensors import strings
from tests.models.loading import floats, load, pod, run, tensor
from tests.models.networks import BATCH, bert, encoded, export, mlp, module_of, plain, vit

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]

X = floats(8, 4)
MLP = {"inputs": [tensor("input", "batch", 4)], "outputs": [tensor("output", "batch", 3)]}
SAME = {"inputs": [tensor("x", "batch", "n")], "outputs": [tensor("y", "batch", "n")]}


@pytest.fixture
def serving(monkeypatch):
    """Loads the test's own `forward` as a module on the GPU."""

    async def load_forward(forward, **fields):
        monkeypatch.setitem(sys.modules, "under_test", types.SimpleNamespace(predict=module_of(forward)))
        return await load(
            {"name": "m", "code": "from under_test import predict", "device": "cuda"}, **SAME | fields
        )

    return load_forward


def saved(folder, kind):
    if kind == "pt2":
        return export(folder, mlp(), torch.ones(2, 4), shapes=({0: BATCH},))
    torch.jit.script(mlp()).save(folder / "model.pt")
    return folder / "model.pt"


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("precision", "least", "most"), [("native", 0, 1e-6), ("fp16", 1e-6, 3e-3), ("bf16", 1e-4, 3e-2)]
)
@pytest.mark.parametrize("kind", ["pt2", "torchscript"])
async def test_concurrent_passes_equal_the_cpu_within_their_precision(
    tmp_path, caplog, kind, precision, least, most, compiled
):
    runner = await load(saved(tmp_path, kind), device="cuda", precision=precision, compile=compiled, **MLP)
    batches = [floats(rows, 4) for rows in range(1, 33)] * 3
    answers = await asyncio.gather(*(run(runner, input=batch) for batch in batches))
    errors = [abs(a["output"] - plain(mlp(), batch)).max() for a, batch in zip(answers, batches, strict=True)]
    assert least <= max(errors) < most
    assert "uncompiled" not in caplog.text
    assert REGISTRY.get_sample_value("ensemble_gpu_memory_bytes", {"device": "cuda:0"}) > 0


async def test_each_instance_has_a_stream_and_pinned_copies_overlap_compute(serving):
    streams = set()

    def forward(self, x):
        streams.add(torch.cuda.current_stream())
        torch.cuda._sleep(50_000_000)  # cycles
        return x + 1

    runner, x = await serving(forward), floats(8, 1_000_000)
    streams.clear()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        first = run(runner, x=x[:1])  # shorter, so that the instances fall out of step
        answers = await asyncio.gather(*(run(runner, x=x) for _ in range(6)), first)
    np.testing.assert_array_equal(answers[0]["y"], x + 1)
    assert len(streams - {torch.cuda.default_stream()}) == runner.max_in_flight == 2
    copies = [event for event in profile.events() if event.name.startswith("Memcpy")]
    kernels = [event.time_range for event in profile.events() if "spin_kernel" in event.name]
    assert all("Pinned" in copy.name for copy in copies)
    assert any(k.start < copy.time_range.start < k.end for copy in copies for k in kernels)


async def test_running_out_of_gpu_memory_halves_the_pass(serving):
    passes, row_bytes = [], torch.cuda.mem_get_info()[0] // 6

    def forward(self, x):
        passes.append(len(x))
        torch.empty(len(x) * row_bytes, dtype=torch.uint8, device=x.device)
        return x * 2

    runner = await serving(forward, instances=1)
    passes.clear()
    for _ in range(2):
        np.testing.assert_array_equal((await run(runner, x=X))["y"], X * 2)
    assert passes == [8, 4, 4, 4, 4]
    torch.cuda.empty_cache()


async def test_a_compiled_pass_replays_a_graph_and_runs_no_python(serving):
    calls = []
    runner = await serving(lambda self, x: calls.append(len(x)) or x * 2, compile=True, instances=1)
    await run(runner, x=X)
    calls.clear()
    answers = [await run(runner, x=x) for x in (-X, X[:7])]
    np.testing.assert_array_equal(answers[0]["y"], -2 * X)
    np.testing.assert_array_equal(answers[1]["y"], 2 * X[:7])
    assert not calls


async def test_a_model_that_no_graph_can_record_runs_uncompiled(serving, caplog):
    runner = await serving(lambda self, x: x * 2 if x.sum() > 0 else x + x, compile=True)
    np.testing.assert_array_equal((await run(runner, x=X))["y"], X * 2)
    assert "a CUDA graph cannot record it" in caplog.text
    assert torch.rand(2, device="cuda").sum() > 0  # a failed recording can leave the generator unusable


async def test_an_ordinary_error_leaves_the_process_serving(serving):
    runner = await serving(lambda self, x: x.view(-1, 8))
    with pytest.raises(ModelError, match="RuntimeError"):
        await run(runner, x=floats(1, 3))
    await run(runner, x=floats(1, 8))


def test_a_broken_context_ends_the_process():
    code = "import torch\npredict = torch.nn.Embedding(2, 3)"
    model = {"name": "m", "code": code, **MLP, "inputs": [tensor("input", "batch", datatype="INT64")]}
    script = f"""
from ensemble_runtime.models.running import watchdog
from tests.models.loading import *
watchdog.start()
async def main():
    config = PodConfig.model_validate_json({pod(model, gpus=1).dumps()!r})
    await run((await load_models(config))["m"], input=[7])
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 70, done.stderr
    assert "broke the CUDA context" in done.stderr


@pytest.mark.parametrize(("precision", "compiled"), [("native", False), ("native", True), ("fp16", True)])
@pytest.mark.parametrize("kind", ["text", "image"])
async def test_hugging_face_models_equal_the_cpu(tmp_path, caplog, kind, precision, compiled):
    (bert if kind == "text" else vit)(tmp_path)
    images = np.random.default_rng(0).integers(256, size=(5, 40, 40, 3), dtype=np.uint8)
    values = ["good film " * n + "bad" for n in (0, 20, 3, 9, 1)] if kind == "text" else map(encoded, images)
    inputs = {kind: strings(values, [5])}
    expected = await run(await load(tmp_path), **inputs)
    runner = await load(tmp_path, device="cuda", precision=precision, compile=compiled)
    assert runner.signature.batched
    for _ in range(6):  # a new shape runs eagerly once on each instance
        np.testing.assert_allclose((await run(runner, **inputs))["probs"], expected["probs"], atol=5e-3)
    assert "uncompiled" not in caplog.text


async def test_keras_equals_the_cpu(tmp_path):
    keras = pytest.importorskip("ensemble_runtime.models.formats.keras").keras
    layers = [keras.Input((4,), name="x"), keras.layers.Dense(3, name="y")]
    keras.Sequential(layers).save(tmp_path / "model.keras")
    on_cpu, on_gpu = [await run(await load(tmp_path / "model.keras", device=d), x=X) for d in ("cpu", "cuda")]
    np.testing.assert_allclose(on_gpu["y"], on_cpu["y"], atol=1e-5)


async def test_no_other_pass_runs_while_a_graph_is_recorded(serving):
    running, beside, recordings = set(), [], []

    def forward(self, x):
        running.add(threading.get_ident())
        for _ in range(20):
            x = x + 1
            if torch.cuda.is_current_stream_capturing():
                recordings.append(x.shape)
                beside.extend(running - {threading.get_ident()})
        running.discard(threading.get_ident())
        return x

    compiled = await serving(forward, compile=True)
    eager = await serving(forward)
    recordings.clear()
    batches = [np.round(floats(2, width) * 100) for width in range(100, 160)]
    answers = await asyncio.gather(*(run(runner, x=x) for x in batches for runner in (compiled, eager)))
    for index, answer in enumerate(answers):
        np.testing.assert_array_equal(answer["y"], batches[index // 2] + 20)
    assert recordings
    assert not beside


async def test_more_instances_than_torch_has_streams_each_get_their_own(serving, caplog):
    streams = {}

    def forward(self, x):
        streams[threading.current_thread()] = torch.cuda.current_stream().cuda_stream
        return x * 2

    runners = [await serving(forward, compile=True) for _ in range(20)]
    for runner in runners:
        np.testing.assert_array_equal((await run(runner, x=X))["y"], X * 2)
    own = [stream for thread, stream in streams.items() if not thread.name.startswith("load-")]
    assert len(set(own)) == len(own) == 40
    assert "uncompiled" not in caplog.text
