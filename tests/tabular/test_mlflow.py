"""MLflow's folders, against the model that was saved in each."""

import catboost
import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pytest
import xgboost
from mlflow.models import infer_signature
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from ensemble_runtime.errors import InvalidError, LoadError
from tests.models.loading import described
from tests.tabular.tables import (
    AMOUNT,
    LEVEL,
    LEVEL_NAME,
    NUMBERS,
    TABLE,
    ask,
    assert_answers,
    labels,
    served,
)

pytestmark = pytest.mark.filterwarnings("ignore:Hint")
FILLED = TABLE.astype({"city": object, "zip": int}).fillna({"city": "unknown"})
CATEGORIES = FILLED.astype({"city": "category"})


def save(flavour, model, folder, example=None, answer=None, **keywords):
    signature = example is not None and infer_signature(example, answer)
    # Left to find the requirements, MLflow would start a process that takes seconds.
    getattr(mlflow, flavour).save_model(model, folder, signature=signature, pip_requirements=[], **keywords)


@pytest.mark.parametrize(
    ("flavour", "model", "table"),
    [
        ("sklearn", LogisticRegression(), NUMBERS),
        ("xgboost", xgboost.XGBClassifier(n_estimators=3, enable_categorical=True), CATEGORIES),
        ("lightgbm", lightgbm.LGBMClassifier(n_estimators=3, verbose=-1), CATEGORIES),
        (
            "catboost",
            catboost.CatBoostClassifier(3, cat_features=[1], verbose=0, allow_writing_files=False),
            FILLED,
        ),
    ],
)
async def test_a_tabular_flavour_gives_probabilities_under_the_signatures_names(
    tmp_path, flavour, model, table
):
    save(flavour, model.fit(table, LEVEL), tmp_path / "run/model", FILLED[list(table)])
    endpoint = await served(tmp_path)
    assert endpoint.signature.batched and labels(endpoint) == ("0", "1", "2")
    assert described(endpoint.signature.inputs)["visits.total"] == "INT64 [batch]"
    await assert_answers(endpoint, table, probs=model.predict_proba(table))
    with pytest.raises(InvalidError, match=r"expected INT64, which cannot hold 1.5"):
        await ask(endpoint, table.assign(**{"visits.total": 1.5}))


async def test_the_signature_names_the_columns_of_a_model_that_has_none(tmp_path):
    features = NUMBERS.to_numpy(float)
    model = LogisticRegression().fit(features, LEVEL_NAME)
    booster = xgboost.train({}, xgboost.DMatrix(features, AMOUNT), 3)
    save("sklearn", model, tmp_path / "named", NUMBERS)
    save("xgboost", booster, tmp_path / "booster", NUMBERS)
    save("sklearn", model, tmp_path / "unsigned")
    await assert_answers(await served(tmp_path / "named"), NUMBERS, probs=model.predict_proba(features))
    await assert_answers(
        await served(tmp_path / "booster"), NUMBERS, prediction=booster.inplace_predict(features)
    )
    await assert_answers(await served(tmp_path / "unsigned"), features, probs=model.predict_proba(features))
    with pytest.raises(LoadError, match="expected one mlflow model"):
        await served(tmp_path)


async def test_a_date_comes_as_a_string(tmp_path):
    table = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=200)})
    step = FunctionTransformer(lambda rows: rows["day"].dt.month.to_frame())
    model = make_pipeline(step, Ridge()).fit(table, AMOUNT)
    save("sklearn", model, tmp_path / "model", table, serialization_format="cloudpickle")
    await assert_answers(await served(tmp_path / "model"), table.astype(str), prediction=model.predict(table))


def pyfunc(function, folder, example):
    class Model(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return function(model_input)

    signature = example is not None and infer_signature(example, function(example))
    mlflow.pyfunc.save_model(folder, python_model=Model(), signature=signature, pip_requirements=[])
    return folder


@pytest.mark.filterwarnings("ignore:.*type hints")
async def test_any_other_model_is_called_by_its_signature_and_batched_only_if_promised(tmp_path):
    def scored(rows):
        return pd.DataFrame({"letters": rows["city"].str.len(), "half": rows["age (years)"] / 2})

    folder = pyfunc(scored, tmp_path / "table", FILLED)
    endpoint = await served(folder)
    assert not endpoint.signature.batched
    await assert_answers(endpoint, FILLED, **{name: each.to_numpy() for name, each in scored(FILLED).items()})
    assert (await served(folder, inputs=[{"name": "city", "shape": ["batch"]}])).signature.batched

    images = np.random.default_rng(0).random((5, 2, 3), np.float32)
    endpoint = await served(pyfunc(lambda x: x.sum(1), tmp_path / "tensor", images))
    await assert_answers(endpoint, images, prediction=images.sum(1))
    with pytest.raises(LoadError, match="no signature"):
        await served(pyfunc(lambda x: x, tmp_path / "unsigned", None))
