"""One model's folder: its config.pbtxt, its numbered versions and its files of labels."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import text_format

from ensemble_runtime.errors import LoadError
from ensemble_runtime.protocol.schema import message

Config: TypeAlias = Any  # a ModelConfig message

CONFIG_FILE = "config.pbtxt"
DATA_TYPES = message("ModelInput").DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number


def read_config(folder: Path) -> Config:
    """Triton needs no file where the model describes itself."""
    path = folder / CONFIG_FILE
    config = message("ModelConfig")()
    try:
        return text_format.Parse(_read(path), config) if path.exists() else config
    except text_format.ParseError as error:
        raise LoadError(f"{path}:{error}") from None


def read_labels(folder: Path, output: Any) -> list[str]:
    return _read(folder / output.label_filename).rstrip().split("\n")


def versions_in(folder: Path) -> dict[int, Path]:
    return {int(path.name): path for path in folder.glob("*/") if path.name.isdecimal()}


def served_versions(config: Config, found: Collection[int]) -> list[int]:
    """Those that Triton would serve, oldest first."""
    policy = config.version_policy
    if policy.HasField("specific"):
        return sorted(version for version in found if version in policy.specific.versions)
    if policy.HasField("all"):
        return sorted(found)
    return sorted(found)[-(policy.latest.num_versions or 1) :]


def datatype_of(folder: Path, tensor: Any) -> str:
    """The protocol's name for it."""
    if tensor.data_type not in range(1, len(DATA_TYPES)):
        raise LoadError(f"{folder / CONFIG_FILE}: tensor {tensor.name!r} needs a data_type")
    name: str = DATA_TYPES[tensor.data_type].name
    return name.removeprefix("TYPE_").replace("STRING", "BYTES")


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise LoadError(f"cannot read {path}: {cause}") from None
