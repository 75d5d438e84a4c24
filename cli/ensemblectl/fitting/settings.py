"""The settings that `fit` may add to a manifest, and which of them are worth trying. All pure."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from ensemble_runtime.spec.model import Model
from ensemble_runtime.spec.service import ROUTER
from ensemblectl.fitting.rewrite import Data, unshared

Group: TypeAlias = Literal["compile", "precision", "batch-size", "colocation", "replicas"]  # as for `--skip`

_FIELDS: Mapping[Group, tuple[str, ...]] = {
    "compile": ("compile",),
    "precision": ("precision",),
    "batch-size": ("batching", "maxBatchSize"),
    "colocation": ("colocateWith",),
    "replicas": ("replicas",),
}
_LEAST_SHARE = 0.1  # of the models' time. One with less cannot make the service a tenth faster
_LARGEST_TRIED_BATCH = 256  # a model that takes more rows has passes so short that their size hardly matters
_BATCH_FACTOR = 4


class Change(NamedTuple):
    """One field, set in one or more entries."""

    group: Group
    values: Mapping[str, object]  # by the name of a model, or `router`

    @property
    def field(self) -> str:
        return _FIELDS[self.group][-1]

    @property
    def is_lossy(self) -> bool:
        """The others change only the last digits of an answer."""
        return self.group == "precision"

    @property
    def is_placement(self) -> bool:
        return self.group in ("colocation", "replicas")

    def __str__(self) -> str:
        names: dict[str, list[str]] = {}
        for name, value in self.values.items():
            names.setdefault(str(value).lower(), []).append(name)
        return f"{self.field}: " + "; ".join(f"{value} on {', '.join(each)}" for value, each in names.items())

    def only_for(self, names: Collection[str]) -> "Change":
        return self._replace(values={name: value for name, value in self.values.items() if name in names})


class Untried(NamedTuple):
    group: Group
    name: str  # of the model, or empty for the whole service
    reason: str


class Observed(NamedTuple):
    """What a trial has shown of one loaded model."""

    model: Model
    device: Literal["cpu", "cuda"] | None  # None if it asks for a GPU that this machine lacks
    max_rows: int | None  # None without `batch`
    can_compile: bool
    is_compiled: bool
    share: float  # of the time that all the models spent

    @property
    def name(self) -> str:
        return self.model.name


def in_effect(changes: Sequence[Change]) -> Iterator[Change]:
    """Each, less what a later one replaces. int8 takes the place of `compile`."""
    for index, change in enumerate(changes):
        replaced = {
            name
            for later in changes[index + 1 :]
            for name, value in later.values.items()
            if later.group == change.group or (change.group, value) == ("compile", "int8")
        }
        yield change.only_for(change.values.keys() - replaced)


def with_changes(service: Data, changes: Sequence[Change]) -> Data:
    spec = unshared(service["spec"])
    for change in in_effect(changes):
        *sections, field = _FIELDS[change.group]
        for name, value in change.values.items():
            entry = spec.setdefault(ROUTER, {}) if name == ROUTER else _entry(spec, name)
            for section in sections:
                entry[section] = entry.get(section) or {}
                entry = entry[section]
            entry[field] = value
    return {**service, "spec": spec}


def model_changes(service: Data, models: Iterable[Observed], in_flight: int) -> Iterator[Change | Untried]:
    """In the order in which to try them. Each is for all the models that it suits, since a load is slow."""
    models = sorted((each for each in models if each.share), key=lambda each: -each.share)
    heavy = [each for each in models if each.share >= _LEAST_SHARE]
    wanted = [
        Change(
            "compile", {each.name: True for each in models if _can_rewrite(each) and not each.is_compiled}
        ),
        *_batch_sizes({each.name: each.max_rows for each in heavy if each.max_rows}, in_flight),
        # Last, so that the others still stand if the held-out rows reject it.
        Change(
            "precision", {each.name: precision for each in heavy if (precision := _lower_precision(each))}
        ),
    ]
    devices = {each.name: each.device for each in models}
    for change in wanted:
        reasons = {
            name: _why_not(_entry(service["spec"], name), change, devices[name]) for name in change.values
        }
        yield from (Untried(change.group, name, reason) for name, reason in reasons.items() if reason)
        if names := [name for name, reason in reasons.items() if not reason]:
            yield change.only_for(names)


def _can_rewrite(observed: Observed) -> bool:
    """Not a model with Python of its own, which would no longer run."""
    return observed.can_compile and not (observed.model.code or observed.model.entrypoint)


def _lower_precision(observed: Observed) -> str | None:
    if observed.device == "cuda":
        return "fp16" if _can_rewrite(observed) else None
    is_onnx = observed.model.format == "onnx" or (observed.model.uri or "").endswith(".onnx")
    return "int8" if _can_rewrite(observed) or (is_onnx and observed.max_rows) else None


def _batch_sizes(sizes: Mapping[str, int], in_flight: int) -> list[Change]:
    """Larger and smaller. A pass never has more rows than there are requests in flight."""
    sizes = {name: size for name, size in sizes.items() if size <= _LARGEST_TRIED_BATCH}
    larger = {name: min(size * _BATCH_FACTOR, in_flight) for name, size in sizes.items() if size < in_flight}
    smaller = {name: min(size, in_flight) // _BATCH_FACTOR for name, size in sizes.items()}
    return [
        Change("batch-size", larger),
        Change("batch-size", {n: size for n, size in smaller.items() if size}),
    ]


def _why_not(entry: Data, change: Change, device: str | None) -> str | None:
    batching = entry.get("batching") or {}
    if change.group == "batch-size" and batching.keys() & {"maxBatchSize", "preferredBatchSizes"}:
        return "the manifest sets it"
    if change.field in entry:
        return "the manifest sets it"
    return None if device else "it asks for a GPU, and this machine has none"


def _entry(spec: Data, name: str) -> Data:
    entry: Data = next(entry for entry in spec["models"] if entry["name"] == name)
    return entry
