import numpy as np

from tests.models.examples import at_once, made_and_served


def test_tokens_and_masks_of_any_length_share_passes_and_equal_keras(tmp_path):
    random = np.random.default_rng(0)
    tokens = [random.integers(100, size=(1, length), dtype=np.int32) for length in [*range(6, 14)] * 4]
    requests = [{"tokens": ids, "mask": np.ones(ids.shape, bool)} for ids in tokens]
    with made_and_served("keras_two_inputs/train.py", tmp_path) as (served, model):
        answers = at_once(served, requests, "sentiment")
        assert served.metric("ensemble_padding_positions_total") > 0
    for request, answer in zip(requests, answers, strict=True):
        expected = model([request["tokens"], request["mask"]]).numpy(force=True)
        np.testing.assert_allclose(answer["probs"], expected, atol=1e-5)
