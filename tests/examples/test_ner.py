import runpy

import numpy as np
import torch

from tests.models.examples import at_once
from tests.serving import EXAMPLES, serve


def test_ragged_sentences_are_padded_to_share_passes_and_trimmed_to_equal_transformers(capsys):
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    example = runpy.run_path(str(EXAMPLES / "ner/client.py"))
    tokenizer = AutoTokenizer.from_pretrained(example["MODEL"])
    sentences = [*example["SENTENCES"], "Ada Lovelace lived in old London.", "Ada lived in London."]
    requests = [dict(tokenizer(sentence, return_tensors="np")) for sentence in sentences]
    with serve(EXAMPLES / "ner/ensemble.yaml") as served:
        answers = at_once(served, requests * 2, "bert")
        assert served.metric("ensemble_padding_positions_total") > 0
        example["main"](served.url)
    assert "London/B-LOC" in capsys.readouterr().out
    model = AutoModelForTokenClassification.from_pretrained(example["MODEL"])
    for request, answer in zip(requests, answers, strict=False):
        with torch.inference_mode():
            expected = model(**{name: torch.tensor(array) for name, array in request.items()}).logits
        np.testing.assert_allclose(answer["logits"], expected, atol=1e-3)
