"""Which settings `fit` proposes, and which it keeps, given their timings."""

import numpy as np
import pytest

from ensemble_runtime.errors import LoadError
from ensemble_runtime.spec.model import Model
from ensemble_runtime.spec.service import EnsembleService
from ensemblectl.fitting import bound
from ensemblectl.fitting.placement import colocations, replica_counts
from ensemblectl.fitting.settings import Change, Observed, Untried, model_changes, with_changes
from ensemblectl.fitting.settings_summary import parts_of
from ensemblectl.fitting.trial import Trial
from ensemblectl.fitting.trying import Tuned
from ensemblectl.fitting.tuning import Attempt, Measurement, kept, speedup, tune
from tests.serving import service

COMPILE = Change("compile", {"a": True, "b": True})
BATCH = Change("batch-size", {"a": 8})
INT8 = Change("precision", {"a": "int8", "b": "int8"})


def manifest(a=(), b=(), **spec):
    models = [{"name": "a", "uri": "a.pt2", **dict(a)}, {"name": "b", "uri": "b.pt2", **dict(b)}]
    return service({"models": models, "combine": {"method": "mean"}, **spec})


def changes_in(proposed):
    return [each for each in proposed if isinstance(each, Change)]


@pytest.mark.parametrize(
    ("rounds", "differing", "verdict"),
    [
        ([0.8, 0.81, 0.79], 0, "kept"),
        ([0.95, 0.95, 0.95], 0, "not 10% faster"),
        ([0.5, 1.2, 0.8], 0, "within noise"),
        ([0.5, 0.5, 0.5], 0.1, "answers differ"),
    ],
)
def test_a_change_must_gain_a_tenth_beyond_noise_and_keep_the_answers(rounds, differing, verdict):
    def measure(changes):
        return Measurement(rounds, differing) if changes else Measurement([1, 1.01, 0.99])

    (attempt,) = tune(None, [BATCH], measure, lambda: True)
    assert attempt.verdict == verdict


@pytest.mark.parametrize(
    "slowdowns",
    [(2, 1, 1, 1), (2, 1, 2, 2), (3, 2, 1, 1)],
    ids=["busy at the start", "idle for one load", "ever less busy"],
)
def test_a_harmful_change_is_not_kept_because_other_work_came_and_went(slowdowns):
    loads = iter(slowdowns)

    def measure(changes):
        return Measurement([next(loads) * (1.2 if changes else 1)] * 6)

    (attempt,) = tune(None, [BATCH], measure, lambda: True)
    assert attempt.verdict == "within noise"


def test_the_summary_says_what_to_do_about_noise():
    tuned = Tuned({}, Trial([1], 1, []), attempts=[Attempt(BATCH, "within noise", 1.2)])
    assert "again with nothing else running" in list(parts_of(tuned, 0.005))[-1]


def test_no_more_replicas_are_started_once_they_have_stopped_helping():
    def measure(changes):
        return Measurement([0.5, 0.5] if changes else [1, 1])

    attempts = tune(None, [Change("replicas", {"a": n}) for n in (2, 4, 8, 16)], measure, lambda: True)
    assert [attempt.verdict for attempt in attempts] == ["kept", "not 10% faster"]


def test_noise_alone_is_almost_never_taken_for_a_gain():
    timings = np.random.default_rng(0).lognormal(sigma=0.15, size=(1000, 2, 6)).tolist()
    assert np.mean([speedup(*pair)[1] >= 1.1 for pair in timings]) < 0.01


def test_each_change_must_beat_those_that_were_kept_until_the_time_is_up():
    clock = iter([True, True, False])

    def measure(changes):
        return Measurement([0.5, 0.5] if changes else [1, 1])

    attempts = tune([1, 1], [BATCH, INT8, COMPILE], measure, lambda: next(clock))
    assert [attempt.verdict for attempt in attempts] == ["kept", "not 10% faster", "out of time"]


def test_a_model_that_refuses_int8_does_not_keep_it_from_the_others():
    def measure(changes):
        if any("a" in change.values for change in changes):
            raise LoadError("refused")
        return Measurement([0.5, 0.5] if changes else [1, 1])

    assert kept(tune([1, 1], [INT8], measure, lambda: True)) == [INT8.only_for(["b"])]


def test_int8_takes_the_place_of_compile():
    a, b = with_changes(manifest(), [COMPILE, INT8.only_for(["a"])])["spec"]["models"]
    assert (a.get("compile"), a["precision"], b["compile"]) == (None, "int8", True)


@pytest.mark.parametrize(
    ("entry", "device", "reason"),
    [
        ({"compile": False, "precision": "native", "batching": {"maxBatchSize": 32}}, "cpu", "manifest sets"),
        ({"gpus": 1}, None, "asks for a GPU"),
    ],
)
def test_a_model_keeps_what_its_entry_says_and_gets_nothing_from_the_wrong_device(entry, device, reason):
    models = [
        Observed(Model(name=name), d, 32, True, False, 0.5) for name, d in (("a", device), ("b", "cpu"))
    ]
    proposed = list(model_changes(manifest(a=entry), models, in_flight=64))
    assert [change.values for change in changes_in(proposed)] == [{"b": v} for v in (True, 64, 8, "int8")]
    untried = {each.group for each in proposed if isinstance(each, Untried) and reason in each.reason}
    assert untried == {"compile", "batch-size", "precision"}


@pytest.mark.parametrize(
    "own",
    [
        {"gpus": 1},
        {"device": "cuda"},
        {"image": "mine"},
        {"requirements": ["timm"]},
        {"resources": {"limits": {"memory": "1Gi"}}},
        {"replicas": 2},
    ],
    ids=str,
)
def test_a_pod_with_settings_of_its_own_is_never_colocated(own):
    proposed = list(colocations(EnsembleService.model_validate(manifest(a=own)), seconds=1e-4))
    assert changes_in(proposed) == [Change("colocation", {"b": "router"})]
    assert next(iter(own)) in proposed[0].reason


@pytest.mark.parametrize(
    ("spec", "seconds", "values"),
    [
        ({}, 1e-4, [{"a": "router", "b": "router"}]),
        ({"router": {"replicas": 3}}, 1e-4, [{"b": "a"}]),
        ({"combine": {"method": "mean", "minMembers": 1}}, 1e-4, []),
        ({}, 0.1, []),
    ],
)
def test_quick_models_move_in_with_the_router_or_with_each_other(spec, seconds, values):
    proposed = colocations(EnsembleService.model_validate(manifest(**spec)), seconds)
    assert [change.values for change in changes_in(proposed)] == values


@pytest.mark.parametrize(
    ("entry", "cores", "counts"),
    [({}, 6, [2, 4]), ({}, 2, []), ({"replicas": 1}, 8, []), ({"gpus": 1}, 8, [])],
)
def test_the_busiest_pod_gets_replicas_only_as_far_as_there_are_cores(entry, cores, counts):
    proposed = replica_counts(EnsembleService.model_validate(manifest(b=entry)), {"a": 0.2, "b": 0.8}, cores)
    assert [change.values for change in changes_in(proposed)] == [{"b": count} for count in counts]


def test_copies_of_a_row_are_no_evidence_but_count_when_they_differ():
    assert bound.holds(np.zeros(600, bool), np.arange(600), 0.005, 0.05)
    assert not bound.holds(np.zeros(600, bool), np.arange(600) // 2, 0.005, 0.05)
    keys = np.append(np.arange(3000), np.zeros(100, int))
    assert not bound.holds(keys == 0, keys, 0.005, 0.05)
