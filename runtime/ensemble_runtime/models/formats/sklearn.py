"""A scikit-learn estimator or Pipeline, saved by joblib, pickle or skops. So too a pickled booster."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from ensemble_runtime.errors import LoadError, listed
from ensemble_runtime.models.formats.tabular import estimators
from ensemble_runtime.models.formats.tabular.columns import Column, Table, frame, matrix, numbered
from ensemble_runtime.models.formats.tabular.files import artifact
from ensemble_runtime.models.formats.tabular.parts import (
    float_type,
    keeps_training_rows,
    obstacle_in,
    parts_of,
)
from ensemble_runtime.models.formats.tabular.pickles import open_estimator
from ensemble_runtime.models.formats.tabular.serving import FEATURES, Tabular, serve
from ensemble_runtime.models.interface import Loaded, Setup
from ensemble_runtime.tensors import Array

_TEXT = Column("text", "BYTES", missing="", is_document=True)


def load(setup: Setup) -> Loaded:
    options = setup.options(allowOtherVersion=False, categories={}, columns=[], dates=[])
    estimator = open_estimator(artifact(setup, "sklearn"), setup.model.code, options["allowOtherVersion"])
    tabular = read(estimator, setup, options["categories"], list(map(str, options["columns"])))
    return serve(setup, _with_dates(tabular, options["dates"]))


def read(estimator: Any, setup: Setup, categories: dict[str, Any], names: Sequence[str] = ()) -> Tabular:
    """`names` are the columns, for an estimator that does not record its own."""
    if hasattr(estimator, "best_estimator_") and estimators.library_of(estimator) == "sklearn":
        estimator = estimator.best_estimator_  # the search also holds its scorer and its other candidates
    library = estimators.library_of(estimator)
    if library == "catboost" or (library in ("xgboost", "lightgbm") and not hasattr(estimator, "fit")):
        arguments = {"catboost": (), "lightgbm": (categories,), "xgboost": (categories, True)}[library]
        tabular: Tabular = import_module(f"{__package__}.{library}").read(
            estimator, setup.threads, *arguments
        )
        return tabular
    method = _method_of(estimator)
    parts = parts_of(estimator)
    _limit_threads(parts, setup.threads)
    takes_texts = estimators.takes_texts(estimator, has_columns=bool(names))
    takes_records = estimators.takes_records(estimator)
    names = [_TEXT.name] if takes_texts else _names_of(estimator, names, setup)
    is_named = list(names) != numbered(len(names))
    typed = {_TEXT.name: _TEXT} if takes_texts else estimators.typed_columns(estimator, names, categories)
    obstacle = obstacle_in(parts)
    number_type = float_type(parts)
    # A lone booster takes codes as well, and reads a DataFrame slowly.
    takes_codes = library == "xgboost"

    def predict(columns: Sequence[Column], table: Table) -> list[Array]:
        if takes_texts:
            # A user's code may call `apply` or `str` on the texts, or loop over them.
            rows = pd.Series(columns[0].values(table[0]), dtype=object)
        elif takes_records:
            rows = frame(columns, table, names).to_dict("records")
        elif takes_codes or not (is_named or isinstance(table, list)):
            rows = matrix(columns, table)
        else:
            rows = frame(columns, table, names if is_named else range(len(names)))
        answer = getattr(estimator, method)(rows)
        is_several = method == "predict_proba" and isinstance(answer, list)
        return [_dense(each) for each in (answer if is_several else [answer])]

    return Tabular(
        [typed.get(name, Column(name, number_type)) for name in names],
        is_named,
        predict,
        _outputs(estimator, method),
        obstacle,
        has_costly_rows=keeps_training_rows(parts),
        untyped=[name for name in names if takes_texts or name not in typed] if obstacle else (),
    )


def _with_dates(tabular: Tabular, dates: Sequence[str]) -> Tabular:
    """The `dates` option, for a user's code that reads columns as pandas' datetimes."""
    names = [column.name for column in tabular.columns]
    if unknown := [name for name in dates if name not in names]:
        raise LoadError(f"`dates` names {listed(unknown)}, but the columns are {listed(names)}")
    columns = [Column(c.name, "BYTES", is_date=True) if c.name in dates else c for c in tabular.columns]
    return replace(tabular, columns=columns, untyped=[name for name in tabular.untyped if name not in dates])


def _method_of(estimator: Any) -> str:
    method = next((m for m in ("predict_proba", "predict", "transform") if hasattr(estimator, m)), None)
    if method is None and hasattr(estimator, "fit_predict"):
        raise LoadError(
            f"its {type(estimator).__name__} labels only the rows that it was fitted on; train one that has "
            "`predict`, such as KMeans, IsolationForest or LocalOutlierFactor(novelty=True)"
        )
    if method is None:
        raise LoadError(
            f"the file holds a {type(estimator).__name__}, which has no `predict` or `transform`; save the "
            "estimator by itself, or add `code` with a class that opens the file in __init__(self, path)"
        )
    try:
        if estimators.library_of(estimator) == "sklearn" and method != "transform":
            check_is_fitted(estimator)
    except NotFittedError:
        raise LoadError(f"its {type(estimator).__name__} is not fitted; save it after `fit`") from None
    return method


def _outputs(estimator: Any, method: str) -> dict[str, Any]:
    if method != "predict_proba":
        return {"prediction" if method == "predict" else FEATURES: None}
    classes = getattr(estimator, "classes_", ())
    # A chain has classes for each target too, but gives one column for each.
    final = estimator.steps[-1][1] if hasattr(estimator, "steps") else estimator
    if isinstance(classes, list) and classes and np.ndim(classes[0]):
        if type(final).__name__ == "ClassifierChain":
            return {"probs": range(len(classes))}
        return {f"probs_{target}": each for target, each in enumerate(classes)}
    return {"probs": classes}


def _names_of(estimator: Any, given: Sequence[str], setup: Setup) -> Sequence[str]:
    found = estimators.names_of(estimator)
    is_recorded = hasattr(estimator, "n_features_in_")  # else they are a later step's, and only a guess
    if names := (found if is_recorded else given or found):
        return names
    for tensor in setup.model.inputs:
        if tensor.shape and len(tensor.shape) == 2 and isinstance(tensor.shape[1], int):
            return numbered(tensor.shape[1])
    raise LoadError(
        "the estimator does not record its columns; name them, as in options: {columns: [age, city]}, "
        "or give their number, as in inputs: [{name: features, shape: [batch, 4]}]"
    )


def _limit_threads(parts: Sequence[Any], threads: int) -> None:
    """`n_jobs` suited the machine that trained it. In scikit-learn it starts new workers for every pass."""
    for part in parts:
        library = estimators.library_of(part)
        if library == "sklearn" and getattr(part, "__dict__", {}).get("n_jobs"):
            part.n_jobs = 1
        elif library == "lightgbm" and hasattr(part, "n_jobs"):
            part.n_jobs = threads
        elif library == "xgboost" and hasattr(part, "set_param"):
            part.set_param({"nthread": threads, "device": "cpu"})


def _dense(answer: Any) -> Array:
    array = np.asarray(answer.toarray() if scipy.sparse.issparse(answer) else answer)
    # Classes may be numbers or booleans that pandas held as objects.
    is_numbers = array.dtype.hasobject and not any(isinstance(value, str) for value in array.flat)
    return np.array(array.tolist()) if is_numbers else array
