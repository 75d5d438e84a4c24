"""An MLflow model's folder. A tabular flavour is served as its library's model, any other as `pyfunc`."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import mlflow.models
import mlflow.pyfunc
import numpy as np
import pandas as pd

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.analysis.values import Finding
from ensemble_runtime.models.formats.tabular.columns import Column
from ensemble_runtime.models.formats.tabular.files import artifact
from ensemble_runtime.models.formats.tabular.serving import FEATURES, Tabular, serve
from ensemble_runtime.models.interface import Loaded, Setup
from ensemble_runtime.models.signatures.independence import decide
from ensemble_runtime.signature import BATCH, Signature, TensorType
from ensemble_runtime.tensors import DATATYPES, Array, Tensors

_DATATYPES = {
    "boolean": "BOOL", "integer": "INT32", "long": "INT64", "float": "FP32", "double": "FP64",
    "string": "BYTES", "binary": "BYTES", "datetime": "BYTES",
}  # fmt: skip


def load(setup: Setup) -> Loaded:
    folder = artifact(setup, "mlflow")
    if not (folder / "MLmodel").is_file():
        raise LoadError("an MLflow model is a folder; point `uri` at the one that holds `MLmodel`")
    saved = mlflow.models.Model.load(folder)
    flavour = next((f for f in ("sklearn", "xgboost", "lightgbm", "catboost") if f in saved.flavors), None)
    try:
        if flavour:
            return serve(setup, _tabular(setup, folder, saved, flavour))
        return _pyfunc(setup, folder, saved)
    except ModuleNotFoundError as error:
        raise LoadError(
            f"it needs {error.name}, which is missing; copy it from requirements.txt to `requirements`"
        ) from error


def _tabular(setup: Setup, folder: Path, saved: Any, flavour: str) -> Tabular:
    """Not as `pyfunc`, which gives a classifier's top class and not its probabilities."""
    options = setup.options(allowOtherVersion=False, categories={})
    if version := saved.flavors[flavour].get("sklearn_version"):
        from ensemble_runtime.models.formats.tabular.pickles import check_versions

        check_versions({"sklearn": version}, options["allowOtherVersion"])
    estimator = import_module(f"mlflow.{flavour}").load_model(str(folder))
    schema = saved.get_input_schema()
    specs = schema.inputs if schema and schema.has_input_names() and not schema.is_tensor_spec() else []
    from ensemble_runtime.models.formats.sklearn import read

    tabular = read(estimator, setup, options["categories"], [str(spec.name) for spec in specs])
    by_name = {str(spec.name).replace(" ", "_"): spec for spec in specs}  # as LightGBM spells them
    if not tabular.is_named and len(specs) == len(tabular.columns):
        by_name = {column.name: spec for column, spec in zip(tabular.columns, specs, strict=True)}
    columns = [_as_signed(column, by_name.get(column.name.replace(" ", "_"))) for column in tabular.columns]
    return replace(tabular, columns=columns, is_named=tabular.is_named or bool(specs))


def _as_signed(column: Column, spec: Any) -> Column:
    if spec is None:
        return column
    is_known = column.is_coded or column.takes_digits
    datatype = column.datatype if is_known else _datatype(spec)
    return replace(column, name=str(spec.name), datatype=datatype, is_date=spec.type.name == "datetime")


def _pyfunc(setup: Setup, folder: Path, saved: Any) -> Loaded:
    setup.options()
    takes, gives = saved.get_input_schema(), saved.get_output_schema()
    if not takes or not gives:
        raise LoadError("it has no signature; save it again with `signature` or `input_example`")
    model = mlflow.pyfunc.load_model(str(folder))
    inputs = [
        replace(tensor, nullable=True, takes_numbers=tensor.datatype != "BYTES")
        for tensor in _types(takes, FEATURES if takes.is_tensor_spec() else "input")
    ]
    outputs = _types(gives, "prediction")
    obstacle = Finding("an MLflow `pyfunc` model may mix rows")
    decision = decide(setup.model, Signature(tuple(inputs), outputs), lambda _: obstacle)
    names = [tensor.name for tensor in decision.signature.inputs]

    def forward(tensors: Tensors) -> Any:
        arrays = [_decoded(spec, name, tensors[name]) for spec, name in zip(takes.inputs, names, strict=True)]
        given: Any = dict(zip(takes.input_names(), arrays, strict=True))
        if not takes.is_tensor_spec():
            given = pd.DataFrame(given)
        elif not takes.has_input_names():
            (given,) = arrays
        return _in_order(model.predict(given), gives, outputs)

    return Loaded(decision.signature, forward, note=decision.note)


def _types(schema: Any, unnamed: str) -> tuple[TensorType, ...]:
    def typed(place: int, spec: Any) -> TensorType:
        own = unnamed if len(schema.inputs) == 1 else f"{unnamed}_{place}"
        name = own if spec.name is None else str(spec.name)
        if not schema.is_tensor_spec():
            return TensorType(name, _datatype(spec), (BATCH,))
        return TensorType(name, DATATYPES.get(spec.type, "BYTES"), (BATCH, *spec.shape[1:]))

    return tuple(typed(place, spec) for place, spec in enumerate(schema.inputs))


def _datatype(spec: Any) -> str:
    datatype = _DATATYPES.get(getattr(spec.type, "name", ""))
    if datatype is None:
        raise LoadError(f"its signature has {spec}, which is no tensor; call it from a Python model")
    return datatype


def _decoded(spec: Any, name: str, array: Array) -> Array:
    if not array.dtype.hasobject or getattr(spec.type, "name", "") == "binary":
        return array
    missing = "" if getattr(spec, "required", True) else None
    return Column(name, "BYTES", missing=missing).values(array.ravel()).reshape(array.shape)


def _in_order(answer: Any, gives: Any, outputs: Sequence[TensorType]) -> tuple[Array, ...]:
    if gives.has_input_names() and not isinstance(answer, pd.Series):
        table = pd.DataFrame(answer) if isinstance(answer, list) else answer
        return tuple(np.asarray(table[name]) for name in gives.input_names())
    array = np.asarray(answer)
    return (array,) if gives.is_tensor_spec() else tuple(array.reshape(len(array), len(outputs)).T)
