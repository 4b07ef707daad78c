"""Limits on a request as a whole. The readers bound each manifest alone, which cutting input up would get round."""

from __future__ import annotations

from collections.abc import Sequence

from moorage.v1.common_pb2 import Manifest
from moorage_server.manifests import limits
from moorage_server.model.base import Json
from moorage_server.model.errors import InvalidInput

LARGEST_STRUCTS = 16 << 20
MOST_CANDIDATES = 250_000
_FIX = "send them in several requests"


def checked_texts(manifests: Sequence[Manifest], field: str) -> list[str]:
    if len(manifests) > limits.MOST_OBJECTS:
        raise InvalidInput(field, f"there are more than {limits.MOST_OBJECTS:,} manifests", _FIX)
    texts = [manifest.text for manifest in manifests]
    if len(texts) > 1 and sum(map(len, texts)) > limits.MOST_MARKS:
        try:
            limits.check_size("".join(texts))
        except InvalidInput as error:
            raise error.about(field) from None
    if not all(texts) and sum(each.ByteSize() for each in manifests if each.HasField("object")) > LARGEST_STRUCTS:
        raise InvalidInput(field, f"the Structs take more than {LARGEST_STRUCTS >> 20} MiB", f"use text, or {_FIX}")
    return texts


def check_candidates(asked: int, pods: int, nodes: int) -> None:
    if (listed := pods * min(asked, nodes)) > MOST_CANDIDATES:
        problem = f"{asked:,} for each of {pods:,} pods could list {listed:,} nodes"
        raise InvalidInput("candidates", problem, f"ask for at most {MOST_CANDIDATES:,} in all")


class Aliases:
    """Whatever a manifest holds beyond the length of its text came from YAML aliases."""

    _values = _characters = 0

    def count(self, text: str, documents: list[Json]) -> None:
        if "&" not in text or "*" not in text:
            return
        values = characters = -len(text)
        for level in limits.levels(documents):
            values += len(level)
            characters += sum(len(value) for value in level if type(value) is str)
        self._values += max(values, 0)
        self._characters += max(characters, 0)
        if self._values > limits.MOST_ALIASED_VALUES or self._characters > limits.LARGEST_TEXT:
            most = f"{limits.MOST_ALIASED_VALUES:,} values or {limits.LARGEST_TEXT >> 20} MiB"
            raise InvalidInput("", f"the request's YAML aliases expand to more than {most}", "use fewer aliases")
