"""A step with `weight`: the candidate answers its share, and its faults reach no caller."""

import json

import httpx
import numpy as np
import pytest
import tritonclient.grpc as triton

from ensemble_runtime.canary.share import Share
from ensemble_runtime.errors import InvalidError, ModelError
from tests.canary.conftest import CANDIDATE, spec
from tests.observing.load import paused
from tests.serving import eventually


def revision(response):
    return response.parameters["revision"]


def test_the_share_holds_on_one_connection_and_each_request_is_counted_once(pair):
    serving, candidate = pair
    serving.split(candidate, weight=30)
    before = [router.metric("ensemble_requests_total") for router in pair]
    answers = [serving.row(100) for _ in range(300)]
    theirs = [answer for answer in answers if revision(answer) == candidate.revision]
    assert 55 < len(theirs) < 125
    assert all(
        answer.outputs["y"][0, 0] == (101 if revision(answer) == candidate.revision else 100)
        for answer in answers
    )
    seen = serving.evidence()
    assert (seen.candidate.requests, seen.serving.requests) == (len(theirs), 300 - len(theirs))
    assert sum(seen.candidate.latencies) == len(theirs) and not seen.candidate.errors
    assert [router.metric("ensemble_requests_total") for router in pair] == [before[0] + 300, before[1]]
    assert serving.metric("ensemble_canary_percent", mode="weight") == 30
    assert "(candidate)" not in serving.http.get(f"{serving.url}/metrics").text


@pytest.mark.parametrize("percent", [0, 1, 10, 50, 90, 100])
def test_the_share_is_of_requests_whatever_the_size_of_their_groups(percent):
    share, sizes = Share(percent), [1, 32, 1, 5] * 20_000
    picked = [size for size in sizes if share.picks(size)]
    assert sum(picked) / sum(sizes) == pytest.approx(percent / 100, abs=0.002)
    assert picked.count(32) / 20_000 == pytest.approx(percent / 100, abs=0.03)


def test_every_interface_reaches_the_candidate(pair):
    serving, candidate = pair
    serving.split(candidate, weight=100)

    def post(path, body):
        return serving.http.post(serving.url + path, json=body).json()

    assert post("/predict", {"x": [100, 200]}) == {"y": [101, 202]}
    assert post("/predict", [{"x": [100, 200]}] * 2) == [{"y": [101, 202]}] * 2
    assert post("/predict/free", [{"x": [100]}, {"x": [100, 200]}]) == [{"y": [101]}, {"y": [101, 202]}]
    assert post("/v1/models/test:predict", {"instances": [[100, 200]]})["predictions"] == [[101, 202]]
    with triton.InferenceServerClient(serving.grpc) as client:
        tensor = triton.InferInput("x", [1, 2], "FP32").set_data_from_numpy(np.float32([[100, 200]]))
        result = client.infer("test", [tensor], outputs=[triton.InferRequestedOutput("y", class_count=1)])
    assert result.as_numpy("y").tolist() == [[b"202.000000:1"]]
    assert result.get_response().parameters["revision"].string_param == candidate.revision
    assert post("/predict?explain=true", {"x": [100, 200]})["y"] == [100, 200]


def stream(router, rows):
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [len(rows), 2], "data": rows}]}
    text = router.http.post(f"{router.url}/v2/models/test/infer_stream", json=body).text
    events = [
        json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line.startswith("data")
    ]
    return sorted(
        (event["parameters"].get("row_offset", 99), event["parameters"]["revision"], str(event["outputs"]))
        for event in events
    )


def test_a_stream_comes_in_the_same_slices_and_from_one_revision(pair):
    serving, candidate = pair
    serving.split(candidate, weight=100)
    rows = [[100, 200]] * 6
    assert stream(serving, rows) == stream(candidate, rows)
    assert [offset for offset, _, _ in stream(serving, rows)] == [0, 4, 99]
    assert {own for _, own, _ in stream(serving, [*rows, [-3, 0]])} == {serving.revision}


def test_a_list_whose_part_the_candidate_fails_is_answered_by_the_serving_revision_alone(pair):
    serving, candidate = pair
    serving.split(candidate, weight=100)
    answer = serving.http.post(f"{serving.url}/predict/free", json=[{"x": [100]}, {"x": [-3, 200]}])
    assert answer.json() == [{"y": [100]}, {"y": [-3, 200]}]


@pytest.mark.parametrize(
    ("first", "kind"),
    [(-2, "invalid"), (-3, "model"), (-4, "deadline"), (-5, "not a number"), (-10, "not a number")],
)
def test_the_serving_revision_answers_what_the_candidate_fails(pair, first, kind):
    serving, candidate = pair
    serving.split(candidate, weight=100)
    answer = serving.row(first, parameters={"timeout": 1_000_000})
    assert (revision(answer), answer.outputs["y"].tolist()) == (serving.revision, [[first, 0]])
    seen = serving.until(lambda seen: seen.candidate.requests)
    assert (seen.candidate.requests, seen.candidate.errors, seen.fallbacks) == (1, 1, 1)
    assert (seen.last_error, seen.candidate.overloads) == (kind, kind == "deadline")


def test_what_is_wrong_for_both_revisions_counts_against_neither(pair):
    serving, candidate = pair
    serving.split(candidate, weight=100)
    with pytest.raises(InvalidError, match="neither takes it"):
        serving.row(-1)
    with pytest.raises(InvalidError, match="expected FP32"):
        serving.call({"x": np.float32([[1, 2, 3]])})
    with pytest.raises(InvalidError, match="the candidate raises on it"):
        serving.row(-9)
    with pytest.raises(ModelError, match="both are broken"):
        serving.row(-7)
    seen = serving.evidence()
    assert (seen.candidate.requests, seen.serving.requests) == (0, 0)


def test_what_both_raise_on_counts_for_both_while_both_have_a_share(pair):
    serving, candidate = pair
    serving.split(candidate, weight=50)
    for _ in range(30):
        with pytest.raises(ModelError):
            serving.row(-7)
    seen = serving.evidence()
    assert seen.candidate.errors and seen.candidate.errors + seen.serving.errors == 30


def test_nan_or_a_mask_that_both_revisions_give_counts_as_an_answer(pair):
    serving, candidate = pair
    serving.split(candidate, weight=100)
    assert np.isnan(serving.row(np.nan).outputs["y"][0, 0])
    assert [revision(serving.row(1, -np.inf)) for _ in range(2)] == [serving.revision, candidate.revision]
    seen = serving.evidence()
    assert (seen.candidate.requests, seen.candidate.errors, sum(seen.candidate.latencies)) == (3, 0, 3)
    assert revision(serving.row(-5, -np.inf)) == serving.revision
    assert serving.evidence().candidate.errors == 1


def test_the_search_for_a_failing_row_adds_no_requests(pair):
    serving, candidate = pair
    serving.split(candidate, weight=50)
    answer = serving.http.post(f"{serving.url}/predict", json=[{"x": [1, 0]}] * 15 + [{"x": [-7, 0]}])
    assert answer.json()["error"].startswith("row 15")
    seen = serving.evidence()
    assert seen.candidate.requests + seen.serving.requests == 1


def test_requests_that_arrive_together_each_get_their_own_answer(pair):
    serving, candidate = pair
    serving.split(candidate, weight=100)
    firsts = [100, -3, 200, -5, 300, -2, 400, 500] * 4
    answers = serving.together([[first, place] for place, first in enumerate(firsts)])
    for place, (first, answer) in enumerate(zip(firsts, answers, strict=True)):
        factor = 1.01 if first > 0 else 1
        np.testing.assert_allclose(answer["y"], [first * factor, place * factor], 1e-6)
    seen = serving.evidence()
    assert (seen.candidate.requests, seen.candidate.errors, seen.fallbacks) == (32, 12, 12)


def test_a_hang_counts_even_if_the_caller_leaves_first(pair):
    serving, candidate = pair
    serving.split(candidate, weight=50)
    while not serving.evidence().serving.requests:
        serving.row(100)
    with pytest.raises(httpx.TimeoutException):
        for _ in range(100):
            serving.http.post(f"{serving.url}/predict", json={"x": [-4, 0]}, timeout=0.6)
    assert serving.until(lambda seen: seen.candidate.errors).last_error == "deadline"


def test_a_frozen_candidate_fails_no_caller_and_soon_gets_nothing(pair):
    serving, candidate = pair
    serving.split(candidate, weight=100)
    with paused(candidate.process.pid):
        assert revision(serving.row(1, parameters={"timeout": 1_000_000})) == serving.revision
        assert serving.until(lambda seen: seen.obstacle == "unreachable").candidate.errors == 1
    serving.until(lambda seen: not seen.obstacle)
    assert revision(serving.row(1)) == candidate.revision


def test_a_candidate_that_dies_with_a_request_fails_no_caller(cluster, pair):
    serving, _ = pair
    doomed = cluster.router(spec(CANDIDATE, timeout="59s")).wait()
    serving.split(doomed, weight=100)
    assert [revision(serving.row(first)) for first in (1, -8)] == [doomed.revision, serving.revision]
    assert revision(serving.row(1)) == serving.revision
    seen = serving.evidence()
    assert (seen.obstacle, seen.unsent, seen.candidate.errors) == ("unreachable", 1, 1)
    assert doomed.address in seen.message


@pytest.mark.parametrize("text", ["", "{", '{"step": "1", "revision": "a", "addresses": ["b"]}', "own"])
def test_without_a_split_that_makes_sense_the_router_serves_alone(pair, text):
    serving, candidate = pair
    serving.split(candidate, weight=100)
    own = {"step": "1", "revision": serving.revision, "addresses": [serving.address], "weight": 100}
    serving.write(json.dumps(own) if text == "own" else text)
    eventually(lambda: not serving.evidence())
    assert revision(serving.row(1)) == serving.revision
    assert not serving.metric("ensemble_canary_percent")


def test_another_revision_at_the_address_gets_nothing_and_neither_does_an_admitted_router(pair):
    serving, candidate = pair
    serving.split(candidate, "unreachable", weight=100, revision="other")
    eventually(lambda: f"it serves revision {candidate.revision}" in serving.log)
    assert revision(serving.row(1)) == serving.revision
    upgrade = {"Connection": "Upgrade", "Upgrade": "ensemble-link"}
    assert serving.http.get(f"{serving.url}/link", headers=upgrade).status_code == 503
    assert serving.http.get(f"{serving.url}/canary").status_code == 404
