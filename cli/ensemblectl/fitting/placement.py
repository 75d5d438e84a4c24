"""Which colocations and replica counts are worth trying. All pure.

This machine is not the cluster, so a pod that the manifest says anything about stays as it is.
"""

from collections.abc import Iterator, Mapping

from ensemble_runtime.spec.model import Model
from ensemble_runtime.spec.placement import pods_of
from ensemble_runtime.spec.pod import PodSettings
from ensemble_runtime.spec.service import ROUTER, EnsembleService
from ensemble_runtime.spec.wiring import optional_models, steps_of
from ensemblectl.fitting.settings import Change, Untried

# Beside more compute than this, a hop between processes is not a tenth of a request.
_MOST_SECONDS_TO_COLOCATE = 0.001
_OF_A_MODELS_POD = ("requirements", "workers")


def colocations(service: EnsembleService, seconds: float) -> Iterator[Change | Untried]:
    """With the router, and with each other. `seconds` is the compute of one request."""
    spec = service.spec
    pods = pods_of(service)[:-1]
    if pods and seconds > _MOST_SECONDS_TO_COLOCATE:
        yield Untried("colocation", "", "the models take much longer than a hop between pods")
        return
    optional = optional_models(steps_of(spec))
    names = []
    for pod in pods:
        if field := next(_set_fields(pod.settings), None):
            yield Untried("colocation", pod.name, f"its pod has its own `{field}`")
        elif len(pod.models) > 1:
            yield Untried("colocation", pod.name, "the manifest sets it")
        elif pod.name in optional:
            yield Untried("colocation", pod.name, "the service is meant to survive its failure")
        else:
            names.append(pod.name)
    if names and not spec.router.written():
        yield Change("colocation", dict.fromkeys(names, ROUTER))
    elif len(names) > 1:
        yield Change("colocation", dict.fromkeys(names[1:], names[0]))
    elif names:
        yield Untried("colocation", names[0], "the router's pod has settings of its own")


def replica_counts(
    service: EnsembleService, shares: Mapping[str, float], cores: int
) -> Iterator[Change | Untried]:
    """2, 4 and so on for the busiest pod. `shares` are the models' shares of the time."""
    pods = [pod for pod in pods_of(service) if pod.models]
    busiest = max(pods, key=lambda pod: sum(shares[model.name] for model in pod.models))
    fields = set(_set_fields(busiest.settings))
    # Routers are kept busy by the load generator, which then needs a core too.
    free = (
        cores
        - sum(pod.settings.initial_replicas for pod in pods if pod is not busiest)
        - (busiest.name == ROUTER)
    )
    if fields & {"replicas", "autoscaling"}:
        yield Untried("replicas", busiest.name, "the manifest sets it")
    elif fields & {"gpus", "device", "resources", "workers", "podTemplate"}:
        yield Untried(
            "replicas", busiest.name, "only a cluster can give each replica the resources that it asks for"
        )
    elif free < 2:
        yield Untried("replicas", busiest.name, "this machine has too few cores to measure more")
    else:
        yield from (Change("replicas", {busiest.name: 2**power}) for power in range(1, free.bit_length()))


def _set_fields(settings: PodSettings) -> Iterator[str]:
    of_a_pod = {field.alias for field in PodSettings.model_fields.values()}.union(_OF_A_MODELS_POD)
    yield from (field for field in settings.written() if field in of_a_pod)
    if isinstance(settings, Model) and settings.device == "cuda":
        yield "device"
