"""CatBoost's own files, `.cbm` or JSON. It also reads a pickled CatBoostClassifier, for `sklearn`."""

import json
import tempfile
from collections.abc import Sequence
from typing import Any

import catboost
import numpy as np

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.formats.tabular.columns import Column, Table, have_names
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
    try:
        model = _opened(artifact(setup, "catboost").read_bytes())
    except (ValueError, catboost.CatBoostError) as error:
        raise LoadError(f"CatBoost cannot read it ({error}); it may be corrupt or cut short") from error
    return serve(setup, read(model, setup.threads))


def _opened(data: bytes) -> Any:
    is_binary = data.startswith(b"CBM1")
    with tempfile.NamedTemporaryFile() as file:
        # CatBoost would take JSON that is cut short for a model without trees.
        file.write(data if is_binary else json.dumps(json.loads(data), ensure_ascii=False).encode())
        file.flush()
        return catboost.CatBoost().load_model(file.name, "cbm" if is_binary else "json")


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
        have_names(columns),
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
