"""One Triton model as an entry of `spec.models`.

Each setting is cleared from the configuration as it is translated. Whatever is left is reported, so that
nothing can be dropped by being forgotten here.
"""

import re
from collections.abc import Iterator, MutableSequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import click
from google.protobuf import text_format

from ensemble_runtime.protocol.schema import message
from ensemblectl.triton.repository import ModelRepository, read

Fields: TypeAlias = dict[str, Any]

# By backend: our format, and the file's usual name.
_RUNNABLE = {"onnxruntime": ("onnx", "model.onnx"), "pytorch": ("torchscript", "model.pt")}
_DATATYPES = message("ModelInput").DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number
_TO_PORT = """\
def predict(**inputs):
    # Each input is a NumPy array{batch}. Return a dict of the outputs.
    raise NotImplementedError({advice!r})
"""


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
        elif field.name == "sequence_batching":
            yield f"{name}: not translated: sequence_batching. Pass the state in and out as tensors"
        elif field.name not in ("name", "dynamic_batching") or (field.name != "name" and value.ListFields()):
            yield f"{name}: not translated: {_line(type(config)(**{field.name: value}))}"


def version_of(repository: ModelRepository, name: str, asked: int, notes: list[str]) -> Path:
    """The folder of the version that a step asks for, or else of the newest that Triton would serve."""
    policy = repository.config(name).version_policy
    found = repository.versions(name)
    served = sorted(found)
    if policy.HasField("specific"):
        served = [version for version in served if version in policy.specific.versions]
    elif not policy.HasField("all"):
        served = served[-(policy.latest.num_versions or 1) :]
    if not served or (asked > 0 and asked not in found):
        wanted = f"version {asked}" if asked > 0 else "a version that its policy allows"
        raise click.ClickException(f"{repository.folder / name} has no folder for {wanted}")
    version = asked if asked in found else served[-1]
    if served != [version]:
        notes.append(
            f"{name}: version {version} is imported; Triton would serve {', '.join(map(str, served))}"
        )
    return found[version]


def translate_model(repository: ModelRepository, version: Path, label: str, notes: list[str]) -> Translated:
    name = version.parent.name
    config = repository.config(name)
    config.ClearField("version_policy")
    most = take(config, "max_batch_size")
    # Rows of a stateful model are not independent, so they do not get the name that promises it.
    rows = [] if not most else ["rows"] if config.HasField("sequence_batching") else ["batch"]
    entry: Fields = {"name": label, **_source(repository, version, config, bool(most), notes)}
    outside = {}
    for role, tensors in (("inputs", config.input), ("outputs", config.output)):
        for tensor in _in_order(tensors) if entry.get("format") == "torchscript" else tensors:
            own, seen = _tensor(tensor, rows, version.parent, notes)
            entry.setdefault(role, []).append(own)
            if own is not seen:
                outside[role, tensor.name] = seen
    if most:
        entry["batching"] = {"maxBatchSize": most, **_batching(config, most)}
    entry |= _instances(name, config, "code" in entry, notes)
    notes += leftovers(name, config)
    return Translated(entry, outside)


def _source(
    repository: ModelRepository, version: Path, config: Any, batched: bool, notes: list[str]
) -> Fields:
    name = version.parent.name
    file = take(config, "default_model_filename")
    platform = take(config, "platform")
    backend = take(config, "backend")
    usual = {**{own: backend for backend, (_, own) in _RUNNABLE.items()}, "model.py": "python"}
    present = next((kind for own, kind in usual.items() if (version / own).exists()), "unknown")
    backend = backend or platform.partition("_")[0] or present
    if backend in _RUNNABLE and not (present == "python" and not file):
        kind = _RUNNABLE[backend][0]
        path = version / (file or _RUNNABLE[backend][1])
        if not path.exists():
            notes.append(f"{name}: {path} does not exist; put the model there")
        # An ONNX graph may keep its weights in files beside it, which a download must then bring along.
        if kind == "onnx" and list(version.glob("*.onnx")) == [path] and len(list(version.iterdir())) > 1:
            path = version
        return {"uri": repository.uri(path), "format": kind}
    if "python" in (backend, present):
        source = (version / (file or "model.py")).relative_to(repository.folder)
        advice = f"port execute() of {source} to predict(), in this model's `code`"
    else:
        advice = f"there is no {backend} backend; export the model to ONNX, and replace `code` with its `uri`"
    notes.append(f"{name}: TO PORT: {advice}")
    return {
        "code": _TO_PORT.format(batch=" with the rows of a whole batch" if batched else "", advice=advice)
    }


def _in_order(tensors: Any) -> list[Any]:
    """For TorchScript, a name such as `mask__1` gives a tensor's place among the arguments or results."""
    places = [re.search(r"__(\d+)$", tensor.name) for tensor in tensors]
    numbers = [int(place[1]) for place in places if place]
    if len(numbers) != len(tensors):
        return list(tensors)
    return [tensor for _, tensor in sorted(zip(numbers, tensors, strict=True), key=lambda pair: pair[0])]


def _tensor(tensor: Any, rows: list[str], folder: Path, notes: list[str]) -> tuple[Fields, Fields]:
    """As the model sees it, and as its callers do."""
    if (datatype := take(tensor, "data_type")) not in range(1, len(_DATATYPES)):
        raise click.ClickException(f"{folder / 'config.pbtxt'}: tensor {tensor.name!r} needs a data_type")
    datatype = _DATATYPES[datatype].name.removeprefix("TYPE_").replace("STRING", "BYTES")
    own = seen = {"name": tensor.name, "datatype": datatype, "shape": [*rows, *take(tensor, "dims")]}
    if tensor.HasField("reshape"):
        own = {**seen, "shape": [*rows, *take(tensor, "reshape").shape]}
    if hasattr(tensor, "format"):
        tensor.ClearField("format")  # only a hint to clients; the shape says the same
    elif tensor.label_filename:
        labels = read(folder / tensor.label_filename).rstrip().split("\n")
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
