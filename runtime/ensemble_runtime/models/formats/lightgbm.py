"""LightGBM's own text file. A pickled LGBMClassifier is the `sklearn` format."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import lightgbm
import numpy as np

from ensemble_runtime.errors import LoadError, listed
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
    options = setup.options(categories={})
    # As text, which undoes the line ends that Git gives it on Windows. LightGBM would abort on those.
    text = artifact(setup, "lightgbm").read_text("utf-8-sig")
    if "\nend of trees" not in text:
        raise LoadError(
            "it is not a whole LightGBM model, since it has no line `end of trees`; save it again"
        )
    return serve(setup, read(lightgbm.Booster(model_str=text), setup.threads, options["categories"]))


def read(booster: lightgbm.Booster, threads: int, categories: dict[str, Any]) -> Tabular:
    """`save_model` keeps the trees up to the best iteration, and `predict` stops there in any case."""
    head = booster.dump_model(num_iteration=1)
    objective = head.get("objective", "").partition(" ")[0]

    def predict(columns: Sequence[Column], table: Table) -> list[Array]:
        scores = np.asarray(booster.predict(matrix(columns, table), num_threads=threads))
        return [both_classes(scores) if objective == "binary" else scores]

    is_classifier = objective in ("binary", "multiclass", "multiclassova")
    columns = columns_of(booster, categories)
    return Tabular(
        columns,
        have_names(columns),
        predict,
        {"probs": range(max(head["num_class"], 2))} if is_classifier else {"prediction": None},
        is_trees=True,
    )


def columns_of(booster: lightgbm.Booster, option: dict[str, Any]) -> list[Column]:
    names = booster.feature_name()
    if names == [f"Column_{place}" for place in range(len(names))]:
        names = numbered(len(names))
    categories = given_categories(option, names) or _categories(booster, names)
    return [
        categorical(name, categories[name], is_coded=True) if name in categories else Column(name)
        for name in names
    ]


def _categories(booster: lightgbm.Booster, names: Sequence[str]) -> dict[str, list[Any]]:
    """The file lists the categories of pandas' categorical columns in order, but not which those were."""
    lists = booster.pandas_categorical or []
    seen = booster.dump_model(num_iteration=1)["feature_infos"] if lists else {}
    ranges = dict(zip(names, (seen.get(name) for name in booster.feature_name()), strict=True))
    declared = re.search(r"^\[categorical_feature: ([\d,]+)\]", booster.model_to_string(1), re.MULTILINE)
    features = {names[int(place)] for place in declared[1].split(",")} if declared else set()
    # Usually they are the categorical features. But an ordered one is split like a number. A feature that
    # was too nearly constant to split has no range, so only its declaration tells what it was.
    for with_ordered, constants in ((False, features), (True, features), (True, set(names))):
        candidates = [
            [n for n in names if _may_hold(ranges[n], len(each), with_ordered, n in constants)]
            for each in lists
        ]
        first = _first_match(names, candidates)
        last = _first_match(names[::-1], candidates[::-1])
        if first is not None and last is not None and first == last[::-1]:
            return dict(zip(first, lists, strict=True))
    raise LoadError(
        f"the file does not show which columns have the categories {'; '.join(map(listed, lists))}; "
        "name them all, in that order, as in options: {categories: {size: [small, large]}}"
    )


def _may_hold(seen: Mapping[str, Any] | None, count: int, with_ordered: bool, if_constant: bool) -> bool:
    """Whether the values that a feature had in training could be the codes of so many categories."""
    if seen is None:
        return if_constant
    if seen["values"]:
        return bool(seen["max_value"] < count)
    return with_ordered and (seen["min_value"], seen["max_value"]) == (0, count - 1)


def _first_match(names: Sequence[str], candidates: Sequence[Sequence[str]]) -> list[str] | None:
    """One of each list of candidates, in the order of `names` and as early as can be."""
    remaining = iter(names)
    match = [name for each in candidates if (name := next((n for n in remaining if n in each), None))]
    return match if len(match) == len(candidates) else None
