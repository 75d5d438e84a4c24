import logging
import shutil

import numpy as np
import pytest
import torch

from tests.models.loading import floats, load
from tests.models.networks import BATCH, export, mlp, plain


@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for the CPU needs g++")
async def test_a_compiled_model_equals_its_module_and_never_compiles_while_serving(
    tmp_path, caplog, monkeypatch
):
    from torch._dynamo.utils import counters

    from ensemble_runtime.models.torch_host import Host

    caplog.set_level(logging.INFO, "ensemble_runtime")
    timings = iter([2, 1])  # a model this small would lose its race with the uncompiled one
    monkeypatch.setattr(Host, "_seconds", lambda *_: next(timings))
    runner = await load(export(tmp_path, mlp(), torch.ones(2, 4), shapes=({0: BATCH},)), compile=True)
    graphs = counters["stats"]["unique_graphs"]
    assert graphs > 0
    for rows in (1, 2, 7, 32):
        with torch.profiler.profile() as profile:
            answer = runner._work.loaded.forward({"input": floats(rows, 4)})
        np.testing.assert_allclose(answer["output"], plain(mlp(), floats(rows, 4)), atol=1e-5)
        assert "aten::relu" not in {event.name for event in profile.events()}
    assert counters["stats"]["unique_graphs"] == graphs
