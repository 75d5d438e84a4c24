"""Which models are measured at load, and what stops their passes from growing."""

import logging

import numpy as np
import pytest
import torch

from ensemble_runtime.models import devices, sizing
from tests.models.loading import floats, load, run, tensor

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TENSORS = {"inputs": [tensor("x", "batch", 3)], "outputs": [tensor("y", "batch", 3)]}


class Double(torch.nn.Module):
    def forward(self, x):
        return 2 * x


class MixesLargeBatches(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(0) if x.shape[0] > 32 else x


class RunsOutOfMemory(torch.nn.Module):
    def forward(self, x):
        if x.shape[0] > 200:
            raise RuntimeError("CUDA out of memory")
        return x


@pytest.fixture(autouse=True)
def steady_timings(monkeypatch):
    """The passes are real, but each counts as a millisecond."""
    timed = sizing._Prober._timed
    monkeypatch.setattr(sizing._Prober, "_timed", lambda *arguments: timed(*arguments) and 0.001)


async def scripted(module, folder, **fields):
    torch.jit.script(module).save(folder / "model.pt")
    return await load(folder / "model.pt", **TENSORS, **fields)


async def test_the_log_gives_a_slow_pass_in_plain_digits(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(sizing, "choose", lambda *_: (8, 3.2712))
    await scripted(Double(), tmp_path)
    assert "which took 3270 ms" in caplog.text


async def test_a_graph_is_measured_and_the_log_says_so(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    runner = await scripted(Double(), tmp_path)
    assert runner.max_rows == 256
    assert "m takes up to 256 rows a pass" in caplog.text
    np.testing.assert_allclose((await run(runner, x=floats(256, 3)))["y"], 2 * floats(256, 3))


@pytest.mark.parametrize(("batching", "rows"), [({"maxBatchSize": 7}, 7), ({"maxQueueDelay": "5ms"}, 32)])
async def test_the_manifest_decides_where_it_sets_a_size_or_a_delay(tmp_path, batching, rows):
    assert (await scripted(Double(), tmp_path, batching=batching)).max_rows == rows


async def test_a_python_model_keeps_32_rows():
    assert (await load({"name": "m", "code": "def predict(x): return x", **TENSORS})).max_rows == 32


async def test_a_size_at_which_rows_affect_each_other_is_not_served(tmp_path, caplog):
    assert (await scripted(MixesLargeBatches(), tmp_path)).max_rows == 32
    assert "its answers change in a batch of 256" in caplog.text


async def test_a_size_that_runs_out_of_memory_is_not_hidden_by_halving(tmp_path, caplog):
    assert (await scripted(RunsOutOfMemory(), tmp_path)).max_rows == 64
    assert "ran out of memory" not in caplog.text


async def test_a_pod_near_its_memory_limit_tries_no_larger_pass(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{sizing._memory('VmRSS') // 2}\n")
    monkeypatch.setattr(devices, "CGROUP", tmp_path)
    assert (await scripted(Double(), tmp_path)).max_rows == 32
