"""The objects that an EnsembleService becomes. Spec in, objects out."""

import json
from typing import NamedTuple

from ensemble_operator import network, public
from ensemble_operator.objects import (
    BUDGET,
    CONFIG_MAP,
    DEPLOYMENT,
    SERVICE,
    TEMPLATE_ANNOTATION,
    Object,
    Workload,
    record_name,
    service_port,
)
from ensemble_operator.settings import Settings
from ensemble_operator.template import (
    ADMITTED_FOLDER,
    ADMITTED_KEY,
    CONFIG_FILE,
    KEYS_FOLDER,
    PINS_FOLDER,
    SLEEP_FOLDER,
    needs_pins,
    pod_template,
)
from ensemble_runtime.spec.placement import (
    HTTP_PORT,
    LINK_PROTOCOL,
    MONITORING_PORT,
    PodDefinition,
    config_of,
    pods_of,
)
from ensemble_runtime.spec.problems import Problem, SpecError
from ensemble_runtime.spec.service import ROUTER, EnsembleService

RECORD_FILE = "service.json"
PROTOCOL_KEY = "link-protocol"
_DNS_SECONDS = 35  # cluster DNS commonly caches for 30
BARE_PATH_ADVICE = (
    "a path works with `ensemblectl run` only; in a cluster use configmap://name/key, pvc://claim/path, "
    "hf://, s3://, gs://, az://, https://, or file:///path for a file in the image"
)


class Revision(NamedTuple):
    """A service as a cluster can run it."""

    service: EnsembleService
    pods: dict[Workload, PodDefinition]  # the router is last
    link_protocol: int  # that of the release which made its pods

    @classmethod
    def of(cls, service: EnsembleService, link_protocol: int = LINK_PROTOCOL) -> "Revision":
        if problems := [
            Problem(("spec", "models", index, "uri"), BARE_PATH_ADVICE)
            for index, model in enumerate(service.spec.models)
            if model.uri and model.scheme is None
        ]:
            raise SpecError(problems)
        pods = {Workload(pod.name, pod.revision): pod for pod in pods_of(service, link_protocol)}
        return cls(service, pods, link_protocol)

    @property
    def router(self) -> Workload:
        return next(reversed(self.pods))


def render(service: EnsembleService, settings: Settings) -> list[Object]:
    """What a new service gets, less the owner references."""
    revision = Revision.of(service)
    name = service.metadata.name
    found = [
        public.service(name, service.spec.service),
        network.policy(name, settings),
        record(revision, admitted=True),
    ]
    for pod in revision.pods.values():
        template = pod_template(service, pod, settings)
        found += workload_objects(service, pod, template, pod.settings.initial_replicas)
    return found


def record(revision: Revision, admitted: bool) -> Object:
    """The spec of a revision, so that it can be repaired and scaled after the user has written another."""
    service = revision.service
    name = revision.service.metadata.name
    written = {**service.written(), "metadata": {"name": name}}
    data = {RECORD_FILE: json.dumps(written, sort_keys=True), PROTOCOL_KEY: str(revision.link_protocol)}
    if admitted:
        data[ADMITTED_KEY] = revision.router.revision
    return CONFIG_MAP.object(
        {"name": record_name(name, revision.router), "labels": revision.router.labels(name)},
        data=data,
    )


def headless_service(service: str, workload: Workload, opaque_ports: str | None = None) -> Object:
    """How routers find a model's replicas, or a canary's routers."""
    metadata: Object = {"name": workload.object_name(service), "labels": workload.labels(service)}
    if opaque_ports:  # Linkerd wants a pod and its Service to agree on this
        metadata["annotations"] = {network.OPAQUE_PORTS: opaque_ports}
    port = {**service_port("http", HTTP_PORT), "appProtocol": "tcp"}  # or Istio would parse it as HTTP
    # The handshake admits replicas, so a router need not wait for readiness to reach DNS.
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": workload.selector(service)}
    return SERVICE.object(metadata, spec={**spec, "ports": [port]})


def workload_objects(
    service: EnsembleService, pod: PodDefinition, template: Object, replicas: int
) -> list[Object]:
    name = service.metadata.name
    workload = Workload(pod.name, pod.revision)
    selector = workload.selector(name)
    metadata = {"name": workload.object_name(name), "labels": workload.labels(name)}
    config = config_of(service, pod, lambda p: [f"{Workload(*p[:2]).object_name(name)}:{HTTP_PORT}"])
    if pod.name == ROUTER:
        config = config.model_copy(update={"admitted": ADMITTED_FOLDER, "sleep": SLEEP_FOLDER})
    config = config.model_copy(update={"monitoring_port": MONITORING_PORT})
    if needs_pins(pod):
        config = config.model_copy(update={"pins": PINS_FOLDER})
    if service.spec.auth:
        config = config.model_copy(update={"keys": KEYS_FOLDER})
    found = [CONFIG_MAP.object(metadata, immutable=True, data={CONFIG_FILE: config.dumps()})]
    if pod.name != ROUTER:
        opaque = template["metadata"].get("annotations", {}).get(network.OPAQUE_PORTS)
        found.append(headless_service(name, workload, opaque))
    if replicas > 1:  # a budget for one replica would either protect nothing or block every node drain
        budget = {"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
        found.append(BUDGET.object(metadata, spec={**budget, "selector": {"matchLabels": selector}}))
    deployment = DEPLOYMENT.object(
        {**metadata, "annotations": {TEMPLATE_ANNOTATION: json.dumps(template, sort_keys=True)}},
        spec={
            "replicas": replicas,
            "selector": {"matchLabels": selector},
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
            "revisionHistoryLimit": 1,
            "template": template,
        },
    )
    if pod.name != ROUTER:
        # A replaced pod stays until routers can have found the new one. Our own decisions count ready
        # replicas, which this does not delay.
        deployment["spec"]["minReadySeconds"] = _DNS_SECONDS
    return [*found, deployment]
