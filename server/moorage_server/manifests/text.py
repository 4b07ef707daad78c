"""Turns the manifests of a request into a flat list of dicts, one for each object.

A request gives them as JSON or YAML text, or as a protobuf Struct. Lists are replaced by their items.
"""

from __future__ import annotations

import json
import re
from typing import Any

import msgspec

from moorage_server.manifests.fields import MAX_EXACT_FLOAT, Fields
from moorage_server.manifests.limits import (
    MAX_DEPTH,
    MAX_REQUEST_OBJECTS,
    MAX_SEPARATORS,
    check_depth,
    check_size,
    too_deep_error,
)
from moorage_server.manifests.objects import describe
from moorage_server.manifests.yaml_pieces import parse_in_pieces
from moorage_server.model.base import Json
from moorage_server.model.errors import InvalidInput, quote

_decode_json = msgspec.json.Decoder().decode
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_SHORT_TEXT = 1000
_NOT_SPACE = re.compile(r"\S")


def parse_text(text: str) -> list[Json]:
    """The objects in JSON or YAML text, with each List replaced by its items."""
    # Shorter text cannot exceed any of the size limits.
    if len(text) > MAX_SEPARATORS:
        check_size(text)
    text = text.removeprefix("\ufeff")
    documents = _parse_json(text)
    # Short text with few brackets cannot be too deep, so the usual small request skips this check.
    if documents is not None and (len(text) > _SHORT_TEXT or text.count("{") + text.count("[") > MAX_DEPTH):
        check_depth(documents)
    objects: list[Json] = []
    for piece in parse_in_pieces(text) if documents is None else [documents]:
        _collect_objects(piece, objects)
    return objects


def flatten(document: Json) -> list[Json]:
    """The objects in a dict that came from a protobuf Struct, with each List replaced by its items.

    A Struct holds every number as a float, so whole numbers are converted back to integers.
    """
    check_depth([document])
    objects: list[Json] = []
    _collect_objects([document], objects)
    for index, each in enumerate(objects):
        try:
            objects[index] = _restore_integers(each)
        except _InexactNumber as error:
            problem = f"{error.number!r} is too large for a Struct to carry exactly"
            fix = "send the object as JSON or YAML text, or write a quantity as a string"
            raise InvalidInput(error.path(), problem, fix, describe(each)) from None
    return objects


class _InexactNumber(Exception):
    """A float is so large that the integer which the caller sent may have been rounded."""

    def __init__(self, number: float) -> None:
        super().__init__(number)
        self.number = number
        self.steps: list[str | int] = []
        """The keys and list indexes that lead to the number, innermost first."""

    def path(self) -> str:
        fields = Fields({})
        for step in reversed(self.steps):
            if type(step) is int:
                fields = Fields({}, fields.parent, fields.step, index=step)
            else:
                fields = Fields({}, fields, str(step))
        return fields.path()


def _restore_integers(value: Any) -> Any:
    """A copy of the value in which whole floats are integers."""
    if type(value) is float:
        # Written with `not`, so that NaN is refused too.
        if not abs(value) < MAX_EXACT_FLOAT:
            raise _InexactNumber(value)
        return int(value) if value.is_integer() else value
    if type(value) not in (dict, list):
        return value
    copy = value.copy()
    members = value.items() if type(value) is dict else enumerate(value)
    for step, member in members:
        if type(member) is not str:
            try:
                copy[step] = _restore_integers(member)
            except _InexactNumber as error:
                error.steps.append(step)
                raise
    return copy


def _parse_json(text: str) -> list[Any] | None:
    """The JSON values in the text, or None if it is not JSON and should be tried as YAML."""
    try:
        try:
            document = _decode_json(text)
        except msgspec.DecodeError as error:
            if _is_truncated(error) and text.startswith(("{", "[")):
                raise InvalidInput(
                    "", "the JSON ends before its last bracket, or in half a surrogate pair", "send the whole text"
                ) from None
            return _parse_json_stream(text)
        _check_repeated_keys(document, text)
        return [document]
    except RecursionError:
        raise too_deep_error() from None
    except (ValueError, msgspec.DecodeError):
        return None


def _is_truncated(error: msgspec.DecodeError) -> bool:
    """msgspec says so only in the error's text. The "cut JSON" case in test_text.py fails if that wording changes."""
    return "truncated" in str(error)


def _parse_json_stream(text: str) -> list[Any] | None:
    """Parse JSON values that follow one another, which msgspec cannot do. None if the text is blank."""
    decoder = json.JSONDecoder()
    documents: list[Any] = []
    position = 0
    while len(documents) <= MAX_REQUEST_OBJECTS and (start := _NOT_SPACE.search(text, position)):
        document, position = decoder.raw_decode(text, start.start())
        if not documents:
            # The standard decoder also accepts NaN and lone surrogates, so msgspec decides whether this is JSON.
            _decode_json(text[:position])
        _check_repeated_keys(document, text[start.start() : position])
        documents.append(document)
    return documents or None


def _check_repeated_keys(document: Any, text: str) -> None:
    """Refuse a JSON object that gives a top-level key two different values. The parser keeps only the last."""
    if type(document) is not dict:
        return
    # Each key has one colon, and a key that was dropped leaves its own unaccounted for. Counting is much faster than
    # the parse that finds the key.
    members = _decode_members(text)
    if text.count(":") == len(members) + sum([bytes(value).count(b":") for value in members.values()]):
        return
    first: dict[str, Any] = {}
    for key, value in json.loads(text, object_pairs_hook=tuple):
        if first.setdefault(key, value) != value:
            problem = f"the JSON object has the key {quote(key)} more than once, so all but the last would be lost"
            raise InvalidInput("", problem, "write separate objects, one after another")


def _collect_objects(documents: list[Any], objects: list[Json]) -> None:
    """Append the documents to `objects`, expanding Lists and arrays, and dropping empty documents."""
    if len(documents) + len(objects) > MAX_REQUEST_OBJECTS:
        raise InvalidInput("", f"there are more than {MAX_REQUEST_OBJECTS:,} objects", "send them in several requests")
    for document in documents:
        if type(document) is dict:
            kind = document.get("kind")
            if kind == "List" or ("items" in document and type(kind) is str and kind.endswith("List")):
                _collect_objects(_list_items(document), objects)
            elif document:
                objects.append(document)
        elif type(document) is list:
            _collect_objects(document, objects)
        elif document is not None:
            problem = f"document {len(objects) + 1} is a bare {type(document).__name__}, not an object"
            raise InvalidInput("", problem, "give a manifest's text, with apiVersion, kind and metadata")


def _list_items(document: Json) -> list[Any]:
    """The items of a List. Those of a typed list, such as a PodList, get the kind and version that they leave out."""
    try:
        root = Fields(document)
        root.refuse_typos({"apiVersion", "kind", "metadata", "items"})
        items = root.raw_list("items")
    except InvalidInput as error:
        raise error.about("List") from None
    kind = document["kind"].removesuffix("List")
    if not kind:
        return items
    header = {"apiVersion": document.get("apiVersion"), "kind": kind}
    return [header | item if type(item) is dict else item for item in items]
