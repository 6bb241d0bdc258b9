"""Protobuf classes for other projects' messages. Their own generated code would tie us to one protobuf version."""

from collections.abc import Mapping
from typing import Any

Fields = Mapping[str, tuple[int, str]]
"""Each field's number and type: a scalar's such as `float`, or a message's name, with `[]` after it if it repeats."""


def message_class(messages: Mapping[str, Fields]) -> Any:
    """The class of the last of `messages`. Fields that are not listed are skipped."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="messages.proto", syntax="proto3")
    for message, fields in messages.items():
        described = file.message_type.add(name=message)
        for name, (number, spelled) in fields.items():
            kind = spelled.removesuffix("[]")
            typed: Any = {"type_name": kind} if kind in messages else {"type": getattr(kinds, f"TYPE_{kind.upper()}")}
            label = kinds.LABEL_OPTIONAL if kind == spelled else kinds.LABEL_REPEATED
            described.field.add(name=name, number=number, label=label, **typed)
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(list(messages)[-1]))
