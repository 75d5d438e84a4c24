"""An output's `activation` and `labels`, and what the warm-up finds that it holds."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.signatures.declared import signature_of
from ensemble_runtime.models.signatures.scores import activated, with_observed_scores
from ensemble_runtime.signature import Signature, TensorType
from ensemble_runtime.spec.model import Model
from ensemble_runtime.spec.parse import parse_service
from ensemble_runtime.spec.problems import SpecError
from ensemble_runtime.tensors import DTYPES
from tests.models.loading import floats, load, run, tensor
from tests.serving import service

X = TensorType("x", "FP32", ("batch", "length"), pad_value=0)


def amended(found, **fields):
    model = Model.model_validate({"name": "m", "outputs": [{"name": "y", **fields}]})
    return signature_of(model, Signature((X,), (found,)))


def relabelled(own, labels):
    found = TensorType("y", "FP32", ("batch", len(own or "ab")), labels=own and tuple(own))
    return list(amended(found, labels=labels).outputs[0].labels)


def python(output, code="def predict(x): return x", **fields):
    return {"name": "m", "code": code, "inputs": [tensor("x", "batch", 3, **fields)], "outputs": [output]}


def test_labels_rename_the_artifacts_classes_in_place():
    own = ["positive", "negative"]
    assert relabelled(own, {"negative": "NEG", "positive": "POS"}) == ["POS", "NEG"]
    assert relabelled(own, {"negative": "bad"}) == ["positive", "bad"]
    assert relabelled(own, ["POSITIVE", "NEGATIVE"]) == ["POSITIVE", "NEGATIVE"]
    assert relabelled(["LABEL_0", "LABEL_1"], ["sad", "glad"]) == ["sad", "glad"]
    assert relabelled(["O", "MISC", "PER"], ["O", "O", "PER"]) == ["O", "O", "PER"]


@pytest.mark.parametrize(
    ("own", "labels", "message"),
    [
        (["pos", "neg"], ["NEG", "POS"], 'labels: {"pos": "POS", "neg": "NEG"}'),
        (["pos", "neg", "mid"], ["bad", "Pos", "mid"], "puts 'Pos' in column 1"),
        (["pos", "neg"], {"POS": "good"}, "did you mean 'pos'"),
        (None, {"0": "bad"}, "write `labels` as a list"),
    ],
)
def test_labels_that_would_misname_a_column_are_refused(own, labels, message):
    with pytest.raises(LoadError, match=message):
        relabelled(own, labels)


@pytest.mark.parametrize(
    ("datatype", "width", "fits"),
    [("INT64", 1, True), ("UINT8", 1, True), ("INT32", 2, True), ("UINT8", 4, False), ("FP32", 1, False)],
)
def test_class_numbers_may_have_labels_but_scores_need_one_a_column(datatype, width, fits):
    labels = ["a", "b", "c"]
    with nullcontext() if fits else pytest.raises(LoadError, match="3 labels"):
        signature = amended(TensorType("y", datatype, ("batch", width)), labels=labels)
        assert signature.outputs[0].labels == tuple(labels)
    model = python(tensor("y", "batch", width, datatype=datatype, labels=labels))
    with nullcontext() if fits else pytest.raises(SpecError, match="3 labels"):
        parse_service(service({"models": [model]}))


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64"])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_an_activation_equals_torchs_also_at_extreme_values(activation, datatype):
    rows = [[1, 2, 3], [6e4, -6e4, 0], [-900, -901, -80], [-np.inf, 0, 1], [np.nan, 0, 1]]
    logits = np.array(rows, DTYPES[datatype])
    logits.flags.writeable = False
    signature = amended(TensorType("y", datatype, ("batch", 3)), activation=activation)
    result = activated(signature, {"y": logits})["y"]
    plain = torch.from_numpy(logits.astype(np.float64))
    expected = (plain.softmax(-1) if activation == "softmax" else plain.sigmoid()).numpy()
    assert result.dtype == logits.dtype
    np.testing.assert_allclose(
        result.astype(float), expected.astype(logits.dtype).astype(float), rtol=1e-6, atol=1e-44
    )


@pytest.mark.parametrize("kind", ["def", "async def"])
async def test_a_pass_ends_with_the_activation(kind):
    runner = await load(python(tensor("y", "batch", 3, activation="softmax"), f"{kind} predict(x): return x"))
    x = floats(5, 3)
    np.testing.assert_allclose((await run(runner, x=x))["y"], torch.tensor(x).softmax(-1), rtol=1e-6)


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (TensorType("y", "INT64", ("batch", 3)), "needs floats"),
        (TensorType("y", "FP32", ("batch",)), "it holds the rows"),
        (TensorType("y", "FP32", (3, "batch")), "it holds the rows"),
        (TensorType("y", "FP32", ("batch", 1)), "always 1"),
        (TensorType("y", "FP32", ("batch", "length")), "'length' is padded"),
        (TensorType("y", "FP32", ("batch", 21, 8, 8)), "say so with `labels`"),
        (TensorType("y", "FP32", ("batch", 3), holds="probabilities"), "probabilities already"),
    ],
)
def test_a_softmax_that_makes_no_sense_fails_at_load(found, message):
    with pytest.raises(LoadError, match=message):
        amended(found, activation="softmax")


async def test_a_softmax_of_a_free_size_that_turns_out_to_be_one_fails_at_load():
    model = python(tensor("y", "batch", -1, activation="softmax"), "def predict(x): return x[:, :1]")
    with pytest.raises(LoadError, match="one column"):
        await load(model)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("last", ["softmax(-1)", "sigmoid()"])
async def test_an_activation_is_refused_where_the_model_ends_in_one(activation, last):
    code = f"import torch\ndef predict(x): return torch.tensor(x).{last}"
    with pytest.raises(LoadError, match=r"'y' holds probabilities already.*remove its `activation`"):
        await load(python(tensor("y", "batch", 3, activation=activation), code))


async def test_a_softmax_may_follow_a_log_softmax():
    code = "import torch\ndef predict(x): return torch.tensor(x).log_softmax(-1)"
    runner = await load(python(tensor("y", "batch", 3, activation="softmax"), code))
    x = floats(5, 3)
    np.testing.assert_allclose((await run(runner, x=x))["y"], torch.tensor(x).softmax(-1), rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (python(tensor("y", "batch", 3), activation="sigmoid"), "only outputs have an activation"),
        (python(tensor("y", "batch", 1, activation="softmax")), "always 1"),
        (python(tensor("y", "batch", 2, labels={"a": "b"})), "no class names to rename"),
        (python(tensor("y", "batch", 2, labels=["a", True])), r"labels\[1\]: YAML reads a bare y"),
        (python(tensor("y", "batch", 2, labels={"a": 1})), r"labels.a: expected text"),
    ],
)
def test_check_refuses_what_the_manifest_alone_shows(model, message):
    with pytest.raises(SpecError, match=message):
        parse_service(service({"models": [model]}))


@pytest.mark.parametrize(
    ("function", "holds"),
    [
        (lambda x: x.softmax(-1), "probabilities"),
        (lambda x: x.bfloat16().softmax(-1).float(), "probabilities"),
        (lambda x: x.softmax(-1).where(x[:, :1] < 50, torch.nan), "probabilities"),
        (lambda x: x.sigmoid(), "probabilities"),
        (lambda x: x.tanh().sigmoid(), "bounded"),
        (lambda x: x.clamp(0, 1), "bounded"),
        (lambda x: x, "unbounded"),
        (lambda x: x.log_softmax(-1), "unbounded"),
        (lambda x: x / x.sum(-1, keepdim=True), None),
        (lambda x: x * 0, None),
    ],
)
def test_the_warm_ups_values_show_what_an_output_holds(function, holds):
    signature = Signature((X,), (TensorType("y", "FP32", ("batch", 3)),))
    seen = [{"y": function(torch.tensor(floats(32, 3) * scale)).numpy()} for scale in (1, -10, 100)]
    observed = with_observed_scores(signature, seen)
    assert observed.outputs[0].holds == holds
    assert observed == signature  # so replicas agree whatever their rounding
