import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.serving import EXAMPLES, serve


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    shutil.copytree(
        EXAMPLES / "digits", folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("artifacts")
    )
    subprocess.run([sys.executable, folder / "train.py"], check=True)
    return folder


def test_the_demo_reports_accurate_members_and_shared_passes(digits):
    output = subprocess.check_output([sys.executable, digits / "demo.py"], text=True)
    accuracies = dict(re.findall(r"(\w+) +([\d.]+)%", output))
    assert accuracies.keys() == {"linear", "mlp", "cnn", "ensemble"}
    assert all(float(accuracy) > 93 for accuracy in accuracies.values())
    passes = re.findall(r"450 rows in (\d+) passes", output)
    assert len(passes) == 3 and all(int(count) < 450 for count in passes)


def test_split_serving_gives_the_weighted_mean_of_plain_torch(digits):
    pixels = np.load(digits / "artifacts/held_out.npz")["pixels"]
    expected = sum(
        weight
        * torch.export.load(digits / f"artifacts/{name}.pt2").module()(torch.from_numpy(pixels))["probs"]
        for name, weight in (("linear", 0.2), ("mlp", 0.4), ("cnn", 0.4))
    )
    with serve(digits / "ensemble.yaml", split=True) as served:
        np.testing.assert_allclose(served.infer({"pixels": pixels})["probs"], expected.detach(), atol=1e-5)
