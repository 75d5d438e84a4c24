"""Where a canary stands. It is kept in `status.canary` and nowhere else, so it outlives the operator."""

from typing import Literal, TypeAlias

from pydantic import ConfigDict

from ensemble_runtime.spec.fields import Section

Phase: TypeAlias = Literal["Pending", "Running", "Waiting", "Paused", "Promoted", "Failed"]


class Figures(Section):
    """What the serving routers have seen of this step."""

    model_config = ConfigDict(validate_by_name=True)

    requests: int
    """The requests and copies that the new revision got."""
    serving_requests: int
    """Those that the serving revision got meanwhile."""
    error_rate: float
    """The share of its requests that the new revision failed."""
    serving_error_rate: float
    """The same for the serving revision."""
    compared: int
    """The copies that both revisions answered."""
    disagreement: float | None = None
    """The share of those answers that differ."""
    median_seconds: float | None = None
    """The new revision's median latency."""
    serving_median_seconds: float | None = None
    """The same for the serving revision."""


class CanaryStatus(Section):
    """The trial of the newest revision."""

    model_config = ConfigDict(validate_by_name=True)

    revision: str
    """The revision on trial."""
    phase: Phase = "Pending"
    """`Pending`: its pods are not up. `Running`: the step's duration has not passed. `Waiting`: the step
    needs more evidence. `Paused`: it needs the annotation. `Promoted` and `Failed` are final."""
    step: int = 1
    """The number of the step, from 1."""
    shadow: int | None = None
    """The step's `shadow`."""
    weight: int | None = None
    """The step's `weight`."""
    since: str | None = None
    """When the step began."""
    message: str = ""
    """What it waits for, or why it ended."""
    skipped: str | None = None
    """Why the shadow steps were left out, if they were."""
    figures: Figures | None = None
    """The comparison so far, or at the end."""
    measured_at: str | None = None
    """When `figures` or `message` last changed."""
    failed_under: str | None = None
    """A hash of the `spec.canary` that it failed. It is tried again when that changes."""

    @property
    def is_in_step(self) -> bool:
        return self.phase in ("Running", "Waiting", "Paused")
