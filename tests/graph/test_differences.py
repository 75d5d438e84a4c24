"""When two answers differ, for each kind of output."""

import numpy as np
import pytest

from ensemble_runtime.graph.differences import Rule, kind_of
from ensemble_runtime.json_values import encode_values
from ensemble_runtime.signature import BATCH, TensorType

PROBS = TensorType("probs", "FP32", (BATCH, 2), holds="probabilities")
ONE_PROBABILITY = TensorType("probs", "FP32", (BATCH, 1), holds="probabilities")
EMBEDDING = TensorType("embedding", "FP32", (BATCH, 2))
UNKNOWN = TensorType("out", "FP32", (BATCH, 2), holds="unbounded")
SCORE = TensorType("score", "FP32", (BATCH,), holds="probabilities")
PREDICTIONS = TensorType("prediction", "FP64", (BATCH, 2))


@pytest.mark.parametrize(
    ("tensor", "answer", "alike", "other"),
    [
        (PROBS, [0.55, 0.45], [0.99, 0.01], [0.49, 0.51]),
        (ONE_PROBABILITY, [0.51], [0.99], [0.49]),
        (EMBEDDING, [1, 0.99], [1.98, 2], [1, 0.5]),
        (EMBEDDING, [0, 0], [0, 0], [0, 1]),
        (UNKNOWN, [1, 0.99], [1, 0.9], [0.99, 1]),
        (UNKNOWN, [1, 0.99], [1, 0.9], [1, 0.5]),
        (SCORE, 0.48, 0.52, 0.3),
        (PREDICTIONS, [100, 7], [100.09, 7], [100, 7.2]),
        (PREDICTIONS, [np.nan, 7], [np.nan, 7], [1, 7]),
        (PROBS, [0.6, 0.4], [0.6, 0.4], [np.nan, 0.4]),
        (TensorType("count", "INT64", (BATCH,)), 1000, 1000, 1001),
    ],
)
def test_an_output_is_compared_by_what_it_holds(tensor, answer, alike, other):
    rule = Rule(tensor, kind_of(tensor), max_error=0.1)
    assert not rule.differs(np.array([answer]), np.array([alike]))
    assert rule.differs(np.array([answer, answer]), np.array([alike, other]))


def test_in_json_only_floats_may_move():
    tensor = TensorType("entities", "JSON", (BATCH,))
    rule = Rule(tensor, kind_of(tensor))
    entity = {"word": "Paris", "start": 100, "score": 0.9}

    def differs(*entities):
        return rule.differs(encode_values([[entity]], 1), encode_values([list(entities)], 1))

    assert not differs(entity | {"score": 0.91})
    assert differs(entity | {"score": 0.7}) and differs(entity | {"start": 101}) and differs(entity, entity)
