"""scikit-learn's estimators, saved as people save them, against their own answers."""

import asyncio
import pickle
import subprocess
import sys

import catboost
import cloudpickle
import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import sklearn
import skops.io
import xgboost
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor, make_column_selector, make_column_transformer
from sklearn.decomposition import NMF
from sklearn.ensemble import (
    BaggingClassifier,
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import ClassifierChain
from sklearn.naive_bayes import CategoricalNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.svm import LinearSVC

from ensemble_runtime.errors import InvalidError, LoadError
from tests.models.loading import described
from tests.tabular.tables import (
    AMOUNT,
    IS_HIGH,
    LEVEL,
    LEVEL_NAME,
    NUMBERS,
    TABLE,
    ask,
    assert_answers,
    dumped,
    labels,
    served,
)

STRINGS = TABLE.astype({"city": object, "zip": int})
FILLED = STRINGS.fillna({"city": "unknown"})
WITH_TEXT = STRINGS.assign(note=[f"a {level} amount" for level in LEVEL_NAME])
TWO_TARGETS = np.column_stack([IS_HIGH, TABLE["member"]]).astype(int)


def encoded(*last, **keywords):
    """The usual pipeline."""
    categories = make_pipeline(
        SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")
    )
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = (numbers, ["age (years)", "größe"]), (categories, ["city", "zip"])
    first = make_column_transformer(*columns, **{"remainder": "passthrough"} | keywords)
    return make_pipeline(first, *last or [LogisticRegression()])


def by_type():
    return make_column_transformer(
        (OrdinalEncoder(encoded_missing_value=-1), make_column_selector(dtype_include=object)),
        (SimpleImputer(), make_column_selector(dtype_exclude=object)),
        (OneHotEncoder(), make_column_selector("matches nothing")),
    )


def forest():
    return RandomForestClassifier(3, n_jobs=-1)


CLASSIFIERS = {
    "pipeline": (encoded(), STRINGS),
    "pandas categories": (encoded(), TABLE),
    "selectors": (make_pipeline(by_type(), forest()).set_output(transform="pandas"), STRINGS),
    "slices": (make_pipeline(make_column_transformer((OneHotEncoder(), slice(1, 3))), forest()), STRINGS),
    "dropped columns": (encoded(remainder="drop"), WITH_TEXT),
    "text column": (make_pipeline(make_column_transformer((TfidfVectorizer(), "note")), forest()), WITH_TEXT),
    "search": (GridSearchCV(encoded(), {"logisticregression__C": [1]}, cv=2, scoring="accuracy"), STRINGS),
    "voting": (
        VotingClassifier([("a", encoded(remainder="drop")), ("b", encoded())], voting="soft"),
        STRINGS,
    ),
    "stacking": (StackingClassifier([("a", encoded())], cv=2), STRINGS),
    "calibrated": (CalibratedClassifierCV(encoded(LinearSVC()), cv=2), STRINGS),
    "histograms": (HistGradientBoostingClassifier(max_iter=3), TABLE),
    "neighbours": (KNeighborsClassifier(), NUMBERS),
    "bagging": (BaggingClassifier(n_estimators=2, max_features=2), NUMBERS),
    "ufunc": (make_pipeline(FunctionTransformer(np.tanh), forest()), NUMBERS.to_numpy(float)),
    "xgboost last": (encoded(xgboost.XGBClassifier(n_estimators=3)), STRINGS),
    "lightgbm's categories": (
        make_pipeline(
            make_column_transformer((StandardScaler(), ["größe"]), ("passthrough", ["zip", "city"])),
            lightgbm.LGBMClassifier(n_estimators=3, min_data_per_group=5, verbose=-1),
        ).set_output(transform="pandas"),
        TABLE,
    ),
    "a vote of boosters, of which one respells names and two need pandas' categories": (
        VotingClassifier(
            [
                (
                    "cat",
                    catboost.CatBoostClassifier(3, cat_features=(1, 5), verbose=0, allow_writing_files=False),
                ),
                ("xgb", xgboost.XGBClassifier(n_estimators=3, enable_categorical=True)),
                ("lgb", lightgbm.LGBMClassifier(n_estimators=3, verbose=-1)),
            ],
            voting="soft",
        ),
        FILLED.astype({"city": "category", "zip": "category"}),
    ),
    "calibrated catboost": (
        CalibratedClassifierCV(
            catboost.CatBoostClassifier(3, cat_features=(1, 5), verbose=0, allow_writing_files=False), cv=2
        ),
        FILLED,
    ),
    "an inner pipeline": (
        make_pipeline(
            make_pipeline(make_column_transformer(("passthrough", ["city"]))), OneHotEncoder(), forest()
        ),
        FILLED,
    ),
    "codes of categories": (CategoricalNB(), TWO_TARGETS),
    "xgboost's categories": (
        make_pipeline(xgboost.XGBClassifier(n_estimators=3, enable_categorical=True)),
        TABLE,
    ),
    "catboost's categories": (
        make_pipeline(
            catboost.CatBoostClassifier(3, cat_features=[1, 5], verbose=0, allow_writing_files=False)
        ),
        FILLED,
    ),
}


@pytest.mark.parametrize("kind", CLASSIFIERS)
async def test_a_classifier_gives_its_own_probabilities_and_is_batched(tmp_path, kind):
    model, table = CLASSIFIERS[kind]
    endpoint = await served(dumped(model.fit(table, LEVEL), tmp_path))
    assert endpoint.signature.batched and labels(endpoint) == ("0", "1", "2")
    await assert_answers(endpoint, table, probs=model.predict_proba(table))


@pytest.mark.parametrize(
    ("model", "table", "target"),
    [
        (encoded(Ridge()), STRINGS, AMOUNT),
        (Ridge(), NUMBERS, TWO_TARGETS),
        (GradientBoostingRegressor(n_estimators=3), NUMBERS.to_numpy(float), AMOUNT),
        (TransformedTargetRegressor(encoded(Ridge()), func=np.log1p, inverse_func=np.expm1), STRINGS, LEVEL),
        (KMeans(3, n_init=1), NUMBERS, None),
        (KMeans(3, n_init=1), NUMBERS.to_numpy(np.float32), None),
        (make_pipeline(StandardScaler(), KMeans(3, n_init=1)), NUMBERS.astype(np.float32), None),
        (LinearSVC(), NUMBERS, IS_HIGH),
    ],
)
async def test_other_estimators_give_their_prediction(tmp_path, model, table, target):
    endpoint = await served(dumped(model.fit(table, target), tmp_path))
    assert endpoint.signature.batched
    await assert_answers(endpoint, table, prediction=model.predict(table))


@pytest.mark.parametrize(
    ("target", "classes"),
    [
        (LEVEL_NAME, ("high", "low", "middle")),
        (IS_HIGH, ("False", "True")),
        (IS_HIGH * 2.0 - 1, ("-1", "1")),
    ],
)
async def test_the_classes_are_the_labels(tmp_path, target, classes):
    assert labels(await served(dumped(forest().fit(NUMBERS, target), tmp_path))) == classes


async def test_a_classifier_without_probabilities_names_the_class(tmp_path):
    model = LinearSVC().fit(NUMBERS, LEVEL_NAME)
    answer = await ask(await served(dumped(model, tmp_path)), NUMBERS)
    assert answer["prediction"].tolist() == [name.encode() for name in model.predict(NUMBERS)]


async def test_several_targets(tmp_path):
    model = forest().fit(NUMBERS, np.column_stack([LEVEL, IS_HIGH]))
    first, second = model.predict_proba(NUMBERS)
    await assert_answers(await served(dumped(model, tmp_path)), NUMBERS, probs_0=first, probs_1=second)
    chain = ClassifierChain(LogisticRegression()).fit(NUMBERS, TWO_TARGETS)
    await assert_answers(await served(dumped(chain, tmp_path)), NUMBERS, probs=chain.predict_proba(NUMBERS))


async def test_a_transformer_gives_features(tmp_path):
    model = make_column_transformer((OneHotEncoder(), ["city", "visits.total"])).fit(STRINGS)
    endpoint = await served(dumped(model, tmp_path))
    await assert_answers(
        endpoint, STRINGS[["city", "visits.total"]], features=model.transform(STRINGS).toarray()
    )


async def test_a_text_classifier_takes_text(tmp_path):
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(WITH_TEXT["note"], LEVEL_NAME)
    texts = pd.DataFrame({"text": ["low", "", "so high", "a middle amount"]})
    await assert_answers(
        await served(dumped(model, tmp_path)), texts, probs=model.predict_proba(texts["text"])
    )


async def test_unnamed_columns_of_strings_are_numbered(tmp_path):
    rows = FILLED[["city", "zip"]].to_numpy()
    model = make_pipeline(OneHotEncoder(), forest()).fit(rows, LEVEL)
    table = FILLED[["city", "zip"]].set_axis(["0", "1"], axis=1)
    await assert_answers(await served(dumped(model, tmp_path)), table, probs=model.predict_proba(rows))


async def test_none_stays_the_category_that_it_was_in_training(tmp_path):
    table = pd.DataFrame({"city": pd.Series(["Oslo", "Lima", "Oslo", None] * 5, dtype=object)})
    model = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(table, [0, 0, 0, 1] * 5)
    await assert_answers(await served(dumped(model, tmp_path)), table, probs=model.predict_proba(table))


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("model.sav", lambda model, file: file.write_bytes(pickle.dumps(model))),
        ("model.pkl", lambda model, file: file.write_bytes(pickle.dumps(model, 0))),
        ("download", lambda model, file: joblib.dump(model, file, compress=3)),
        ("model.joblib.gz", joblib.dump),
        ("model.xz", joblib.dump),
        ("model.skops", skops.io.dump),
    ],
)
async def test_each_way_of_saving_loads_and_shows_another_version(tmp_path, monkeypatch, caplog, name, save):
    model, file = encoded().fit(STRINGS, LEVEL), tmp_path / name
    save(model, file)
    await assert_answers(await served(file), STRINGS, probs=model.predict_proba(STRINGS))

    with monkeypatch.context() as patch:
        patch.setattr(sklearn.base, "__version__", "1.2.2")
        save(model, file)
    both = f"scikit-learn 1.2.2, but {sklearn.__version__} is installed"
    with pytest.raises(LoadError, match=both):
        await served(file)
    await served(file, options={"allowOtherVersion": True})
    assert both in caplog.text


async def test_a_value_that_the_estimator_refuses_fails_only_its_own_request(tmp_path):
    model = make_pipeline(
        make_column_transformer((OneHotEncoder(), ["city"]), ("passthrough", ["größe"])), Ridge()
    )
    table = FILLED[["city", "größe"]]
    endpoint = await served(dumped(model.fit(table, AMOUNT), tmp_path))
    rows = [table[:1], table[:1].assign(city="Rome"), table[:1].assign(größe=np.float32("nan"))]
    good, unseen, missing = await asyncio.gather(
        *(ask(endpoint, row) for row in rows), return_exceptions=True
    )
    np.testing.assert_allclose(good["prediction"], model.predict(table[:1]))
    assert isinstance(unseen, InvalidError) and "unknown categories ['Rome']" in str(unseen)
    assert isinstance(missing, InvalidError) and "contains NaN" in str(missing)


def dumped_with_its_code(model, folder):
    (folder / "model.pkl").write_bytes(cloudpickle.dumps(model))
    return folder / "model.pkl"


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (FunctionTransformer(lambda table: table - table.mean()), "<lambda>"),
        (FunctionTransformer(scipy.stats.rankdata, kw_args={"axis": 0}), "rankdata"),
        (NMF(2, max_iter=1000), "NMF"),
    ],
)
async def test_a_step_that_may_mix_rows_gets_each_request_whole_and_alone(tmp_path, caplog, step, cause):
    table = NUMBERS.astype(float).abs()
    model = make_pipeline(step, Ridge()).fit(table, AMOUNT)
    endpoint = await served(dumped_with_its_code(model, tmp_path))
    assert "served unbatched" in caplog.text and cause in caplog.text
    parts = [table[:2], table[2:4], table]
    for part, answer in zip(parts, await asyncio.gather(*(ask(endpoint, p) for p in parts)), strict=True):
        np.testing.assert_allclose(answer["prediction"], model.predict(part))


@pytest.mark.parametrize(
    ("function", "is_batched"), [(lambda table: table**2, True), (lambda table: table - table.mean(), False)]
)
async def test_a_promise_about_a_transformer_is_tested(tmp_path, function, is_batched):
    model = make_pipeline(FunctionTransformer(function), Ridge()).fit(NUMBERS.astype(float), AMOUNT)
    promise = [{"name": "visits.total", "shape": ["batch"]}]
    endpoint = await served(dumped_with_its_code(model, tmp_path), inputs=promise)
    assert endpoint.signature.batched == is_batched


async def test_the_manifest_types_a_column_that_only_a_users_code_reads(tmp_path):
    table = pd.DataFrame(
        {"day": pd.date_range("2020-01-01", periods=200).astype(str), "city": FILLED["city"]}
    )
    step = FunctionTransformer(lambda rows: rows.assign(day=rows["day"].str[5:7].astype(int)))
    encoder = make_column_transformer((OneHotEncoder(), ["city"]), remainder="passthrough")
    model = make_pipeline(step, encoder, Ridge()).fit(table, AMOUNT)
    file = dumped_with_its_code(model, tmp_path)
    with pytest.raises(LoadError, match="does not show the types of 'day';"):
        await served(file)
    endpoint = await served(file, inputs=[{"name": "day", "datatype": "BYTES"}])
    assert described(endpoint.signature.inputs) == {"day": "BYTES [rows]", "city": "BYTES [rows]"}
    await assert_answers(endpoint, table, prediction=model.predict(table))


async def test_a_column_that_a_users_code_reads_before_it_is_dropped_is_still_needed(tmp_path):
    step = FunctionTransformer(lambda rows: rows.assign(product=rows["größe"] * rows["visits.total"]))
    model = make_pipeline(step, make_column_transformer(("passthrough", ["product"])), Ridge())
    endpoint = await served(dumped_with_its_code(model.fit(NUMBERS, AMOUNT), tmp_path))
    await assert_answers(endpoint, NUMBERS, prediction=model.predict(NUMBERS))
    with pytest.raises(InvalidError, match="missing input 'größe'"):
        await ask(endpoint, NUMBERS.drop(columns="größe"))


async def test_a_users_code_gets_integers_as_integers(tmp_path):
    step = FunctionTransformer(lambda rows: ("kind " + rows["visits.total"].astype(str)).to_frame("kind"))
    model = make_pipeline(step, OneHotEncoder(handle_unknown="ignore"), Ridge()).fit(NUMBERS, AMOUNT)
    file = dumped_with_its_code(model, tmp_path)
    promise = [{"name": "visits.total", "datatype": "INT64", "shape": ["batch"]}]
    for endpoint in await served(file), await served(file, inputs=promise):
        await assert_answers(endpoint, NUMBERS, prediction=model.predict(NUMBERS))


async def test_the_manifest_names_the_columns_that_a_users_class_does_not_record(tmp_path):
    class Product(sklearn.base.TransformerMixin, sklearn.base.BaseEstimator):
        def fit(self, rows, target):
            return self

        def transform(self, rows):
            return pd.DataFrame({"product": rows["größe"] * rows["member"]})

    model = make_pipeline(Product(), Ridge()).fit(NUMBERS, AMOUNT)
    file = dumped_with_its_code(model, tmp_path)
    with pytest.raises(LoadError, match=r"KeyError: 'größe'.*options: .columns"):
        await served(file)
    endpoint = await served(file, options={"columns": list(NUMBERS)})
    await assert_answers(endpoint, NUMBERS, prediction=model.predict(NUMBERS))


DOUBLER = """
from sklearn.base import BaseEstimator, TransformerMixin

class Doubler(TransformerMixin, BaseEstimator):
    def fit(self, rows, target):
        return self

    def transform(self, rows):
        return 2 * rows
"""
TRAINING = """
import joblib, numpy, steps
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

for file, step in ("script.pkl", Doubler()), ("module/model.pkl", steps.Doubler()):
    joblib.dump(make_pipeline(step, LinearRegression()).fit(numpy.eye(2), [1, 3]), file)
"""


async def test_a_users_class_comes_from_beside_the_file_or_from_code(tmp_path):
    (tmp_path / "module").mkdir()
    (tmp_path / "steps.py").write_text(DOUBLER)
    subprocess.run([sys.executable, "-c", DOUBLER + TRAINING], cwd=tmp_path, check=True)
    source = (tmp_path / "steps.py").rename(tmp_path / "hidden")
    with pytest.raises(LoadError, match="refers to 'Doubler', which its training script defined"):
        await served(tmp_path / "script.pkl")
    with pytest.raises(LoadError, match="refers to the module 'steps'"):
        await served(tmp_path / "module")
    source.rename(tmp_path / "module/steps.py")
    for endpoint in (
        await served(tmp_path / "module"),
        await served(tmp_path / "script.pkl", format="sklearn", code=DOUBLER),
    ):
        np.testing.assert_allclose((await ask(endpoint, np.eye(2)))["prediction"], [1, 3])


@pytest.mark.parametrize(
    ("content", "message"),
    [({"model": Ridge()}, "holds a dict, which has no `predict`"), (Ridge(), "Ridge is not fitted")],
)
async def test_a_pickle_of_something_else_says_so(tmp_path, content, message):
    with pytest.raises(LoadError, match=message):
        await served(dumped(content, tmp_path))
