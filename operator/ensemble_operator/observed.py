"""What exists for one EnsembleService, and the questions that decisions ask of it."""

import json
from collections.abc import Iterable

from ensemble_operator.children import PROTOCOL_KEY, RECORD_FILE, Revision
from ensemble_operator.network import has_monitoring_port
from ensemble_operator.objects import (
    CONFIG_MAP,
    DEPLOYMENT,
    POD,
    TEMPLATE_ANNOTATION,
    Object,
    Workload,
    annotation_of,
    condition_of,
    controller_of,
    identity,
    links_of,
    pins_name,
    record_name,
)
from ensemble_operator.template import CONTAINER
from ensemble_runtime.spec.parse import parse_service
from ensemble_runtime.spec.placement import HTTP_PORT, MONITORING_PORT
from ensemble_runtime.spec.problems import SpecError
from ensemble_runtime.spec.service import ROUTER


class Observed:
    def __init__(self, ensemble: Object, labelled: Iterable[Object]) -> None:
        self.ensemble = ensemble
        self.name: str = ensemble["metadata"]["name"]
        self.children: dict[tuple[str, str], Object] = {}  # by kind and name
        self.pods: dict[Workload, list[Object]] = {}  # terminating ones too, finished ones not
        self.ended: dict[Workload, list[Object]] = {}  # finished, and not because we deleted them
        for item in labelled:
            workload = Workload.of(item)
            if item["kind"] != POD.name:
                if controller_of(item).get("uid") == ensemble["metadata"]["uid"]:
                    self.children[identity(item)] = item
            elif workload.revision and item["status"].get("phase") not in ("Succeeded", "Failed"):
                self.pods.setdefault(workload, []).append(item)
            elif workload.revision and "deletionTimestamp" not in item["metadata"]:
                self.ended.setdefault(workload, []).append(item)

    @property
    def deployments(self) -> list[Object]:
        return [child for (kind, _), child in self.children.items() if kind == DEPLOYMENT.name]

    def deployment(self, workload: Workload) -> Object:
        """Empty if there is none, or if it is on its way out."""
        found = self.children.get((DEPLOYMENT.name, workload.object_name(self.name)))
        return found if found and "deletionTimestamp" not in found["metadata"] else {}

    def replicas(self, workload: Workload) -> int:
        return int(self.deployment(workload).get("spec", {}).get("replicas", 0))

    def ready(self, workload: Workload) -> int:
        return int(self.deployment(workload).get("status", {}).get("readyReplicas", 0))

    def staying(self, workload: Workload) -> list[Object]:
        return [pod for pod in self.pods.get(workload, []) if "deletionTimestamp" not in pod["metadata"]]

    def addresses(self, workload: Workload) -> list[str]:
        """Where the workload's ready pods have their metrics."""
        return metrics_addresses(filter(is_ready, self.staying(workload)))

    def started(self, workload: Workload) -> list[Object]:
        """The pods whose startup probe has passed. A router can then answer, though not yet admitted."""
        return list(filter(has_started, self.staying(workload)))

    def able(self, workload: Workload) -> int:
        """How many replicas could take traffic."""
        waiting = len(self.started(workload)) if workload.name == ROUTER else 0
        return max(self.ready(workload), waiting)

    def first_template(self, workload: Workload) -> Object | None:
        return annotation_of(self.deployment(workload), TEMPLATE_ANNOTATION, dict)

    def linked(self) -> set[Workload]:
        """The workloads that some router names, whether it is starting, serving or draining."""
        pods = [pod for pods in self.pods.values() for pod in pods]
        pods += [deployment["spec"]["template"] for deployment in self.deployments]
        return {workload for pod in pods for workload in links_of(pod)}

    def routers(self) -> list[Workload]:
        """Those that have a Deployment."""
        return [w for w in map(Workload.of, self.deployments) if w.name == ROUTER and self.deployment(w)]

    def reported(self) -> Workload:
        """The router that the status says is serving. Its revision is empty if there is none."""
        return Workload(ROUTER, self.ensemble.get("status", {}).get("servingRevision", ""))

    def record(self, router: Workload) -> dict[str, str]:
        return dict(self.children.get((CONFIG_MAP.name, record_name(self.name, router)), {}).get("data", {}))

    def pins(self, workload: Workload) -> dict[str, str]:
        """The digest of each model's artifact, once they are known."""
        return dict(self.children.get((CONFIG_MAP.name, pins_name(self.name, workload)), {}).get("data", {}))

    def recorded(self, router: Workload) -> Revision | None:
        record = self.record(router)
        try:
            service = parse_service(dict(json.loads(record[RECORD_FILE])))
            revision = Revision.of(service, int(record.get(PROTOCOL_KEY, 1)))
        except (KeyError, TypeError, ValueError, SpecError):  # deleted, or edited by hand
            return None
        return revision if (revision.service.metadata.name, revision.router) == (self.name, router) else None

    def revision_of(self, router: Workload, newest: Revision | None) -> Revision | None:
        """The newest spec comes before its record, which may have an earlier scale."""
        return newest if newest and newest.router == router else self.recorded(router)


def metrics_addresses(pods: Iterable[Object]) -> list[str]:
    found = []
    for pod in pods:
        if host := pod["status"].get("podIP"):
            port = MONITORING_PORT if has_monitoring_port(pod) else HTTP_PORT
            found.append(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    return found


def is_ready(pod: Object) -> bool:
    return condition_of(pod, "Ready").get("status") == "True"


def has_started(pod: Object) -> bool:
    containers = pod["status"].get("containerStatuses", [])
    return is_ready(pod) or any(c["name"] == CONTAINER and c.get("started") for c in containers)
