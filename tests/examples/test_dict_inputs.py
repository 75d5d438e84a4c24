import numpy as np
import torch

from tests.models.examples import at_once, made_and_served


@torch.no_grad()
def test_two_models_with_different_dicts_share_passes_and_equal_torch(tmp_path):
    random = np.random.default_rng(0)
    requests = [
        {
            "shop": random.integers(1000, size=1),
            "place": random.random((1, 2), np.float32),
            "amount": random.random((1, 1), np.float32),
            "history": random.integers(1, 1000, size=(1, length)),
        }
        for length in [1, 5, 6, 7] * 16
    ]
    with made_and_served("dict_inputs/export.py", tmp_path) as (served, models):
        answers = at_once(served, requests, "shop", "customer")
    for request, answer in zip(requests, answers, strict=True):
        shop, customer = (model({name: torch.tensor(a) for name, a in request.items()}) for model in models)
        np.testing.assert_allclose(answer["risk"], (shop["risk"] + customer["risk"]) / 2, atol=1e-5)
        np.testing.assert_allclose(answer["embedding"], customer["embedding"], atol=1e-5)
