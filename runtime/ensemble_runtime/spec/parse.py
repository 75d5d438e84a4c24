"""From a manifest's data to a checked EnsembleService, or to every problem with it in plain words."""

import math
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ensemble_runtime.spec import fields, service
from ensemble_runtime.spec.problems import Location, Problem, SpecError, choices
from ensemble_runtime.spec.rules import model_problems
from ensemble_runtime.spec.service import EnsembleService
from ensemble_runtime.spec.typos import advice_on
from ensemble_runtime.spec.wiring import graph_problems

_LABEL = "lower-case letters, digits and '-'"
_PATTERNS = {
    fields.NAME_PATTERN: f"{_LABEL}, with no '-' at either end",
    service.SERVICE_NAME_PATTERN: f"{_LABEL}, starting with a letter",
    fields.STEP_PATTERN: "letters, digits, '-' and '_', starting and ending with a letter or digit",
}
_DURATIONS = {"timeout", "passTimeout", "maxQueueDelay", "progressDeadline", "duration", "scaleToZeroAfter"}
_OPAQUE = {"options", "podTemplate"}  # where a null is the user's own value
_MAPS = {"weights", "inputs", "outputs", "labels", "nodeSelector"}  # where an empty entry is no default
_VARIABLE_FIELDS = ("name", "value", "valueFrom")


def parse_service(data: Mapping[str, Any]) -> EnsembleService:
    """For stored objects too, so a rule that is added here could make one unreadable."""
    written = _without_nulls({key: value for key, value in data.items() if key != "status"})
    try:
        parsed = EnsembleService.model_validate(written)
    except ValidationError as error:
        # A union reports once for each of its members; the last is as good as any.
        problems = {problem.location: problem for problem in (_explain(e, written) for e in error.errors())}
        raise SpecError(problems.values()) from None
    if found := [*model_problems(parsed), *graph_problems(parsed.spec)]:
        raise SpecError(found)
    return parsed


def parse_written(data: Mapping[str, Any]) -> EnsembleService:
    """For a manifest as its user wrote it, where nothing may be dropped unseen."""
    if problems := dropped_keys(data):
        raise SpecError(problems)
    parsed = parse_service(data)
    if problems := [*_variable_problems(data), *_number_problems(data)]:
        raise SpecError(problems)
    return parsed


def dropped_keys(data: Mapping[str, Any]) -> list[Problem]:
    """The keys with no value that must be mistakes. `typos.py` finds more, but needs the YAML itself."""
    found: dict[Location, str] = {}
    for at, mapping in values_in(data):
        for key in mapping if isinstance(mapping, dict) else ():
            if mapping[key] is None and (fix := _mistake(at, key, mapping)):
                found[*at, key] = f"this key has no value; {fix}"
    try:
        EnsembleService.model_validate({key: value for key, value in data.items() if key != "status"})
    except ValidationError as error:
        for detail in error.errors():
            if detail["type"] == "extra_forbidden" and detail["input"] is None:
                found.setdefault(detail["loc"], _explain(detail, data).message)
    return [Problem(location, message) for location, message in found.items()]


def _mistake(at: Location, key: str, mapping: Mapping[str, Any]) -> str | None:
    if key[:1].isdigit() and any(type(v) is int and not k[:1].isdigit() for k, v in mapping.items()):
        return "a comma ends a number, so write 0.9 for 0,9 and 1000 for 1,000"
    is_map = bool(at) and at[-1] in _MAPS and at[0] == "spec" and _OPAQUE.isdisjoint(at)
    return advice_on(key) or ("give it one, or remove it" if is_map else None)


def _variable_problems(data: Mapping[str, Any]) -> Iterator[Problem]:
    """`run` reads `env` itself, with no API server to refuse a wrong field."""
    for at, variable in values_in(data):
        if at[-2:-1] == ("env",) and isinstance(variable, dict) and _OPAQUE.isdisjoint(at):
            for key in variable.keys() - _VARIABLE_FIELDS:
                yield Problem((*at, key), f"unknown field; {choices(key, _VARIABLE_FIELDS)}")
            if isinstance(value := variable.get("value"), bool | float | list | dict):
                yield Problem((*at, "value"), f"YAML reads this as {value!r:.80}, not as text; quote it")


def _number_problems(data: Mapping[str, Any]) -> Iterator[Problem]:
    """A manifest reaches its pods as JSON, even under `run`."""
    for at, value in values_in(data):
        if isinstance(value, float) and not math.isfinite(value):
            yield Problem(at, f"JSON has no {value}; use a large number, or text")


def values_in(value: Any, at: Location = ()) -> Iterator[tuple[Location, Any]]:
    """Everything in the data, at any depth."""
    yield at, value
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from values_in(inner, (*at, key))


def _without_nulls(value: Any) -> Any:
    """Drop empty fields, as the API server does."""
    if isinstance(value, dict):
        return {k: v if k in _OPAQUE else _without_nulls(v) for k, v in value.items() if v is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _explain(error: ErrorDetails, data: Any) -> Problem:
    kind = error["type"]
    value = error["input"]
    if kind == "missing":
        return Problem(error["loc"], "this field is required")
    location = _written_part(error["loc"], data)
    if kind == "extra_forbidden":
        message = f"unknown field; {choices(str(location[-1]), _fields_at(location[:-1]))}"
    elif kind == "string_type" and location[-1] in _DURATIONS:
        message = f"a duration needs a unit, as in 500ms or 2s, but this is {value!r}"
    elif kind == "string_type" and isinstance(value, bool):
        words = "y, yes, on or true" if value else "n, no, off or false"
        message = f'YAML reads a bare {words} as a boolean; quote it, as in "{str(value).lower()}"'
    elif kind == "string_type" and isinstance(value, int | float):
        fix = f'quote it, as in "{value}"'
        message = f"{value} is not a whole size" if "shape" in location else f"expected text; {fix}"
    elif kind == "string_pattern_mismatch" and error["ctx"]["pattern"] in _PATTERNS:
        message = f"{value!r:.80} is not a valid name; use {_PATTERNS[error['ctx']['pattern']]}"
    elif kind == "value_error":
        message = str(error["ctx"]["error"])
    elif kind in ("model_type", "dict_type"):
        message = f"expected a mapping of fields, but this is {value!r:.80}"
    else:
        message = f"{error['msg'].replace('Input should be', 'expected')}, but this is {value!r:.80}"
    if kind != "extra_forbidden" and isinstance(value, str) and (advice := advice_on(value)):
        message += f"; {advice}"
    return Problem(location, message)


def _written_part(location: Location, data: Any) -> Location:
    """Cut off what pydantic adds to a location, such as the name of a union's member."""
    for depth, part in enumerate(location):
        if not (isinstance(data, list) or (isinstance(data, dict) and part in data)):
            return location[:depth]
        if isinstance(data, list) and not isinstance(part, int):
            return location[:depth]
        data = data[part]  # type: ignore[index]
    return location


def _fields_at(location: Location) -> list[str]:
    section: type[BaseModel] = EnsembleService
    for part in location:
        if isinstance(part, str):
            field = next(field for field in section.model_fields.values() if field.alias == part)
            section = _sections_in(field.annotation)[0]
    return [field.alias or name for name, field in section.model_fields.items()]


def _sections_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for argument in typing.get_args(annotation) for section in _sections_in(argument)]
