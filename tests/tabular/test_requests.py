"""One request for several tabular members: their columns, their number types, and missing values."""

import asyncio
import json

import catboost
import lightgbm
import msgspec
import numpy as np
import pandas as pd
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.impute import KNNImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from ensemble_runtime.client.values import tensors_of
from ensemble_runtime.errors import InvalidError, LoadError
from ensemble_runtime.models.formats.tabular.columns import Column
from ensemble_runtime.protocol import rest
from ensemble_runtime.protocol.missing import decode_with_missing, nan_as_null
from ensemble_runtime.signature import Signature
from tests.graph.graphs import build, model
from tests.models.loading import described, load
from tests.tabular.tables import (
    IS_HIGH,
    NUMBERS,
    TABLE,
    ask,
    ask_records,
    assert_answers,
    body_of,
    dumped,
    labels,
)

MEAN = {"combine": {"method": "mean"}}


async def member(estimator, folder):
    return await load(dumped(estimator, folder))


async def test_members_take_their_own_columns_in_their_own_types(tmp_path):
    members = {
        "linear": (LogisticRegression(), ["größe", "member"]),
        "xgb": (
            xgboost.XGBClassifier(n_estimators=3, enable_categorical=True),
            ["age (years)", "zip", "größe"],
        ),
        # It spells the first as age_(years).
        "lgb": (lightgbm.LGBMClassifier(n_estimators=3, verbose=-1), ["age (years)", "city"]),
        # It takes a category as text, though this one is a number.
        "cat": (
            catboost.CatBoostClassifier(3, cat_features=["zip"], verbose=0, allow_writing_files=False),
            ["zip", "visits.total"],
        ),
    }
    expected = [
        each.fit(TABLE[names], IS_HIGH).predict_proba(TABLE[names]) for each, names in members.values()
    ]
    endpoint = build(MEAN, **{name: await member(each, tmp_path) for name, (each, _) in members.items()})
    assert described(endpoint.signature.inputs) == {
        name: "BYTES [batch]" if name == "city" else "FP64 [batch]" for name in TABLE
    }
    assert labels(endpoint) == ("False", "True")
    await assert_answers(endpoint, TABLE, probs=np.mean(expected, 0))
    records = TABLE.to_dict("records")
    with_nulls = json.loads(TABLE.to_json(orient="records", double_precision=15))
    for answers in (
        await ask_records(endpoint, records),
        await asyncio.gather(*(ask_records(endpoint, record) for record in with_nulls)),
    ):
        scores = [[own["probs"]["scores"][label] for label in ("False", "True")] for own in answers]
        np.testing.assert_allclose(scores, np.mean(expected, 0), rtol=1e-6)
    await assert_answers(endpoint, TABLE.astype({"zip": np.float32}), probs=np.mean(expected, 0))
    with pytest.raises(InvalidError, match=r"expected FP64 \[batch\] with batch = 200, but got INT64 \[2\]"):
        await ask(endpoint, dict(TABLE.items()) | {"visits.total": [1, 2]})
    with pytest.raises(InvalidError, match=r"'city': expected BYTES \[batch\], but got INT64"):
        await ask(endpoint, TABLE.assign(city=1))


async def test_a_column_that_is_left_out_is_missing_if_its_default_is_empty(tmp_path):
    table = TABLE[["age (years)", "city", "größe"]]
    trees = xgboost.XGBClassifier(n_estimators=3, enable_categorical=True).fit(table, IS_HIGH)
    optional = [{"name": name, "default": ""} for name in ("age (years)", "city")]
    endpoint = build({}, m=await load(dumped(trees, tmp_path), inputs=optional))
    missing = table.assign(**{"age (years)": np.nan, "city": table["city"].mask([True] * len(table))})
    await assert_answers(endpoint, table[["größe"]], probs=trees.predict_proba(missing))


async def test_a_network_beside_a_tabular_model_gets_its_own_datatype(tmp_path):
    features = NUMBERS.to_numpy(float)
    linear = LogisticRegression().fit(features, IS_HIGH)
    network = model(lambda features: features[:, :2], "features FP32 batch 3", "probs FP32 batch 2")
    endpoint = build(MEAN, linear=await member(linear, tmp_path), network=network)
    await assert_answers(endpoint, features, probs=(linear.predict_proba(features) + features[:, :2]) / 2)
    with pytest.raises(InvalidError, match=r"step 'network'.*FP32, which cannot hold 1e\+300"):
        await ask(endpoint, np.full((1, 3), 1e300))
    with pytest.raises(LoadError, match=r"no tensor can be request.features"):
        build(MEAN, linear=await member(linear, tmp_path), other=model(takes="features BYTES batch 3"))


async def test_a_tabular_model_reads_a_step_of_another_datatype(tmp_path):
    linear = LogisticRegression().fit(np.eye(2), [0, 1])
    steps = "steps: [{name: a, model: a}, {name: b, model: b, inputs: {features: a}}]"
    endpoint = build(steps, a=model(takes="x FP32 batch 2"), b=await member(linear, tmp_path))
    answer = await ask(endpoint, {"x": np.float32([[1, 2]])})
    np.testing.assert_allclose(answer["probs"], linear.predict_proba([[1, 2]]))


def test_only_a_tabular_model_takes_missing_values():
    signature = model().signature
    body = body_of({"x": np.float32([[1, np.nan]])})
    with pytest.raises(InvalidError, match="not JSON"):
        rest.decode_request(body, None, signature)
    with pytest.raises(InvalidError, match="got `null`"):
        rest.decode_request(body.replace(b"NaN", b"null"), None, signature)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(
        st.none() | st.lists(st.sampled_from(['"', "\\", "null", "NaN", ",", "é"])).map("".join), min_size=1
    )
)
def test_null_and_nan_are_missing_only_outside_strings(values):
    text = json.dumps([np.nan if value is None else value for value in values]).encode()
    assert json.loads(nan_as_null(text)) == values
    array = decode_with_missing("x", "BYTES", [len(values)], msgspec.Raw(nan_as_null(text)))
    assert array.tolist() == [(value or "").encode() for value in values]


@pytest.mark.parametrize(
    ("datatype", "data"),
    [
        ("FP32", [[None, 1.5], [None, None]]),
        ("INT64", [[1, None], [None, 4]]),
        ("BOOL", [True, None, False, None]),
    ],
)
def test_a_missing_number_is_nan_in_any_datatype(datatype, data):
    array = decode_with_missing("x", datatype, [2, 2], msgspec.Raw(json.dumps(data, indent=1).encode()))
    np.testing.assert_array_equal(array, np.array(data, float).reshape(2, 2))
    with pytest.raises(InvalidError, match="tensor 'x'"):
        decode_with_missing("x", datatype, [2], msgspec.Raw(b'[null, "null"]'))


def decoded(body, signature):
    try:
        request = rest.decode_request(body, None, signature)
    except InvalidError as error:
        return str(error)
    inputs = request.row.tensors() if request.row else request.inputs
    return {name: repr(array) + str(array.dtype) for name, array in inputs.items()}


VALUES = st.sampled_from(
    [[None], [1], [-300], [1.0], [0.1], [1e300], [2**63], [True], ["é"], [[1]], [], [1, 2]]
)
USUAL = {"FP32": [0.1], "FP64": [None], "INT8": [3], "BOOL": [True], "BYTES": ["a"], "FP16": [1], "BF16": [1]}


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(list(USUAL)), min_size=3, max_size=3), st.sampled_from("cccad"), VALUES)
def test_one_row_is_read_as_the_general_way_reads_it(datatypes, last_name, value):
    signature = Signature(tuple(Column(name).tensor for name in "abc"), ())
    inputs = [
        {"name": name, "datatype": datatype, "shape": [1], "data": USUAL[datatype]}
        for name, datatype in zip(["a", "b", last_name], datatypes, strict=True)
    ]
    inputs[1]["data"] = value
    quick = decoded(json.dumps({"inputs": inputs}).encode(), signature)
    inputs[0]["parameters"] = {"ignored": True}  # which rules the quick way out
    assert quick == decoded(json.dumps({"inputs": inputs}).encode(), signature)


def test_the_client_sends_missing_values_as_the_server_takes_them():
    columns = {"age": "FP64", "city": "BYTES", "zip": "BYTES", "country": "BYTES"}
    metadata = {
        "inputs": [{"name": n, "datatype": d, "shape": [-1], "nullable": True} for n, d in columns.items()]
    }
    metadata["inputs"][2]["takes_numbers"] = True
    given = {
        "age": [None, 3],
        "city": pd.Series(["None", pd.NA], dtype="string"),
        "zip": [7, 8],
        "country": None,
    }
    tensors = tensors_of(given, metadata)
    np.testing.assert_array_equal(tensors.pop("age"), [np.nan, 3])
    assert {name: array.tolist() for name, array in tensors.items()} == {
        "city": [b"None", b""],
        "zip": [b"7", b"8"],
        "country": [b""],
    }
    with pytest.raises(InvalidError, match="'age': expected FP64, but got 'three'"):
        tensors_of({"age": ["three"]}, metadata)


@pytest.mark.parametrize(
    ("estimator", "batching", "rows"),
    [
        (LogisticRegression(), {}, None),
        (xgboost.XGBClassifier(n_estimators=3), {}, None),
        (LogisticRegression(), {"maxBatchSize": 32}, 32),
        (LogisticRegression(), {"maxQueueDelay": "5ms"}, 32),
        (make_pipeline(KNNImputer(), LogisticRegression()), {}, 32),
        (SVC(), {}, 32),
        (GaussianProcessClassifier(optimizer=None), {}, 32),
    ],
)
async def test_a_pass_takes_many_rows_where_they_are_cheap(tmp_path, estimator, batching, rows):
    runner = await load(dumped(estimator.fit(NUMBERS, IS_HIGH), tmp_path), batching=batching)
    assert runner.max_rows == (rows or runner.measured.rows)
    assert (runner.measured is None) == bool(rows)
