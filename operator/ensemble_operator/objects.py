"""Kubernetes objects as plain data: the kinds that we use, and the names and labels that we give them."""

import hashlib
import json
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ensemble_runtime.spec.service import API_VERSION, GROUP, KIND, PLURAL, ROUTER

Object: TypeAlias = dict[str, Any]
T = TypeVar("T")

SERVICE_LABEL = f"{GROUP}/service"
MODEL_LABEL = f"{GROUP}/model"
REVISION_LABEL = f"{GROUP}/revision"
COMPONENT_LABEL = "app.kubernetes.io/component"
LINKS_ANNOTATION = f"{GROUP}/links"  # on a router's pod: the workloads that it calls
TEMPLATE_ANNOTATION = f"{GROUP}/template"  # on a Deployment: its pod template as first written
ADMITTED_ANNOTATION = f"{GROUP}/admitted"  # on a router's pod: its revision, once that may take traffic
SPLIT_ANNOTATION = f"{GROUP}/split"  # on a serving router's pod: what to send to a canary
PROMOTE_ANNOTATION = f"{GROUP}/promote"  # on the EnsembleService, from its user
MONITORING_ANNOTATION = f"{GROUP}/monitoring-port"  # on a pod that has one; the chart's PodMonitor reads it
ANNOTATIONS_ANNOTATION = f"{GROUP}/annotations"  # on the Service: the keys that came from `spec.service`
PINNED_ANNOTATION = f"{GROUP}/pinned"  # on a pod that started before its artifacts were pinned
SLEEP_ANNOTATION = f"{GROUP}/sleep"  # on a router's pod: the state of each workload that may scale to zero
MANAGER = "ensemble-operator"


class Kind(NamedTuple):
    api_version: str
    name: str
    plural: str

    def object(self, metadata: Object, **fields: Any) -> Object:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **fields}


ENSEMBLE = Kind(API_VERSION, KIND, PLURAL)
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
SERVICE = Kind("v1", "Service", "services")
CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")
BUDGET = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
POLICY = Kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
POD = Kind("v1", "Pod", "pods")
EVENT = Kind("v1", "Event", "events")
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")

CHILDREN = (DEPLOYMENT, SERVICE, CONFIG_MAP, BUDGET, POLICY)
KINDS = {kind.name: kind for kind in (*CHILDREN, ENSEMBLE, POD, EVENT, LEASE)}


class Key(NamedTuple):
    """Names an EnsembleService."""

    namespace: str
    name: str

    @classmethod
    def of(cls, ensemble: Object) -> "Key":
        return cls(ensemble["metadata"]["namespace"], ensemble["metadata"]["name"])


class Workload(NamedTuple):
    """One revision of one pod: a Deployment and the objects that go with it."""

    name: str  # `router`, or the model that hosts the others
    revision: str

    @classmethod
    def of(cls, child: Object) -> "Workload":
        labels = child["metadata"].get("labels", {})
        return cls(labels.get(MODEL_LABEL, ""), labels.get(REVISION_LABEL, ""))

    def selector(self, service: str) -> dict[str, str]:
        return {SERVICE_LABEL: service, MODEL_LABEL: self.name, REVISION_LABEL: self.revision}

    def labels(self, service: str) -> dict[str, str]:
        component = ROUTER if self.name == ROUTER else "model"
        return {**labels_of(service), **self.selector(service), COMPONENT_LABEL: component}

    def object_name(self, service: str) -> str:
        return child_name(f"{service}-{self.name}", self.revision)


def labels_of(service: str) -> dict[str, str]:
    return {SERVICE_LABEL: service, "app.kubernetes.io/managed-by": MANAGER}


def child_name(stem: str, suffix: str) -> str:
    """A DNS label. A stem that has to be cut keeps a hash of the whole, so that long names stay apart."""
    room = 63 - len(suffix) - 1
    if len(stem) > room:
        stem = f"{stem[: room - 9]}-{hashlib.sha256(stem.encode()).hexdigest()[:8]}"
    return f"{stem}-{suffix}"


def record_name(service: str, router: Workload) -> str:
    """The ConfigMap with a revision's spec."""
    return child_name(f"{service}-router", f"{router.revision}-spec")


def pins_name(service: str, workload: Workload) -> str:
    """The ConfigMap with the digests of a workload's artifacts, and its offer if it may sleep."""
    return child_name(f"{service}-{workload.name}", f"{workload.revision}-pins")


def service_port(name: str, number: int) -> Object:
    return {"name": name, "port": number, "targetPort": name, "protocol": "TCP"}


def identity(child: Object) -> tuple[str, str]:
    return child["kind"], child["metadata"]["name"]


def reference_to(ensemble: Object) -> Object:
    name = ensemble["metadata"]["name"]
    uid = ensemble["metadata"]["uid"]
    return {"apiVersion": ENSEMBLE.api_version, "kind": ENSEMBLE.name, "name": name, "uid": uid}


def controller_of(child: Object) -> Object:
    return next((ref for ref in child["metadata"].get("ownerReferences", []) if ref.get("controller")), {})


def condition_of(item: Object, name: str) -> Object:
    return next((c for c in item.get("status", {}).get("conditions", []) if c["type"] == name), {})


def annotation_of(item: Object, name: str, kind: type[T]) -> T | None:
    try:
        value = json.loads(item["metadata"]["annotations"][name])
    except (KeyError, ValueError):
        return None
    return value if isinstance(value, kind) else None


def links_of(pod: Object) -> set[Workload]:
    """The workloads that a router's pod or template calls."""
    return {Workload(*link) for link in annotation_of(pod, LINKS_ANNOTATION, list) or []}


def has_volume(pod: Object, name: str) -> bool:
    """Of a pod or a template."""
    return any(volume["name"] == name for volume in pod["spec"].get("volumes", []))
