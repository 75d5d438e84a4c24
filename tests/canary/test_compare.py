"""When a copy's answer counts as disagreeing."""

import numpy as np
import pytest

from ensemble_runtime.canary.compare import Comparison
from ensemble_runtime.json_values import encode_values
from ensemble_runtime.signature import BATCH, Signature, TensorType
from ensemble_runtime.tensors import DTYPES

PAIR, ONE = (BATCH, 2), (BATCH,)


def disagreed(tensor, serving, candidate):
    """Of one request with these rows."""
    arrays = [
        encode_values(rows, 1)[None] if tensor.is_json else np.array([rows], DTYPES[tensor.datatype])
        for rows in (serving, candidate)
    ]
    return Comparison(Signature((), (tensor,)), 0.1).disagreed(*({tensor.name: array} for array in arrays))


@pytest.mark.parametrize(
    ("tensor", "answer", "alike", "other"),
    [
        (TensorType("y", "FP32", PAIR, labels=("a", "b")), [3, 2], [30, -5], [2, 2.1]),
        (TensorType("logits", "BF16", PAIR), [3, -np.inf], [30, -np.inf], [2, 2.5]),
        (TensorType("y", "FP16", PAIR), [0.51, 0.49], [0.9, 0.1], [0.49, 0.51]),
        (TensorType("y", "FP32", PAIR), [0.6, 0.4], [0.6, 0.4], [np.nan, 0.4]),
        (TensorType("y", "FP32", PAIR), [0.6, 0.4], [0.6, 0.4], [np.inf, 0.4]),
        (TensorType("probability", "FP32", ONE), 0.51, 0.99, 0.49),
        (TensorType("score", "FP32", ONE, holds="probabilities"), 0.49, 0.51, 0.1),
        (TensorType("price", "FP64", ONE), 1000, 1090, 1110),
        (TensorType("price", "FP64", (BATCH, 1)), [np.nan], [np.nan], [1]),
        (TensorType("y", "FP32", PAIR), [1, 0.99], [0.99, 1], [2, 1.98]),
        (TensorType("embedding", "FP32", PAIR), [1, 0], [0.99, 0.05], [0.9, 0.4]),
        (TensorType("probs", "FP32", (BATCH, 3)), [0.9, 0.7, 0.1], [0.8, 0.55, 0.4], [0.9, 0.2, 0.1]),
        (TensorType("probs", "FP32", (BATCH, 3)), [0.6, 0.3, 0.1], [0.4, 0.3, 0.3], [0.3, 0.6, 0.1]),
        (TensorType("prediction", "FP64", (BATCH, 3)), [900, 800, 0.1], [950, 750, 0.105], [900, 800, 0.5]),
        (TensorType("tags", "INT64", (BATCH, 12)), [1] + [0] * 11, [1] + [0] * 11, [0] * 12),
        (TensorType("y", "JSON", ONE), [0, 7], [0.01, 7], [0, 7.9]),
        (TensorType("y", "INT64", ONE), 1000, 1000, 1001),
        (TensorType("y", "BYTES", ONE), b"cat", b"cat", b"Cat"),
        (TensorType("y", "JSON", ONE), {"a": 1, "b": 0.5}, {"b": 0.52, "a": 1}, {"a": 2, "b": 0.5}),
    ],
)
def test_an_output_is_compared_by_what_it_holds(tensor, answer, alike, other):
    assert disagreed(tensor, [answer] * 4, [alike] * 4) == 0
    assert disagreed(tensor, [answer] * 4, [alike, other, alike, alike]) == 0.25


def test_a_number_near_zero_has_the_tolerance_of_a_typical_one():
    assert disagreed(TensorType("y", "FP32", ONE), [10, -10, 0.01], [10, -10, 0.5]) == 0


def test_each_token_of_a_row_counts_by_itself():
    tensor = TensorType("y", "INT64", (BATCH, "length"))
    assert disagreed(tensor, [[1, 2, 3, 4]], [[1, 2, 3, 5]]) == 0.25


def test_another_shape_disagrees_and_no_rows_do_not():
    tensor = TensorType("y", "FP32", ONE)
    assert (disagreed(tensor, [1], [1, 1]), disagreed(tensor, [], [])) == (1, 0)
