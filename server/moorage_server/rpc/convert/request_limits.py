"""Size limits on a request as a whole. A request over one raises InvalidInput.

The manifest parser limits each manifest separately. Without these checks, a caller could get around those limits by
splitting its input into many manifests.
"""

from __future__ import annotations

from collections.abc import Sequence

from moorage.v1.common_pb2 import Manifest
from moorage_server.manifests import limits
from moorage_server.model.base import Json
from moorage_server.model.errors import InvalidInput

_MAX_STRUCT_BYTES = 16 << 20
_MAX_CANDIDATES = 250_000
_FIX = "send them in several requests"


def checked_texts(manifests: Sequence[Manifest], field: str) -> list[str]:
    """Checks the manifests' number and total size. Returns the text of each, which is "" for one sent as a Struct."""
    if len(manifests) > limits.MAX_REQUEST_OBJECTS:
        raise InvalidInput(field, f"there are more than {limits.MAX_REQUEST_OBJECTS:,} manifests", _FIX)
    texts = [manifest.text for manifest in manifests]
    # A text cannot have more commas, brackets or lines than characters, so a short one needs no check.
    if len(texts) > 1 and sum(map(len, texts)) > limits.MAX_SEPARATORS:
        try:
            limits.check_size("".join(texts))
        except InvalidInput as error:
            raise error.about(field) from None
    if not all(texts) and sum(each.ByteSize() for each in manifests if each.HasField("object")) > _MAX_STRUCT_BYTES:
        raise InvalidInput(field, f"the Structs take more than {_MAX_STRUCT_BYTES >> 20} MiB", f"use text, or {_FIX}")
    return texts


def check_candidates(requested: int, pods: int, nodes: int) -> None:
    """Limits the size of an Allocate response, which lists up to `requested` candidate nodes for each pod."""
    if (listed := pods * min(requested, nodes)) > _MAX_CANDIDATES:
        problem = f"{requested:,} for each of {pods:,} pods could list {listed:,} nodes"
        raise InvalidInput("candidates", problem, f"ask for at most {_MAX_CANDIDATES:,} in all")


class AliasCounter:
    """Limits how far the YAML aliases in all of a request's manifests expand.

    Without aliases, a manifest cannot hold more values or characters than its text is long. So whatever exceeds that
    length is counted as coming from aliases.
    """

    _values = _characters = 0

    def count(self, text: str, documents: list[Json]) -> None:
        if "&" not in text or "*" not in text:
            return
        values = characters = -len(text)
        for level in limits.values_by_depth(documents):
            values += len(level)
            characters += sum(len(value) for value in level if type(value) is str)
        self._values += max(values, 0)
        self._characters += max(characters, 0)
        if self._values > limits.MAX_ALIASED_VALUES or self._characters > limits.MAX_TEXT_BYTES:
            limit = f"{limits.MAX_ALIASED_VALUES:,} values or {limits.MAX_TEXT_BYTES >> 20} MiB"
            raise InvalidInput("", f"the request's YAML aliases expand to more than {limit}", "use fewer aliases")
