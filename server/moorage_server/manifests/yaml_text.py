"""YAML 1.1 as plain JSON values, with guards that the parser lacks."""

from __future__ import annotations

import re
from itertools import chain
from typing import Any

import ryaml

from moorage_server.manifests.limits import DEEPEST, LARGEST_TEXT, MOST_ALIASED_VALUES, levels, too_deep
from moorage_server.model.errors import InvalidInput, quote

_PLAIN = frozenset({dict, list, str, int, float, bool, type(None)})
_ANCHOR = re.compile(r"&([-\w]+)")
_ALIAS = re.compile(r"\*([-\w]+)")
_MERGE_TAG = re.compile(r"^%TAG|![^\s!]{0,64}(?:merge|%)", re.MULTILINE)
_PRIVATE_USE = re.compile(r"([\ue000-\uf8ff])|\\(?:u|U0000)([0-9a-fA-F]{4})")
# The places inside a timestamp, a merge key and a lone "=" at which one more character makes them plain text.
_SPECIAL = re.compile(r"""(?<![^\s\[{,:])(?:[0-9]{4}(?=-[0-9]{1,2}-[0-9])|=(?![^\s,:\]}]))|(?<!["'])<(?=<)""")
# Explicit tags make the parser's constructors fail in all of these ways.
_PARSER_ERRORS = (ValueError, LookupError, AttributeError, TypeError, OverflowError)

_DEEP_BLOCK = re.compile(rf"^[ \t]*+(?:[-?:][ \t]++){{{DEEPEST + 1}}}", re.MULTILINE)
_OPENER = re.compile(r"[\[{]")
_GAP = r"(?:\s++|#[^\n\r\x85\u2028\u2029]*+)"
_MARK = r"(?:[,:?]|&[-\w]++|!<[^>\s]{0,256}+>|![^\s,\[\]{}]*+)"
_SCALAR = r"""(?:"(?:[^"\\]++|\\.)*+"|'(?:[^']++|'')*+'|\*[-\w]++|(?:[^\s,:\[\]{}]++|:(?![\s,\[\]{}])|\s++(?!\#))++)"""
# From inside a flow collection, up to its next bracket. A bracket that directly follows a scalar cannot open a child.
_UP_TO_BRACKET = re.compile(rf"(?:{_GAP}|{_MARK}|(?>{_SCALAR}{_GAP}*+)(?=[,:\]}}]))*+", re.DOTALL)
_HARMLESS_BRACKETS = 1000


def parse_yaml(text: str) -> list[Any]:
    if _DEEP_BLOCK.search(text):
        raise too_deep()
    _check_flow_depth(text)
    try:
        documents = None if _may_have_aliases(text) else _load_plain(text)
        return _Builder(text).documents() if documents is None else documents
    except _PARSER_ERRORS as error:
        problem = f"the text is neither JSON nor YAML: {quote(' '.join(str(error).split()))}"
        raise InvalidInput("", problem, "correct its syntax") from None


def _may_have_aliases(text: str) -> bool:
    return "&" in text and not set(_ANCHOR.findall(text)).isdisjoint(_ALIAS.findall(text))


def _load_plain(text: str) -> list[Any] | None:
    """The quick way. None if the text holds more than JSON can, such as a timestamp or a numeric key."""
    try:
        documents: list[Any] = ryaml.loads_all(text)
    except (ryaml.ReaderError, ryaml.ScannerError, ryaml.ParserError):
        raise
    except _PARSER_ERRORS:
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
    """The careful way, which keeps timestamps as text and bounds what aliases and merges add.

    The parser has no switch for either, and its own merging takes exponential time. So a character that the text does
    not use is slipped into timestamps and merge keys, which the parser then passes on as strings.
    """

    def __init__(self, text: str) -> None:
        used = {char or chr(int(code, 16)) for char, code in _PRIVATE_USE.findall(text)}
        self._mark = next((chr(code) for code in range(0xE000, 0xF900) if chr(code) not in used), "")
        if not self._mark:
            raise ValueError("it uses every private-use character")
        if _may_have_aliases(text) and _MERGE_TAG.search(text):
            raise ValueError("aliases cannot be combined with %TAG or a merge tag; write << instead")
        # A number after the mark keeps two merge keys of one mapping apart.
        self._text = _SPECIAL.sub(lambda match: f"{match[0]}{self._mark}{match.start()}{self._mark}", text)
        self._marks = re.compile(f"{self._mark}[0-9]+{self._mark}")

    def documents(self) -> list[Any]:
        documents = ryaml.loads_all(self._text)
        _check_expansion(documents, len(self._text))
        return [self._build(document) for document in documents]

    def _build(self, value: Any) -> Any:
        if type(value) is str:
            return self._marks.sub("", value) if self._mark in value else value
        if type(value) not in _PLAIN:
            raise ValueError(f"a value is tagged as {type(value).__name__}")
        if type(value) is list:
            return [self._build(item) for item in value]
        return self._mapping(value) if type(value) is dict else value

    def _mapping(self, mapping: dict[Any, Any]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own = {}
        for key, value in mapping.items():
            name, built = self._build(key), self._build(value)
            if name != "<<" or key == name:
                own[name if type(name) is str else str(name).lower()] = built
                continue
            for source in reversed(built if type(built) is list else [built]):
                if type(source) is not dict:
                    raise ValueError("<< merges something that is not a mapping")
                merged |= source
        return merged | own


def _check_expansion(documents: list[Any], text_length: int) -> None:
    """Measures what the aliases stand for without expanding them: the parser gives each its anchor's own object."""
    sizes: dict[int, tuple[int, int, int]] = {}
    aliased = 0

    def measure(value: Any, depth: int) -> tuple[int, int, int]:
        """Its values, its characters and its height."""
        nonlocal aliased
        if type(value) not in (list, dict):
            return 1, len(value) if type(value) is str else 0, 0
        if size := sizes.get(id(value)):
            aliased += size[0]
        elif depth <= DEEPEST:
            members = chain(value, value.values()) if type(value) is dict else value
            values, characters, heights = zip((1, 0, -1), *[measure(each, depth + 1) for each in members], strict=True)
            size = sizes[id(value)] = sum(values), sum(characters), max(heights) + 1
        if size is None or depth + size[2] > DEEPEST:
            raise too_deep()
        if aliased > MOST_ALIASED_VALUES or size[1] > text_length + LARGEST_TEXT:
            problem = f"YAML aliases expand to more than {MOST_ALIASED_VALUES:,} values or {LARGEST_TEXT >> 20} MiB"
            raise InvalidInput("", problem, "use fewer aliases, or send fewer objects at a time")
        return size

    measure(documents, -1)
