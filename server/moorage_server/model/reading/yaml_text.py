"""YAML 1.1 as plain JSON values, with guards that the parser lacks."""

from __future__ import annotations

import re
from itertools import chain
from typing import Any

import ryaml

from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.reading.limits import DEEPEST, LARGEST_TEXT, MOST_ALIASED_VALUES, levels, too_deep

_PLAIN = frozenset({dict, list, str, int, float, bool, type(None)})
_ANCHOR = re.compile(r"&([-\w]+)")
_ALIAS = re.compile(r"\*([-\w]+)")
_TAG = "tag:yaml.org,2002:"
_TEXT_TAGS = frozenset(_TAG + name for name in ("str", "timestamp", "value", "binary", "merge"))
_TYPED_TAGS = frozenset(_TAG + name for name in ("int", "float", "bool", "null"))

_OPENER = re.compile(r"[\[{]")
_GAP = r"(?:\s++|#[^\n\r\x85\u2028\u2029]*+)"
_MARK = r"(?:[,:?]|&[-\w]++|!<[^>\s]*+>|![^\s,\[\]{}]*+)"
_SCALAR = r"""(?:"(?:[^"\\]++|\\.)*+"|'(?:[^']++|'')*+'|\*[-\w]++|(?:[^\s,:\[\]{}]++|:(?![\s,\[\]{}])|\s++(?!\#))++)"""
# From inside a flow collection, up to its next bracket. A bracket that directly follows a scalar cannot open a child.
_UP_TO_BRACKET = re.compile(rf"(?:{_GAP}|{_MARK}|(?>{_SCALAR}{_GAP}*+)(?=[,:\]}}]))*+", re.DOTALL)
_HARMLESS_BRACKETS = 1000


def parse_yaml(text: str) -> list[Any]:
    _check_flow_depth(text)
    try:
        documents = None if _may_have_aliases(text) else _load_plain(text)
        return _Builder().documents(text) if documents is None else documents
    except (ValueError, LookupError) as error:
        problem = f"the text is neither JSON nor YAML: {quote(' '.join(str(error).split()))}"
        raise InvalidInput("", problem, "correct its syntax") from None


def _may_have_aliases(text: str) -> bool:
    return "&" in text and not set(_ANCHOR.findall(text)).isdisjoint(_ALIAS.findall(text))


def _load_plain(text: str) -> list[Any] | None:
    """The quick way. None if the text holds more than JSON can, such as a timestamp or a numeric key."""
    try:
        documents: list[Any] = ryaml.loads_all(text)
    except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
        return None
    for level in levels(documents):
        keys = chain.from_iterable([value for value in level if type(value) is dict])
        if not _PLAIN.issuperset(map(type, level)) or not {str}.issuperset(map(type, keys)):
            return None
    return documents


def _check_flow_depth(text: str) -> None:
    """The parser takes time in the square of the depth of [ and {, so that depth is bounded before it runs.

    Only a full parse can tell which brackets are inside strings. So every one is taken as a possible start, from the
    last to the first, which lets each reuse what was found for its children.
    """
    if text.count("[") + text.count("{") <= _HARMLESS_BRACKETS:
        return
    found: dict[int, tuple[int, int]] = {}
    allowance = 50 * len(text)
    for start in reversed([match.start() for match in _OPENER.finditer(text)]):
        depth, position = 1, start + 1
        while position:
            match = _UP_TO_BRACKET.match(text, position)
            assert match
            allowance -= 20 + match.end() - position
            if match.end() not in found:
                position = match.end() + 1 if text.startswith(("]", "}"), match.end()) else 0
                break
            inner, position = found[match.end()]
            depth = max(depth, inner + 1)
        if depth > DEEPEST or allowance < 0:
            raise too_deep()
        found[start] = depth, position


class _Builder:
    """Builds values from the parser's nodes: slower, but it keeps timestamps as text and counts what aliases add."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._values = 0
        self._characters = 0

    def documents(self, text: str) -> list[Any]:
        loader: Any = ryaml.RSafeLoader(text)
        documents = []
        while loader.check_node():
            self._seen.clear()
            documents.append(self._build(loader.get_node(), 0))
        return documents

    def _build(self, node: Any, depth: int) -> Any:
        if depth > DEEPEST:
            raise too_deep()
        self._count(node)
        if node.id == "scalar":
            return _scalar(node.tag, node.value)
        if node.id == "sequence":
            return [self._build(item, depth + 1) for item in node.value]
        merged: dict[str, Any] = {}
        own = {}
        for key, value in node.value:
            if key.id != "scalar":
                raise ValueError("a key is a list or a mapping")
            built = self._build(value, depth + 1)
            if key.tag != _TAG + "merge":
                name = self._build(key, depth + 1)
                own[name if type(name) is str else str(name).lower()] = built
                continue
            for source in reversed(built if type(built) is list else [built]):
                if type(source) is not dict:
                    raise ValueError("<< merges something that is not a mapping")
                merged |= source
        return merged | own

    def _count(self, node: Any) -> None:
        if id(node) not in self._seen:
            self._seen.add(id(node))
            return
        self._values += 1
        self._characters += len(node.value)
        if self._values > MOST_ALIASED_VALUES or self._characters > LARGEST_TEXT:
            problem = f"YAML aliases expand to more than {MOST_ALIASED_VALUES:,} values or {LARGEST_TEXT >> 20} MiB"
            raise InvalidInput("", problem, "use fewer aliases, or send fewer objects at a time")


def _scalar(tag: str, text: str) -> Any:
    if tag in _TEXT_TAGS:
        return text
    if tag not in _TYPED_TAGS or not re.fullmatch(r"[-+.:~\w]{0,256}", text):
        raise ValueError(f"cannot read {text[:40]} as {tag}")
    return ryaml.loads(f"!<{tag}> '{text}'")
