"""CatBoost's own files, `.cbm` or JSON. It also reads a pickled CatBoostClassifier, for `sklearn`."""

from collections.abc import Sequence
from typing import Any

import catboost
import numpy as np

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.formats.tabular.columns import Column, Table, numbered
from ensemble_runtime.models.formats.tabular.files import artifact
from ensemble_runtime.models.formats.tabular.serving import Tabular, serve
from ensemble_runtime.models.interface import Loaded, Setup
from ensemble_runtime.tensors import Array

_CLASSIFIERS = (
    "Logloss",
    "CrossEntropy",
    "MultiClass",
    "MultiClassOneVsAll",
    "MultiLogloss",
    "MultiCrossEntropy",
)


def load(setup: Setup) -> Loaded:
    setup.options()
    file = artifact(setup, "catboost")
    with file.open("rb") as stream:
        form = "cbm" if stream.read(4) == b"CBM1" else "json"
    return serve(setup, read(catboost.CatBoost().load_model(str(file), form), setup.threads))


def read(model: Any, threads: int) -> Tabular:
    """With early stopping, CatBoost keeps only the trees up to the best iteration."""
    loss = model.get_all_params().get("loss_function", "").partition(":")[0]
    classes = list(model.classes_ if model.classes_ is not None else ())
    is_classifier = loss in _CLASSIFIERS or bool(classes)
    # The second and third are what CatBoostRegressor chooses for these losses.
    kinds = {"Poisson": "Exponent", "Tweedie": "Exponent", "RMSEWithUncertainty": "RMSEWithUncertainty"}
    kind = "Probability" if is_classifier else kinds.get(loss, "RawFormulaVal")

    def predict(columns: Sequence[Column], table: Table) -> list[Array]:
        if isinstance(table, list):
            table = np.column_stack([c.values(array) for c, array in zip(columns, table, strict=True)])
        return [catboost.CatBoost.predict(model, table, kind, thread_count=threads)]

    columns = columns_of(model)
    return Tabular(
        columns,
        [column.name for column in columns] != numbered(len(columns)),
        predict,
        {"probs": classes or range(2)} if is_classifier else {"prediction": None},
        is_trees=not model.get_text_feature_indices(),
    )


def columns_of(model: Any) -> list[Column]:
    """CatBoost hashes a category's text, so the file has no categories, and 3 is the same as "3"."""
    if model.get_embedding_feature_indices():
        raise LoadError("its embedding features cannot be columns; load it in a Python model")
    texts = {*model.get_cat_feature_indices(), *model.get_text_feature_indices()}
    return [
        Column(name or str(place), "BYTES", missing="", takes_digits=True)
        if place in texts
        else Column(name or str(place))
        for place, name in enumerate(model.feature_names_)
    ]
