"""JSON text as a protobuf Struct."""

from __future__ import annotations

import msgspec
from google.protobuf.struct_pb2 import Struct


def fill_struct(target: Struct, text: bytes) -> None:
    target.update(msgspec.json.decode(text))
