"""A canary's next place, from its last one and what was seen since. No I/O and no clock."""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from ensemble_operator.canary.comparison import Comparison, compare
from ensemble_operator.canary.place import CanaryStatus, Phase
from ensemble_operator.faults import seconds_between
from ensemble_operator.objects import PROMOTE_ANNOTATION
from ensemble_runtime.spec.canary import Canary
from ensemble_runtime.spec.fields import seconds
from ensemble_runtime.spec.placement import MONITORING_PORT
from ensemble_runtime.spec.split import Evidence

_REFRESH_SECONDS = 15  # between writes of the status that would change only its figures
_DELIVERY_SECONDS = 5  # for the kubelet to show a router its new split


class Seen(NamedTuple):
    can_begin: bool = True  # the new pods have the replicas that a switch asks for
    is_down: bool = False  # one of them has no working replica
    crash: str = ""  # how one of them died since the step began
    can_split: bool = True  # false for serving routers of a release without canaries
    routers: int = 1  # the serving routers that are ready
    evidence: Sequence[Evidence] = ()  # from those of them that have reported on this step
    promote: str = ""  # the annotation


def resumed(canary: Canary, revision: str, stored: CanaryStatus | None) -> CanaryStatus:
    """The stored place if it still fits the spec, and otherwise the beginning."""
    if stored and stored.revision == revision:
        if stored.phase == "Failed":
            fits = stored.failed_under == _hash(canary)
        else:
            shares = [(step.shadow, step.weight) for step in canary.steps[stored.step - 1 : stored.step]]
            fits = stored.phase == "Promoted" or shares == [(stored.shadow, stored.weight)]
        if fits:
            return stored
    first = canary.steps[0]
    message = "waiting for the new pods"
    return CanaryStatus(revision=revision, shadow=first.shadow, weight=first.weight, message=message)


def advance(canary: Canary, place: CanaryStatus, seen: Seen, now: str) -> CanaryStatus:
    """`place` comes from `resumed`."""
    if place.phase in ("Promoted", "Failed"):
        return place
    if seen.crash:
        return _failed(canary, place, seen.crash)
    if place.phase == "Pending":
        return _begin(canary, place, place.step, seen, now) if seen.can_begin else place

    comparison = compare(canary, canary.steps[place.step - 1], seen.evidence)
    measured = place.model_copy(update={"figures": comparison.figures, "measured_at": now})
    if proven := [breach.message for breach in comparison.breaches if breach.is_significant]:
        errors = [each.last_error for each in seen.evidence if each.last_error]
        last_error = [f"its last error was of the kind {errors[0][:100]!r}"] if errors else []
        return _failed(canary, measured, "; ".join(proven + last_error))
    if seen.is_down:  # an eviction is not the revision's fault
        return _moved(measured, "Pending", "a new pod is gone; the step starts again when it is back")
    if _approved_steps(canary, place, seen) >= place.step:
        return _begin(canary, measured, place.step + 1, seen, now)
    if reason := _reason_to_skip(canary, place, seen):
        return _begin(canary, place.model_copy(update={"skipped": reason}), place.step + 1, seen, now)
    if not (wait := _wait(canary, place, seen, comparison, now)):
        return _begin(canary, measured, place.step + 1, seen, now)
    phase, message = wait
    is_fresh = seconds_between(place.measured_at or now, now) < _REFRESH_SECONDS
    is_early = seconds_between(place.since or now, now) < _DELIVERY_SECONDS
    if (phase == place.phase and is_fresh) or (is_early and _is_settling(seen)):
        return place
    moved = _moved(measured, phase, f"{_describe(canary, place)}: {message}")
    # Without traffic a step may last for weeks, and the time alone is not worth a write.
    has_news = moved.model_copy(update={"measured_at": place.measured_at}) != place
    return moved if has_news else place


def seconds_until_next_look(place: CanaryStatus, now: str) -> float:
    """A badly broken revision shows itself in a step's first seconds, so those are watched most closely."""
    return min(max(seconds_between(place.since or now, now) / 10, 1), 5)


def _wait(
    canary: Canary, place: CanaryStatus, seen: Seen, comparison: Comparison, now: str
) -> tuple[Phase, str] | None:
    """Why the step cannot end yet."""
    if obstacle := _lasting_obstacle(seen):
        return "Paused", f"nothing can be compared, since {obstacle}. {_how_to_promote(place)}"
    duration = canary.steps[place.step - 1].duration
    lack = _lack(canary, place, seen, comparison)
    if duration is None:
        return "Paused", f"{lack or 'it is within the limits'}. {_how_to_promote(place)}"
    if seconds_between(place.since or now, now) < seconds(duration):
        return "Running", lack or "it is within the limits"
    return ("Waiting", lack) if lack else None


def _lack(canary: Canary, place: CanaryStatus, seen: Seen, comparison: Comparison) -> str | None:
    """What keeps the evidence from clearing the revision."""
    if not seen.routers:
        return "the serving revision has no ready router to split the requests"
    if silent := seen.routers - len(seen.evidence):  # they may have seen the worst of it
        return f"no report yet from port {MONITORING_PORT} of {silent} of {seen.routers} serving routers"
    if blocked := [each for each in seen.evidence if each.obstacle]:
        return _obstacle(blocked[0])
    # A failure is no evidence in its favour, even while the serving revision fails as often.
    answered = sum(each.candidate.requests - each.candidate.errors for each in seen.evidence)
    count = comparison.figures.compared if place.shadow else answered
    if count < canary.min_requests:
        return f"it has answered {count} of the {canary.min_requests} requests that minRequests asks for"
    if comparison.breaches:
        return f"{comparison.breaches[0].message}, which may be chance; more requests will decide"
    return None


def _is_settling(seen: Seen) -> bool:
    """Whether the routers have yet to take the split up, which is no news in a step's first moments."""
    unreachable = any(each.obstacle == "unreachable" for each in seen.evidence)
    return seen.can_split and (len(seen.evidence) < seen.routers or unreachable)


def _lasting_obstacle(seen: Seen) -> str | None:
    if not seen.can_split:
        return "the serving routers are of a release that cannot split requests"
    lasting = (each for each in seen.evidence if each.obstacle not in (None, "unreachable"))
    return next(map(_obstacle, lasting), None)


def _obstacle(evidence: Evidence) -> str:
    return evidence.message[:500] or str(evidence.obstacle)


def _reason_to_skip(canary: Canary, place: CanaryStatus, seen: Seen) -> str | None:
    """A timed shadow step that side effects rule out gives way, if a weighted step will test the revision."""
    if canary.steps[place.step - 1].duration is None or not any(step.weight for step in canary.steps):
        return None
    return next((_obstacle(each) for each in seen.evidence if each.obstacle == "side-effects"), None)


def _approved_steps(canary: Canary, place: CanaryStatus, seen: Seen) -> int:
    """`<revision>` ends every step, and `<revision>/<number>` those up to that number."""
    revision, slash, number = seen.promote.strip().partition("/")
    if revision != place.revision:
        return 0
    if not slash:
        return len(canary.steps)
    return int(number) if number.isdecimal() and len(number) < 10 else 0


def _begin(canary: Canary, place: CanaryStatus, number: int, seen: Seen, now: str) -> CanaryStatus:
    approved = _approved_steps(canary, place, seen)
    number = max(number, approved + 1)
    if number > len(canary.steps):
        how = f"was promoted by the annotation {PROMOTE_ANNOTATION}" if approved >= place.step else "passed"
        return _moved(place, "Promoted", f"revision {place.revision} {how}")
    step = canary.steps[number - 1]
    begun = CanaryStatus(
        revision=place.revision,
        step=number,
        shadow=step.shadow,
        weight=step.weight,
        since=now,
        skipped=place.skipped,
        measured_at=now,
    )
    message = _describe(canary, begun)
    if place.skipped:
        message += f". Shadow steps are skipped: {place.skipped}"
    return _moved(begun, "Running", message)


def _failed(canary: Canary, place: CanaryStatus, cause: str) -> CanaryStatus:
    message = f"revision {place.revision} failed step {place.step}/{len(canary.steps)}: {cause}"
    return _moved(place, "Failed", message).model_copy(update={"failed_under": _hash(canary)})


def _moved(place: CanaryStatus, phase: Phase, message: str) -> CanaryStatus:
    return place.model_copy(update={"phase": phase, "message": message})


def _describe(canary: Canary, place: CanaryStatus) -> str:
    share = f"shadow {place.shadow}%" if place.shadow else f"weight {place.weight}%"
    return f"revision {place.revision} is at step {place.step}/{len(canary.steps)}, {share}"


def _how_to_promote(place: CanaryStatus) -> str:
    return f"To promote it, annotate the service with {PROMOTE_ANNOTATION}={place.revision}"


def _hash(canary: Canary) -> str:
    return hashlib.sha256(json.dumps(canary.written(), sort_keys=True).encode()).hexdigest()[:10]
