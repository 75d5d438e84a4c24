"""What a fitted estimator holds, however deep, and what that means for batching it."""

import functools
import inspect
import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import check_array

_LIBRARIES = ("sklearn", "xgboost", "lightgbm", "catboost", "_catboost", "_loss", "numpy", "scipy", "pandas")
_STANDARD = ("builtins", "collections", "copyreg", "functools", "_codecs")
_TRAINING_ROWS = {"_fit_X", "support_vectors_", "X_fit_", "X_train_", "X_"}  # the attributes that hold them


def parts_of(estimator: Any) -> list[Any]:
    """Every object, class and function that it holds, however deep. Pickling is what finds them all."""
    parts = []

    class Finder(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            parts.append(part)
            # A user's own code may not be picklable again, and nothing within it is of use here.
            is_opaque = part is not str and (inspect.isroutine(part) or inspect.isclass(part))
            return (str, ()) if is_opaque and not _is_from(part, _LIBRARIES + _STANDARD) else NotImplemented

    with Path(os.devnull).open("wb") as nowhere:
        try:
            Finder(nowhere, pickle.HIGHEST_PROTOCOL).dump(estimator)
        except Exception:  # only at an object of the user's own, which has been noted by then
            if not obstacle_in(parts):
                raise
    return parts


def obstacle_in(parts: Sequence[Any]) -> str | None:
    """Why rows may affect each other. The libraries' own estimators work row by row, but for those below."""
    for part in parts:
        kind = type(part).__name__
        if not _is_from(part, _LIBRARIES + _STANDARD) and not isinstance(part, np.ufunc):
            return f"it holds `{getattr(part, '__name__', kind)}`, whose code may mix rows"
        if isinstance(part, FunctionTransformer):
            for function in (part.func, part.inverse_func):
                if function is not None and not _is_elementwise(function):
                    return f"its FunctionTransformer calls `{_name_of(function)}`, which may mix rows"
        if kind in ("NMF", "MiniBatchNMF"):
            return f"its {kind} solves for all the rows together"
        is_random = kind == "DummyClassifier" and part.strategy in ("stratified", "uniform")
        if is_random or (kind == "IterativeImputer" and part.sample_posterior):
            return f"its {kind} draws random numbers by a row's place"
    return None


def keeps_training_rows(parts: Sequence[Any]) -> bool:
    """Neighbours and kernels compare each row with those, which may take milliseconds and megabytes."""
    return any(not _TRAINING_ROWS.isdisjoint(getattr(part, "__dict__", ())) for part in parts)


def float_type(parts: Sequence[Any]) -> str:
    """KMeans and its relatives take only the float type that they were fitted on."""
    centers = (vars(part).get("cluster_centers_") for part in parts if isinstance(part, ClusterMixin))
    return "FP32" if any(each is not None and each.dtype == np.float32 for each in centers) else "FP64"


def _is_from(part: Any, packages: Sequence[str]) -> bool:
    is_code = inspect.isroutine(part) or inspect.isclass(part)
    module = getattr(part if is_code else type(part), "__module__", None) or "builtins"
    return module.partition(".")[0] in packages


def _is_elementwise(function: Any) -> bool:
    """Gradient boosting on histograms passes its numbers through `check_array`."""
    is_ufunc = isinstance(function, np.ufunc) and not function.signature
    return is_ufunc or (isinstance(function, functools.partial) and function.func is check_array)


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
