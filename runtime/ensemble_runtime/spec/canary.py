"""The steps and limits of `rollout: Canary`. Only the operator reads them."""

from typing import Annotated

from pydantic import Field

from ensemble_runtime.spec.fields import Duration, Section

Percent = Annotated[int, Field(ge=1, le=100)]
Rate = Annotated[float, Field(ge=0, le=1)]


class CanaryStep(Section):
    """One step of a canary rollout. It has either `shadow` or `weight`."""

    shadow: Percent | None = None
    """The percentage of requests that are copied to the new revision. Callers never get its answers."""
    weight: Percent | None = None
    """The percentage of requests that the new revision answers."""
    duration: Duration | None = None
    """The least time that the step takes, up to 24h. Without it, the step waits for the annotation
    `ensembleserving.io/promote`."""


class Canary(Section):
    """How a new revision is tried before it gets every request. Changing it restarts no pod."""

    steps: Annotated[list[CanaryStep], Field(min_length=1, max_length=32)] = [
        CanaryStep(shadow=100, duration="5m"),
        CanaryStep(weight=10, duration="5m"),
        CanaryStep(weight=50, duration="5m"),
    ]
    """The steps, in order. By default `shadow: 100`, `weight: 10` and `weight: 50`, for 5m each."""
    min_requests: Annotated[int, Field(ge=0, le=2**31 - 1)] = 100
    """How many requests the new revision must answer in each step."""
    max_error_rate: Rate = 0.01
    """The share of its requests that the new revision may fail, above the serving revision's own share."""
    max_disagreement: Rate = 0.1
    """The share of compared answers that may differ in a shadow step."""
    tolerance: Annotated[float, Field(ge=0, le=1000)] = 0.1
    """How far apart two floats that are not class scores may be and still agree, as a share of their size."""
    max_latency_ratio: Annotated[float, Field(ge=1, le=1000)] = 2
    """How many times as long as the serving revision the new one may take."""
