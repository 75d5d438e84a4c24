"""Reads the .proto files in this folder into a descriptor pool of their own.

Generated code would register `inference.*` in the global pool, where tritonclient's and KServe's already
clash with each other, and would tie us to one version of protobuf. The reader knows only what those files
use: top-level services, messages and enums, `repeated`, `map` and `oneof`.
"""

import functools
import re
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto, ServiceDescriptorProto
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field

_BLOCK = re.compile(r"(message|enum|service) (\w+) \{((?:[^{}]|\{[^{}]*\})*)\}")
_ONEOF = re.compile(r"oneof (\w+) \{([^}]*)\}")
_FIELD = re.compile(r"(repeated )?(?:map<(\w+), )?(\w+)>? (\w+) = (\d+);")
_METHOD = re.compile(r"rpc (\w+)\((stream )?(\w+)\) returns \((stream )?(\w+)\);")


@functools.cache
def pool() -> Any:
    found = descriptor_pool.DescriptorPool()
    for name in ("model_config.proto", "inference.proto"):
        found.AddSerializedFile(_read(name).SerializeToString())
    return found


def _read(name: str) -> FileDescriptorProto:
    text = re.sub(r"//.*", "", (files("ensemble_runtime.protocol") / name).read_text("utf-8"))
    imports = re.findall(r'import "(.*)";', text)
    file = FileDescriptorProto(name=name, package="inference", syntax="proto3", dependency=imports)
    for kind, title, body in _BLOCK.findall(text):
        if kind == "service":
            _add_methods(file.service.add(name=title), body)
            continue
        if kind == "enum":
            values = file.enum_type.add(name=title).value
            for value, number in re.findall(r"(\w+) = (\d+);", body):
                values.add(name=value, number=int(number))
            continue
        described = file.message_type.add(name=title)
        _add_fields(described, _ONEOF.sub("", body), None)
        for index, (choice, members) in enumerate(_ONEOF.findall(body)):
            described.oneof_decl.add(name=choice)
            _add_fields(described, members, index)
    return file


def _add_methods(service: ServiceDescriptorProto, text: str) -> None:
    for name, client_stream, request, server_stream, response in _METHOD.findall(text):
        service.method.add(
            name=name,
            input_type=request,
            output_type=response,
            client_streaming=bool(client_stream),
            server_streaming=bool(server_stream),
        )


def _add_fields(described: DescriptorProto, text: str, oneof: int | None) -> None:
    for repeated, key, kind, name, number in _FIELD.findall(text):
        if key:  # a map is a list of pairs
            pair = described.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
            pair.options.map_entry = True
            _add_fields(pair, f"{key} key = 1; {kind} value = 2;", None)
            kind = pair.name
        label = Field.LABEL_REPEATED if repeated or key else Field.LABEL_OPTIONAL
        field = described.field.add(name=name, number=int(number), label=label, oneof_index=oneof)
        if kind.islower():
            field.type = Field.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type_name = kind
