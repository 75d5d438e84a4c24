"""A step with `shadow`: callers get the serving revision's answers, and the candidate's are compared."""

import json

import numpy as np
import pytest

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError, ModelError
from tests.canary.test_weight import revision, stream
from tests.serving import eventually, python_model


def test_copies_are_compared_and_no_caller_sees_their_answers(pair):
    serving, candidate = pair
    serving.split(candidate, shadow=100)
    rows = [[first, 1] for first in (100, -6, 200, -5, 300, -3, -2, 400)]
    assert [answer["y"] for answer in serving.together(rows)] == rows
    seen = serving.until(lambda seen: (seen.candidate.requests, seen.compared) == (8, 6))
    assert (seen.disagreed, seen.candidate.errors, seen.serving.requests) == (2, 2, 8)
    assert serving.metric("ensemble_canary_disagreed_total") >= 2
    assert sum(seen.candidate.latencies)


def test_a_request_counts_by_the_share_of_its_rows_also_as_a_stream_or_as_top_classes(pair):
    serving, candidate = pair
    serving.split(candidate, shadow=100)
    rows = [[100, 200]] * 7 + [[-6, 200]]
    assert {own for _, own, _ in stream(serving, rows)} == {serving.revision}
    assert serving.until(lambda seen: seen.compared == 1).disagreed == 1 / 8
    body = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [8, 2], "data": rows}],
        "outputs": [{"name": "y", "parameters": {"classification": 2}}],
    }
    serving.http.post(f"{serving.url}/v2/models/test/infer", content=json.dumps(body)).raise_for_status()
    assert serving.until(lambda seen: seen.compared == 2).disagreed == 2 / 8


def test_what_both_raise_on_counts_for_both_and_what_is_invalid_is_not_copied(pair):
    serving, candidate = pair
    serving.split(candidate, shadow=100)
    with pytest.raises(InvalidError):
        serving.row(-1)
    with pytest.raises(ModelError):
        serving.row(-7)
    seen = serving.until(lambda seen: seen.candidate.requests)
    assert (seen.serving.requests, seen.serving.errors, seen.candidate.errors) == (1, 1, 1)


def test_a_candidate_that_hangs_holds_up_nobody_and_gets_a_bounded_number_of_copies(pair):
    serving, candidate = pair
    serving.split(candidate, shadow=100)
    for _ in range(6):
        assert serving.together([[-4, 0]] * 64) == [{"y": [-4, 0]}] * 64
    assert serving.evidence().shed >= 6 * 64 - limits.SHADOWED_REQUESTS - 32
    serving.split(candidate, shadow=100)
    assert revision(serving.row(-4, parameters={"timeout": 300_000})) == serving.revision
    assert serving.until(lambda seen: seen.candidate.errors).last_error == "deadline"


def test_a_quorum_does_not_hide_a_broken_member_and_an_unchanged_pod_serves_both(cluster):
    def ensemble(code):
        models = [
            python_model("shared", "predict = lambda x: x"),
            python_model("changed", code, colocateWith="router"),
        ]
        return {"models": models, "combine": {"method": "mean", "minMembers": 1}}

    serving = cluster.router(ensemble("predict = lambda x: x"), admitted=True)
    candidate = cluster.router(ensemble("def predict(x):\n    assert x[0, 0] != -3\n    return 3 * x"))
    assert serving.config.links == candidate.config.links
    eventually(lambda: serving.wait().metric("ensemble_graph_whole"))
    serving.split(candidate, shadow=100)
    np.testing.assert_array_equal(serving.row(5).outputs["y"], [[5, 0]])
    assert serving.until(lambda seen: seen.compared).disagreed == 1
    serving.split(candidate, weight=100)
    assert serving.row(1).outputs["y"].tolist() == [[2, 0]]
    assert serving.row(-3).parameters == {"revision": candidate.revision, "missing_members": "changed"}
    seen = serving.evidence()
    assert (seen.candidate.errors, seen.last_error) == (1, "missing member")
