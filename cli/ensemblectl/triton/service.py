"""A Triton ensemble as an EnsembleService. Ensembles within it are flattened into its steps."""

import graphlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.triton_repository.support import Unsupported, unsupported
from ensemble_runtime.spec.fields import ALIAS_PATTERN
from ensemble_runtime.spec.service import API_VERSION, KIND, REQUEST, ROUTER
from ensemblectl.triton.batch_axis import Declared, batch_axis_change, declared_tensors
from ensemblectl.triton.model import Fields, Translated, leftovers, translate_model, version_of
from ensemblectl.triton.repository import ModelRepository

_Outputs: TypeAlias = Callable[[str], str]  # from the name of an output to a reference to it

_MOST_STEPS = 128  # as in the spec
_RESHAPE = """\
def predict(tensor):
    free = (size for size, dim in zip(tensor.shape, {source}) if dim == -1)
    return tensor.reshape([next(free) if dim == -1 else dim for dim in {target}])
"""


class Imported(NamedTuple):
    manifest: Fields | None  # None if it cannot be imported
    notes: list[str]  # what its reader must be told, or why it cannot be


def translate(repository: ModelRepository, names: Sequence[str], remote: str | None) -> Iterator[Imported]:
    """A service for each name. `remote` is the Triton server that keeps the models which cannot run here."""
    labels: list[str] = []
    for name in names:
        labels.append(_label(name, [*labels, *_other_names(repository, name)]))
        try:
            yield _Service(repository, labels[-1], remote).of(name)
        except LoadError as error:
            yield Imported(None, [f"{name} is not imported: {error}"])


def _other_names(repository: ModelRepository, name: str) -> list[str]:
    """A model must not be given another's Triton name, or it would answer that one's callers."""
    return [other for other in repository.names if other != name]


def _label(name: str, taken: Collection[str]) -> str:
    """A DNS label like the name."""
    stem = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    stem = (stem if stem[:1].isalpha() else f"model-{stem}")[:56].rstrip("-")
    choices = (stem, *(f"{stem}-{number}" for number in range(2, len(taken) + 3)))
    return next(c for c in choices if c not in (*taken, ROUTER, REQUEST, "stats"))


class _Service:
    def __init__(self, repository: ModelRepository, label: str, remote: str | None) -> None:
        self._repository = repository
        self._label = label
        self._remote = remote
        self._aliases: dict[str, str] = {}
        self._refusals: list[str] = []
        self._translated: dict[Path, Translated] = {}  # by the folder of a version
        self._models: list[Fields] = []
        self._steps: list[Fields] = []
        self._notes: list[str] = []
        self._within: list[str] = []  # the ensembles being flattened

    def of(self, name: str) -> Imported:
        config = self._repository.config(name)
        self._answer_as(name, self._label)
        outputs = self._call(name, -1, {t.name: f"{REQUEST}.{t.name}" for t in config.input})
        if self._refusals:
            return Imported(None, [f"{name} is not imported: {why}" for why in self._refusals])
        spec: Fields = {"aliases": self._aliases, "models": self._models}
        if config.HasField("ensemble_scheduling") or len(self._steps) > 1 or not self._models:
            spec["steps"] = self._steps
            spec["outputs"] = {tensor.name: outputs(tensor.name) for tensor in config.output}
        spec = {field: value for field, value in spec.items() if value}
        manifest = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": self._label}, "spec": spec}
        return Imported(manifest, list(dict.fromkeys(self._notes)))

    def _answer_as(self, name: str, label: str) -> None:
        """Keep a Triton name working. Of a model's several versions, the first that is met gets it."""
        if name == label or name in self._taken():
            return
        if re.fullmatch(ALIAS_PATTERN, name) and name != "stats":
            self._aliases.setdefault(name, label)
        else:
            self._notes.append(f"{name}: callers must now ask for {label!r}")

    def _call(self, name: str, version: int, inputs: Mapping[str, str]) -> _Outputs:
        """Add the steps that compute a model from these references."""
        config = self._repository.config(name)
        if config.HasField("ensemble_scheduling"):
            return self._flatten(name, config, inputs)
        notes: list[str] = []
        folder = version_of(self._repository, name, version, notes)
        if problem := unsupported(config, folder):
            return self._call_triton(name, version, inputs, problem)
        self._notes += notes
        if folder not in self._translated:
            label = _label(name, [*self._taken(), *_other_names(self._repository, name)])
            self._translated[folder] = translate_model(self._repository, folder, label, self._notes)
            if self._within:  # as under Triton, a member also answers by itself
                self._translated[folder].entry["expose"] = True
                self._answer_as(name, label)
            self._models.append(self._translated[folder].entry)
        entry, outside = self._translated[folder]
        own = {
            (role, tensor["name"]): tensor for role in ("inputs", "outputs") for tensor in entry.get(role, ())
        }
        wires = {
            tensor: self._reshape(entry["name"], outside[key], own[key], source)
            if (key := ("inputs", tensor)) in outside
            else source
            for tensor, source in inputs.items()
        }
        step = self._step(entry["name"], {"model": entry["name"]}, wires)
        return lambda tensor: (
            self._reshape(entry["name"], own[key], outside[key], f"{step}.{tensor}")
            if (key := ("outputs", tensor)) in outside
            else f"{step}.{tensor}"
        )

    def _call_triton(
        self, name: str, version: int, inputs: Mapping[str, str], problem: Unsupported
    ) -> _Outputs:
        """Add a `remote` step for a model that cannot run here. Without `--remote` the service is refused."""
        if self._remote and problem.can_be_remote:
            pinned = f", and not as version {version} but as its newest" if version > 0 else ""
            self._notes.append(f"{name}: it is called on Triton{pinned}, because {problem.cause}")
        else:
            option = ", which `--remote URL` writes" if problem.can_be_remote else ""
            self._refusals.append(f"model {name!r}: {problem}{option}")
        step = self._step(name, {"remote": {"url": self._remote, "model": name}}, inputs)
        return lambda tensor: f"{step}.{tensor}"

    def _flatten(self, name: str, config: Any, inputs: Mapping[str, str]) -> _Outputs:
        if name in self._within:
            raise LoadError(f"ensemble {name!r} calls itself: {' -> '.join([*self._within, name])}")
        self._within.append(name)
        known = dict(inputs)

        declared = declared_tensors(self._repository, name, "input")
        results = declared_tensors(self._repository, name, "output")

        def reference(tensor: str, reader: str, wanted: Declared | None) -> str:
            if tensor not in known:
                raise LoadError(f"ensemble {name!r}: no input or step gives the tensor {tensor!r}")
            if change := batch_axis_change(tensor, declared.get(tensor), wanted):
                return self._reshape(reader, *change, known[tensor])
            return known[tensor]

        for step in _in_order(name, config.ensemble_scheduling.step):
            taken = declared_tensors(self._repository, step.model_name, "input")
            given = declared_tensors(self._repository, step.model_name, "output")
            wires = {
                theirs: reference(ours, step.model_name, taken.get(theirs))
                for theirs, ours in sorted(step.input_map.items())
            }
            outputs = self._call(step.model_name, step.model_version, wires)
            known |= {ours: outputs(theirs) for theirs, ours in sorted(step.output_map.items())}
            declared |= {ours: given[theirs] for theirs, ours in step.output_map.items() if theirs in given}
        self._within.pop()
        self._notes += leftovers(name, _rest_of(config))
        return lambda tensor: reference(tensor, name, results.get(tensor))

    def _step(self, model: str, called: Fields, inputs: Mapping[str, str]) -> str:
        if len(self._steps) >= _MOST_STEPS:
            raise LoadError(f"{self._label} would have more than the limit of {_MOST_STEPS} steps")
        name = _label(model, [step["name"] for step in self._steps])
        self._steps.append({"name": name, **called, **({"inputs": inputs} if inputs else {})})
        return name

    def _reshape(self, model: str, source: Fields, target: Fields, reference: str) -> str:
        """A change of shape that Triton makes by itself, as a step in the router."""
        shapes = [[dim if isinstance(dim, int) else -1 for dim in t["shape"]] for t in (source, target)]
        label = _label(f"{model[:24]}-{source['name'][:20]}-reshape", self._taken())
        self._models.append(
            {
                "name": label,
                "colocateWith": ROUTER,
                "code": _RESHAPE.format(source=shapes[0], target=shapes[1]),
                "inputs": [{**source, "name": "tensor"}],
                "outputs": [{**target, "name": "tensor"}],
            }
        )
        return f"{self._step(label, {'model': label}, {'tensor': reference})}.tensor"

    def _taken(self) -> list[str]:
        return [*(model["name"] for model in self._models), *([self._label] if self._within else [])]


def _in_order(name: str, steps: Sequence[Any]) -> Iterator[Any]:
    givers = {tensor: index for index, step in enumerate(steps) for tensor in step.output_map.values()}
    reads = {i: [givers[t] for t in step.input_map.values() if t in givers] for i, step in enumerate(steps)}
    try:
        return (steps[index] for index in list(graphlib.TopologicalSorter(reads).static_order()))
    except graphlib.CycleError:
        raise LoadError(f"the steps of ensemble {name!r} form a cycle") from None


def _rest_of(config: Any) -> Any:
    """An ensemble's signature follows from its steps, and a request may have any number of rows."""
    for field in ("platform", "max_batch_size", "version_policy"):
        config.ClearField(field)
    for tensor in (*config.input, *config.output):
        tensor.ClearField("data_type")
        tensor.ClearField("dims")
    for tensor in config.input:
        tensor.ClearField("optional")  # it is so if the models that read it can do without
    if not any(step.model_namespace for step in config.ensemble_scheduling.step):
        config.ensemble_scheduling.ClearField("step")
    if not config.ensemble_scheduling.ListFields():
        config.ClearField("ensemble_scheduling")
    return config
