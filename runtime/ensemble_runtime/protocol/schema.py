"""The protocol's message classes. Protobuf is imported only where it is used, which a model pod does not."""

import functools
from typing import Any

from ensemble_runtime.errors import InvalidError


@functools.cache
def message(name: str) -> Any:
    from google.protobuf.message_factory import GetMessageClass

    from ensemble_runtime.protocol.descriptors import pool

    return GetMessageClass(pool().FindMessageTypeByName(f"inference.{name}"))


def parse(name: str, data: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return message(name).FromString(data)
    except DecodeError:
        raise InvalidError(f"the message is not a valid {name}") from None


def from_json(name: str, fields: dict[str, Any]) -> bytes:
    from google.protobuf.json_format import ParseDict

    return bytes(ParseDict(fields, message(name)(), ignore_unknown_fields=True).SerializeToString())
