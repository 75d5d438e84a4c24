"""A model's configuration as model.py sees it: in `auto_complete_config`, and as JSON in `initialize`."""

import json
from collections.abc import Mapping, MutableSequence
from pathlib import Path
from typing import Any

from google.protobuf.json_format import ParseDict

from ensemble_runtime.models.interface import Setup
from ensemble_runtime.models.triton_repository.folder import CONFIG_FILE, Config


class ModelConfig:
    """May add to what config.pbtxt says, but not contradict it."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def as_dict(self) -> dict[str, Any]:
        return _as_dict(self._config)

    def add_input(self, input: dict[str, Any]) -> None:
        _add_tensor(self._config.input, input)

    def add_output(self, output: dict[str, Any]) -> None:
        _add_tensor(self._config.output, output)

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (written := self._config.max_batch_size) > max_batch_size:
            raise ValueError(f"max_batch_size is {written} in {CONFIG_FILE}, more than {max_batch_size}")
        self._config.max_batch_size = max_batch_size

    def set_dynamic_batching(self) -> None:
        self._config.dynamic_batching.SetInParent()

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, Any]) -> None:
        ParseDict(transaction_policy_dict, self._config.model_transaction_policy)


def fill_in(config: Config, setup: Setup) -> None:
    """Add the defaults that Triton would, and describe the instances that really run."""
    config.backend = "python"
    config.default_model_filename = config.default_model_filename or "model.py"
    if not config.HasField("version_policy"):
        config.version_policy.latest.num_versions = 1
    config.ClearField("instance_group")
    config.instance_group.add(
        name=config.name,
        kind=f"KIND_{_kind(setup)}",
        count=setup.model.instances or 1,
        gpus=[0] if setup.device == "cuda" else [],
    )


def arguments(config: Config, version: Path, setup: Setup, instance: int) -> dict[str, str]:
    """The `args` of `initialize`."""
    return {
        "model_config": json.dumps(_as_dict(config)),
        "model_instance_kind": _kind(setup),
        "model_instance_name": f"{config.name}_0_{instance}",
        "model_instance_device_id": "0",
        "model_repository": str(version.parent),  # despite the name, Triton gives the model's own folder
        "model_version": version.name,
        "model_name": config.name,
    }


def _kind(setup: Setup) -> str:
    return "GPU" if setup.device == "cuda" else "CPU"


def _add_tensor(tensors: Any, fields: dict[str, Any]) -> None:
    own = next((tensor for tensor in tensors if tensor.name == fields["name"]), None) or tensors.add()
    new = ParseDict({**fields, "dims": list(fields["dims"])}, type(own)())
    for field in ("data_type", "dims"):
        if getattr(own, field) and getattr(own, field) != getattr(new, field):
            raise ValueError(f"tensor {own.name!r} has another {field} in {CONFIG_FILE} than {fields[field]}")
    own.ClearField("dims")  # or they would be added to
    own.MergeFrom(new)


def _as_dict(message: Any) -> dict[str, Any]:
    """Protobuf's own JSON would not do, because it writes 64-bit numbers such as `dims` as strings."""
    return {
        field.name: _plain(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }


def _plain(field: Any, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(field.message_type.fields_by_name["value"], value[key]) for key in sorted(value)}
    if isinstance(value, MutableSequence):
        return [_plain(field, item) for item in value]
    if field.message_type:
        return _as_dict(value)
    return field.enum_type.values_by_number[value].name if field.enum_type else value
