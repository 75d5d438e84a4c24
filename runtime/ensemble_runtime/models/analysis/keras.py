"""Follows the rows through a functional Keras model, by its layers. They must stay on the first axis."""

import math
import re
from collections.abc import Iterator
from types import EllipsisType
from typing import Any

import keras
import numpy as np

from ensemble_runtime.models.analysis.values import ALONG_ROWS, SHARED_DRAW, TRAINING, UNKNOWN, Finding
from ensemble_runtime.signature import Signature


def _names(text: str) -> set[str]:
    return {name.format(dimensions) for name in text.split() for dimensions in (1, 2, 3)}


# Layers and operations by the names of their classes. Any `axis` of theirs is checked too.
_ELEMENTWISE = _names(
    """Abs Absolute ActivityRegularization Add AlphaDropout Average Cast Clip Cos CustomScaleLayer
    Discretization Divide Dropout ELU Elu Embedding Equal Exp GaussianDropout GaussianNoise Gelu Greater
    GreaterEqual Identity LeakyReLU LeakyRelu Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr
    Maximum Minimum Multiply Negative NotEqual Power PReLU ReLU Relu Rescaling Sigmoid Silu Sin Softplus
    Sqrt Square StopGradient Subtract Tanh TrueDivide Where"""
)
_ALONG_AXIS = _names(
    """All Any Argmax Argmin BatchNormalization Concatenate Cumsum Dot ExpandDims LayerNormalization
    LogSoftmax Max Mean Min Normalize Prod RMSNormalization Softmax Split Squeeze Stack Std Sum
    UnitNormalization Var"""
)
_PER_SAMPLE = _names(
    """Activation AveragePooling{}D CategoryEncoding CenterCrop Conv{}D Conv{}DTranspose Cropping{}D Dense
    DepthwiseConv{}D Flatten GlobalAveragePooling{}D GlobalMaxPooling{}D GroupNormalization LayerScale
    Masking MaxPooling{}D Normalization Permute RandomBrightness RandomContrast RandomFlip RandomRotation
    RandomTranslation RandomZoom RepeatVector Reshape Resizing SeparableConv{}D SpatialDropout{}D
    UpSampling{}D ZeroPadding{}D"""
)
# These take the first axis for the time if there are only two.
_ATTENTION = _names("AdditiveAttention Attention GroupedQueryAttention MultiHeadAttention")
_RECURRENT = _names("ConvLSTM{}D GRU LSTM SimpleRNN")

_NOT_DATA = ("mask", "query_mask", "key_mask", "value_mask")
_RATES = ("rate", "dropout", "recurrent_dropout", "stddev")


def follow_rows(model: Any, signature: Signature) -> Finding:
    if any(tensor.batch_axis != 0 for tensor in (*signature.inputs, *signature.outputs)):
        return Finding("its rows are not on the first axis")
    rows = model.inputs[0].shape[0]
    for node in _nodes(model):
        operation = node.operation
        obstacle = _trained_obstacle(node) or _obstacle(operation, node)
        if not obstacle and any(t.shape[:1] != (rows,) for t in (*node.input_tensors, *node.output_tensors)):
            obstacle = ALONG_ROWS
        if obstacle:
            return Finding(f"`{type(operation).__name__}` (layer {operation.name}) {obstacle}")
    return Finding()


def live_dropout(model: Any) -> str | None:
    for node in _nodes(model):
        for layer in _layers_in_training(node):
            if any(getattr(layer, name, 0) for name in _RATES):
                return f"layer {layer.name}"
    return None


def _nodes(model: Any) -> Iterator[Any]:
    """A model within the model comes before its own nodes."""
    for nodes in reversed(model._nodes_by_depth.values()):
        for node in nodes:
            if not node.is_input:
                yield node
            if graph := _graph_of(node.operation):
                yield from _nodes(graph)


def _graph_of(operation: Any) -> Any:
    graph = getattr(operation, "_functional", None) or operation  # a Sequential model holds its graph inside
    return graph if type(graph).__name__ == "Functional" else None


def _layers_in_training(node: Any) -> list[Any]:
    """A `training=True` that was saved with a call overrides the one that the whole model is given."""
    is_training = node.arguments.kwargs.get("training") or any(given is True for given in node.arguments.args)
    return node.operation._flatten_layers() if is_training and isinstance(node.operation, keras.Layer) else []


def _trained_obstacle(node: Any) -> str | None:
    for layer in _layers_in_training(node):
        if isinstance(layer, keras.layers.BatchNormalization):
            return TRAINING
        if type(layer).__name__.startswith("Random") or getattr(layer, "noise_shape", None):
            return SHARED_DRAW
    return None


def _obstacle(operation: Any, node: Any) -> str | None:
    if _graph_of(operation):
        return None  # its own nodes follow
    if not type(operation).__module__.startswith("keras.src."):
        return UNKNOWN
    if isinstance(operation, keras.Layer):
        data = [value for name, value in node.arguments.kwargs.items() if name not in _NOT_DATA]
        tensors = keras.tree.flatten([list(node.arguments.args), data])
        return _of_layer(operation, [len(tensor.shape) for tensor in tensors if hasattr(tensor, "shape")])
    return _of_operation(operation, node)


def _of_layer(layer: Any, ranks: list[int]) -> str | None:
    kind = type(layer).__name__
    activations = [getattr(layer, name, None) for name in ("activation", "recurrent_activation")]
    if not type(layer).__module__.startswith("keras.src.") or not all(map(_is_plain_activation, activations)):
        return UNKNOWN
    if getattr(layer, "stateful", False):
        return "keeps a state from one pass to the next"
    if kind == "TimeDistributed":
        return _of_layer(layer.layer, [rank - 1 for rank in ranks])
    if kind == "Bidirectional":
        return _of_layer(layer.forward_layer, ranks) or _of_layer(layer.backward_layer, ranks)
    if kind in _ATTENTION | _RECURRENT and min(ranks if kind in _ATTENTION else ranks[:1]) < 3:
        return ALONG_ROWS
    if kind in _PER_SAMPLE - {"Flatten", "Reshape"} and ranks[0] < 2:
        return ALONG_ROWS
    if kind == "EinsumDense":
        given, weights, result = re.split(",|->", layer.equation)
        return None if given[0] == result[0] and given[0] not in weights and ranks[0] > 1 else ALONG_ROWS
    if kind not in _ELEMENTWISE | _ALONG_AXIS | _PER_SAMPLE | _ATTENTION | _RECURRENT:
        return UNKNOWN
    return _of_axes(layer, ranks[0])


def _is_plain_activation(activation: Any) -> bool:
    """A layer or any function may be given as one. Keras's own work on the last axis at most."""
    if isinstance(activation, keras.Layer):
        return type(activation).__name__ in _ELEMENTWISE and _of_layer(activation, [2]) is None
    return activation is None or activation.__module__.startswith("keras.src.activations")


def _of_operation(operation: Any, node: Any) -> str | None:
    kind = type(operation).__name__
    shape = node.input_tensors[0].shape
    if not _has_even_operands(node):
        return "broadcasts along the axis of the rows"
    if kind == "GetItem":
        key = node.arguments.args[1] if len(node.arguments.args) > 1 else node.arguments.kwargs["key"]
        key = key if isinstance(key, tuple | list) else [key]
        is_basic = all(part is None or isinstance(part, int | slice | EllipsisType) for part in key)
        takes_all = is_basic and (key[0] == slice(None) or (key[0] is Ellipsis and len(key) <= len(shape)))
        return None if takes_all else ALONG_ROWS
    if kind == "Transpose":
        return None if operation.axes and operation.axes[0] == 0 else ALONG_ROWS
    if kind == "Pad":
        return (
            None if not any(operation.pad_width[0]) and len(operation.pad_width) == len(shape) else ALONG_ROWS
        )
    if kind == "Matmul":
        return None if len(shape) > 2 else ALONG_ROWS
    if kind == "Reshape":
        fixed = all(isinstance(size, int) and size > 0 for size in (*shape[1:], *operation.newshape[1:]))
        return (
            None
            if fixed and math.prod(shape[1:]) == math.prod(operation.newshape[1:])
            else "regroups the rows"
        )
    if kind not in _ELEMENTWISE and not (kind in _ALONG_AXIS and hasattr(operation, "axis")):
        return UNKNOWN
    return _of_axes(operation, len(shape) + (kind in ("ExpandDims", "Stack")))


def _of_axes(operation: Any, rank: int) -> str | None:
    names = [name for name in ("axis", "axes", "_attention_axes") if hasattr(operation, name)]
    axes = getattr(operation, names[0]) if names else ()
    if axes is None:  # for a reduction that is all of them; `Normalization` then has one mean for all
        return None if isinstance(operation, keras.layers.Normalization) else ALONG_ROWS
    return ALONG_ROWS if {0, -rank} & set(keras.tree.flatten(axes)) else None


def _has_even_operands(node: Any) -> bool:
    """Whether an operation's tensors all have one rank, and its constants a lower one."""
    rank = len(node.input_tensors[0].shape)
    arguments = keras.tree.flatten([list(node.arguments.args), node.arguments.kwargs])
    constants = [a for a in arguments if hasattr(a, "shape") and not isinstance(a, keras.KerasTensor)]
    fits = all(len(np.shape(c)) < rank or (len(c.shape) == rank and c.shape[0] == 1) for c in constants)
    return fits and all(len(tensor.shape) == rank for tensor in node.input_tensors)
