import numpy as np
import torch
from sklearn.datasets import load_wine

from tests.models.examples import at_once, made_and_served


def test_a_forest_and_a_network_share_passes_and_are_averaged(tmp_path):
    features = load_wine().data[::3].astype(np.float32)
    with made_and_served("sklearn_and_torch/train.py", tmp_path) as (served, (forest, network)):
        answers = at_once(served, [{"features": row[None]} for row in features], "forest", "network")
    expected = (
        forest.predict_proba(features) + network(torch.tensor(features))["probs"].numpy(force=True)
    ) / 2
    np.testing.assert_allclose([answer["probs"][0] for answer in answers], expected, atol=1e-5)
