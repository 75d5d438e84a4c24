"""What the page shows of a canary: its step, and how the revisions compare in this router."""

import itertools
from typing import Any

from ensemble_runtime.canary.step import CanaryStep
from ensemble_runtime.spec.split import LATENCY_BOUNDS, Tally


def canary_figures(step: CanaryStep | None) -> dict[str, Any] | None:
    if step is None:
        return None
    evidence = step.evidence()
    return evidence.model_dump() | {
        "weight": step.split.weight,
        "shadow": step.split.shadow,
        "serving": _of_revision(evidence.serving),
        "candidate": _of_revision(evidence.candidate),
    }


def _of_revision(tally: Tally) -> dict[str, float | None]:
    return {
        "requests": tally.requests,
        "errors": tally.errors,
        "median": _quantile(tally, 0.5),
        "p95": _quantile(tally, 0.95),
    }


def _quantile(tally: Tally, share: float) -> float | None:
    """The upper bound of its bucket."""
    wanted = share * sum(tally.latencies)
    if not wanted:
        return None
    counts = zip(LATENCY_BOUNDS, itertools.accumulate(tally.latencies), strict=False)
    return next((bound for bound, count in counts if count >= wanted), LATENCY_BOUNDS[-1])
