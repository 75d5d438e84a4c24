"""Probabilities are not combined with logits, and labels are aligned whatever their case."""

import numpy as np
import pytest
import yaml

from ensemble_runtime.errors import LoadError
from tests.graph.graphs import build, constant, model, only, tensor
from tests.models.loading import floats
from tests.serving import ensemblectl, python_model, serve, service


def member(name, holds=None, **fields):
    return model(gives=tensor(f"{name} FP32 batch 2", holds=holds, **fields))


MIXED = [
    (("probs",), ("logits",)),
    (("classProbs",), ("log_probs",)),
    (("probs", "unbounded"), ("logits", "unbounded")),
    (("output", "probabilities"), ("output", "unbounded")),
    (("probs", "probabilities"), ("probs", "unbounded")),
    (("logits", "probabilities"), ("logits", "unbounded")),
    (("output", "bounded"), ("logits",)),
]
HONEST = [
    (("price", "bounded"), ("price", "unbounded")),
    (("logits", "bounded"), ("output", "unbounded")),
    (("probs", "unbounded"), ("probs", "unbounded")),
    (("probs",), ("logits", "probabilities")),
    (("probs", "probabilities"), ("logits", "accepted")),
    (("probs", "probabilities"), ("output",)),
    (("problem",), ("logits",)),
]


@pytest.mark.parametrize("method", ["mean", "median", "fallback"])
@pytest.mark.parametrize(("probabilities", "logits"), MIXED)
async def test_a_mix_of_probabilities_and_logits_fails_at_load(method, probabilities, logits):
    with pytest.raises(LoadError, match=f"of 'a'.*name: {logits[0]}, activation: softmax"):
        build({"combine": {"method": method, "minMembers": 1}}, a=member(*logits), b=member(*probabilities))


@pytest.mark.parametrize(("one", "other"), HONEST)
async def test_members_on_one_scale_are_combined(one, other):
    endpoint = build("combine: {method: mean}", a=member(*one), b=member(*other))
    assert (await only(endpoint)).tolist() == [[1, 2]]


@pytest.mark.parametrize(("method", "expected"), [("vote", [0, 1]), ("concat", [1, 2, 1, 2])])
async def test_a_vote_and_a_concat_take_any_scales(method, expected):
    endpoint = build({"combine": {"method": method}}, a=member("probs"), b=member("logits"))
    assert (await only(endpoint)).tolist() == [expected]


async def test_a_combination_keeps_its_members_scale():
    steps = [{"name": name, "model": name} for name in "abc"]
    steps.append({"name": "inner", "combine": {"method": "mean", "of": ["a", "b"]}})
    steps.append({"name": "outer", "combine": {"method": "mean", "of": ["inner", "c"]}})
    with pytest.raises(LoadError, match=r"step 'outer'.*would mix"):
        build({"steps": steps}, a=member("logits"), b=member("y"), c=member("probs"))


async def test_a_confidence_is_not_asked_of_logits():
    def cascade(bound, holds=None):
        steps = [
            {"name": "a", "model": "a"},
            {"name": "b", "model": "b", "when": {"tensor": "a", "maxBelow": bound}},
            {"name": "c", "combine": {"method": "fallback", "of": ["b", "a"]}},
        ]
        return build({"steps": steps}, a=member("logits", holds), b=member("logits"))

    with pytest.raises(LoadError, match="is a probability, but 'a' holds logits"):
        cascade(0.9)
    assert cascade(3)
    assert cascade(0.9, "accepted")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [(["no", "yes"], ["YES", "No"], [2, 0]), (["no", "yes"], ["NO", "YES"], [1, 1]), ("aA", "Aa", [2, 0])],
)
async def test_labels_are_aligned_whatever_their_case(first, second, expected):
    members = {"a": constant([2, 0], labels=first), "b": constant([0, 2], labels=second)}
    endpoint = build("combine: {method: mean}", **members)
    assert endpoint.signature.outputs[0].labels == tuple(first)
    assert (await only(endpoint)).tolist() == [expected]


async def test_a_vote_counts_names_that_differ_in_case_together():
    votes = {"a": (b"p", "pq"), "b": (b"Q", "QP"), "c": (b"q", "pq")}
    members = {name: constant(vote, "y BYTES batch", labels) for name, (vote, labels) in votes.items()}
    assert (await only(build("combine: {method: vote}", **members))).tolist() == [b"q"]


def test_the_warm_ups_verdict_reaches_a_router_in_another_process(tmp_path):
    shares = python_model("shares", "def predict(x): return (x**2 + 1) / (x**2 + 1).sum(1, keepdims=True)")
    scores = python_model("scores", "def predict(x): return x * 8 - 4")
    manifest = service({"models": [shares, scores], "combine": {"method": "mean"}})
    (tmp_path / "mixed.yaml").write_text(yaml.safe_dump(manifest, default_style='"'))
    refused = ensemblectl("run", tmp_path / "mixed.yaml", "--split", "--port", 0)
    assert refused.returncode
    assert "would mix probabilities ('y' of 'shares') with logits ('y' of 'scores')" in refused.stderr

    scores["outputs"][0]["activation"] = "softmax"
    with serve(manifest) as served:
        x = floats(3, 2)
        powers = np.exp(x * 8 - 4)
        expected = ((x**2 + 1) / (x**2 + 1).sum(1, keepdims=True) + powers / powers.sum(1, keepdims=True)) / 2
        np.testing.assert_allclose(served.infer({"x": x})["y"], expected, rtol=1e-5)
