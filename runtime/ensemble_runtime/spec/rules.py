"""Rules about models and pods that span several fields. Those about the graph are in `wiring.py`."""

import re
from collections.abc import Iterator, Sequence

from packaging.requirements import InvalidRequirement, Requirement

from ensemble_runtime.scalars import as_padding, fits
from ensemble_runtime.spec.activation import activation_problem
from ensemble_runtime.spec.fields import ALIAS_PATTERN
from ensemble_runtime.spec.labels import labels_fit
from ensemble_runtime.spec.model import Model, Tensor
from ensemble_runtime.spec.pod import PodSettings, gpus_in
from ensemble_runtime.spec.problems import Location, Problem, choices
from ensemble_runtime.spec.service import REQUEST, ROUTER, EnsembleService, Spec

# The form of what follows each scheme, and an example of it.
SCHEMES = {
    "hf": (r"[\w.-]+(/[\w.-]+(/[^@]*)?)?(@\S+)?", "hf://org/name[/path][@revision]"),
    "s3": (r"[^/]+(/.*)?", "s3://bucket/path"),
    "gs": (r"[^/]+(/.*)?", "gs://bucket/path"),
    "az": (r"[^/]+(/.*)?", "az://container/path"),
    "https": (r"[^/]+/.+", "https://host/path"),
    "pvc": (r"[a-z0-9][-.a-z0-9]*(/.*)?", "pvc://claim/path"),
    "configmap": (r"[a-z0-9][-.a-z0-9]*(/[-.\w]+)?", "configmap://name[/key]"),
    "file": (r"/.+", "file:///absolute/path"),
    "builtin": (r"tile|stitch|crop", "builtin://tile, builtin://stitch or builtin://crop"),
}
ROUTER_STAYS = "only models scale to zero: the router holds their requests, so its minReplicas is at least 1"
_INT8_FORMATS = ("huggingface", "pt2", "onnx", "keras", "python")  # Python, if it builds a torch module


def model_problems(service: EnsembleService) -> Iterator[Problem]:
    spec = service.spec
    yield from _scale(("spec", "router"), spec.router)
    if spec.router.may_sleep:
        yield Problem(("spec", "router", "autoscaling", "minReplicas"), ROUTER_STAYS)
    yield from repeated(("spec", "models"), [model.name for model in spec.models])
    yield from _aliases(service)
    yield from _canary(spec)
    hosts = {model.name: model for model in spec.models if not model.colocate_with}
    for index, model in enumerate(spec.models):
        at: Location = ("spec", "models", index)
        if model.name in (ROUTER, REQUEST):
            yield Problem((*at, "name"), f"{model.name!r} is reserved; choose another name")
        if model.expose and model.name in (service.metadata.name, "stats"):
            yield Problem((*at, "expose"), f"/v2/models/{model.name} is taken; rename the model")
        yield from _source(at, model)
        yield from _signature(at, model)
        yield from _scale(at, model)
        yield from _colocation(at, model, {ROUTER: spec.router, **hosts})
        yield from _int8(at, model, {ROUTER: spec.router, **hosts}.get(model.colocate_with or "", model))
        if any(size > model.batching.full_batch for size in model.batching.preferred_batch_sizes):
            message = f"no size may exceed maxBatchSize, which is {model.batching.full_batch}"
            yield Problem((*at, "batching", "preferredBatchSizes"), message)


def repeated(at: Location, names: Sequence[str]) -> Iterator[Problem]:
    for index, name in enumerate(names):
        if name in names[:index]:
            yield Problem((*at, index, "name"), f"{name!r} is used twice; names must differ")


def _aliases(service: EnsembleService) -> Iterator[Problem]:
    served = [model.name for model in service.spec.models if model.expose]
    served += [service.metadata.name] if service.spec.has_graph else []
    for alias, name in service.spec.aliases.items():
        at: Location = ("spec", "aliases", alias)
        if not re.fullmatch(ALIAS_PATTERN, alias):
            yield Problem(at, "an alias has up to 253 letters, digits, dots, hyphens and underscores")
        elif alias in (*served, "stats"):
            yield Problem(at, f"/v2/models/{alias} is taken; remove the alias")
        elif name not in served:
            message = f"{name!r} is neither the service nor a model with `expose`; {choices(name, served)}"
            yield Problem(at, message)


def _canary(spec: Spec) -> Iterator[Problem]:
    if spec.canary and spec.rollout != "Canary":
        yield Problem(("spec", "canary"), "this needs `rollout: Canary`; set that, or remove `canary`")
    for index, step in enumerate(spec.canary.steps if spec.canary else ()):
        if (step.shadow is None) == (step.weight is None):
            yield Problem(("spec", "canary", "steps", index), "a step needs either `shadow` or `weight`")


def _source(at: Location, model: Model) -> Iterator[Problem]:
    if not model.uri and not model.code:
        yield Problem(at, "a model needs `uri` or `code`")
    if model.uri and model.scheme is not None:
        if model.scheme not in SCHEMES:
            yield Problem((*at, "uri"), f"unknown scheme {model.scheme!r}; {choices(model.scheme, SCHEMES)}")
        elif not re.fullmatch(f"{model.scheme}://({SCHEMES[model.scheme][0]})", model.uri):
            yield Problem((*at, "uri"), f"write it as {SCHEMES[model.scheme][1]}")
    if model.sha256 and not model.uri:
        yield Problem((*at, "sha256"), "there is no `uri` for this digest to check; remove it")
    if ((model.code and model.format != "sklearn") or model.entrypoint) and not model.is_python:
        yield Problem((*at, "format"), "`code` and `entrypoint` are for the python format only")
    if model.format == "sklearn" and not model.uri:
        yield Problem(at, "the sklearn format needs the `uri` of a saved estimator")
    if model.code:
        try:
            compile(model.code, "code", "exec", dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            yield Problem((*at, "code"), f"not valid Python: {error}")
    for index, requirement in enumerate(model.requirements):
        try:
            Requirement(requirement)
        except InvalidRequirement:
            message = f"{requirement!r} is not a pip requirement, such as scikit-learn==1.7.2"
            yield Problem((*at, "requirements", index), message)


def _signature(at: Location, model: Model) -> Iterator[Problem]:
    batched = any("batch" in (tensor.shape or ()) for tensor in model.inputs)
    for role, tensors in (("inputs", model.inputs), ("outputs", model.outputs)):
        yield from repeated((*at, role), [tensor.name for tensor in tensors])
        if model.is_python and not tensors:
            example = "[{name: x, datatype: FP32, shape: [batch, 4]}]"
            yield Problem(at, f"a Python model must list its `{role}`, as in {example}")
        for index, tensor in enumerate(tensors):
            here = (*at, role, index)
            yield from _tensor(here, tensor, role)
            yield from _scores(here, tensor, role, model)
            if model.is_python and (tensor.datatype is None or tensor.shape is None):
                yield Problem(here, "a Python model's tensors each need `datatype` and `shape`")
            elif model.is_python and role == "outputs" and batched != ("batch" in (tensor.shape or ())):
                message = "`batch` must stand in some input and in every output, or nowhere"
                yield Problem((*here, "shape"), message)


def _tensor(at: Location, tensor: Tensor, role: str) -> Iterator[Problem]:
    shape = tensor.shape or []
    for index, dim in enumerate(shape):
        if not (dim >= -1 if isinstance(dim, int) else dim.isidentifier()):
            message = f"{dim!r} is not a size, -1, or a name such as batch or length"
            yield Problem((*at, "shape", index), message)
    if shape.count("batch") > 1:
        yield Problem((*at, "shape"), "`batch` may stand on one axis only")
    if tensor.default is not None and role == "outputs":
        yield Problem((*at, "default"), "only an input may have a default")
    if tensor.datatype:
        pad = None if tensor.pad_value is None else as_padding(tensor.datatype, tensor.pad_value)
        for field, value in (("default", tensor.default), ("padValue", pad)):
            if value is not None and not fits(tensor.datatype, value):
                yield Problem((*at, field), f"{value!r} is not a value of {tensor.datatype}")
    if tensor.pad_value is not None:
        if role == "outputs":
            yield Problem((*at, "padValue"), "only inputs are padded; outputs are trimmed by their shape")
        elif tensor.shape is not None and not any(isinstance(d, str) and d != "batch" for d in shape):
            yield Problem((*at, "padValue"), "name the size to pad in `shape`, as in [batch, length]")


def _scores(at: Location, tensor: Tensor, role: str, model: Model) -> Iterator[Problem]:
    count = len(tensor.labels) if isinstance(tensor.labels, list) else 0
    if count and tensor.shape and not labels_fit(count, datatype=tensor.datatype, shape=tensor.shape):
        message = f"there are {count} labels, but the last axis has {tensor.shape[-1]} places"
        yield Problem((*at, "labels"), message)
    if isinstance(tensor.labels, dict) and model.is_python:
        message = "a Python model has no class names to rename; list them in the order of the columns"
        yield Problem((*at, "labels"), message)
    if tensor.activation and role == "inputs":
        yield Problem((*at, "activation"), "only outputs have an activation; move it to `outputs`")
    elif problem := activation_problem(
        tensor.activation,
        datatype=tensor.datatype,
        shape=tensor.shape,
        padded=(),  # known once the model is loaded
        labelled=bool(tensor.labels) or not model.is_python,  # an artifact may have labels of its own
    ):
        yield Problem((*at, "activation"), problem)


def _scale(at: Location, pod: PodSettings) -> Iterator[Problem]:
    if pod.autoscaling and pod.replicas:
        yield Problem((*at, "replicas"), "set `replicas` or `autoscaling`, not both")
    if pod.autoscaling and pod.autoscaling.min_replicas > pod.autoscaling.max_replicas:
        yield Problem((*at, "autoscaling", "minReplicas"), "must not exceed maxReplicas")


def _int8(at: Location, model: Model, pod: PodSettings) -> Iterator[Problem]:
    if model.precision != "int8":
        return
    if model.device == "cuda" or (model.device is None and (pod.gpus or gpus_in(pod.resources))):
        yield Problem((*at, "precision"), "int8 is for the CPU; use fp16, or set `device: cpu`")
    elif model.scheme == "builtin" or model.format not in (None, *_INT8_FORMATS):
        kind = model.format or "built-in"
        yield Problem((*at, "precision"), f"the {kind} format cannot run in int8; remove `precision`")


def _colocation(at: Location, model: Model, hosts: dict[str, PodSettings]) -> Iterator[Problem]:
    host = model.colocate_with
    if host is None:
        return
    if host not in hosts:
        yield Problem((*at, "colocateWith"), f"{host!r} has no pod of its own; {choices(host, hosts)}")
    owner = "spec.router" if host == ROUTER else f"model {host!r}"
    if model.workers:
        advice = "a router has `replicas` instead" if host == ROUTER else f"set this on {owner}"
        yield Problem((*at, "workers"), f"a colocated model has no pod of its own; {advice}")
    for name, field in PodSettings.model_fields.items():
        if getattr(model, name) != field.default:
            message = f"a colocated model has no pod of its own; set this on {owner}"
            yield Problem((*at, field.alias or name), message)
