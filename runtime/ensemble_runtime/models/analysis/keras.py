"""Follows the rows through a functional Keras model, by its layers. They must stay on the first axis."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from ensemble_runtime.models.analysis.values import ALONG_ROWS, UNKNOWN, Finding
from ensemble_runtime.signature import Signature


def _names(text: str) -> set[str]:
    return {name.format(dimensions) for name in text.split() for dimensions in (1, 2, 3)}


# Layers and operations by the names of their classes. Any `axis` of theirs is checked too.
_ELEMENTWISE = _names(
    """Abs Absolute ActivityRegularization Add AlphaDropout Average Cast Clip Cos Discretization Divide
    Dropout ELU Elu Embedding Equal Exp GaussianDropout GaussianNoise Gelu Greater GreaterEqual Identity
    LeakyReLU LeakyRelu Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Multiply
    Negative NotEqual Power PReLU ReLU Relu Rescaling Sigmoid Silu Sin Softplus Sqrt Square StopGradient
    Subtract Tanh TrueDivide Where"""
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
_SEQUENTIAL = _names(
    "AdditiveAttention Attention ConvLSTM{}D GroupedQueryAttention GRU LSTM MultiHeadAttention SimpleRNN"
)


def follow_rows(model: Any, signature: Signature) -> Finding:
    if any(tensor.batch_axis != 0 for tensor in (*signature.inputs, *signature.outputs)):
        return Finding("its rows are not on the first axis")
    rows = model.inputs[0].shape[0]
    for node in _nodes(model):
        operation = node.operation
        obstacle = _obstacle(operation, node)
        if not obstacle and any(t.shape[:1] != (rows,) for t in (*node.input_tensors, *node.output_tensors)):
            obstacle = ALONG_ROWS
        if obstacle:
            return Finding(f"`{type(operation).__name__}` (layer {operation.name}) {obstacle}")
    return Finding()


def live_dropout(model: Any) -> str | None:
    for node in _nodes(model):
        if node.arguments.kwargs.get("training") and "Dropout" in type(node.operation).__name__:
            return f"layer {node.operation.name}"
    return None


def _nodes(model: Any) -> Iterator[Any]:
    for nodes in reversed(model._nodes_by_depth.values()):
        for node in nodes:
            inner = getattr(node.operation, "_functional", None) or node.operation
            if type(inner).__name__ == "Functional":
                yield from _nodes(inner)
            elif not node.is_input:
                yield node


def _obstacle(operation: Any, node: Any, dropped: int = 0) -> str | None:
    """`dropped` counts the axes of time that wrappers have taken from the inputs."""
    kind = type(operation).__name__
    ranks = [len(tensor.shape) - dropped for tensor in node.input_tensors]
    if not type(operation).__module__.startswith("keras.src."):
        return UNKNOWN
    if getattr(operation, "stateful", False):
        return "keeps a state from one pass to the next"
    if kind == "TimeDistributed":
        return _obstacle(operation.layer, node, dropped + 1)
    if kind == "Bidirectional":
        return _obstacle(operation.forward_layer, node, dropped) or _obstacle(
            operation.backward_layer, node, dropped
        )
    if type(operation).__module__.startswith("keras.src.ops.") and not _has_even_operands(kind, node):
        return "broadcasts along the axis of the rows"
    if kind in _ELEMENTWISE:
        return None
    if kind == "GetItem":
        key = node.arguments.args[1] if len(node.arguments.args) > 1 else node.arguments.kwargs["key"]
        first = key[0] if isinstance(key, tuple | list) else key
        takes_all = first == slice(None) or (first is Ellipsis and len(key) <= ranks[0])
        return None if takes_all and len(ranks) == 1 else ALONG_ROWS
    if kind == "Transpose":
        return None if operation.axes and operation.axes[0] == 0 else ALONG_ROWS
    if kind == "Reshape" and hasattr(operation, "newshape"):
        sizes = (*node.input_tensors[0].shape[1:], *operation.newshape[1:])
        fixed = all(isinstance(size, int) and size > 0 for size in sizes)
        same = fixed and math.prod(node.input_tensors[0].shape[1:]) == math.prod(operation.newshape[1:])
        return None if same else "regroups the rows"
    if kind not in _ALONG_AXIS | _PER_SAMPLE | _SEQUENTIAL:
        return UNKNOWN
    if kind in _SEQUENTIAL and ranks[0] < 3:
        return ALONG_ROWS
    if kind in _PER_SAMPLE and ranks[0] < 2 and kind != "Flatten" and kind != "Reshape":
        return ALONG_ROWS
    rank = ranks[0] + (kind in ("ExpandDims", "Stack"))
    axes = next(
        (
            getattr(operation, name)
            for name in ("axis", "axes", "_attention_axes")
            if hasattr(operation, name)
        ),
        (),
    )
    if axes is None:
        return ALONG_ROWS if kind in _ALONG_AXIS else None
    return ALONG_ROWS if {0, -rank} & set(keras.tree.flatten(axes)) else None


def _has_even_operands(kind: str, node: Any) -> bool:
    """Whether an operation's tensors all have one rank, and its constants a lower one."""
    rank = len(node.input_tensors[0].shape)
    arguments = keras.tree.flatten([list(node.arguments.args), node.arguments.kwargs])
    constants = [a for a in arguments if hasattr(a, "shape") and not isinstance(a, keras.KerasTensor)]
    fits = all(len(np.shape(c)) < rank or (len(c.shape) == rank and c.shape[0] == 1) for c in constants)
    return fits and all(len(tensor.shape) == rank for tensor in node.input_tensors)
