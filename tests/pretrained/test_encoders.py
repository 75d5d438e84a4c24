"""Real encoders are optimised by default, and still give their library's answer for each text alone."""

import logging

import numpy as np
import pytest

from benchmarks.prose import paragraphs, sentences
from tests.models.loading import load, rows, run

pytestmark = pytest.mark.pretrained


@pytest.mark.parametrize(
    ("name", "is_packed"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", True),
        ("sentence-transformers/all-mpnet-base-v2", False),
        ("FacebookAI/roberta-base", True),
    ],
)
async def test_an_optimised_encoder_embeds_as_its_library_does(name, is_packed, caplog):
    from sentence_transformers import SentenceTransformer

    caplog.set_level(logging.INFO)
    texts = [*sentences()[:14], *paragraphs()[:2]]
    runner = await load({"name": "m", "uri": f"hf://{name}"}, batching={"maxBatchSize": len(texts)})
    assert "runs without" not in caplog.text
    assert ("runs with packed texts" in caplog.text) == is_packed
    expected = SentenceTransformer(name, device="cpu").encode(texts, batch_size=1)
    np.testing.assert_allclose((await run(runner, text=rows(*texts)))["embedding"], expected, atol=5e-5)
