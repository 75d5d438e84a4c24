"""What a fitted scikit-learn estimator shows of its columns."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer

from ensemble_runtime.models.formats.tabular.columns import Column, categorical, numbered

_VECTORIZERS = (CountVectorizer, HashingVectorizer)


def takes_texts(estimator: Any, has_columns: bool) -> bool:
    """Whether it takes texts. Code before a vectorizer is taken to clean them, unless there are columns."""
    return isinstance(_first_reader(estimator, past_own_code=not has_columns), _VECTORIZERS)


def takes_records(estimator: Any) -> bool:
    """Whether it takes a dict for each row in place of a table."""
    return isinstance(_first_reader(estimator, past_own_code=False), DictVectorizer)


def _first_reader(estimator: Any, past_own_code: bool) -> Any:
    if not isinstance(estimator, Pipeline):
        members = _members(estimator)
        return _first_reader(members[0], past_own_code) if members else estimator
    for step in _steps(estimator):
        is_own = isinstance(step, FunctionTransformer) or library_of(step) != "sklearn"
        if not (past_own_code and is_own) or hasattr(step, "n_features_in_"):
            return _first_reader(step, past_own_code)
    return None


def names_of(estimator: Any) -> list[str] | None:
    """Its columns, numbered if they had no names. None if it does not tell even how many they are."""
    if hasattr(estimator, "feature_names_in_"):
        return _with_spaces([str(name) for name in estimator.feature_names_in_], estimator)
    if isinstance(estimator, DictVectorizer):
        return list(_record_columns(estimator))
    if library_of(estimator) == "catboost":
        return list(estimator.feature_names_)
    if isinstance(estimator, Pipeline):  # a user's first step may keep no names, where the next one does
        return next(filter(None, (names_of(step) for _, step in estimator.steps)), None)
    # Around CatBoost, which keeps its names elsewhere, an estimator records only how many they are.
    inner = next(filter(None, map(names_of, _members(estimator))), None)
    count = getattr(estimator, "n_features_in_", None)
    return numbered(count) if count and count != len(inner or ()) else inner


def _with_spaces(names: list[str], estimator: Any) -> list[str]:
    """A vote may have its names from LightGBM, which spells spaces as underscores. Other members do not."""
    for own in filter(None, map(names_of, _members(estimator))):
        if own != names and [name.replace(" ", "_") for name in own] == names:
            return own
    return names


def library_of(estimator: Any) -> str:
    return str(type(estimator).__module__).partition(".")[0]


def typed_columns(estimator: Any, names: Sequence[str], categories: dict[str, Any]) -> dict[str, Column]:
    """scikit-learn records no types, but an encoder or a vectorizer shows those of its columns."""
    library = library_of(estimator)
    if library in ("xgboost", "lightgbm", "catboost"):
        found = _booster_columns(estimator, library, categories)
        return {
            name: replace(column, name=name)
            for name, column in zip(names, found, strict=False)
            if column.is_coded or column.datatype == "BYTES"
        }
    if isinstance(estimator, Pipeline):
        return _through_steps(estimator, names, categories)
    if isinstance(estimator, ColumnTransformer):
        return _through_branches(estimator, names, categories)
    if isinstance(estimator, _VECTORIZERS):
        return {name: Column(name, "BYTES", missing="") for name in names}
    if isinstance(estimator, DictVectorizer):
        return _record_columns(estimator)
    if type(estimator).__name__ == "CategoricalNB":  # which fails on a code that it has not seen
        counts = zip(names, estimator.n_categories_, strict=False)
        return {name: Column(name, categories=range(count)) for name, count in counts}
    if isinstance(estimator, SimpleImputer):
        pairs = zip(names, estimator.statistics_, strict=False)
        missing = estimator.missing_values
        return {name: Column(name, "BYTES", missing=missing) for name, fill in pairs if isinstance(fill, str)}
    if library == "sklearn" and isinstance(getattr(estimator, "categories_", None), list):
        return {name: _encoded(name, each) for name, each in zip(names, estimator.categories_, strict=False)}
    return _merged([typed_columns(member, names, categories) for member in _members(estimator)])


def _record_columns(vectorizer: DictVectorizer) -> dict[str, Column]:
    """Its features are named `age` for a number, and `city=Oslo` for each value of a string."""
    features = [str(feature).partition(vectorizer.separator) for feature in vectorizer.feature_names_]
    texts = {name for name, separator, _ in features if separator}
    return {name: Column(name, "BYTES" if name in texts else "FP64") for name, _, _ in features}


def _encoded(name: str, categories: Any) -> Column:
    if categories.dtype.kind == "M":
        return Column(name, "BYTES", np.datetime_as_string(categories).tolist(), is_date=True)
    values = categories.tolist()
    missing = None if None in values else np.nan
    return categorical(name, values, missing=missing, holds_objects=categories.dtype.hasobject)


def _booster_columns(estimator: Any, library: str, categories: dict[str, Any]) -> list[Column]:
    columns_of = import_module(f"ensemble_runtime.models.formats.{library}").columns_of
    if library == "catboost":
        return list(columns_of(estimator))
    return list(
        columns_of(estimator.get_booster() if library == "xgboost" else estimator.booster_, categories)
    )


def _through_steps(pipeline: Pipeline, names: Sequence[str], categories: dict[str, Any]) -> dict[str, Column]:
    """The first step that shows a column's type decides it. After an imputer, an encoder knows more."""
    steps = _steps(pipeline)
    found: dict[str, Column] = {}
    origins = list(names)  # for each column that a step gets, the pipeline's column that it is, or ""
    for place, step in enumerate(steps):
        for name, column in typed_columns(step, origins, categories).items():
            if not name or (column.is_unused and place):  # an earlier step may have read it
                continue
            if name not in found:
                found[name] = column
            elif isinstance(steps[place - 1], SimpleImputer):
                found[name] = replace(column, missing=found[name].missing)
        origins = _origins_after(step, origins, steps[place + 1 :])
    return found


def _steps(pipeline: Pipeline) -> list[Any]:
    """Those that do something, with the steps of an inner pipeline in its place."""
    steps = [step for _, step in pipeline.steps if step is not None and not isinstance(step, str)]
    return [inner for step in steps for inner in (_steps(step) if isinstance(step, Pipeline) else [step])]


def _origins_after(step: Any, origins: list[str], later: Sequence[Any]) -> list[str]:
    """Only if a step hands values on as they are does the next one tell anything of its columns."""
    if isinstance(step, ColumnTransformer):
        after = [""] * max(place.stop for place in step.output_indices_.values())
        for label, branch, selection in step.transformers_:
            chosen = _selected(step, selection, origins)
            place = step.output_indices_[label]
            if _keeps_values(branch) and len(chosen) == place.stop - place.start:
                after[place] = chosen
        return after
    if not _keeps_values(step):
        return []
    if isinstance(step, SimpleImputer):  # which drops a column that was all missing
        return origins if len(step.get_feature_names_out()) >= len(origins) else []
    # After a user's transformer, a column is taken to be the one that had its name before.
    following = next(filter(None, map(names_of, later)), None) or numbered(len(origins))
    if following == numbered(len(origins)):
        return origins
    return [name if name in origins else "" for name in following]


def _keeps_values(step: Any) -> bool:
    return isinstance(step, str | SimpleImputer | FunctionTransformer) or library_of(step) != "sklearn"


def _through_branches(
    transformer: ColumnTransformer, names: Sequence[str], categories: dict[str, Any]
) -> dict[str, Column]:
    found = []
    dropped = set(names) if len(names) == transformer.n_features_in_ else set()
    for _, branch, selection in transformer.transformers_:
        chosen = _selected(transformer, selection, names)
        if chosen and branch != "drop":  # a branch without columns was never fitted
            dropped.difference_update(chosen)
            found.append(typed_columns(branch, chosen, categories))
    used = {name: column for name, column in _merged(found).items() if not column.is_unused}
    # A column that it drops may have held anything.
    return used | {name: Column(name, "BYTES", takes_digits=True, is_unused=True) for name in dropped}


def _selected(transformer: ColumnTransformer, selection: Any, names: Sequence[str]) -> list[str]:
    """A selection is names, places, a mask or a slice, as pandas takes them."""
    if len(names) != transformer.n_features_in_:
        return []
    columns = pd.Series(names, getattr(transformer, "feature_names_in_", None), object)
    keys = [selection.start, selection.stop] if isinstance(selection, slice) else np.ravel(selection)
    by_name = any(isinstance(key, str) for key in keys)
    return [str(name) for name in np.ravel(columns.loc[selection] if by_name else columns.iloc[selection])]


def _merged(found: Sequence[dict[str, Column]]) -> dict[str, Column]:
    """A column is unused only if every reader drops it, and is a pandas category if any reader needs one."""
    merged: dict[str, Column] = {}
    for columns in found:
        for name, column in columns.items():
            is_dropped = all(name in other and other[name].is_unused for other in found)
            if column.is_coded and name in merged and not merged[name].is_coded:
                merged[name] = column
            elif not column.is_unused or is_dropped:
                merged.setdefault(name, column)
    return merged


def _members(estimator: Any) -> list[Any]:
    """The fitted estimators to which it hands its own columns."""
    if isinstance(estimator, FeatureUnion):
        return [member for _, member in estimator.transformer_list]
    if hasattr(estimator, "calibrated_classifiers_"):
        return [each.estimator for each in estimator.calibrated_classifiers_[:1]]
    if type(estimator).__name__ == "FrozenEstimator":
        return [estimator.estimator]
    # The last is where gradient boosting on histograms keeps its encoder.
    for attribute in ("best_estimator_", "regressor_", "estimators_", "estimator_", "_preprocessor"):
        members = vars(estimator).get(attribute) if hasattr(estimator, "__dict__") else None
        if members is not None and not hasattr(estimator, "estimators_features_"):
            return list(members) if isinstance(members, list) else [members]
    return []
