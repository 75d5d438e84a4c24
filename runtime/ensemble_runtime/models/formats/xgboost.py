"""XGBoost's own files, in JSON or UBJSON. A pickled XGBClassifier is the `sklearn` format."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import xgboost
from scipy.special import softmax

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.formats.tabular.columns import (
    Column,
    Table,
    categorical,
    given_categories,
    have_names,
    matrix,
    numbered,
)
from ensemble_runtime.models.formats.tabular.files import artifact
from ensemble_runtime.models.formats.tabular.serving import Tabular, both_classes, serve
from ensemble_runtime.models.interface import Loaded, Setup
from ensemble_runtime.tensors import Array


def load(setup: Setup) -> Loaded:
    options = setup.options(bestIteration=True, categories={})
    data = artifact(setup, "xgboost").read_bytes().removeprefix(b"\xef\xbb\xbf").strip()
    if not data.startswith(b"{"):
        raise LoadError(
            "it is neither JSON nor UBJSON. If it is in the binary form of XGBoost 2.0 or earlier, open it "
            'with XGBoost 3.0 and call save_model("model.ubj")'
        )
    try:
        booster = xgboost.Booster(model_file=bytearray(data))
    except ValueError as error:
        cause = str(error).partition("\n")[0]
        raise LoadError(f"XGBoost cannot read it ({cause}); it may be corrupt or cut short") from error
    return serve(setup, read(booster, setup.threads, options["categories"], options["bestIteration"]))


def read(booster: xgboost.Booster, threads: int, categories: dict[str, Any], best: bool) -> Tabular:
    booster.set_param({"nthread": threads, "device": "cpu"})
    learner = json.loads(booster.save_config())["learner"]
    objective = learner["objective"]["name"]
    sizes = learner["learner_model_param"]
    is_linear = learner["gradient_booster"]["name"] == "gblinear"
    is_softmax = objective == "multi:softmax"  # whose own answer is only the top class
    has_best = best and not is_linear and booster.attr("best_iteration") is not None
    trees = (0, booster.best_iteration + 1 if has_best else 0)

    def predict(columns: Sequence[Column], table: Table) -> list[Array]:
        rows = matrix(columns, table)
        if is_linear:  # which has no `inplace_predict`
            scores = booster.predict(xgboost.DMatrix(rows), output_margin=is_softmax, validate_features=False)
        else:
            kind = "margin" if is_softmax else "value"
            scores = booster.inplace_predict(
                rows, iteration_range=trees, predict_type=kind, validate_features=False
            )
        if is_softmax:
            return [softmax(scores, axis=1)]
        return [both_classes(scores) if objective == "binary:logistic" and np.ndim(scores) == 1 else scores]

    classes = range(max(int(sizes["num_class"]), int(sizes["num_target"]), 2))
    is_classifier = objective in ("binary:logistic", "multi:softprob", "multi:softmax")
    columns = columns_of(booster, categories)
    return Tabular(
        columns,
        have_names(columns),
        predict,
        {"probs": classes} if is_classifier else {"prediction": None},
        is_trees=True,
    )


def columns_of(booster: xgboost.Booster, option: dict[str, Any]) -> list[Column]:
    """A categorical column takes codes if the file has no categories, as before XGBoost 3.1."""
    names = list(booster.feature_names or numbered(booster.num_features()))
    categories = dict(given_categories(option, names))
    if "c" in (booster.feature_types or ()):
        # The documented JSON model, because `get_categories` needs pyarrow.
        trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
        stored = trees.get("gbtree", trees)["model"].get("cats", {}).get("enc", ())
        for name, encoded in zip(names, stored, strict=False):
            if name not in categories and encoded["values"]:
                categories[name] = _categories(name, encoded)
    # XGBoost means to refuse an unseen category, though 3.2 takes some for the next in the alphabet.
    return [
        categorical(name, categories[name], is_coded=True, refuses_unseen=True)
        if name in categories
        else Column(name)
        for name in names
    ]


def _categories(name: str, encoded: dict[str, Any]) -> list[Any]:
    if "offsets" not in encoded:
        return list(encoded["values"])
    text = bytes(value % 256 for value in encoded["values"])
    if not text.isascii():  # XGBoost counts characters where it should count bytes, and so loses the end
        raise LoadError(
            f"XGBoost did not save the categories of {name!r} whole, because some are not ASCII; give them "
            f"in the order of pandas' `cat.categories`, as in options: {{categories: {{{name}: [a, b]}}}}"
        )
    return [text[start:stop].decode() for start, stop in itertools.pairwise(encoded["offsets"])]
