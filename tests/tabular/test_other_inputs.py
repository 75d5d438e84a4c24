"""Pipelines that take dates, texts to clean or dicts, called with what the Python client makes of them."""

import datetime

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import DBSCAN
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from ensemble_runtime.client.values import tensors_of
from ensemble_runtime.errors import LoadError
from ensemble_runtime.protocol.messages import Request
from tests.tabular.tables import AMOUNT, LEVEL, LEVEL_NAME, NUMBERS, TABLE, assert_answers, dumped, served

DATES = pd.DataFrame({"joined": pd.to_datetime([f"2024-0{level + 1}-15 08:30" for level in LEVEL])})
TEXTS = pd.Series([f"A {level} amount" for level in LEVEL_NAME])


def pickled(model, folder):
    (folder / "model.pkl").write_bytes(cloudpickle.dumps(model))
    return folder / "model.pkl"


async def predicted(endpoint, table):
    return (await endpoint.infer(Request(tensors_of(table, None), {}))).outputs["prediction"]


def test_the_client_writes_dates_as_iso_8601():
    given = {
        "plain": pd.Series(["2024-02-29 13:45", None], dtype="datetime64[s]"),
        "zoned": pd.Series(["2024-02-29 13:45", None], dtype="datetime64[s, UTC]"),
        "day": [datetime.date(2024, 2, 29), None],
    }
    inputs = [{"name": name, "datatype": "BYTES", "shape": [-1], "nullable": True} for name in given]
    assert {name: array.tolist() for name, array in tensors_of(given, {"inputs": inputs}).items()} == {
        "plain": [b"2024-02-29T13:45:00", b""],
        "zoned": [b"2024-02-29T13:45:00+00:00", b""],
        "day": [b"2024-02-29", b""],
    }


@pytest.mark.parametrize("unit", ["us", "ns"])
async def test_an_encoder_shows_its_dates(tmp_path, unit):
    table = DATES.astype(f"datetime64[{unit}]")
    model = make_pipeline(OneHotEncoder(), Ridge()).fit(table, AMOUNT)
    np.testing.assert_allclose(
        await predicted(await served(dumped(model, tmp_path)), table), model.predict(table)
    )


async def test_the_manifest_names_the_dates_that_a_users_code_reads(tmp_path):
    month = FunctionTransformer(lambda table: table.assign(joined=table["joined"].dt.month))
    model = make_pipeline(month, Ridge()).fit(DATES, AMOUNT)
    file = pickled(model, tmp_path)
    with pytest.raises(LoadError, match=r"options: \{dates:"):
        await served(file)
    with pytest.raises(LoadError, match="`dates` names 'left', but the columns are 'joined'"):
        await served(file, options={"dates": ["left"]})
    promise = [{"name": "joined", "shape": ["batch"]}]
    for inputs in [], promise:
        endpoint = await served(file, options={"dates": ["joined"]}, inputs=inputs)
        assert endpoint.signature.batched == bool(inputs)
        np.testing.assert_allclose(await predicted(endpoint, DATES), model.predict(DATES))


@pytest.mark.parametrize(
    "first",
    [
        "passthrough",
        FunctionTransformer(lambda texts: [text.replace("low", "high") for text in texts]),
        FunctionTransformer(lambda texts: texts.str.replace("low", "high")),
    ],
)
async def test_texts_may_be_cleaned_before_a_vectorizer(tmp_path, first):
    model = make_pipeline(first, TfidfVectorizer(), Ridge()).fit(TEXTS, AMOUNT)
    endpoint = await served(pickled(model, tmp_path))
    await assert_answers(endpoint, TEXTS.to_frame("text"), prediction=model.predict(TEXTS))


async def test_code_that_picks_a_column_for_a_vectorizer_gets_a_table(tmp_path):
    table = TEXTS.to_frame("note")
    model = make_pipeline(FunctionTransformer(lambda table: table["note"]), TfidfVectorizer(), Ridge())
    file = pickled(model.fit(table, AMOUNT), tmp_path)
    endpoint = await served(file, inputs=[{"name": "note", "datatype": "BYTES"}])
    await assert_answers(endpoint, table, prediction=model.predict(table))


async def test_a_dict_vectorizer_takes_an_input_for_each_key(tmp_path):
    table = TABLE[["größe", "member"]].assign(level=LEVEL_NAME)
    records = table.to_dict("records")
    model = make_pipeline(DictVectorizer(), Ridge()).fit(records, AMOUNT)
    endpoint = await served(dumped(model, tmp_path))
    assert endpoint.signature.batched
    await assert_answers(endpoint, table, prediction=model.predict(records))


async def test_a_clusterer_that_cannot_label_new_rows_is_called_that(tmp_path):
    with pytest.raises(LoadError, match="DBSCAN labels only the rows that it was fitted on"):
        await served(dumped(DBSCAN().fit(NUMBERS), tmp_path))
