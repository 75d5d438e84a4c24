"""Check data against a type of the Kubernetes API, as the `kubernetes` package describes it."""

import re
from collections.abc import Iterator
from typing import Any

from kubernetes import client

from ensemble_runtime.spec.problems import Location, Problem, choices
from ensemble_runtime.spec.typos import advice_on
from ensemblectl.checks.kubernetes_rules import RULES, quantity_of

_SCALARS: dict[str, tuple[tuple[type, ...], str]] = {
    "str": ((str,), "text, in quotes"),
    "datetime": ((str,), "a time"),
    "int": ((int,), "a whole number"),
    "bool": ((bool,), "true or false"),
}
# The package describes quantities as text, but the API server also takes a number.
_QUANTITIES = {"limits", "requests", "overhead", "sizeLimit", "divisor"}


def type_problems(value: Any, type_name: str, at: Location = ()) -> Iterator[Problem]:
    if value is None or type_name == "object":
        return
    if item := re.fullmatch(r"List\[(.*)\]", type_name):
        if not isinstance(value, list):
            yield _expected(at, "a list", value)
            return
        for index, inner in enumerate(value):
            if inner is None:
                yield Problem((*at, index), "this item is empty; remove it")
            yield from type_problems(inner, item[1], (*at, index))
    elif type_name == "str" and not _QUANTITIES.isdisjoint(at[-2:]):
        if quantity_of(value) is None:
            yield _expected(at, "a quantity that is not negative, such as 2, 500m or 4Gi", value)
    elif type_name in _SCALARS:
        types, description = _SCALARS[type_name]
        if type(value) not in types:
            yield _expected(at, description, value)
    elif not isinstance(value, dict):
        yield _expected(at, "a mapping", value)
    elif item := re.fullmatch(r"Dict\[str, (.*)\]", type_name):
        for key, inner in value.items():
            yield from type_problems(inner, item[1], (*at, key))
    else:
        yield from _object_problems(value, type_name, at)


def _object_problems(value: dict[str, Any], type_name: str, at: Location) -> Iterator[Problem]:
    model = getattr(client, type_name)
    attributes = {field: attribute for attribute, field in model.attribute_map.items()}
    problems: list[Problem] = []
    for field, inner in value.items():
        if field in attributes:
            problems += type_problems(inner, model.openapi_types[attributes[field]], (*at, field))
        else:
            problems.append(Problem((*at, field), f"unknown field; {choices(field, attributes)}"))
    for attribute, info in model.model_fields.items():
        field = info.serialization_alias or attribute
        if info.is_required() and value.get(field) is None:
            problems.append(Problem((*at, field), "this field is required"))
    yield from problems
    if not problems and type_name in RULES:  # so a rule can rely on the types
        given = {field: inner for field, inner in value.items() if inner is not None}
        yield from (Problem((*at, *found.location), found.message) for found in RULES[type_name](given))


def _expected(at: Location, description: str, value: Any) -> Problem:
    fix = advice_on(value) if isinstance(value, str) else None
    return Problem(at, f"expected {description}, but this is {value!r:.80}" + (f"; {fix}" if fix else ""))
