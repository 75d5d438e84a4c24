"""Print docs/reference.md from the spec's own fields."""

from collections.abc import Iterator
from typing import Any

from ensemble_runtime.spec.fields import DURATION_PATTERN
from ensemble_runtime.spec.service import API_VERSION, KIND, Spec

Schema = dict[str, Any]

INTRODUCTION = f"""\
# Field reference

<!-- Written by `make generate` from runtime/ensemble_runtime/spec. Edit the fields there. -->

`apiVersion: {API_VERSION}`, `kind: {KIND}` (namespaced, short name `ens`). `kubectl explain ens.spec` shows \
the same text.

A duration is a number and a unit, as in Go: `100us`, `1.5s`, `1m30s`, up to `24h`. Files are read as \
kubectl reads them, so a bare `y`, `n`, `yes`, `no`, `on` or `off` is a boolean: quote it where it is a name.
"""
SECTIONS = {
    "Spec": "spec", "Model": "models[]", "Tensor": "inputs[] and outputs[]", "Batching": "batching",
    "PodSettings": "Pod settings", "Autoscaling": "autoscaling", "Step": "steps[]", "Combine": "combine",
    "Audit": "audit", "Remote": "remote", "When": "when", "PublicService": "service", "Auth": "auth",
    "Canary": "canary", "CanaryStep": "Canary steps",
}  # fmt: skip


def kind_of(field: Schema) -> str:
    if "$ref" in field:
        title = SECTIONS[field["$ref"].rpartition("/")[2]]
        return f"[object](#{title.lower().replace('[]', '').replace(' ', '-')})"
    if "anyOf" in field:
        return " or ".join(kind_of(choice) for choice in field["anyOf"] if choice.get("type") != "null")
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if field.get("pattern") == DURATION_PATTERN:
        return "duration"
    if field["type"] == "array":
        return f"list of {kind_of(field['items'])}"
    values = field.get("additionalProperties")
    return f"map of {kind_of(values)}" if isinstance(values, dict) else str(field["type"])


def table(section: Schema, inherited: Schema) -> Iterator[str]:
    yield "| field | type | default | meaning |\n|---|---|---|---|"
    for name, field in section["properties"].items():
        if name in inherited:
            continue
        value = field.get("default")
        shown = str(value).lower() if isinstance(value, bool) else value
        default = "" if value is None or isinstance(value, list | dict) else f"`{shown}`"
        default = "required" if name in section.get("required", ()) else default
        yield f"| `{name}` | {kind_of(field)} | {default} | {' '.join(field['description'].split())} |"


def reference() -> str:
    schema = Spec.model_json_schema()
    sections = {"Spec": schema, **schema["$defs"]}
    lines = [INTRODUCTION]
    for name, title in SECTIONS.items():
        inherited = sections["PodSettings"]["properties"] if name == "Model" else {}
        also = " It also takes the [pod settings](#pod-settings)." if inherited else ""
        lines += [
            f"## {title}\n",
            f"{sections[name]['description']}{also}\n",
            *table(sections[name], inherited),
            "",
        ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(), end="")
