"""Shapes for the operators of which ONNX infers none: classical models, and onnxruntime's fused layers."""

from collections.abc import Callable
from typing import TypeAlias

from ensemble_runtime.models.analysis.onnx.operation import Operation
from ensemble_runtime.models.analysis.onnx.shapes import broadcast
from ensemble_runtime.models.analysis.rules import for_each
from ensemble_runtime.models.analysis.sizes import Size

# Gives the shapes of the first outputs, with None for a size that is unknown.
Shapes: TypeAlias = Callable[[Operation], list[tuple[Size | None, ...]]]

# The input whose element type the output has, where that is not the first.
TYPE_INPUTS = {"com.microsoft.EmbedLayerNormalization": 2, "com.microsoft.QGemm": -1}


def _count(op: Operation, prefix: str) -> int | None:
    """Of the classes or categories, which one attribute lists as numbers or another as strings."""
    return next((len(values) for name, values in op.attributes.items() if name.startswith(prefix)), None)


def _classifier(op: Operation) -> list[tuple[Size | None, ...]]:
    # Without probabilities, a support vector machine scores each pair of classes.
    by_class = "SVM" not in op.name or "prob_a" in op.attributes
    return [op.first.shape[:1], (*op.first.shape[:1], _count(op, "classlabels") if by_class else None)]


def _regressor(op: Operation) -> list[tuple[Size | None, ...]]:
    return [(*op.first.shape[:1], op.attributes.get("n_targets", op.attributes.get("targets", 1)))]


def _keeping(axes: int) -> Shapes:
    """So many leading sizes stay, counted as in a slice, and the rank does too."""

    def shapes(op: Operation) -> list[tuple[Size | None, ...]]:
        kept = op.first.shape[:axes]
        return [(*kept, *[None] * (op.first.rank - len(kept)))]

    return shapes


def _fused_product(op: Operation) -> list[tuple[Size | None, ...]]:
    left, right = (value.shape for value in op.tensors)
    columns = right[-2 if op.attributes.get("transB") else -1]
    return [(*broadcast([left[:-2], right[:-2]]), left[-1 if op.attributes.get("transA") else -2], columns)]


_ML = "ai.onnx.ml"
_RUNTIME = "com.microsoft"

EXTENSION_SHAPES: dict[str, Shapes] = {
    **for_each(_classifier, "LinearClassifier SVMClassifier TreeEnsembleClassifier", _ML),
    **for_each(_regressor, "LinearRegressor SVMRegressor TreeEnsembleRegressor", _ML),
    **for_each(lambda op: [op.first.shape], "Imputer Normalizer Scaler", _ML),
    **for_each(lambda op: [(*op.first.shape, _count(op, "cats"))], "OneHotEncoder", _ML),
    **for_each(_keeping(1), "FeatureVectorizer", _ML),
    **for_each(
        _keeping(1), "FusedConv FusedGemm QGemm QLinearAveragePool QLinearGlobalAveragePool", _RUNTIME
    ),
    **for_each(_keeping(-1), "Attention MatMulNBits", _RUNTIME),
    **for_each(lambda op: [op.first.shape] * 4, "SkipLayerNormalization", _RUNTIME),
    **for_each(lambda op: [(*op.first.shape, None), op.first.shape[:1]], "EmbedLayerNormalization", _RUNTIME),
    "LayerNormalization": lambda op: [op.first.shape],  # onnxruntime had it before ONNX did
    **for_each(_fused_product, "FusedMatMul", _RUNTIME),
}
