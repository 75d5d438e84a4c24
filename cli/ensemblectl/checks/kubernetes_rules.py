"""The API server's rules about values, by the type that they stand on.

They cover the pod settings of the spec, and the common parts of a `podTemplate`. The tests hold each one
against a real API server.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any

from kubernetes.utils.quantity import parse_quantity

from ensemble_operator.objects import Object
from ensemble_runtime.errors import listed
from ensemble_runtime.spec.problems import Location, Problem, choices

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_WORD = r"[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(\.{_LABEL})*"
_QUANTITY = r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,3})?"

# A pattern, and the same in words.
_DNS_LABEL = rf"(?=.{{1,63}}$){_LABEL}", "at most 63 lower-case letters, digits and '-'"
_DNS_NAME = rf"(?=.{{1,253}}$){_SUBDOMAIN}", "at most 253 lower-case letters, digits, '-' and '.'"
_LABEL_VALUE = f"({_WORD})?", "at most 63 letters, digits, '-', '_' and '.'"
_LABEL_KEY = f"({_SUBDOMAIN}/)?{_WORD}", f"{_LABEL_VALUE[1]}, after an optional example.com/"
_VARIABLE = r"[ -<>-~]+", "printable ASCII without '='"
_CONFIG_KEY = r"[-._a-zA-Z0-9]{1,253}", "letters, digits, '-', '_' and '.'"
_RESOURCE = (
    f"cpu|memory|ephemeral-storage|hugepages-{_WORD}|{_SUBDOMAIN}/{_WORD}",
    "cpu, memory, ephemeral-storage, or a name such as nvidia.com/gpu; `gpus` asks for GPUs",
)


def quantity_of(value: Any) -> Decimal | None:
    text = str(value).strip()
    return Decimal(parse_quantity(text)) if re.fullmatch(_QUANTITY, text) else None


def _form(at: Location, text: str | None, form: tuple[str, str]) -> Iterator[Problem]:
    pattern, description = form
    if text is not None and not re.fullmatch(pattern, text):
        yield Problem(at, f"{text!r:.80} is not valid here; use {description}")


def _among(value: Object, field: str, valid: Sequence[str]) -> Iterator[Problem]:
    if value.get(field) and value[field] not in valid:
        yield Problem((field,), f"{value[field]!r:.80} is not valid here; {choices(value[field], valid)}")


def _labels(value: Object, field: str) -> Iterator[Problem]:
    for key, text in value.get(field, {}).items():
        yield from _form((field, key), key, _LABEL_KEY)
        yield from _form((field, key), text, _LABEL_VALUE)


def _metadata(metadata: Object) -> Iterator[Problem]:
    yield from _form(("namespace",), metadata.get("namespace") or None, _DNS_LABEL)
    yield from _labels(metadata, "labels")
    for key in metadata.get("annotations", {}):
        yield from _form(("annotations", key), key.lower(), _LABEL_KEY)


def _resources(resources: Object) -> Iterator[Problem]:
    limits = resources.get("limits", {})
    for section in ("limits", "requests"):
        for name, written in resources.get(section, {}).items():
            at = (section, name)
            yield from _form(at, name, _RESOURCE)
            amount = quantity_of(written) or Decimal(0)
            limit = quantity_of(limits.get(name))
            is_device = "/" in name and "kubernetes.io/" not in name
            if is_device and amount != amount.to_integral_value():
                yield Problem(at, f"{written} is not a whole number, and a device cannot be divided")
            elif (is_device or name.startswith("hugepages-")) and amount != limit:
                yield Problem(at, "this resource needs a limit, and a request must equal it")
            elif limit is not None and amount > limit:
                yield Problem(at, f"{written} is more than the limit of {limits[name]}")


def _variable(variable: Object) -> Iterator[Problem]:
    yield from _form(("name",), variable["name"], _VARIABLE)
    if variable.get("value") and "valueFrom" in variable:
        yield Problem((), f"{variable['name']} may have `value` or `valueFrom`, not both")


def _variable_source(source: Object) -> Iterator[Problem]:
    if len(source) != 1:
        yield Problem((), "give exactly one source, such as secretKeyRef: {name: ..., key: ...}")


def _variables_source(source: Object) -> Iterator[Problem]:
    yield from _form(("prefix",), source.get("prefix") or None, _VARIABLE)
    if ("secretRef" in source) == ("configMapRef" in source):
        yield Problem((), "give exactly one of `secretRef` and `configMapRef`")


def _reference(reference: Object) -> Iterator[Problem]:
    yield from _form(("name",), reference.get("name", ""), _DNS_NAME)
    yield from _form(("key",), reference.get("key"), _CONFIG_KEY)


def _field_reference(reference: Object) -> Iterator[Problem]:
    fields = (
        r"metadata\.(name|namespace|uid|(labels|annotations)(\['.+'\])?)"
        r"|spec\.(nodeName|serviceAccountName)|status\.(hostIP|podIP)s?"
    )
    examples = "a field such as metadata.name, spec.nodeName or status.podIP"
    yield from _form(("fieldPath",), reference["fieldPath"], (fields, examples))


def _toleration(toleration: Object) -> Iterator[Problem]:
    yield from _form(("key",), toleration.get("key") or None, _LABEL_KEY)
    yield from _form(("value",), toleration.get("value"), _LABEL_VALUE)
    yield from _among(toleration, "operator", ("Equal", "Exists"))
    yield from _among(toleration, "effect", ("NoSchedule", "PreferNoSchedule", "NoExecute"))
    takes_any_value = toleration.get("operator") == "Exists"
    if takes_any_value and toleration.get("value"):
        yield Problem(("value",), "`operator: Exists` takes no value; remove one of them")
    if not takes_any_value and not toleration.get("key"):
        yield Problem((), "give a `key`, or `operator: Exists` to tolerate every taint")
    if "tolerationSeconds" in toleration and toleration.get("effect") != "NoExecute":
        yield Problem(("tolerationSeconds",), "this needs `effect: NoExecute`")


def _node_requirement(requirement: Object) -> Iterator[Problem]:
    yield from _form(("key",), requirement["key"], _LABEL_KEY)
    yield from _among(requirement, "operator", ("In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"))
    if bool(requirement.get("values")) == (requirement["operator"] in ("Exists", "DoesNotExist")):
        yield Problem(("values",), "Exists and DoesNotExist take no values, and the others need some")


def _container(container: Object) -> Iterator[Problem]:
    yield from _form(("name",), container["name"], _DNS_LABEL)
    yield from _form(("image",), container.get("image", ""), (r"\S+", "an image's name, with no spaces"))
    yield from _among(container, "imagePullPolicy", ("Always", "IfNotPresent", "Never"))


def _port(port: Object) -> Iterator[Problem]:
    yield from _among(port, "protocol", ("TCP", "UDP", "SCTP"))
    name = rf"(?=.{{1,15}}$)(?=.*[a-z])(?!.*--){_LABEL}", "at most 15 lower-case letters, digits and '-'"
    yield from _form(("name",), port.get("name") or None, name)
    if not 0 < port["containerPort"] < 2**16:
        yield Problem(("containerPort",), "a port is between 1 and 65535")


def _probe(probe: Object) -> Iterator[Problem]:
    handlers = ("httpGet", "tcpSocket", "exec", "grpc")
    if sum(handler in probe for handler in handlers) != 1:
        yield Problem((), f"give exactly one of {listed(handlers)}; `httpGet: null` removes the operator's")


def _volume(volume: Object) -> Iterator[Problem]:
    yield from _form(("name",), volume["name"], _DNS_LABEL)
    if len(sources := sorted(volume.keys() - {"name"})) > 1:
        yield Problem((), f"a volume has one source, but this has {listed(sources)}")


def _pod(pod: Object) -> Iterator[Problem]:
    yield from _labels(pod, "nodeSelector")
    for field in ("serviceAccountName", "priorityClassName", "runtimeClassName", "nodeName"):
        yield from _form((field,), pod.get(field) or None, _DNS_NAME)
    yield from _among(pod, "restartPolicy", ("Always",))
    yield from _among(pod, "dnsPolicy", ("ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"))
    if "activeDeadlineSeconds" in pod:
        yield Problem(("activeDeadlineSeconds",), "the pods of a Deployment have no deadline; remove it")
    if pod.get("hostPID") and pod.get("shareProcessNamespace"):
        yield Problem(("hostPID",), "this needs `shareProcessNamespace: false`")
    volumes = [volume["name"] for volume in pod.get("volumes", [])]
    for field in ("containers", "initContainers"):
        for index, container in enumerate(pod.get(field, [])):
            for mount in container.get("volumeMounts") or []:
                if mount["name"] not in volumes:
                    message = f"there is no volume {mount['name']!r}; {choices(mount['name'], volumes)}"
                    yield Problem((field, index, "volumeMounts"), message)


RULES: dict[str, Callable[[Object], Iterator[Problem]]] = {
    "V1ObjectMeta": _metadata,
    "V1ResourceRequirements": _resources,
    "V1EnvVar": _variable,
    "V1EnvVarSource": _variable_source,
    "V1EnvFromSource": _variables_source,
    "V1SecretEnvSource": _reference,
    "V1ConfigMapEnvSource": _reference,
    "V1SecretKeySelector": _reference,
    "V1ConfigMapKeySelector": _reference,
    "V1ObjectFieldSelector": _field_reference,
    "V1Toleration": _toleration,
    "V1NodeSelectorRequirement": _node_requirement,
    "V1Container": _container,
    "V1ContainerPort": _port,
    "V1Probe": _probe,
    "V1Volume": _volume,
    "V1PodSpec": _pod,
}
