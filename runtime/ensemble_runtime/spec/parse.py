"""From a manifest's data to a checked EnsembleService, or to every problem with it in plain words."""

import typing
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ensemble_runtime.spec import fields, service
from ensemble_runtime.spec.problems import Location, Problem, SpecError, choices
from ensemble_runtime.spec.rules import model_problems
from ensemble_runtime.spec.service import EnsembleService
from ensemble_runtime.spec.wiring import graph_problems

_LABEL = "lower-case letters, digits and '-'"
_PATTERNS = {
    fields.NAME_PATTERN: f"{_LABEL}, with no '-' at either end",
    service.SERVICE_NAME_PATTERN: f"{_LABEL}, starting with a letter",
    fields.STEP_PATTERN: "letters, digits, '-' and '_', starting and ending with a letter or digit",
}
_DURATIONS = {"timeout", "passTimeout", "maxQueueDelay"}
_OPAQUE = {"options", "podTemplate"}  # where a null is the user's own value


def parse_service(data: Mapping[str, Any]) -> EnsembleService:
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


def _without_nulls(value: Any) -> Any:
    """Drop empty fields, as the API server does."""
    if isinstance(value, dict):
        return {k: v if k in _OPAQUE else _without_nulls(v) for k, v in value.items() if v is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _explain(error: ErrorDetails, data: Any) -> Problem:
    kind, value = error["type"], error["input"]
    if kind == "missing":
        return Problem(error["loc"], "this field is required")
    location = _written_part(error["loc"], data)
    if kind == "extra_forbidden":
        message = f"unknown field; {choices(str(location[-1]), _fields_at(location[:-1]))}"
    elif kind == "string_type" and location[-1] in _DURATIONS:
        message = f"a duration needs a unit, as in 500ms or 2s, but this is {value!r}"
    elif kind == "string_type" and isinstance(value, bool):
        message = 'YAML reads a bare y, n, yes, no, on or off as a boolean; quote it, as in "y"'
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
