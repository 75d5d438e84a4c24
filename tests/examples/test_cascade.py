import re

import numpy as np
import pytest
import torch

from tests.examples.copies import copy_of, script
from tests.serving import serve


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = copy_of("cascade", tmp_path_factory)
    script(folder / "train.py", "--width", "8", "--epochs", "4")
    return folder


def test_only_doubtful_digits_reach_the_big_models_and_the_answers_are_those_of_plain_torch(folder):
    pixels = np.load(folder / "artifacts/held_out.npz")["pixels"]
    small, *big = (
        torch.export.load(folder / f"artifacts/{name}.pt2")
        .module()(torch.from_numpy(pixels))["probs"]
        .detach()
        for name in ("small", "big-1", "big-2", "big-3")
    )
    doubtful = small.amax(1, keepdim=True) < 0.98
    assert 0 < doubtful.sum() < len(pixels) / 2
    with serve(folder / "ensemble.yaml") as served:
        result = served.infer({"pixels": pixels})["probs"]
        assert [served.batches(f"big-{n}")[1] for n in (1, 2, 3)] == [doubtful.sum()] * 3
    np.testing.assert_allclose(result, torch.where(doubtful, sum(big) / 3, small), atol=1e-5)


def test_the_report_gives_accuracy_and_throughput_beside_the_full_ensembles(folder):
    report = script(folder / "report.py", "--seconds", "0.1", "--rounds", "1")
    accuracy = {name: float(value) for name, value in re.findall(r"(\w+) +([\d.]+)% +[1-9][\d,]*\n", report)}
    assert accuracy.keys() == {"small", "full", "cascade"}
    assert min(accuracy.values()) > 90 and accuracy["cascade"] > accuracy["full"] - 1
