"""The kinds of value that the resource is made of. A field's docstring is its user documentation."""

import re
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

NAME_PATTERN = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"
STEP_PATTERN = r"^[A-Za-z0-9]([-_A-Za-z0-9]*[A-Za-z0-9])?$"
ALIAS_PATTERN = r"^[A-Za-z0-9_][-_.A-Za-z0-9]{0,252}$"

_UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS)})"
DURATION_PATTERN = rf"^({_TERM})+$"
_LONGEST = 24 * 3600


class Section(BaseModel):
    """Strict, because a value that was silently converted would be read differently in a cluster."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        serialize_by_alias=True,
        defer_build=True,
    )

    def written(self) -> dict[str, Any]:
        """What the user wrote, less the defaults, so that a new field changes no hash."""
        return self.model_dump(mode="json", exclude_defaults=True)


def seconds(duration: str) -> float:
    """The length of a Go duration such as `100us` or `1m30s`."""
    if not re.fullmatch(DURATION_PATTERN, duration):
        raise ValueError(f"{duration!r} is not a duration; write a number and a unit, such as 100us or 1.5s")
    total = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_TERM, duration))
    if total > _LONGEST:
        raise ValueError(f"{duration!r} is longer than the limit of 24h")
    return total


def _duration(text: str) -> str:
    seconds(text)
    return text


def _timeout(text: str) -> str:
    if not seconds(text):
        raise ValueError("a timeout must be longer than zero")
    return text


def _tensor_name(name: str) -> str:
    # kubectl turns the key of `{y: ...}` into the text "true" before anyone can look at it.
    if name in ("true", "false"):
        raise ValueError('YAML reads a bare y, n, yes, no, on or off as a boolean; quote the name, as in "y"')
    return name


Name = Annotated[str, Field(max_length=63, pattern=NAME_PATTERN)]
StepName = Annotated[str, Field(max_length=63, pattern=STEP_PATTERN)]
TensorName = Annotated[str, Field(min_length=1, max_length=128), AfterValidator(_tensor_name)]
Reference = Annotated[str, Field(min_length=1, max_length=192)]
Duration = Annotated[
    str, Field(max_length=32, json_schema_extra={"pattern": DURATION_PATTERN}), AfterValidator(_duration)
]
Timeout = Annotated[Duration, AfterValidator(_timeout)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Kubernetes: TypeAlias = dict[str, Any]  # handed to the API server as written, and checked by it

Datatype = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64",
    "FP16", "FP32", "FP64", "BF16", "BYTES",
]  # fmt: skip
