"""XGBoost, LightGBM and CatBoost, from their own files and pickled, against their own answers."""

import json

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost

from ensemble_runtime.errors import InvalidError, LoadError
from tests.models.loading import described
from tests.tabular.tables import (
    AMOUNT,
    IS_HIGH,
    LEVEL,
    LEVEL_NAME,
    NUMBERS,
    TABLE,
    as_lightgbm_names,
    ask,
    assert_answers,
    dumped,
    labels,
    served,
)

XGBOOST = {"n_estimators": 8, "enable_categorical": True, "n_jobs": 1}
LIGHTGBM = {"n_estimators": 8, "min_child_samples": 5, "min_data_per_group": 5, "verbose": -1, "n_jobs": 1}
CATBOOST = {"iterations": 8, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
# CatBoost refuses a missing category.
FILLED = TABLE.assign(city=TABLE["city"].astype(object).fillna("unknown"))
TWO_TARGETS = np.column_stack([IS_HIGH, TABLE["member"]]).astype(int)


def saved(model, folder, name="model"):
    """With no suffix, unless one is given, so that only the content tells the format."""
    getattr(model, "booster_", model).save_model(str(folder / name))
    return folder / name


def own_answer(model, table):
    if hasattr(model, "predict_proba"):
        return {"probs": model.predict_proba(table)}
    return {"prediction": model.predict(table)}


@pytest.mark.parametrize("name", ["model.json", "model.ubj", None])
@pytest.mark.parametrize(
    ("model", "target"),
    [
        (xgboost.XGBClassifier(**XGBOOST), IS_HIGH),
        (xgboost.XGBClassifier(**XGBOOST), LEVEL),
        (xgboost.XGBClassifier(**XGBOOST, objective="multi:softmax"), LEVEL),
        (xgboost.XGBClassifier(**XGBOOST, booster="dart", rate_drop=0.3), TWO_TARGETS),
        (xgboost.XGBRegressor(**XGBOOST, objective="count:poisson"), LEVEL),
        (xgboost.XGBRegressor(**XGBOOST), TWO_TARGETS),
    ],
)
async def test_xgboost(tmp_path, model, target, name):
    model.fit(TABLE, target)
    endpoint = await served(saved(model, tmp_path, name) if name else dumped(model, tmp_path))
    assert endpoint.signature.batched
    await assert_answers(endpoint, TABLE, **own_answer(model, TABLE))


@pytest.mark.parametrize("save", [saved, dumped])
@pytest.mark.parametrize(
    ("model", "target"),
    [
        (lightgbm.LGBMClassifier(**LIGHTGBM), IS_HIGH),
        (lightgbm.LGBMClassifier(**LIGHTGBM), LEVEL_NAME),
        (lightgbm.LGBMClassifier(**LIGHTGBM, objective="multiclassova"), LEVEL),
        (lightgbm.LGBMRegressor(**LIGHTGBM, objective="tweedie"), LEVEL),
    ],
)
async def test_lightgbm(tmp_path, model, target, save):
    endpoint = await served(save(model.fit(TABLE, target), tmp_path))
    assert endpoint.signature.batched
    unseen = TABLE.assign(city=TABLE["city"].cat.rename_categories({"Oslo": "Rome"}))
    await assert_answers(endpoint, as_lightgbm_names(unseen), **own_answer(model, unseen))


@pytest.mark.parametrize("save", [saved, dumped])
@pytest.mark.parametrize(
    ("kind", "loss", "target", "classes"),
    [
        (catboost.CatBoostClassifier, None, IS_HIGH, ("False", "True")),
        (catboost.CatBoostClassifier, None, LEVEL_NAME, ("high", "low", "middle")),
        (catboost.CatBoostClassifier, "CrossEntropy", LEVEL / 2, ("0", "1")),
        (catboost.CatBoostClassifier, "MultiLogloss", TWO_TARGETS, ("0", "1")),
        (catboost.CatBoostRegressor, "RMSE", AMOUNT, None),
        (catboost.CatBoostRegressor, "Tweedie:variance_power=1.5", LEVEL, None),
        (catboost.CatBoostRegressor, "RMSEWithUncertainty", AMOUNT, None),
    ],
)
async def test_catboost(tmp_path, kind, loss, target, classes, save):
    model = kind(**CATBOOST, loss_function=loss, cat_features=["city", "member", "zip"]).fit(FILLED, target)
    endpoint = await served(save(model, tmp_path))
    assert endpoint.signature.batched and labels(endpoint) == classes
    unseen = FILLED.replace({"city": {"Oslo": "Rome"}})
    await assert_answers(endpoint, unseen, **own_answer(model, unseen))


@pytest.mark.parametrize(
    ("model", "arguments"),
    [(catboost.CatBoostClassifier(**CATBOOST), ["json"]), (xgboost.XGBClassifier(**XGBOOST), [])],
)
async def test_json_may_come_through_windows_but_not_cut_short(tmp_path, model, arguments):
    file = tmp_path / "model.json"
    model.fit(NUMBERS, LEVEL).save_model(str(file), *arguments)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    await assert_answers(await served(tmp_path), NUMBERS, **own_answer(model, NUMBERS))
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(LoadError, match="corrupt or cut short"):
        await served(file)


@pytest.mark.filterwarnings("ignore:.*UBJSON")
@pytest.mark.parametrize(
    "model",
    [
        xgboost.XGBClassifier(**XGBOOST),
        xgboost.XGBClassifier(n_estimators=3, booster="gblinear"),
        lightgbm.LGBMClassifier(**LIGHTGBM),
        catboost.CatBoostClassifier(**CATBOOST),
    ],
)
async def test_a_model_without_names_takes_features(tmp_path, model):
    features = NUMBERS.to_numpy(np.float32)
    features[::4, 1] = np.nan
    endpoint = await served(saved(model.fit(features, IS_HIGH.astype(int)), tmp_path))
    assert described(endpoint.signature.inputs) == {"features": "FP64 [batch, 3]"}
    assert labels(endpoint) == ("0", "1")
    await assert_answers(endpoint, features, **own_answer(model, features))


async def test_named_columns_are_inputs_unless_the_manifest_asks_for_a_matrix(tmp_path):
    file = saved(xgboost.XGBClassifier(**XGBOOST).fit(TABLE, LEVEL), tmp_path, "model.json")
    assert described((await served(file)).signature.inputs) == {
        name: "BYTES [batch]" if name == "city" else "FP64 [batch]" for name in TABLE
    }
    model = xgboost.XGBClassifier(**XGBOOST).fit(NUMBERS, LEVEL)
    file = saved(model, tmp_path, "model.json")
    endpoint = await served(file, inputs=[{"name": "features", "shape": ["batch", 3]}])
    await assert_answers(endpoint, NUMBERS.to_numpy(float), **own_answer(model, NUMBERS))


async def test_early_stopping_serves_the_best_iteration(tmp_path):
    held_out = {"eval_set": [(TABLE[100:], LEVEL[100:])]}
    model = xgboost.XGBClassifier(**XGBOOST | {"n_estimators": 50}, early_stopping_rounds=5)
    model.fit(TABLE[:100], LEVEL[:100], **held_out, verbose=False)
    every_tree = model.get_booster().inplace_predict(TABLE)
    assert not np.allclose(every_tree, model.predict_proba(TABLE), atol=0.01)
    file = saved(model, tmp_path, "model.json")
    await assert_answers(await served(file), TABLE, probs=model.predict_proba(TABLE))
    await assert_answers(await served(file, options={"bestIteration": False}), TABLE, probs=every_tree)

    data = lightgbm.Dataset(TABLE[:100], AMOUNT[:100])
    booster = lightgbm.train(
        {"verbose": -1, "learning_rate": 0.9, "min_data": 3, "num_threads": 1},
        data,
        valid_sets=[data.create_valid(TABLE[100:], AMOUNT[100:])],
        callbacks=[lightgbm.early_stopping(5, verbose=False)],
        keep_training_booster=True,
    )
    assert booster.best_iteration < booster.current_iteration()
    for save in saved, dumped:
        endpoint = await served(save(booster, tmp_path))
        await assert_answers(endpoint, as_lightgbm_names(TABLE), prediction=booster.predict(TABLE))


async def test_xgboost_refuses_an_unseen_category(tmp_path):
    model = xgboost.XGBClassifier(**XGBOOST).fit(TABLE, IS_HIGH)
    unseen = TABLE[:1].assign(city=pd.Categorical(["Rome"]))
    with pytest.raises(ValueError, match="not in the training set"):
        model.predict_proba(unseen)
    with pytest.raises(InvalidError, match="'city': 'Rome' is not a category"):
        await ask(await served(saved(model, tmp_path, "model.json")), unseen)


async def test_categories_that_xgboost_garbled_come_from_the_manifest(tmp_path):
    table = TABLE.assign(city=TABLE["city"].cat.rename_categories({"Lima": "Łódź"}))
    model = xgboost.XGBClassifier(**XGBOOST).fit(table, LEVEL)
    file = saved(model, tmp_path, "model.json")
    with pytest.raises(LoadError, match="categories of 'city' whole"):
        await served(file)
    endpoint = await served(file, options={"categories": {"city": list(table["city"].cat.categories)}})
    await assert_answers(endpoint, table, **own_answer(model, table))


async def test_lightgbm_finds_an_ordered_category_or_asks_for_it(tmp_path):
    size = pd.Categorical.from_codes(LEVEL, ["S", "M", "L"], ordered=True)
    table = as_lightgbm_names(TABLE).assign(size=size)
    model = lightgbm.LGBMRegressor(**LIGHTGBM).fit(table, AMOUNT)
    await assert_answers(await served(saved(model, tmp_path)), table, **own_answer(model, table))

    table = pd.DataFrame({"rooms": LEVEL[::-1], "size": size})  # both look like three codes
    file = saved(model.fit(table, AMOUNT), tmp_path)
    with pytest.raises(LoadError, match="which columns have the categories 'S', 'M', 'L'"):
        await served(file)
    endpoint = await served(file, options={"categories": {"size": ["S", "M", "L"]}})
    await assert_answers(endpoint, table, **own_answer(model, table))


async def test_lightgbm_tells_a_constant_category_from_a_constant_number(tmp_path):
    table = as_lightgbm_names(TABLE).assign(zero=0, rare=pd.Categorical(["a"] * (len(TABLE) - 1) + ["b"]))
    model = lightgbm.LGBMRegressor(**LIGHTGBM).fit(table, AMOUNT)
    await assert_answers(await served(saved(model, tmp_path)), table, **own_answer(model, table))


async def test_a_dump_is_not_a_saved_model(tmp_path):
    trees = xgboost.XGBRegressor(**XGBOOST).fit(TABLE, AMOUNT).get_booster()
    trees.dump_model(tmp_path / "xgboost.txt")
    trees.dump_model(tmp_path / "xgboost.json", dump_format="json")
    dump = lightgbm.LGBMRegressor(**LIGHTGBM).fit(TABLE, AMOUNT).booster_.dump_model()
    (tmp_path / "lightgbm.json").write_text(json.dumps(dump, indent=2))
    for file in tmp_path.iterdir():
        with pytest.raises(LoadError, match=r"what `dump_model` writes.*`save_model`"):
            await served(file)


async def test_a_lightgbm_file_may_come_through_windows_but_not_cut_short(tmp_path):
    model = lightgbm.LGBMRegressor(**LIGHTGBM).fit(TABLE, AMOUNT)
    file = saved(model, tmp_path, "model.txt")
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    (tmp_path / "requirements.txt").write_text("lightgbm")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "train.py").write_text("raise SystemExit")
    await assert_answers(await served(tmp_path), as_lightgbm_names(TABLE), **own_answer(model, TABLE))
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(LoadError, match="not a whole LightGBM model"):
        await served(file)
