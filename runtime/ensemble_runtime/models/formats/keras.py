"""Keras 3, on its torch backend."""

import json
import os
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.calling import caller, named
from ensemble_runtime.models.interface import Loaded, Setup
from ensemble_runtime.models.running.forward import describe
from ensemble_runtime.models.signatures.declared import signature_of
from ensemble_runtime.models.signatures.independence import Decision, decide, refuse_dropout
from ensemble_runtime.models.torch_hosts.hosted import device_of, hosted
from ensemble_runtime.models.torch_hosts.precision import becomes_fp32, widen
from ensemble_runtime.models.warmup.state import checksum
from ensemble_runtime.signature import ANY, Signature, TensorType
from ensemble_runtime.spec.model import Convention
from ensemble_runtime.tensors import DATATYPES

os.environ["KERAS_BACKEND"] = "torch"  # read once, at import

import keras

from ensemble_runtime.models.analysis.keras import follow_rows, live_dropout


def load(setup: Setup) -> Loaded:
    if keras.backend.backend() != "torch":
        raise LoadError(
            "another model has imported Keras on a backend other than torch; do not colocate them"
        )
    device = device_of(setup).type
    path = setup.file(".keras", ".h5")
    with keras.device(device):
        model = _opened(path)
    graph = getattr(model, "_functional", None) or model  # a Sequential model holds its graph inside
    convention: Convention
    found, convention = _described(graph) if getattr(graph, "inputs", None) else (None, "keywords")
    if found is None:  # a subclass, which takes all its inputs as one argument
        decision = Decision(signature_of(setup.model))
        convention = setup.model.call or ("positional" if len(setup.model.inputs) == 1 else "dict")
    else:
        refuse_dropout(setup, live_dropout(graph), fix="Build it without `training=True`")
        decision = decide(setup.model, found, partial(follow_rows, graph))
    signature = decision.signature
    theirs = found or signature
    call = caller(
        lambda *args, **keywords: model(*args, **keywords, training=False), convention, theirs.inputs
    )

    def function(values: Mapping[str, Any]) -> Any:
        with keras.device(device):
            result = call(
                {a.name: values[b.name] for a, b in zip(theirs.inputs, signature.inputs, strict=True)}
            )
        result = named(tuple(result) if isinstance(result, list) else result, theirs.outputs)
        return tuple(result[tensor.name] for tensor in found.outputs) if found else result

    saved = widen([variable.value for variable in model.weights], setup)
    # Each layer casts to the type of its own policy, whatever its weights are.
    for layer in model._flatten_layers():
        if layer.compute_dtype in ("float16", "bfloat16"):
            dtype = getattr(torch, layer.compute_dtype)
            saved.add(dtype)
            if becomes_fp32(dtype, setup) and layer.quantization_mode is None:
                layer.dtype_policy = "float32"
    return hosted(
        function,
        setup,
        signature,
        saved,
        independent=decision.shown,
        measurable=True,
        pure=found is not None,
        note=decision.note,
        state=partial(_state, model),
    )


def _opened(path: Path) -> Any:
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:
        version = _saved_by(path)
        if version and not version.startswith(("1.", "2.")):
            raise
        if version is None:
            raise LoadError(
                f"{path.name!r} is no whole Keras model. Save one with `model.save`, not `save_weights`"
            ) from error
        raise LoadError(
            f"{path.name!r} was saved by Keras {version}, and Keras 3 cannot load it. Convert it to ONNX "
            "where it was trained, with `python -m tf2onnx.convert --keras FILE --output model.onnx`, or "
            f"build the model in Keras 3, load its weights and save it again. {describe(error)[:300]}"
        ) from error


def _saved_by(path: Path) -> str | None:
    """The version of Keras that saved a whole model, with its layers."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            is_model = "metadata.json" in archive.namelist()
            return json.loads(archive.read("metadata.json")).get("keras_version") if is_model else None
    if not h5py.is_hdf5(path):
        return None
    with h5py.File(path) as file:
        version = file.attrs.get("keras_version") if "model_config" in file.attrs else None
    return version.decode() if isinstance(version, bytes) else version


def _state(model: Any) -> int:
    recurrent = [getattr(layer, "states", None) for layer in model._flatten_layers()]
    variables = keras.tree.flatten([model.non_trainable_variables, recurrent])
    return checksum(variable.value.detach() for variable in variables if variable is not None)


def _described(graph: Any) -> tuple[Signature, Convention]:
    takes = graph.input
    gives = graph.output
    inputs = takes if isinstance(takes, dict) else {tensor.name: tensor for tensor in graph.inputs}
    names = graph.output_names
    if len(set(names)) < len(graph.outputs):  # one layer gives several
        names = [f"output_{index}" for index in range(len(graph.outputs))]
    outputs = gives if isinstance(gives, dict) else dict(zip(names, graph.outputs, strict=True))
    for structure in (takes, gives):
        for path, _ in keras.tree.flatten_with_path(structure):
            if len(path) > 1:
                raise LoadError(
                    f"{'.'.join(map(str, path))!r} is nested; use one flat list or dict of tensors"
                )
    signature = Signature(_types(inputs), _types(outputs))
    return signature, "dict" if isinstance(takes, dict) else "list" if len(inputs) > 1 else "positional"


def _types(tensors: Mapping[str, Any]) -> tuple[TensorType, ...]:
    for name, tensor in tensors.items():
        if tensor.dtype == "string":
            raise LoadError(
                f"{name!r} is a string, which Keras on torch cannot take; tokenise in an earlier step"
            )
    return tuple(
        TensorType(name, DATATYPES[np.dtype(t.dtype)], tuple(ANY if dim is None else dim for dim in t.shape))
        for name, t in tensors.items()
    )
