"""Which pods a service is made of, what names each revision of them, and what each is told."""

import hashlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from ensemble_runtime.spec.fields import Section
from ensemble_runtime.spec.model import Model
from ensemble_runtime.spec.pod import PodSettings
from ensemble_runtime.spec.service import ROUTER, EnsembleService, Spec

HTTP_PORT = 8000
GRPC_PORT = 8001
MONITORING_PORT = 8002  # probes and metrics
# Raise it when a router can no longer work with the last release's model pods. It is part of every revision,
# so a service's next edit then replaces them all.
LINK_PROTOCOL = 2
# What the operator tells a pod of its container's resources, which `podTemplate` may have patched.
GPUS_VARIABLE = "ENSEMBLE_GPUS"  # a number, or ANY_GPUS
ANY_GPUS = "any"  # those that CUDA finds, which may be none
CPU_REQUEST_VARIABLE = "ENSEMBLE_CPU_REQUEST_MILLICORES"
COMMIT_SUFFIX = ".commit"  # of the file in `PodConfig.pins` with a model's commit on the hub
CONTENT_CHANGED = "the content behind its `uri` has changed"  # a pod's last words, which the operator knows

_SCALE = {"replicas", "autoscaling"}
_PROCEDURE = {"rollout", "canary", "progressDeadline"}  # how a revision is rolled out; no pod needs to know
_WAITING = {"maxQueueDelay", "preferredBatchSizes"}
_POD_SETTINGS = {field.alias for field in PodSettings.model_fields.values()}


class PodDefinition(NamedTuple):
    """One Deployment in a cluster; one process a replica under `run --split`."""

    name: str  # `router`, or the model that hosts the others
    revision: str  # changes with anything the user wrote for this pod, except its scale
    settings: PodSettings
    models: list[Model]


class Link(Section):
    """A model pod, as its router knows it."""

    models: list[str]
    revision: str
    addresses: list[str]  # `host:port`; every address that a host resolves to is a replica


class PodConfig(Section):
    """All that the server program reads. `python -m ensemble_runtime.server FILE` takes it as JSON."""

    service: str
    name: str
    revision: str
    models: list[Model] = []  # those loaded here
    gpus: int = 0
    spec: Spec | None = None  # a router's graph
    links: list[Link] = []

    # The defaults are those of a pod in a cluster.
    host: str | None = None  # every interface
    port: int = HTTP_PORT
    listener: int | None = None  # an inherited socket that is bound to `port`
    grpc_port: int | None = GRPC_PORT  # only a router listens on it
    monitoring_port: int | None = None  # the operator sets it
    mounts: str = "/mnt/ensemble"  # holds configmap/<name>/ and pvc/<claim>/
    admitted: str | None = None  # a folder; the router is not ready until a file in it names its revision
    pins: str | None = None  # a folder with a file for each model, which holds the digest that it must have
    sleep: str | None = None  # a folder that tells a router of pods that may scale to zero; see `sleep.py`
    keys: str | None = None  # a folder of files with a bearer key on each line
    local: bool = False  # started by `ensemblectl run`, which has reserved the ports
    verbose: bool = False  # `run --verbose`
    base: str | None = None  # the folder that bare paths start from
    cpus: float | None = None  # this process's share, where no cgroup says
    worker: int | None = None  # its number, if this process is one of a pod's several

    def dumps(self) -> str:
        return json.dumps(self.written(), sort_keys=True)


def pods_of(service: EnsembleService, link_protocol: int = LINK_PROTOCOL) -> list[PodDefinition]:
    """The model pods, and last the router, whose revision is that of the whole service."""
    spec = service.spec
    auth = spec.auth.written() if spec.auth else None
    # Each is left out at its first value, at which stored services got their revisions.
    shared: dict[str, Any] = {"restart": spec.restart} if spec.restart else {}
    if link_protocol > 1:
        shared["linkProtocol"] = link_protocol
    pods = []
    for host in spec.models:
        if not host.colocate_with:
            models = [host, *(model for model in spec.models if model.colocate_with == host.name)]
            entries = (_read_by_model_pod(model, _SCALE, link_protocol) for model in models)
            written = sorted(entries, key=lambda entry: entry["name"])
            pods.append(PodDefinition(host.name, _hash([written, auth, *shared.items()]), host, models))
    whole = _without(spec, {*_PROCEDURE, "service"})
    whole.update(models=[_without(m, _SCALE) for m in spec.models], router=_without(spec.router, _SCALE))
    inside = [model for model in spec.models if model.colocate_with == ROUTER]
    return [*pods, PodDefinition(ROUTER, _hash(whole | shared), spec.router, inside)]


def config_of(
    service: EnsembleService, pod: PodDefinition, addresses: Callable[[PodDefinition], list[str]]
) -> PodConfig:
    """A pod's configuration. Given the same addresses, it changes only when the pod's revision does."""
    config: dict[str, Any] = {
        "service": service.metadata.name,
        "name": pod.name,
        "revision": pod.revision,
        "gpus": pod.settings.gpus,
        "models": [_read_by_model_pod(model, _POD_SETTINGS) for model in pod.models],
    }
    if pod.name == ROUTER:
        config["models"] = [_without(model, {*_POD_SETTINGS, "expose"}) for model in pod.models]
        config["spec"] = _without(service.spec, {*_PROCEDURE, "restart", "router", "service"})
        config["spec"]["models"] = [_without(m, {*_POD_SETTINGS, "code"}) for m in service.spec.models]
        config["links"] = [
            {"models": [m.name for m in p.models], "revision": p.revision, "addresses": addresses(p)}
            for p in pods_of(service)[:-1]
        ]
    return PodConfig.model_validate(config)


def _read_by_model_pod(model: Model, less: set[Any], link_protocol: int = LINK_PROTOCOL) -> dict[str, Any]:
    """A model's entry without what only its router reads, so that editing that does not reload the model."""
    written = _without(model, {*less, "expose", "sideEffects"})
    if link_protocol > 1 and model.waits_only_in_router:  # the first release hashed these too
        written.pop("batching", None)
        if batching := _without(model.batching, _WAITING):
            written["batching"] = batching
    return written


def _without(section: Section, fields: set[Any]) -> dict[str, Any]:
    return {key: value for key, value in section.written().items() if key not in fields}


def _hash(written: object) -> str:
    return hashlib.sha256(json.dumps(written, sort_keys=True).encode()).hexdigest()[:10]
