"""Declares protobuf message types at run time from a short text, without .proto files or generated code.

The CEL engine exchanges syntax trees and custom values as protobuf messages, but ships no Python classes for them.
"""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, struct_pb2

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {name.removeprefix("TYPE_").lower(): number for name, number in _Field.Type.items()}


def declare_messages(package: str, messages: dict[str, str]) -> descriptor_pool.DescriptorPool:
    """A new descriptor pool with these messages, each given as its name and a comma-separated list of fields.

    A field is written "[repeated|map:KEY_TYPE] TYPE NAME NUMBER", as in "string name 1, repeated Expr args 2".
    """
    file = descriptor_pb2.FileDescriptorProto(
        name=f"{package}.proto", package=package, dependency=[struct_pb2.DESCRIPTOR.name]
    )
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field in fields.split(","):
            _add_field(message, *field.split())
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(struct_pb2.DESCRIPTOR.serialized_pb)
    pool.AddSerializedFile(file.SerializeToString())
    return pool


def message_class(pool: descriptor_pool.DescriptorPool, name: str) -> Any:
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def _add_field(message: descriptor_pb2.DescriptorProto, *words: str) -> None:
    *modifiers, type_name, name, number = words
    modifier = modifiers[0] if modifiers else "optional"
    if modifier.startswith("map:"):
        entry = message.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
        _add_field(entry, modifier.removeprefix("map:"), "key", "1")
        _add_field(entry, type_name, "value", "2")
        type_name = entry.name
    label = _Field.LABEL_OPTIONAL if modifier == "optional" else _Field.LABEL_REPEATED
    field = message.field.add(name=name, number=int(number), label=label)
    if type_name in _SCALARS:
        field.type = _SCALARS[type_name]
    else:
        field.type, field.type_name = _Field.TYPE_MESSAGE, type_name
