"""A service's data with a cascade, or with new weights, in place of its ensemble. All pure."""

import itertools
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ensemble_runtime.spec.pod import PodSettings
from ensemble_runtime.spec.wiring import source_of
from ensemblectl.fitting.cascade import Cascade, Stage
from ensemblectl.fitting.layout import Layout, upstream

Data: TypeAlias = dict[str, Any]


def with_cascade(service: Data, layout: Layout, cascade: Cascade, max_disagreement: float) -> Data:
    service = {**service, "spec": unshared(service["spec"])}
    spec = service["spec"]
    members = [name for stage in cascade.stages for name in stage.runs]
    needed = upstream(layout.steps, [*members, *layout.always], stop=[layout.head.name])
    replaced = {layout.head.name, layout.ensemble.name, *layout.old_stages}
    dropped = upstream(layout.steps, layout.references) - needed
    idle = _idle(layout, dropped)
    removed = dropped - idle
    still_called = {step.model for name, step in layout.steps.items() if name not in removed}
    unused = {layout.steps[name].model for name in removed} - still_called
    exposed = {model["name"] for model in spec["models"] if model.get("expose")}
    spec["models"] = _without_models(spec["models"], unused - exposed)

    if not spec.get("steps") and len(cascade.stages) == 1 and not idle and not unused & exposed:
        combine = _combine(layout, cascade.stages[0])
        if not spec["combine"].get("of"):
            del combine["of"]
        spec["combine"] = combine
        head = layout.head.name
    else:
        head = layout.head.name
        if not spec.get("steps") and not spec.get("outputs") and len(cascade.stages) > 1:
            head = next(_free_names("cascade", layout.steps))
        written = spec.get("steps") or [step.written() for step in layout.steps.values()]
        new = _Steps(layout, cascade, taken=layout.steps.keys() - replaced).all(head, max_disagreement)
        steps: list[Data] = []
        for step in written:
            if step["name"] == layout.head.name:
                steps += new
            elif step["name"] not in replaced | removed:
                steps.append(_member(step, layout, cascade) if step["name"] in members else step)
        place = "steps" if spec.get("steps") else "combine"
        spec = {"steps" if key == place else key: value for key, value in spec.items()} | {"steps": steps}
        service["spec"] = spec
    _keep_outputs(spec, layout, head, is_needed=bool(idle))
    return service


def with_paths_from(service: Data, old_folder: Path, new_folder: Path) -> Data:
    """For a manifest that is saved in another folder. Both folders are absolute, with no links."""
    service = {**service, "spec": unshared(service["spec"])}
    for model in service["spec"].get("models", ()) if old_folder != new_folder else ():
        uri = model.get("uri")
        if uri and "://" not in uri and not Path(uri).expanduser().is_absolute():
            path = old_folder / uri
            on_one_drive = path.anchor == new_folder.anchor
            model["uri"] = Path(os.path.relpath(path, new_folder) if on_one_drive else path).as_posix()
    return service


def unshared(value: Any) -> Any:
    """A deep copy in which a YAML alias is a value of its own."""
    if isinstance(value, dict):
        return {key: unshared(item) for key, item in value.items()}
    return list(map(unshared, value)) if isinstance(value, list) else value


def _idle(layout: Layout, dropped: set[str]) -> set[str]:
    """Dropped steps without which the service's inputs would change. They stay, but never run."""
    inputs = layout.inputs_without(())
    removed: set[str] = set()
    for name in sorted(dropped):
        if layout.inputs_without({*removed, name}) == inputs:
            removed.add(name)
    return upstream(layout.steps, dropped - removed) & dropped


def _without_models(models: list[Data], names: Collection[str | None]) -> list[Data]:
    """If a model that goes has others in its pod, the first of them takes over the pod and its settings."""
    kept = [model for model in models if model["name"] not in names]
    pod_settings = {field.alias for field in PodSettings.model_fields.values()}
    for host in models:
        guests = [model for model in kept if model.get("colocateWith") == host["name"]]
        if host["name"] in names and guests:
            del guests[0]["colocateWith"]
            guests[0].update({key: value for key, value in host.items() if key in pod_settings})
            for guest in guests[1:]:
                guest["colocateWith"] = guests[0]["name"]
    return kept


def _member(step: Data, layout: Layout, cascade: Cascade) -> Data:
    """The stages hand their conditions down to their members, so a member needs none of its own."""
    step = {key: value for key, value in step.items() if key != "when"}
    if layout.spare_members and layout.ensemble.timeout and len(cascade.stages) > 1:
        # On a stage, it would count from the first stage's start, and be spent once one member had hung.
        step.setdefault("timeout", layout.ensemble.timeout)
    return step


def _combine(layout: Layout, stage: Stage) -> Data:
    weights = {name: stage.weights[name] for name in layout.references if name in stage.weights}
    combine: Data = {"method": layout.combine.method, "of": [layout.references[name] for name in weights]}
    if len(set(weights.values())) > 1:
        combine["weights"] = {name: int(w) if w.is_integer() else w for name, w in weights.items()}
    if layout.combine.min_members:
        combine["minMembers"] = len(weights) - layout.spare_members
    return combine


def _free_names(name: str, taken: Collection[str]) -> Iterator[str]:
    names = itertools.chain([name], (f"{name}-{letter}" for letter in itertools.count(1)))
    return (name for name in names if name not in taken)


class _Steps:
    """The `combine` steps of a cascade."""

    def __init__(self, layout: Layout, cascade: Cascade, taken: Collection[str]) -> None:
        self._layout = layout
        self._cascade = cascade
        self._taken = {*taken, layout.head.name}

    def all(self, head: str, max_disagreement: float) -> list[Data]:
        layout = self._layout
        stages = self._cascade.stages
        timeout = layout.head.timeout or layout.ensemble.timeout
        deadline = {"timeout": timeout} if timeout else {}
        if len(stages) == 1:
            return [{"name": head, "combine": _combine(layout, stages[0]), **deadline}]
        steps: list[Data] = []
        answers: list[str] = []
        condition: Data = {}
        for number, (stage, threshold) in enumerate(
            itertools.zip_longest(stages, self._cascade.thresholds), 1
        ):
            combine = _combine(layout, stage)
            is_lone = len(stage.weights) == 1 and threshold is not None
            is_vote = combine["method"] == "vote"
            answer = tested = combine["of"][0]
            if condition or is_vote or not is_lone:
                answer = self._add(steps, f"stage-{number}", condition, combine)
            if not is_lone or (condition and not is_vote):
                tested = answer
            elif condition:  # a lone vote is always unanimous, so the member's own scores are tested
                tested = self._add(steps, f"scores-{number}", condition, combine | {"method": "mean"})
            answers.insert(0, answer)
            condition = {"when": {"tensor": self._scores(tested), "marginBelow": threshold}}
        joining: Data = {"method": "fallback", "of": answers}
        if (old := layout.head.combine) and old.method == "fallback" and old.min_members:
            joining["minMembers"] = min(old.min_members, len(answers))
        if layout.can_audit(self._cascade):
            joining["audit"] = {"share": layout.audit_share, "maxDisagreement": max_disagreement}
        fallback = {"name": head, "combine": joining}
        return [*steps, fallback if layout.spare_members else fallback | deadline]

    def _add(self, steps: list[Data], name: str, condition: Data, combine: Data) -> str:
        name = next(_free_names(name, self._taken))
        steps.append({"name": name, **condition, "combine": combine})
        return name

    def _scores(self, reference: str) -> str:
        tensor = self._layout.scores
        return f"{reference}.{tensor}" if tensor and not source_of(reference).tensor else reference


def _keep_outputs(spec: Data, layout: Layout, head: str, is_needed: bool) -> None:
    """The result is named after the members' tensors, so fewer members may give it another name."""

    def renamed(reference: str) -> str:
        step, tensor = source_of(reference)
        if step != layout.head.name:
            return reference
        return head if layout.names_differ or not tensor else f"{head}.{tensor}"

    if spec.get("outputs") or is_needed or (layout.names_differ and not layout.always):
        outputs: Mapping[str, str] = spec.get("outputs") or layout.outputs
        spec["outputs"] = {name: renamed(reference) for name, reference in outputs.items()}
    for step in spec.get("steps", ()):
        if step["name"] in layout.always:
            if step.get("inputs"):
                step["inputs"] = {name: renamed(reference) for name, reference in step["inputs"].items()}
            if step.get("when"):
                step["when"]["tensor"] = renamed(step["when"]["tensor"])
            if step.get("combine"):
                step["combine"]["of"] = list(map(renamed, step["combine"]["of"]))
