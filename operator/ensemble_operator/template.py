"""The pod template of a router or a model."""

import contextlib
import hashlib
import json
import math
from typing import Any

from ensemble_operator import network
from ensemble_operator.objects import (
    ADMITTED_ANNOTATION,
    LINKS_ANNOTATION,
    SLEEP_ANNOTATION,
    SPLIT_ANNOTATION,
    Object,
    Workload,
    pins_name,
    record_name,
)
from ensemble_operator.settings import Settings
from ensemble_runtime.spec.fields import seconds
from ensemble_runtime.spec.placement import (
    ANY_GPUS,
    CPU_REQUEST_VARIABLE,
    GPUS_VARIABLE,
    GRPC_PORT,
    HTTP_PORT,
    MONITORING_PORT,
    PodConfig,
    PodDefinition,
    pods_of,
)
from ensemble_runtime.spec.pod import gpus_in
from ensemble_runtime.spec.service import ROUTER, EnsembleService
from ensemble_runtime.spec.sleep import NOTICES_FILE
from ensemble_runtime.spec.split import SPLIT_FILE

CONTAINER = "server"
CONFIG_FOLDER = "/etc/ensemble/config"
CONFIG_FILE = "pod.json"
KEYS_FOLDER = "/etc/ensemble/keys"
ADMITTED_FOLDER = "/etc/ensemble/admitted"
ADMITTED_VOLUME = "ensemble-admitted"
ADMITTED_KEY = "admitted"  # in the record of a revision
PINS_FOLDER = "/etc/ensemble/pins"
PINS_VOLUME = "ensemble-pins"
OFFER_KEY = "pod.offer"  # among the pins of a pod that may sleep
SLEEP_FOLDER = "/etc/ensemble/sleep"
SLEEP_VOLUME = "ensemble-sleep"
GPU = "nvidia.com/gpu"

_HOME = "/home/ensemble"
_MOUNTS = PodConfig.model_fields["mounts"].default
_STORAGE = "ephemeral-storage"
_DRAIN_SECONDS = 30  # the longest that a stopping server goes on taking requests, and a margin
_STARTUP_SECONDS = 2 * 3600
_DEFAULT_RESOURCES = {"requests": {"cpu": "100m", "memory": "256Mi"}}

# The lists that `kubectl patch` merges item by item, and the field that tells their items apart.
_MERGE_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "env", "volumes", "imagePullSecrets"), "name"),
    "volumeMounts": "mountPath",
    "ports": "containerPort",
    "topologySpreadConstraints": "topologyKey",
}
_ONE_SOURCE = {
    "volumes",
    "env",
}  # an item of these replaces one of the same name, since two sources would clash


def pod_template(service: EnsembleService, pod: PodDefinition, settings: Settings) -> Object:
    """It does not depend on the pod's scale, so scaling restarts nothing."""
    name = service.metadata.name
    workload = Workload(pod.name, pod.revision)
    wishes = pod.settings
    volumes = _volumes(service, pod)
    container = _container(pod, settings)
    container["volumeMounts"] = [
        {"name": _volume_name(path), "mountPath": path, "readOnly": "emptyDir" not in source}
        for path, source in volumes.items()
    ]
    resources = _final_resources(container, wishes.pod_template)
    if pod.models:
        container["env"] = patched(_resource_variables(resources), container["env"], "env")
    gpu_taint = (
        [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}] if gpus_in(resources) != 0 else []
    )
    if settings.download_storage and _needs_storage(pod):
        container = patched(container, {"resources": {"requests": {_STORAGE: settings.download_storage}}})
    # A model pod outlives edits to `spec.timeout`, so its grace period cannot follow that field. Nor can the
    # period simply be long, because deleting a namespace takes half of the longest among its pods.
    limits = [service.spec.timeout] if pod.name == ROUTER else [model.pass_timeout for model in pod.models]
    longest_call = math.ceil(max(map(seconds, limits)))
    spec = {
        "containers": [container],
        "volumes": [{"name": _volume_name(path), **source} for path, source in volumes.items()],
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        # As process 1, the server would ignore a SIGTERM that came before it had set its handlers.
        "shareProcessNamespace": True,
        "terminationGracePeriodSeconds": _DRAIN_SECONDS + longest_call,
        "topologySpreadConstraints": [
            {
                "topologyKey": key,
                "maxSkew": 1,
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": {"matchLabels": workload.selector(name)},
            }
            for key in ("kubernetes.io/hostname", "topology.kubernetes.io/zone")
        ],
    }
    chosen = {
        "nodeSelector": wishes.node_selector,
        "tolerations": [*gpu_taint, *(wishes.tolerations or [])] or None,
        "serviceAccountName": wishes.service_account_name,
    }
    ours: Object = {"labels": workload.labels(name)}
    if pod.name == ROUTER:
        links = [[model.name, model.revision] for model in pods_of(service)[:-1]]
        ours["annotations"] = {LINKS_ANNOTATION: json.dumps(links)}
    metadata = {"annotations": network.pod_annotations(is_router=pod.name == ROUTER)}
    template = patched({"metadata": metadata, "spec": patched(spec, chosen)}, wishes.pod_template or {})
    return dict(patched(template, {"metadata": ours}))


def needs_pins(pod: PodDefinition) -> bool:
    """Whether it loads content that could change while its revision stays the same."""
    return any(model.uri and model.scheme != "builtin" and not model.sha256 for model in pod.models)


def can_split(pod: Object) -> bool:
    """Of a router's pod or template. Those of earlier releases have no file for a canary's split."""
    return SPLIT_ANNOTATION in json.dumps(pod["spec"].get("volumes", []))


def patched(base: Any, patch: Any, field: str = "") -> Any:
    """A strategic merge: mappings merge, a null removes, and a list replaces unless its items have a key."""
    if isinstance(patch, dict):
        base = base if isinstance(base, dict) else {}
        merged = {**base, **{key: patched(base.get(key), value, key) for key, value in patch.items()}}
        return {key: value for key, value in merged.items() if value is not None}
    key = _MERGE_KEYS.get(field)
    if key and isinstance(patch, list) and all(isinstance(item, dict) for item in patch):
        items = {str(item.get(key)): item for item in base or []}
        for item in patch:
            name = str(item.get(key))
            items[name] = patched(None if field in _ONE_SOURCE else items.get(name), item)
        return list(items.values())
    return patch


def _container(pod: PodDefinition, settings: Settings) -> Object:
    wishes = pod.settings
    needs_frameworks = any(
        model.uri not in ("builtin://tile", "builtin://stitch") or model.code for model in pod.models
    )
    ports = {"http": HTTP_PORT, "grpc": GRPC_PORT} if pod.name == ROUTER else {"http": HTTP_PORT}
    ports["monitoring"] = MONITORING_PORT
    environment = {"HOME": _HOME, "USER": "ensemble", "XDG_CACHE_HOME": f"{_HOME}/.cache"}
    container = {
        "name": CONTAINER,
        "image": settings.runtime_image if needs_frameworks else settings.image,
        "command": ["python", "-m", "ensemble_runtime.server", f"{CONFIG_FOLDER}/{CONFIG_FILE}"],
        "ports": [{"name": name, "containerPort": port, "protocol": "TCP"} for name, port in ports.items()],
        "env": [{"name": name, "value": value} for name, value in environment.items()],
        "resources": _DEFAULT_RESOURCES if wishes.resources is None else wishes.resources,
        "startupProbe": _probe("ready", period=1, failures=_STARTUP_SECONDS),
        "readinessProbe": _probe("ready", period=5, failures=3),
        "livenessProbe": _probe("live", period=10, failures=12),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    if pod.name == ROUTER:
        container["startupProbe"] = _probe("started", period=1, failures=_STARTUP_SECONDS)
        container["readinessProbe"] = _probe("ready", period=1, failures=15)  # often, since it moves traffic
    chosen: Object = {"env": wishes.env or [], "envFrom": wishes.env_from}
    if wishes.gpus:
        chosen["resources"] = {"limits": {GPU: str(wishes.gpus)}}
    if wishes.image:
        chosen["image"] = wishes.image
        if not settings.assigned_users:  # our images name their user, but another may well run as root
            chosen["securityContext"] = {"runAsUser": 65532}
    return dict(patched(container, chosen))


def _needs_storage(pod: PodDefinition) -> bool:
    """Whether the pod downloads something, and its manifest does not say how much room that takes."""
    in_place = (None, "builtin", "configmap", "file", "pvc")
    downloads = any(model.requirements or model.scheme not in in_place for model in pod.models)
    return downloads and _STORAGE not in json.dumps([pod.settings.resources, pod.settings.pod_template])


def _final_resources(container: Object, pod_template: Object | None) -> Object:
    """The container's resources once `podTemplate` has patched them. It may be malformed in any way."""
    template = patched({"spec": {"containers": [container]}}, pod_template or {})
    with contextlib.suppress(LookupError, TypeError, ValueError):
        return dict(template["spec"]["containers"][0]["resources"])
    return {}


def _resource_variables(resources: Object) -> list[Object]:
    """Tell the server of what its cgroup does not show."""
    variables: list[Object] = []
    if (gpus := gpus_in(resources)) != 0:
        variables.append({"name": GPUS_VARIABLE, "value": str(gpus or ANY_GPUS)})
    if resources.get("requests") != _DEFAULT_RESOURCES["requests"]:  # ours says nothing of the model's needs
        request = {"resourceFieldRef": {"resource": "requests.cpu", "divisor": "1m"}}
        variables.append({"name": CPU_REQUEST_VARIABLE, "valueFrom": request})
    return variables


def _probe(check: str, period: int, failures: int) -> Object:
    return {
        "httpGet": {"path": f"/v2/health/{check}", "port": "monitoring"},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _volumes(service: EnsembleService, pod: PodDefinition) -> dict[str, Object]:
    """Each volume's source, by where it is mounted."""
    workload = Workload(pod.name, pod.revision)
    config = workload.object_name(service.metadata.name)
    volumes: dict[str, Object] = {
        CONFIG_FOLDER: {"configMap": {"name": config}},
        _HOME: {"emptyDir": {}},
        "/tmp": {"emptyDir": {}},
    }
    if pod.name == ROUTER:
        volumes[ADMITTED_FOLDER] = _admitted_volume(record_name(service.metadata.name, workload))
        volumes[SLEEP_FOLDER] = _sleep_volume(service)
    if needs_pins(pod):  # the ConfigMap is made once the first replica has loaded
        volumes[PINS_FOLDER] = {
            "configMap": {"name": pins_name(service.metadata.name, workload), "optional": True}
        }
    if service.spec.auth:
        volumes[KEYS_FOLDER] = {"secret": {"secretName": service.spec.auth.secret_name}}
    for model in sorted(pod.models, key=lambda model: model.name):
        source = (model.uri or "").partition("://")[2].partition("/")[0]
        if model.scheme == "configmap":
            volumes[f"{_MOUNTS}/configmap/{source}"] = {"configMap": {"name": source}}
        elif model.scheme == "pvc":
            claim = {"claimName": source, "readOnly": True}
            volumes[f"{_MOUNTS}/pvc/{source}"] = {"persistentVolumeClaim": claim}
    return volumes


def _admitted_volume(record: str) -> Object:
    """Two files, either of which admits a router, and a third with a canary's split.

    The record serves new pods, also while the operator is down. The kubelet takes a minute to show its change
    to a running pod, but shows that of the pod's own annotation at once.
    """
    from_record = {"name": record, "optional": True, "items": [{"key": ADMITTED_KEY, "path": "record"}]}
    from_pod = [
        {"fieldRef": {"fieldPath": f"metadata.annotations['{annotation}']"}, "path": path}
        for annotation, path in ((ADMITTED_ANNOTATION, "annotation"), (SPLIT_ANNOTATION, SPLIT_FILE))
    ]
    return {"projected": {"sources": [{"configMap": from_record}, {"downwardAPI": {"items": from_pod}}]}}


def _sleep_volume(service: EnsembleService) -> Object:
    """Every router has it, because `minReplicas` may become 0 without a new revision."""
    annotation = {"fieldPath": f"metadata.annotations['{SLEEP_ANNOTATION}']"}
    sources: list[Object] = [{"downwardAPI": {"items": [{"fieldRef": annotation, "path": NOTICES_FILE}]}}]
    for pod in pods_of(service)[:-1]:
        pins = pins_name(service.metadata.name, Workload(pod.name, pod.revision))
        items = [{"key": OFFER_KEY, "path": pod.name}]
        sources.append({"configMap": {"name": pins, "optional": True, "items": items}})
    return {"projected": {"sources": sources}}


def _volume_name(path: str) -> str:
    if path.startswith(_MOUNTS):  # a ConfigMap's or a claim's name need not be a DNS label
        return f"artifact-{hashlib.sha256(path.encode()).hexdigest()[:8]}"
    names = {
        CONFIG_FOLDER: "ensemble-config",
        KEYS_FOLDER: "ensemble-keys",
        ADMITTED_FOLDER: ADMITTED_VOLUME,
        PINS_FOLDER: PINS_VOLUME,
        SLEEP_FOLDER: SLEEP_VOLUME,
        _HOME: "home",
    }
    return names.get(path, "tmp")
