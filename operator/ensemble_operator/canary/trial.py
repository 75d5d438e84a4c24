"""A canary in the cluster's terms: what its place asks of the routers, and what the pods say of it.

Only the stored place is acted on. A decision is written to the status, and the reconcile that this write
prompts carries it out, so no kill can come between an action and its record.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pydantic import ValidationError

from ensemble_operator.canary.place import CanaryStatus
from ensemble_operator.canary.promotion import Seen, resumed
from ensemble_operator.children import Revision
from ensemble_operator.objects import PROMOTE_ANNOTATION, SPLIT_ANNOTATION, Object, Workload
from ensemble_operator.observed import Observed
from ensemble_operator.template import CONTAINER, can_split
from ensemble_runtime.spec.canary import Canary
from ensemble_runtime.spec.placement import HTTP_PORT
from ensemble_runtime.spec.service import ROUTER
from ensemble_runtime.spec.split import Evidence, Split

_LOST_WITH_ITS_NODE = ("Unknown", "ContainerStatusUnknown")


class Trial(NamedTuple):
    canary: Canary
    place: CanaryStatus
    serving: Workload  # the routers that split
    split: Split | None  # what they are to do now

    @classmethod
    def of(cls, observed: Observed, newest: Revision, serving: Workload) -> "Trial":
        canary = newest.service.spec.canary or Canary()
        place = resumed(canary, newest.router.revision, _stored(observed))
        if not place.is_in_step:
            return cls(canary, place, serving, split=None)
        split = Split(
            step=f"{place.step}/{len(canary.steps)}",
            revision=place.revision,
            addresses=[f"{newest.router.object_name(observed.name)}:{HTTP_PORT}"],
            weight=place.weight or 0,
            shadow=place.shadow or 0,
            tolerance=canary.tolerance,
            max_latency_ratio=canary.max_latency_ratio,
        )
        return cls(canary, place, serving, split)


def outcome(observed: Observed, newest: Revision | None) -> CanaryStatus | None:
    """What stays in the status when there is no trial. A slip in the spec must not erase a failure."""
    stored = _stored(observed)
    if not stored:
        return None
    if not newest:
        return stored if stored.phase == "Failed" else None
    return stored if stored.phase == "Promoted" and stored.revision == newest.router.revision else None


def splits_to_write(observed: Observed, trial: Trial | None) -> list[tuple[Object, str | None]]:
    """The router pods whose annotation is wrong, each with the right one. A draining router has one too."""
    found = []
    for workload, pods in observed.pods.items():
        split = trial.split.dumps() if trial and trial.split and workload == trial.serving else None
        for pod in pods if workload.name == ROUTER else ():
            if can_split(pod) and pod["metadata"].get("annotations", {}).get(SPLIT_ANNOTATION) != split:
                found.append((pod, split))
    return found


def reporters(observed: Observed, trial: Trial) -> list[str]:
    """The addresses to read evidence from."""
    return observed.addresses(trial.serving) if trial.split and _can_split(observed, trial) else []


def seen(
    observed: Observed,
    trial: Trial,
    changed: Iterable[Workload],
    can_begin: bool,
    reports: Sequence[Evidence | None],
) -> Seen:
    changed = list(changed)
    current = trial.split and (trial.split.revision, trial.split.step)
    since = trial.place.since
    return Seen(
        can_begin=can_begin,
        is_down=not all(map(observed.able, changed)),
        crash=next(_crashes(observed, changed, since), "") if since else "",
        can_split=_can_split(observed, trial),
        routers=len(reports),
        evidence=[each for each in reports if each and (each.revision, each.step) == current],
        promote=observed.ensemble["metadata"].get("annotations", {}).get(PROMOTE_ANNOTATION, ""),
    )


def _stored(observed: Observed) -> CanaryStatus | None:
    with contextlib.suppress(ValidationError):  # there is none, or it was edited by hand
        return CanaryStatus.model_validate(observed.ensemble.get("status", {}).get("canary"))
    return None


def _can_split(observed: Observed, trial: Trial) -> bool:
    deployment = observed.deployment(trial.serving)
    return not deployment or can_split(deployment["spec"]["template"])


def _crashes(observed: Observed, changed: list[Workload], since: str) -> Iterator[str]:
    for workload in changed:
        name = "its router" if workload.name == ROUTER else f"model {workload.name!r}"
        for ended in (ended for pod in observed.staying(workload) for ended in _endings(pod)):
            reason = ended.get("reason", "Error")
            is_recent = (ended.get("finishedAt") or "") >= since  # both are RFC 3339 times in UTC
            if is_recent and ended["exitCode"] and reason not in _LOST_WITH_ITS_NODE:
                last_words = ended.get("message", "").strip()[-500:]
                yield f"{name} exited with code {ended['exitCode']} ({reason}). {last_words}".strip()


def _endings(pod: Object) -> list[Object]:
    servers = [each for each in pod["status"].get("containerStatuses", []) if each["name"] == CONTAINER]
    states = [server.get(field, {}) for server in servers for field in ("state", "lastState")]
    return [state["terminated"] for state in states if "terminated" in state]
