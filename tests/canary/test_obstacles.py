"""Side effects, another signature and other keys each keep requests from the candidate, and say so."""

import numpy as np
import pytest

from ensemble_runtime.errors import ModelError, UnauthorizedError
from ensemble_runtime.spec.parse import parse_service
from ensemble_runtime.spec.placement import pods_of
from ensemble_runtime.tensors import strings
from tests.canary.conftest import CANDIDATE, logged, spec
from tests.serving import python_model, service

KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def unbatched(cluster):
    """The serving router, a candidate, and one whose model has no side effects. All demand the same key."""
    specs = [logged("serving"), logged("candidate"), logged("candidate", sideEffects=False)]
    routers = [cluster.router(spec, admitted=not at, keys="sesame") for at, spec in enumerate(specs)]
    return [router.wait() for router in routers]


def call(router, first, file, headers=KEY):
    return router.call({"x": np.float32([[first, 0]]), "file": strings([str(file)], [1])}, headers=headers)


def test_a_model_without_batch_is_called_exactly_once(unbatched, tmp_path):
    serving, candidate, _ = unbatched
    seen = serving.split(candidate, "side-effects", shadow=100)
    assert "'m'" in seen.message and "sideEffects: false" in seen.message
    call(serving, 1, tmp_path / "copied")
    assert serving.evidence().unsent == 1
    serving.split(candidate, weight=100)
    call(serving, 1, tmp_path / "answered")
    with pytest.raises(ModelError):
        call(serving, -3, tmp_path / "failed")
    calls = [(tmp_path / name).read_text().split() for name in ("copied", "answered", "failed")]
    assert calls == [["serving"], ["candidate"], ["candidate"]]
    assert serving.evidence().candidate.errors == 1
    call(serving, -5, tmp_path / "nan")
    assert serving.evidence().last_error == "not a number"


def test_the_rows_of_a_failed_list_are_not_run_again_if_that_has_side_effects(cluster, pair):
    changed = spec(CANDIDATE)
    changed["models"][0]["sideEffects"] = True
    serving, careful = pair[0], cluster.router(changed).wait()
    serving.split(careful, weight=100)
    answer = serving.http.post(f"{serving.url}/predict", json=[{"x": [1, 0]}, {"x": [-7, 0]}])
    assert answer.json()["error"] == "step 'm': model 'm': RuntimeError: broken"
    assert serving.evidence().candidate.requests == 1
    # The other served name has none, so a bad request for it still counts against neither revision.
    serving.split(careful, "side-effects", shadow=100)
    assert serving.http.post(f"{serving.url}/predict/free", json={"x": [-1]}).status_code == 400
    assert not serving.evidence().serving.errors


def test_one_that_has_no_side_effects_is_copied_and_tried_again(unbatched, tmp_path):
    serving, _, candidate = unbatched
    serving.split(candidate, shadow=100)
    call(serving, 1, tmp_path / "copied")
    assert not serving.until(lambda seen: seen.compared).disagreed
    serving.split(candidate, weight=100)
    call(serving, -3, tmp_path / "failed")
    assert (tmp_path / "copied").read_text().split() == ["serving", "candidate"]
    assert (tmp_path / "failed").read_text().split() == ["candidate", "serving"]
    with pytest.raises(UnauthorizedError):
        call(serving, 1, tmp_path / "refused", headers={})


def test_saying_so_reloads_no_model():
    def revisions(**fields):
        models = [python_model("m", "predict = lambda x: x", **fields)]
        return [pod.revision for pod in pods_of(parse_service(service({"models": models})))]

    (model, router), (same_model, other_router) = revisions(), revisions(sideEffects=False)
    assert model == same_model and router != other_router


def test_a_candidate_with_another_signature_gets_nothing(unbatched, pair, tmp_path):
    serving = unbatched[0]
    seen = serving.split(pair[1], "signature", weight=100)
    assert seen.message == "output 'y' of 'test' is FP32 [1, 2], and FP32 [-1, 2] in the candidate"
    assert call(serving, 1, tmp_path / "calls").parameters["revision"] == serving.revision
    assert serving.evidence().unsent == 1


def test_a_candidate_that_would_read_a_row_without_names_in_another_order_gets_nothing(cluster, unbatched):
    reordered = logged("candidate")
    reordered["models"][0]["inputs"].reverse()
    seen = unbatched[0].split(cluster.router(reordered).wait(), "signature", weight=100)
    assert seen.message == "the inputs of 'test' are in another order in the candidate: 'file', 'x'"


def test_a_candidate_that_demands_other_keys_gets_nothing(unbatched, pair):
    serving = pair[0]
    serving.split(unbatched[1], "keys", weight=100)
    assert serving.row(1).parameters["revision"] == serving.revision


def test_a_remote_step_may_have_side_effects_unless_it_says_otherwise(cluster, pair):
    def calling(**fields):
        return {"steps": [{"name": "far", "remote": {"url": pair[1].url, "model": "test", **fields}}]}

    careful, free = cluster.router(calling(), admitted=True), cluster.router(calling(sideEffects=False))
    other = cluster.router(calling() | {"timeout": "59s"})
    assert "'far'" in careful.split(other.wait(), "side-effects", shadow=100).message
    careful.split(free.wait(), shadow=100)
    careful.row(100)
    assert not careful.until(lambda seen: seen.compared).disagreed
