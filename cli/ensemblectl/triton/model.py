"""One Triton model as an entry of `spec.models`.

Each setting is cleared from the configuration as it is translated. Whatever is left is reported, so that
nothing can be dropped by being forgotten here.
"""

import re
from collections.abc import Iterator, MutableSequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from google.protobuf import text_format

from ensemble_runtime.models.triton_repository.folder import (
    datatype_of,
    read_labels,
    served_versions,
    versions_in,
)
from ensemble_runtime.models.triton_repository.support import BACKENDS, backend_of, model_file
from ensemblectl.triton.repository import ModelRepository

Fields: TypeAlias = dict[str, Any]


class Translated(NamedTuple):
    entry: Fields
    # By `inputs` or `outputs` and name: the tensor as callers see it, where `reshape` makes that differ.
    outside: dict[tuple[str, str], Fields]


def take(section: Any, field: str) -> Any:
    value = getattr(section, field)
    value = list(value) if isinstance(value, MutableSequence) else value
    section.ClearField(field)
    return value


def leftovers(name: str, config: Any) -> Iterator[str]:
    for field, value in config.ListFields():
        if field.name in ("input", "output", "instance_group"):
            for item in value:
                if any(own.name != "name" for own, _ in item.ListFields()):
                    yield f"{name}: not translated: {field.name} {{ {_line(item)} }}"
        elif field.name not in ("name", "dynamic_batching") or (field.name != "name" and value.ListFields()):
            yield f"{name}: not translated: {_line(type(config)(**{field.name: value}))}"


def version_of(repository: ModelRepository, name: str, asked: int, notes: list[str]) -> Path:
    """The folder of the version that a step asks for, or else of the newest that Triton would serve.

    It need not exist, since weights are often kept out of a repository's source control.
    """
    config = repository.config(name)
    found = versions_in(repository.folder / name)
    served = served_versions(config, found)
    version = asked if asked > 0 else max(served or config.version_policy.specific.versions or [1])
    if version not in found:
        notes.append(f"{name}: there is no folder for version {version}")
    elif served != [version]:
        numbers = ", ".join(map(str, served)) or "none"
        notes.append(f"{name}: version {version} is imported; Triton would serve {numbers}")
    return found.get(version, repository.folder / name / str(version))


def translate_model(repository: ModelRepository, version: Path, label: str, notes: list[str]) -> Translated:
    """For a model whose backend runs here."""
    name = version.parent.name
    config = repository.config(name)
    entry: Fields = {"name": label, **_source(repository, version, config, notes)}
    is_python = entry["format"] == "triton"
    if is_python:
        _leave_to_the_pod(name, config, notes)
    most = take(config, "max_batch_size")
    outside = {}
    for role, tensors in (("inputs", config.input), ("outputs", config.output)):
        for tensor in _in_order(tensors) if entry["format"] == "torchscript" else tensors:
            own, seen = _tensor(tensor, ["batch"] if most else [], version.parent, notes)
            entry.setdefault(role, []).append(own)
            if own is not seen:
                outside[role, tensor.name] = seen
    if most:
        entry["batching"] = {"maxBatchSize": most, **_batching(config, most)}
    entry |= _instances(name, config, is_python, notes)
    notes += leftovers(name, config)
    return Translated(entry, outside)


def _source(repository: ModelRepository, version: Path, config: Any, notes: list[str]) -> Fields:
    kind = BACKENDS[backend_of(config, version)].format
    path = model_file(config, version)
    for field in (
        "backend",
        "platform",
        "default_model_filename",
        "version_policy",
        "model_transaction_policy",
    ):
        config.ClearField(field)
    if not path.exists():
        notes.append(f"{version.parent.name}: {path} does not exist; put the model there")
    if kind == "triton":
        return {
            "uri": repository.uri(version.parent),
            "format": kind,
            "options": {"version": int(version.name)},
        }
    # An ONNX graph may keep its weights in files beside it, which a download must then bring along.
    if kind == "onnx" and list(version.glob("*.onnx")) == [path] and len(list(version.iterdir())) > 1:
        path = version
    return {"uri": repository.uri(path), "format": kind}


def _leave_to_the_pod(name: str, config: Any, notes: list[str]) -> None:
    """The `triton` format reads config.pbtxt itself."""
    if "EXECUTION_ENV_PATH" in config.parameters:
        notes.append(f"{name}: its packed environment is not used; list its packages in `requirements`")
    for field in ("input", "output", "parameters"):
        config.ClearField(field)


def _in_order(tensors: Any) -> list[Any]:
    """For TorchScript, a name such as `mask__1` gives a tensor's place among the arguments or results."""
    places = [re.search(r"__(\d+)$", tensor.name) for tensor in tensors]
    numbers = [int(place[1]) for place in places if place]
    if len(numbers) != len(tensors):
        return list(tensors)
    return [tensor for _, tensor in sorted(zip(numbers, tensors, strict=True), key=lambda pair: pair[0])]


def _tensor(tensor: Any, rows: list[str], folder: Path, notes: list[str]) -> tuple[Fields, Fields]:
    """As the model sees it, and as its callers do."""
    datatype = datatype_of(folder, tensor)
    tensor.ClearField("data_type")
    own = seen = {"name": tensor.name, "datatype": datatype, "shape": [*rows, *take(tensor, "dims")]}
    if tensor.HasField("reshape"):
        own = {**seen, "shape": [*rows, *take(tensor, "reshape").shape]}
    if hasattr(tensor, "format"):
        tensor.ClearField("format")  # only a hint to clients; the shape says the same
    elif tensor.label_filename:
        labels = read_labels(folder, tensor)
        if seen["shape"][-1:] in ([-1], [len(labels)]):
            seen["labels"] = labels
        else:
            notes.append(
                f"{folder.name}: not translated: {len(labels)} labels for {tensor.name} {seen['shape']}"
            )
        tensor.ClearField("label_filename")
    return own, seen


def _batching(config: Any, most: int) -> Fields:
    if not config.HasField("dynamic_batching"):
        return {}
    section = config.dynamic_batching
    found = dict[str, Any]()
    if delay := take(section, "max_queue_delay_microseconds"):
        found["maxQueueDelay"] = f"{delay}us"
    if sizes := take(section, "preferred_batch_size"):
        found["preferredBatchSizes"] = sizes
    if section.default_queue_policy.max_queue_size:  # Triton counts requests, of up to a batch each
        found["maxQueuedRows"] = min(take(section.default_queue_policy, "max_queue_size") * most, 2**31 - 1)
        if not section.default_queue_policy.ListFields():
            section.ClearField("default_queue_policy")
    return found


def _instances(name: str, config: Any, is_python: bool, notes: list[str]) -> Fields:
    """Triton runs `count` instances on each GPU of a group. Here each GPU is a replica."""
    auto, gpu, cpu = range(3)
    on_gpu = [g for g in config.instance_group if g.kind == gpu or (g.kind == auto and g.gpus)]
    groups = on_gpu or [group for group in config.instance_group if group.kind in (auto, cpu)]
    if not is_python and not on_gpu and not any(group.kind == cpu for group in groups):
        notes.append(f"{name}: Triton would use any GPU that it found; add `gpus: 1` to ask for one")
    counts: dict[int, int] = {}  # by device
    for group in groups:
        group.ClearField("kind")
        count = take(group, "count") or 1
        for device in take(group, "gpus") or [0]:
            counts[device] = counts.get(device, 0) + count
    instances = max(counts.values(), default=1)
    replicas = max(len(counts), 1)
    if is_python and not on_gpu:  # Triton's Python instances are processes, and ours would share the GIL
        instances, replicas = 1, instances
    several = {field: n for field, n in (("instances", instances), ("replicas", replicas)) if n > 1}
    return ({"gpus": 1} if on_gpu else {}) | several


def _line(section: Any) -> str:
    return text_format.MessageToString(section, as_one_line=True, use_short_repeated_primitives=True)
