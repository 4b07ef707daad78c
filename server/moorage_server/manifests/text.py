"""From text or a protobuf Struct's dict to a flat list of manifests."""

from __future__ import annotations

import json
import re
from typing import Any

import msgspec

from moorage_server.manifests.fields import EXACT_FLOAT, Fields
from moorage_server.manifests.limits import DEEPEST, MOST_MARKS, MOST_OBJECTS, check_depth, check_size, too_deep
from moorage_server.manifests.objects import describe
from moorage_server.manifests.yaml_text import parse_yaml
from moorage_server.model.base import Json
from moorage_server.model.errors import InvalidInput

_decode_json = msgspec.json.Decoder().decode
_SHORT = 1000
_SPACE = re.compile(r"\s*")


def parse_text(text: str) -> list[Json]:
    """The objects in JSON or YAML text, with every List opened."""
    if len(text) > MOST_MARKS:
        check_size(text)
    text = text.removeprefix("\ufeff")
    documents = _parse_json(text)
    if documents is None:
        documents = parse_yaml(text)
    elif len(text) > _SHORT or text.count("{") + text.count("[") > DEEPEST:
        check_depth(documents)
    objects: list[Json] = []
    _collect(documents, objects)
    return objects


def flatten(document: Json) -> list[Json]:
    """The objects in a dict that came from a protobuf Struct, whose integers arrive as floats and are restored."""
    check_depth([document])
    objects: list[Json] = []
    _collect([document], objects)
    for index, each in enumerate(objects):
        try:
            objects[index] = _restore_integers(each)
        except _Inexact as error:
            place = Fields({})
            for step in reversed(error.steps):
                place = (
                    Fields({}, place.parent, place.step, step) if type(step) is int else Fields({}, place, str(step))
                )
            problem = f"{error.number!r} is too large for a Struct to carry exactly"
            fix = "send the object as JSON or YAML text, or write a quantity as a string"
            raise InvalidInput(place.path(), problem, fix, describe(each)) from None
    return objects


class _Inexact(Exception):
    def __init__(self, number: float) -> None:
        super().__init__(number)
        self.number = number
        self.steps: list[str | int] = []
        """The way to the number, innermost first."""


def _restore_integers(value: Any) -> Any:
    if type(value) is float:
        if not abs(value) < EXACT_FLOAT:
            raise _Inexact(value)
        return int(value) if value.is_integer() else value
    if type(value) not in (dict, list):
        return value
    copy = value.copy()
    for step, member in value.items() if type(value) is dict else enumerate(value):
        if type(member) is not str:
            try:
                copy[step] = _restore_integers(member)
            except _Inexact as error:
                error.steps.append(step)
                raise
    return copy


def _parse_json(text: str) -> list[Any] | None:
    """None if the text is not one JSON value, or several in a row."""
    try:
        try:
            return [_decode_json(text)]
        except msgspec.DecodeError as error:
            if "truncated" in str(error) and text.startswith(("{", "[")):
                raise InvalidInput(
                    "", "the JSON ends before its last bracket, or in half a surrogate pair", "send the whole text"
                ) from None
            return _parse_json_stream(text) if "trailing characters" in str(error) else None
    except RecursionError:
        raise too_deep() from None
    except ValueError:
        return None


def _parse_json_stream(text: str) -> list[Any]:
    decoder = json.JSONDecoder()
    documents: list[Any] = []
    position = 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text) and len(documents) <= MOST_OBJECTS:
        document, position = decoder.raw_decode(text, space.end())
        documents.append(document)
    return documents


def _collect(documents: list[Any], objects: list[Json]) -> None:
    if len(documents) + len(objects) > MOST_OBJECTS:
        raise InvalidInput("", f"there are more than {MOST_OBJECTS:,} objects", "send them in several requests")
    for document in documents:
        if type(document) is dict:
            kind = document.get("kind")
            if kind == "List" or ("items" in document and type(kind) is str and kind.endswith("List")):
                _collect(_items(document), objects)
            elif document:
                objects.append(document)
        elif type(document) is list:
            _collect(document, objects)
        elif document is not None:
            problem = f"document {len(objects) + 1} is a bare {type(document).__name__}, not an object"
            raise InvalidInput("", problem, "give a manifest's text, with apiVersion, kind and metadata")


def _items(document: Json) -> list[Any]:
    """The API server leaves the kind and version out of the items of a typed list."""
    try:
        root = Fields(document)
        root.not_misspelt({"apiVersion", "kind", "metadata", "items"})
        items = root.items("items")
    except InvalidInput as error:
        raise error.about("List") from None
    kind = document["kind"].removesuffix("List")
    if not kind:
        return items
    header = {"apiVersion": document.get("apiVersion"), "kind": kind}
    return [header | item if type(item) is dict else item for item in items]
