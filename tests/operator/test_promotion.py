"""A canary's decisions, on simulated evidence."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from ensemble_operator.canary.comparison import is_sound
from ensemble_operator.canary.confidence import RISK, share_bounds
from ensemble_operator.canary.promotion import Seen, advance, resumed
from ensemble_runtime.spec.canary import Canary
from ensemble_runtime.spec.split import LATENCY_BOUNDS, Evidence, Tally

NEW = "0123456789"
DEFAULTS = Canary()


def at(seconds):
    return (datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")


def canary(*steps, **limits):
    return Canary.model_validate({"steps": list(steps), **limits})


def timed(seconds):
    return np.bincount(np.searchsorted(LATENCY_BOUNDS, seconds), minlength=len(LATENCY_BOUNDS) + 1)


def tally(requests, errors=0, seconds=0.02):
    return Tally(requests=requests, errors=errors, latencies=timed(np.full(requests, seconds)).tolist())


def report(new=None, old=None, **fields):
    new = new or tally(200)
    fields.setdefault("compared", new.requests - new.errors)
    return Evidence(step="", revision=NEW, epoch="", candidate=new, serving=old or tally(1000), **fields)


def begun(spec=DEFAULTS):
    return advance(spec, resumed(spec, NEW, None), Seen(), at(0))


def after(seconds, *evidence, spec=DEFAULTS, **seen):
    return advance(spec, begun(spec), Seen(evidence=evidence, **seen), at(seconds))


def simulate(rng, step, seconds, errors=(0, 0), disagreement=0, slowdown=1):
    """Give the place and the time at which one step ends, at 20 requests a second and a look every five."""
    spec = canary({**step, "duration": f"{seconds}s"})
    place = begun(spec)
    counts = (100 - step.get("weight", 0), step.get("weight", 100))
    failures, latencies, disagreed = np.zeros(2, int), [0, 0], 0
    for look in range(1, 200):
        failures += rng.binomial(counts, errors)
        disagreed += rng.binomial(100, disagreement)
        for side, scale in enumerate((0.02, 0.02 * slowdown)):
            latencies[side] += timed(scale * rng.lognormal(0, 0.7, counts[side]))
        old, new = (
            Tally(requests=look * count, errors=int(failed), latencies=times.tolist())
            for count, failed, times in zip(counts, failures, latencies, strict=True)
        )
        evidence = report(new, old, compared=look * step.get("shadow", 0), disagreed=disagreed)
        place = advance(spec, place, Seen(evidence=[evidence]), at(5 * look))
        if not place.is_in_step:
            break
    return place, 5 * look


@pytest.mark.parametrize(("overloads", "phase"), [(0, "Failed"), (200, "Running")])
def test_an_overloaded_serving_revision_excuses_only_overloads(overloads, phase):
    old = tally(10_000, errors=3000).model_copy(update={"overloads": 3000})
    new = tally(1000, errors=200).model_copy(update={"overloads": overloads})
    assert after(10, report(new, old)).phase == phase


@pytest.mark.parametrize("step", [{"shadow": 100}, {"weight": 10}], ids=str)
def test_an_equal_revision_passes_although_both_are_noisy(step):
    rng = np.random.default_rng(0)
    disagreement = 0.05 if "shadow" in step else 0
    ends = [simulate(rng, step, 100, (0.03, 0.03), disagreement)[0].phase for _ in range(50)]
    assert "Failed" not in ends and ends.count("Promoted") >= 48


@pytest.mark.parametrize(
    ("step", "flaw", "limit", "seconds"),
    [
        ({"shadow": 100}, {"disagreement": 0.4}, "maxDisagreement", 10),
        ({"shadow": 100}, {"errors": (0, 0.1)}, "maxErrorRate", 60),
        ({"weight": 10}, {"errors": (0, 1)}, "maxErrorRate", 10),
        ({"weight": 50}, {"errors": (0.1, 0.4)}, "maxErrorRate", 60),
        ({"weight": 10}, {"slowdown": 8}, "maxLatencyRatio", 40),
    ],
    ids=str,
)
def test_a_bad_revision_fails_long_before_its_step_would_end(step, flaw, limit, seconds):
    rng = np.random.default_rng(0)
    for _ in range(20):
        place, took = simulate(rng, step, 300, **flaw)
        assert place.phase == "Failed" and limit in place.message and took <= seconds


def test_a_share_at_the_limit_is_not_ruled_out_by_looking_after_every_request():
    """An ordinary test of the same risk, repeated like this, raises false alarms."""
    counts = np.arange(1, 1001)
    hits = np.random.default_rng(0).binomial(1, 0.1, (5000, len(counts))).cumsum(axis=1)
    worst = hits.max(axis=0)
    assert all(share_bounds(int(most), int(n))[0] <= 0.1 for most, n in zip(worst, counts, strict=True))
    assert RISK == 1e-4 and (hits > 0.1 * counts + 3.72 * np.sqrt(0.09 * counts)).any(axis=1).sum() > 20


def test_the_default_steps_follow_each_other_and_end_in_a_promotion():
    place, visited = begun(), []
    for seconds in (300, 600, 900):
        visited.append((place.step, place.shadow, place.weight))
        assert advance(DEFAULTS, place, Seen(evidence=[report()]), at(seconds - 1)).step == place.step
        place = advance(DEFAULTS, place, Seen(evidence=[report()]), at(seconds))
    assert visited == [(1, 100, None), (2, None, 10), (3, None, 50)]
    assert (place.phase, place.figures.requests) == ("Promoted", 200)


@pytest.mark.parametrize(
    ("evidence", "seen", "why"),
    [
        ([report(tally(0))], {}, "0 of the 100 requests"),
        ([report(tally(99))], {}, "99 of the 100 requests"),
        ([report(disagreed=24)], {}, "12.0% of 200 compared answers differ"),
        ([report(tally(200, errors=4))], {}, "may be chance"),
        ([report()], {"routers": 2}, "1 of 2 serving routers"),
        ([], {"routers": 0}, "no ready router"),
        ([report(obstacle="unreachable", message="no link")], {}, "no link"),
    ],
)
def test_a_step_that_is_not_cleared_outlasts_its_duration_and_says_why(evidence, seen, why):
    place = after(3000, *evidence, **seen)
    assert (place.phase, place.step) == ("Waiting", 1) and why in place.message


def test_routers_get_a_moment_to_report_before_their_silence_is_news():
    spec = canary({"weight": 10, "duration": "0s"})
    assert [after(seconds, spec=spec).phase for seconds in (1, 9)] == ["Running", "Waiting"]


def test_the_routers_evidence_adds_up():
    assert after(300, report(tally(50)), report(tally(50)), routers=2).step == 2
    assert after(1, *[report(tally(3), disagreed=3)] * 3, routers=4).phase == "Failed"


def test_errors_count_only_above_the_serving_revisions_own():
    assert after(300, report(tally(1000, 300), tally(1000, 295))).step == 2
    assert after(300, report(tally(1000, 300), tally(1000, 0))).phase == "Failed"


def test_an_outage_that_fails_both_revisions_promotes_nothing():
    spec = canary({"weight": 50, "duration": "1m"})
    place = after(60, report(tally(500, errors=497), tally(500, errors=497)), spec=spec)
    assert place.phase == "Waiting" and "answered 3 of the 100 requests" in place.message


def test_a_weight_of_100_leaves_no_baseline_and_still_fails():
    spec = canary({"weight": 100, "duration": "1m"})
    assert after(1, report(tally(50, 50), tally(0)), spec=spec).phase == "Failed"


@pytest.mark.parametrize(
    ("old", "new", "slack", "passes"),
    [(0.0005, 0.004, 0, True), (0.0005, 0.01, 0, False), (0.0005, 0.01, 0.01, True), (0.1, 0.16, 0, True)],
)
def test_latency_has_a_floor_under_its_ratio(old, new, slack, passes):
    place = after(300, report(tally(200, seconds=new), tally(200, seconds=old), latency_slack=slack))
    assert (place.step, place.phase) == ((2, "Running") if passes else (1, "Failed"))


def test_a_slow_tail_fails_although_the_median_is_level():
    new = Tally(requests=1000, latencies=timed([0.02] * 800 + [1] * 200).tolist())
    assert "95th percentile" in after(1, report(new)).message


@pytest.mark.parametrize(
    ("annotation", "phase", "step"),
    [
        ("", "Paused", 1),
        ("9876543210", "Paused", 1),
        (f"{NEW}/x", "Paused", 1),
        (f"{NEW}/1", "Running", 2),
        (f"{NEW}/2", "Running", 3),
        (NEW, "Promoted", 1),
    ],
)
def test_the_annotation_ends_the_steps_that_it_names(annotation, phase, step):
    spec = canary({"weight": 1}, {"weight": 10, "duration": "1h"}, {"weight": 50})
    place = after(9999, report(tally(0)), spec=spec, promote=annotation)
    assert (place.phase, place.step) == (phase, step)


def test_the_annotation_overrides_neither_a_breach_nor_missing_pods():
    failed = after(1, report(disagreed=200), promote=NEW)
    assert failed.phase == "Failed" and advance(DEFAULTS, failed, Seen(promote=NEW), at(2)) == failed
    pending = resumed(DEFAULTS, NEW, None)
    assert advance(DEFAULTS, pending, Seen(can_begin=False, promote=NEW), at(0)) == pending


@pytest.mark.parametrize(
    "seen", [{"can_split": False}, {"evidence": [report(obstacle="signature", message="it lacks y")]}]
)
def test_a_revision_that_cannot_be_compared_waits_for_the_annotation(seen):
    spec = canary({"weight": 10, "duration": "1s"}, minRequests=0)
    place = advance(spec, begun(spec), Seen(**seen), at(999))
    assert place.phase == "Paused" and f"ensembleserving.io/promote={NEW}" in place.message
    assert advance(spec, place, Seen(**seen, promote=NEW), at(1000)).phase == "Promoted"


def test_side_effects_skip_a_shadow_step_only_if_a_weight_will_test_the_revision():
    blocked = report(tally(0), obstacle="side-effects", message="step 'mail' may have side effects")
    place = after(1, blocked)
    assert (place.step, place.skipped) == (2, blocked.message) and blocked.message in place.message
    for steps in ([{"shadow": 100, "duration": "1s"}], [{"shadow": 100}, {"weight": 5}]):
        place = after(9, blocked, spec=canary(*steps))
        assert (place.phase, place.step) == ("Paused", 1) and blocked.message in place.message


def test_a_lost_pod_starts_the_step_again_and_a_crash_fails_it():
    second = after(300, report())
    waiting = advance(DEFAULTS, second, Seen(is_down=True, evidence=[report()]), at(900))
    assert (waiting.phase, waiting.step) == ("Pending", 2)
    again = advance(DEFAULTS, waiting, Seen(), at(950))
    assert (again.phase, again.step, again.since) == ("Running", 2, at(950))
    assert advance(DEFAULTS, waiting, Seen(crash="it exited"), at(950)).phase == "Failed"


def test_figures_alone_change_the_status_only_now_and_then():
    places = [begun()]
    for second in range(1, 300):
        places.append(advance(DEFAULTS, places[-1], Seen(evidence=[report(tally(second))]), at(second)))
    assert len(set(places)) == 20


def test_a_step_without_traffic_leaves_the_status_alone_until_a_request_comes():
    waiting = after(300, report(tally(0)))
    assert advance(DEFAULTS, waiting, Seen(evidence=[report(tally(0))]), at(9000)) == waiting
    assert advance(DEFAULTS, waiting, Seen(evidence=[report(tally(1))]), at(9000)).figures.requests == 1


def test_an_edit_keeps_the_place_only_while_it_fits():
    second, failed = after(300, report()), after(1, report(disagreed=200))
    looser = Canary.model_validate({"maxDisagreement": 0.5})
    assert resumed(looser, NEW, second) == second and resumed(DEFAULTS, NEW, failed) == failed
    for spec, revision, stored in [
        (DEFAULTS, "9876543210", second),
        (canary({"weight": 10}), NEW, second),
        (looser, NEW, failed),
    ]:
        place = resumed(spec, revision, stored)
        assert (place.revision, place.phase, place.step) == (revision, "Pending", 1)


def test_impossible_evidence_is_not_believed():
    assert is_sound(report())
    for new in (tally(1, errors=2), Tally(requests=2**70), Tally(latencies=[-1]), Tally(latencies=[1] * 200)):
        assert not is_sound(report(new, compared=0))
    assert not is_sound(report(disagreed=201))
