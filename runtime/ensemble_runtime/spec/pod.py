"""Pod settings: what `spec.router` and each model with a pod of its own may say."""

import re
from typing import Annotated

from pydantic import Field

from ensemble_runtime.spec.fields import Count, Kubernetes, Section, Timeout

# A whole GPU or a MIG slice, either of which may be shared. NVIDIA's other resources include network cards.
_GPU_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-.+?)(\.shared)?")


class Autoscaling(Section):
    """Scale by measured busy time and queueing."""

    min_replicas: Annotated[int, Field(ge=0, le=2**31 - 1)] = 1
    """The fewest replicas. With 0, an idle model has no pod until its next request. A router needs 1."""
    max_replicas: Count
    """The most replicas."""
    # Exclusive, since the API server truncates the bound to check a whole number, and would let 0 through.
    target_utilization: Annotated[float, Field(gt=0.01, le=1)] = 0.7
    """The share of its time that a replica should be busy: over 0.01, and at most 1."""
    scale_to_zero_after: Timeout | None = None
    """With `minReplicas: 0`: how long the last replica outlives the last request. By default, the operator's
    `scaleDownDelay`, which is 5m."""


class PodSettings(Section):
    """How a pod is scheduled and scaled."""

    gpus: Annotated[int, Field(ge=0, le=64)] = 0
    """How many `nvidia.com/gpu` each replica asks for."""
    replicas: Count | None = None
    """A fixed number of replicas; 1 unless `autoscaling` is set."""
    autoscaling: Autoscaling | None = None
    """Scale with load, in place of `replicas`."""
    resources: Kubernetes | None = None
    """The container's requests and limits. The CPU limit, or else the request, sets the number of threads."""
    image: str | None = None
    """An image to run in place of the operator's default; it must have ensemble-serving installed."""
    env: list[Kubernetes] | None = None
    """The container's environment variables. `run` applies those that have a `value`."""
    env_from: list[Kubernetes] | None = None
    """Secrets and ConfigMaps to read variables from, such as storage credentials."""
    node_selector: dict[str, str] | None = None
    """Labels that the node must have."""
    tolerations: list[Kubernetes] | None = None
    """Taints to tolerate, besides the GPU taint."""
    service_account_name: str | None = None
    """The pod's service account, for workload identity."""
    pod_template: Kubernetes | None = None
    """A patch to the pod template, for all else. The container is named `server`."""

    @property
    def initial_replicas(self) -> int:
        """Never 0, since a pod must show that it loads before it sleeps."""
        return (self.autoscaling.min_replicas if self.autoscaling else self.replicas) or 1

    @property
    def may_sleep(self) -> bool:
        return self.autoscaling is not None and self.autoscaling.min_replicas == 0


def gpus_in(resources: Kubernetes | None) -> int | None:
    """How many GPUs a container's resources ask for. None for a claim or a device that may be one."""
    resources = resources or {}
    limits = resources.get("limits")
    counts = {
        name: int(count)
        for name, count in (limits.items() if isinstance(limits, dict) else ())
        if name.startswith("nvidia.com/") and str(count).isdecimal()
    }
    if gpus := sum(count for name, count in counts.items() if _GPU_RESOURCE.fullmatch(name)):
        return gpus
    return None if resources.get("claims") or any(counts.values()) else 0
