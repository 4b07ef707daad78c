"""Parses YAML 1.1 into the values that JSON can express, for `yaml_pieces`.

The ryaml parser is fast, but has no limits of its own, drops the first of two equal keys, and converts timestamps and
values such as 12:30 where kubectl keeps text. So this module bounds the nesting before parsing. Text without aliases,
repeated top-level keys or such values is then loaded directly, and the rest goes through the slower `_MarkingLoader`,
which marks them so that the parser leaves them as distinct strings.

In YAML's terms, a flow collection is written with [] or {}, and a block collection with indentation. An alias (*name)
repeats the value that has the anchor (&name).
"""

from __future__ import annotations

import re
from itertools import chain, pairwise
from typing import Any, NamedTuple

import ryaml

from moorage_server.manifests.limits import (
    MAX_ALIASED_VALUES,
    MAX_DEPTH,
    MAX_TEXT_BYTES,
    too_deep_error,
    values_by_depth,
)
from moorage_server.model.errors import InvalidInput, quote

_JSON_TYPES = frozenset({dict, list, str, int, float, bool, type(None)})
_ANCHOR = re.compile(r"&([-\w]+)")
_ALIAS = re.compile(r"\*([-\w]+)")
# A tag that could make a merge key without writing <<: `!!merge`, a tag with a %-escape, or any %TAG directive.
_MERGE_TAG = re.compile(r"^%TAG|![^\s!]{0,64}(?:merge|%)", re.MULTILINE)
# A Unicode private-use character, or any four-digit escape that could spell one, such as \uE000.
_PRIVATE_USE = re.compile(r"([\ue000-\uf8ff])|\\(?:u|U0000)([0-9a-fA-F]{4})")
# Matches the start of a value to which YAML gives a special meaning, which it loses if a character is inserted after
# the match. For example, it matches the "2024" of 2024-01-31.
_MARKER_POSITIONS = re.compile(
    r"""
    (?<![^\s\[{,:]) (?:
        [0-9]{4} (?=-[0-9]{1,2}-[0-9])          # A timestamp.
      | (?<!:) [-+]?[0-9][0-9_]*+ (?=:[0-9])    # A number in base 60, such as 12:30.
      | 0 (?=x0*+[0-9a-fA-F]{17})               # A hexadecimal number beyond 64 bits, such as a hash.
      | = (?![^\s,:\]}])                        # A lone "=".
    )
    | (?<!["']) < (?=<)                         # A merge key.
    """,
    re.VERBOSE,
)
# These find the end of a number in base 60, and a long hexadecimal one. The parser turns both into ordinary numbers, so
# they must be found in the text. Each pattern starts with fixed characters, which the regex engine finds quickly.
_NUMBERS_TO_KEEP_AS_TEXT = (
    re.compile(r":(?<=[0-9_]:)[0-5]?[0-9](?:\.[0-9_]*+)?:?(?![^\s,\]}])"),
    re.compile(r"0x[0-9a-fA-F]{17}"),
)
# An unindented key, whose name is group 1, or the `---` that starts a document.
_TOP_LEVEL_KEY = re.compile(r"""\n(?:["']?([A-Za-z]\w*+)(?=["']? *+:\s)|---(?=\s))""")
# The start of a List's items, or of a document that is an array. The groups are the spaces around the first dash.
FIRST_ITEM = re.compile(
    r"""\n(?:["']?items["']? *+:|---)(?:[ \t]*+(?:#.*+)?\r?\n)++(?=( {0,16})-(?=\s)( {0,8}))""",
)
# An unindented line that is not an item or a comment.
END_OF_ITEMS = re.compile(r"\n(?![\s#]|-\s)")
# The parser can raise any of these for a value that does not suit its explicit tag, such as `!!int x`.
_PARSER_ERRORS = (ValueError, LookupError, AttributeError, TypeError, OverflowError)

# A line that opens more than MAX_DEPTH nested block collections, as in "- - - - ...".
_DEEP_BLOCK = re.compile(rf"^[ \t]*+(?:[-?:][ \t]++){{{MAX_DEPTH + 1}}}", re.MULTILINE)
_OPENING_BRACKET = re.compile(r"[\[{]")
# The next three are the tokens, other than brackets, of a flow collection. A comment ends at any YAML line break.
_SPACE_OR_COMMENT = r"(?:\s++|#[^\n\r\x85\u2028\u2029]*+)"
# A separator, an anchor or a tag, such as `,`, `&name`, `!<uri>` or `!!str`.
_INDICATOR = r"(?:[,:?]|&[-\w]++|!<[^>\s]{0,256}+>|![^\s,\[\]{}]*+)"
# A quoted string, an alias or unquoted text, such as "a]", 'it''s', *name or http://host.
_SCALAR = r"""(?:"(?:[^"\\]++|\\.)*+"|'(?:[^']++|'')*+'|\*[-\w]++|(?:[^\s,:\[\]{}]++|:(?![\s,\[\]{}])|\s++(?!\#))++)"""
# Matches from a point inside a flow collection up to its next bracket. A scalar is skipped only if a comma, a colon or
# a closing bracket follows it, because a bracket directly after a scalar cannot open a nested collection.
UP_TO_BRACKET = re.compile(
    rf"(?:{_SPACE_OR_COMMENT}|{_INDICATOR}|(?>{_SCALAR}{_SPACE_OR_COMMENT}*+)(?=[,:\]}}]))*+", re.DOTALL
)
_MAX_UNCHECKED_BRACKETS = 1000
"""Text with no more opening brackets than this parses quickly however they nest."""
# The scan in `_check_flow_depth` counts its work in characters read, plus a fixed cost for each regex match.
_WORK_PER_CHARACTER = 50
_WORK_PER_MATCH = 20


def parse_yaml(text: str) -> list[Any]:
    """The documents in the text. Raises InvalidInput."""
    if _DEEP_BLOCK.search(text):
        raise too_deep_error()
    _check_flow_depth(text)
    repeated_keys = _repeated_key_ends(text) + _repeated_item_key_ends(text)
    special = repeated_keys or may_have_aliases(text) or any(each.search(text) for each in _NUMBERS_TO_KEEP_AS_TEXT)
    try:
        documents = None if special else _load_if_plain_json(text)
        return _MarkingLoader(text, repeated_keys).documents() if documents is None else documents
    except _PARSER_ERRORS as error:
        problem = f"the text is neither JSON nor YAML: {quote(' '.join(str(error).split()))}"
        raise InvalidInput("", problem, "correct its syntax") from None


def _repeated_key_ends(text: str) -> list[int]:
    """The offset after each unindented key that its document has had before. Text inside strings can look like one."""
    seen: set[str] = set()
    ends = []
    for match in _TOP_LEVEL_KEY.finditer(f"\n{text}\n"):
        if match[1] is None:
            seen.clear()
        elif match[1] in seen:
            ends.append(match.end() - 1)
        else:
            seen.add(match[1])
    return ends


def _repeated_item_key_ends(text: str) -> list[int]:
    """Like `_repeated_key_ends`, for the top-level keys of each item of a List or an array."""
    header = "\n---\n"
    lines, ends = f"{header}{text}\n", []
    for first in FIRST_ITEM.finditer(lines):
        dash = len(first[1])
        indent = dash + 1 + (len(first[2]) or 1)
        # Group 1 is the dash that starts an item, and group 2 a key. Deeper lines do not match, which keeps this fast.
        line = re.compile(
            rf"""\n(?:( {{{dash}}}-)(?=\s) *+| {{{indent}}}(?=["'\w]))(?:["']?([A-Za-z]\w*+)(?=["']? *+:\s))?"""
        )
        end = END_OF_ITEMS.search(lines, first.end())
        assert end  # The text ends with a line break.
        seen: set[str] = set()
        for match in line.finditer(lines, first.end() - 1, end.end()):
            if match[1]:
                seen.clear()
            if match[2] in seen:
                ends.append(match.end() - len(header))
            elif match[2]:
                seen.add(match[2])
    return ends


def may_have_aliases(text: str) -> bool:
    """Whether some name occurs both as &name and as *name. Text inside strings can give a false positive."""
    return "&" in text and not set(_ANCHOR.findall(text)).isdisjoint(_ALIAS.findall(text))


def _load_if_plain_json(text: str) -> list[Any] | None:
    """Load the text directly. None if it holds something that JSON cannot, such as a timestamp or a numeric key."""
    try:
        documents: list[Any] = ryaml.loads_all(text)
    except (ryaml.ReaderError, ryaml.ScannerError, ryaml.ParserError):
        raise  # A syntax error, which the slower loader would only find again.
    except _PARSER_ERRORS:
        # A value could not be built, such as the date 2024-13-45. The slower loader keeps it as text or reports it.
        return None
    for level in values_by_depth(documents):
        keys = chain.from_iterable([value for value in level if type(value) is dict])
        if not _JSON_TYPES.issuperset(map(type, level)) or not {str}.issuperset(map(type, keys)):
            return None
    return documents


def _check_flow_depth(text: str) -> None:
    """Refuse text whose [ and { nest too deeply, before parsing it. The parser's time is quadratic in that depth.

    Only a full parse can tell which brackets are inside strings, so every opening bracket is tried as the start of a
    collection. They are tried from last to first, so that each can reuse the results for the collections inside it.
    """
    if text.count("[") + text.count("{") <= _MAX_UNCHECKED_BRACKETS:
        return
    # For the position of each opening bracket: its depth, and where its collection ends, or 0 if it never closes.
    collections: dict[int, tuple[int, int]] = {}
    # This scan must not be slow either, so it gives up after a fixed amount of work for each character.
    work_left = _WORK_PER_CHARACTER * len(text)
    for start in reversed([match.start() for match in _OPENING_BRACKET.finditer(text)]):
        depth, position = 1, start + 1
        while position:
            match = UP_TO_BRACKET.match(text, position)
            assert match
            work_left -= _WORK_PER_MATCH + match.end() - position
            # Anything but another opening bracket ends this attempt: the collection closes here, or is not one.
            if match.end() not in collections:
                position = match.end() + 1 if text.startswith(("]", "}"), match.end()) else 0
                break
            inner, position = collections[match.end()]
            depth = max(depth, inner + 1)
        if depth > MAX_DEPTH or work_left < 0:
            raise too_deep_error()
        collections[start] = depth, position


class _MarkingLoader:
    """Loads YAML while keeping timestamps as text, and limiting how much aliases and merge keys (<<) can add.

    The parser has no option for either, and its own merging can take exponential time. So before parsing, a marker (a
    private-use character that the text does not contain) is inserted into each timestamp and merge key, which makes the
    parser treat them as strings. Afterwards this class removes the markers and does the merging itself. A repeated
    top-level key is marked too, so that both of its values can be compared.
    """

    def __init__(self, text: str, repeated_keys: list[int]) -> None:
        used = {char or chr(int(code, 16)) for char, code in _PRIVATE_USE.findall(text)}
        self._marker = next((chr(code) for code in range(0xE000, 0xF900) if chr(code) not in used), "")
        if not self._marker:
            raise ValueError("it uses every private-use character")
        if may_have_aliases(text) and _MERGE_TAG.search(text):
            raise ValueError("aliases cannot be combined with %TAG or a merge tag; write << instead")
        # The position goes between two markers, so that two merge keys in one mapping remain different keys.
        positions = sorted([*repeated_keys, *(match.end() for match in _MARKER_POSITIONS.finditer(text))])
        pieces = [f"{text[start:end]}{self._marker}{end}{self._marker}" for start, end in pairwise([0, *positions])]
        self._text = "".join(pieces) + text[positions[-1] if positions else 0 :]
        self._inserted_markers = re.compile(f"{self._marker}([0-9]+){self._marker}")
        self._original = text

    def documents(self) -> list[Any]:
        documents = ryaml.loads_all(self._text)
        _check_expansion(documents, len(self._text))
        for document in documents:
            items = document
            if type(document) is dict:
                self._check_repeated_keys(document, "a document", ", as after appending with >>, put a line ---")
                items = document.get("items")
            for item in items if type(items) is list else ():
                if type(item) is dict:
                    self._check_repeated_keys(item, "an item of a list", ", put '- '")
        return [self._convert(document) for document in documents]

    def _check_repeated_keys(self, document: dict[Any, Any], noun: str, advice: str) -> None:
        """Refuse an object that gives a key two different values, as two objects without a separator do."""
        # The position and name of each repeated key. Only such a key has its marker at the very end.
        repeats = {
            key: (int(parts[1]), parts[0])
            for key in document
            if type(key) is str and len(parts := self._inserted_markers.split(key)) == 3 and parts[0] in document
            if not parts[2]
        }
        for key, (_, name) in repeats.items():
            if self._convert(document[key]) != self._convert(document[name]):
                line = self._original.count("\n", 0, min(repeats.values())[0]) + 1
                problem = f"{noun} has the key {quote(name)} more than once, so all but the last would be lost"
                fix = f"if another object starts at line {line:,}{advice} before it"
                raise InvalidInput("", problem, fix)

    def _convert(self, value: Any) -> Any:
        """A copy of a parsed value with the markers removed and the merge keys applied."""
        if type(value) is str:
            return self._inserted_markers.sub("", value) if self._marker in value else value
        if type(value) not in _JSON_TYPES:
            raise ValueError(f"a value is tagged as {type(value).__name__}")
        if type(value) is list:
            return [self._convert(item) for item in value]
        return self._mapping(value) if type(value) is dict else value

    def _mapping(self, mapping: dict[Any, Any]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own = {}
        for key, value in mapping.items():
            name, converted = self._convert(key), self._convert(value)
            # A real merge key had a marker inserted. A quoted "<<" did not, and is an ordinary key.
            if name != "<<" or key == name:
                own[name if type(name) is str else str(name).lower()] = converted
                continue
            # In YAML, an earlier mapping in a merge list overrides a later one.
            for source in reversed(converted if type(converted) is list else [converted]):
                if type(source) is not dict:
                    raise ValueError("<< merges something that is not a mapping")
                merged |= source
        return merged | own


class _ExpandedSize(NamedTuple):
    """The size that a value would have with its aliases expanded."""

    values: int
    characters: int
    height: int
    """How many levels of values are nested inside it."""


def _check_expansion(documents: list[Any], text_length: int) -> None:
    """Refuse documents that would be too large or too deep with their aliases expanded, without expanding them.

    The parser gives each alias the same object as its anchor, so a collection is measured once and then found by `id`.
    """
    sizes: dict[int, _ExpandedSize] = {}
    aliased_values = 0

    def measure(collection: Any, depth: int) -> _ExpandedSize:
        nonlocal aliased_values
        if size := sizes.get(id(collection)):
            aliased_values += size.values
        elif depth <= MAX_DEPTH:
            size = sizes[id(collection)] = measure_members(collection, depth)
        if size is None or depth + size.height > MAX_DEPTH:
            raise too_deep_error()
        if aliased_values > MAX_ALIASED_VALUES or size.characters > text_length + MAX_TEXT_BYTES:
            problem = f"YAML aliases expand to more than {MAX_ALIASED_VALUES:,} values or {MAX_TEXT_BYTES >> 20} MiB"
            raise InvalidInput("", problem, "use fewer aliases, or send fewer objects at a time")
        return size

    def measure_members(collection: Any, depth: int) -> _ExpandedSize:
        values, characters, height = 1, 0, 0
        members = chain(collection, collection.values()) if type(collection) is dict else collection
        for member in members:
            if type(member) in (list, dict):
                size = measure(member, depth + 1)
                values += size.values
                characters += size.characters
                height = max(height, size.height + 1)
            else:
                values += 1
                characters += len(member) if type(member) is str else 0
                height = max(height, 1)
        return _ExpandedSize(values, characters, height)

    measure(documents, -1)  # The list of documents is not a level of nesting.
