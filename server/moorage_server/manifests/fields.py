"""Typed access to the fields of a manifest, with errors that name the field's path. Every reader here uses it.

New input is read strictly: the first invalid field raises InvalidInput. Stored objects go through the same readers
leniently: the error is recorded and reading continues, so that a release with a stricter rule can still load what an
earlier one accepted. Code after a call to `refuse` must therefore cope with the value that it has just refused.
"""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Set
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import msgspec

from moorage_server.manifests.names import NameFormat
from moorage_server.model.base import Json
from moorage_server.model.caching import BoundedCache
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.quantity import Quantity, parse_quantity

P = ParamSpec("P")
T = TypeVar("T")
H = TypeVar("H", bound=Hashable)

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
MAX_EXACT_FLOAT = 2**53
"""Above this, a float cannot represent every integer."""
EMPTY: Json = {}

pack = msgspec.msgpack.Encoder().encode
_to_json = msgspec.json.Encoder(order="deterministic").encode

_CACHE_ENTRIES = 4096
_MAX_CACHED_BYTES = 8192
_MIN_SIMILARITY = 0.83
"""How close an unknown field must be to a known one, from 0 to 1, to count as a misspelling of it."""
_NOT_CACHED: Any = object()
_interned: BoundedCache[Any, Any] = BoundedCache(4 * _CACHE_ENTRIES)


class Fields:
    """One mapping inside a manifest, and its path. A null field counts as absent, as it does for the API server.

    The mapping is the field `step` of `parent`, or entry number `index` of that field if the field is a list.
    """

    __slots__ = ("collected_paths", "ignored_errors", "index", "parent", "step", "values")

    ignored_errors: list[str] | None
    """None when reading strictly. Set it to a list to read leniently, and `refuse` adds to it instead of raising."""
    collected_paths: list[str] | None
    """The paths of the unsupported fields found so far, or None if such a field is an error."""

    def __init__(self, values: Json, parent: Fields | None = None, step: str = "", index: int | None = None) -> None:
        self.values = values
        self.parent = parent
        self.step = step
        self.index = index
        if parent is None:
            self.ignored_errors = self.collected_paths = None
        else:
            self.ignored_errors = parent.ignored_errors
            self.collected_paths = parent.collected_paths

    def path(self, key: object = None) -> str:
        """The path of this mapping, or of its field `key`, such as "spec.containers[0].name"."""
        path = self.parent.path(self.step) if self.parent else self.step
        if self.index is not None:
            path = f"{path}[{self.index}]"
        if key is None:
            return path
        # A key that is not a short identifier, such as most label keys, is quoted in brackets.
        if isinstance(key, str) and key.isascii() and key.isidentifier() and len(key) < 64:
            return f"{path}.{key}" if path else key
        return f"{path}[{quote(key)}]"

    def refuse(self, key: object, problem: str, fix: str) -> None:
        """Report that the field `key` is invalid, or the whole mapping if `key` is None. Raises unless lenient."""
        if self.ignored_errors is None:
            raise InvalidInput(self.path(key), problem, fix)
        self.ignored_errors.append(problem)

    def problem_count(self) -> int:
        """How many errors have been ignored, and unsupported fields collected, so far."""
        return len(self.ignored_errors or ()) + len(self.collected_paths or ())

    def with_values(self, values: Json) -> Fields:
        """A copy with the same path and mode, but with other contents."""
        copy = Fields(values, self.parent, self.step, self.index)
        copy.ignored_errors, copy.collected_paths = self.ignored_errors, self.collected_paths
        return copy

    def subset(self, keys: Iterable[str]) -> Fields:
        """A copy with only these fields, so that the cache key of a `memoised` reader leaves out all the others."""
        values = self.values
        return self.with_values({key: values[key] for key in keys if key in values})

    def collecting_unsupported(self) -> Fields:
        """A copy in which unsupported fields, at any depth, are collected for `unsupported_paths` and not refused."""
        copy = self.with_values(self.values)
        copy.collected_paths = []
        return copy

    def unsupported_paths(self, under: str) -> tuple[str, ...]:
        """The sorted paths of the collected fields, with this mapping's own path replaced by `under`.

        That makes the result the same wherever the mapping was found, such as in a pod or in a pod template.
        """
        if not self.collected_paths:
            return ()
        start = len(self.path())
        return tuple(sorted({under + path[start:] for path in self.collected_paths}))

    def report_unsupported(self, key: str, fix: str = "remove it") -> None:
        """Report a field that Moorage cannot evaluate. It is collected if that is turned on, and otherwise refused."""
        if self.collected_paths is None:
            self.refuse(
                key, f"is not a field that Moorage knows, and holds {_describe_value(self.values.get(key))}", fix
            )
        else:
            self.collected_paths.append(self.path(key))

    def allow_only(self, known: Set[str]) -> None:
        """Report every field outside `known` as unsupported. Use it where any field might constrain placement."""
        if not self.values.keys() <= known:
            for key, value in self.values.items():
                if key not in known and value is not None:
                    # Looking for a similar name is slow, and only an error message needs one.
                    suggestion = _did_you_mean(key, known) if self.collected_paths is None else ""
                    self.report_unsupported(key, suggestion or "remove it")

    def refuse_typos(self, known: Set[str]) -> None:
        """Refuse an unknown field only if it looks like a misspelling of a known one.

        Use it where newer Kubernetes versions add fields that do not affect placement.
        """
        if not self.values.keys() <= known:
            for key in self.values:
                if key not in known and (suggestion := _did_you_mean(key, known)):
                    self.refuse(key, "is not a field", suggestion)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def require(self, key: str) -> None:
        if self.values.get(key) in (None, "", []):
            near = [other for other in self.values if other != key and _did_you_mean(other, frozenset([key]))]
            self.refuse(key, "is missing or empty", f"did you mean it by {quote(near[0])}?" if near else "set it")

    def one_of(self, *keys: str) -> str:
        """Require that exactly one of the keys is set, and return that key."""
        present = [key for key in keys if (value := self.values.get(key)) is not None and value != ""]
        if len(present) != 1:
            self.refuse(None, f"sets {' and '.join(present) or 'nothing'}", f"set exactly one of {', '.join(keys)}")
        return present[0] if present else keys[0]

    def require_unique(self, key: str, names: Iterable[Hashable]) -> None:
        """Refuse the list `key` if any of its entries' `names` occurs twice."""
        seen = set()
        for name in names:
            if name in seen:
                self.refuse(key, f"has {quote(name)} twice", "keep one, or rename the other")
            seen.add(name)

    def check_limit(self, key: str | None, count: int, limit: int, noun: str = "entries") -> None:
        if count > limit:
            self.refuse(key, f"has {count:,} {noun}", f"Kubernetes allows {limit:,}")

    def text(self, key: str, default: str = "") -> str:
        """A string field, or `default` if it is absent or empty."""
        value = self.values.get(key)
        if type(value) is str:
            return value or default
        if value is not None:
            self.refuse(key, f"{quote(value)} is not a string", "put it in quotes")
        return default

    def optional_text(self, key: str) -> str | None:
        return self.text(key) if self.has(key) else None

    def required_text(self, key: str) -> str:
        value = self.text(key)
        if not value:
            self.require(key)
        return value

    def name(self, key: str, name_format: NameFormat) -> str:
        """A required string field in the given format."""
        value = self.values.get(key)
        if type(value) is str and value and name_format.matches(value):
            return value
        return self.check_format(key, self.required_text(key), name_format)

    def optional_name(self, key: str, name_format: NameFormat) -> str:
        """A string field in the given format, or "" if it is absent."""
        value = self.values.get(key)
        if value is None:
            return ""
        if type(value) is str and name_format.matches(value):
            return value
        value = self.text(key)
        return self.check_format(key, value, name_format) if value else ""

    def check_format(self, key: object, value: str, name_format: NameFormat) -> str:
        """Return `value`, after refusing the field `key` if the value is not in the given format."""
        if type(value) is not str or not name_format.matches(value):
            self.refuse(key, f"{quote(value)} is not a valid {name_format.noun}", name_format.fix)
        return value

    def enum(self, key: str, allowed: Collection[str], default: str | None = None) -> str:
        """A string field that must have one of the `allowed` values. It is required unless there is a default."""
        value = self.text(key, default or "")
        if value != default and value not in allowed:
            self.refuse(
                key, f"{quote(value)} is not allowed" if value else "is missing", f"use one of {', '.join(allowed)}"
            )
        return value

    def boolean(self, key: str) -> bool:
        value = self.values.get(key)
        if value is not None and type(value) is not bool:
            self.refuse(key, f"{quote(value)} is not a boolean", "write true or false, without quotes")
        return value is True

    def optional_integer(self, key: str, low: int = 0, high: int = INT32_MAX) -> int | None:
        value = self.values.get(key)
        if value is None:
            return None
        if type(value) is float and value.is_integer() and abs(value) <= MAX_EXACT_FLOAT:
            value = int(value)
        if type(value) is not int:
            self.refuse(key, f"{quote(value)} is not an integer", "write a whole number, without quotes")
            return None
        if not low <= value <= high:
            self.refuse(key, f"{value} is out of range", f"use a number from {low} to {high}")
        return value

    def integer(self, key: str, low: int = 0, high: int = INT32_MAX, default: int | None = None) -> int:
        """An integer field from `low` to `high`. It is required unless there is a default."""
        value = self.optional_integer(key, low, high)
        if value is not None:
            return value
        if default is None:
            self.require(key)
        return low if default is None else default

    def quantity(self, key: str, signed: bool = False) -> Quantity:
        """A quantity field, or zero if it is absent. It may be negative only if `signed` is true."""
        value = self.values.get(key)
        if value is None:
            return Quantity(0)
        try:
            amount = parse_quantity(value.strip() if type(value) is str else value)
        except ValueError as error:
            self.refuse(key, str(error), "write a number with an optional suffix, such as 500m, 2 or 512Mi")
            return Quantity(0)
        if amount.nanos < 0 and not signed:
            self.refuse(key, f"{quote(value)} is negative", "use zero or more")
        return amount

    def optional_quantity(self, key: str) -> Quantity | None:
        return self.quantity(key) if self.has(key) else None

    def child(self, key: str) -> Fields:
        """A field that is a mapping. If it is absent, the result is empty."""
        value = self.values.get(key)
        if type(value) is dict:
            return Fields(value, self, key)
        if value is not None:
            self.refuse(key, f"{_describe_value(value)} is not a mapping", "write it as fields with values")
        return Fields(EMPTY, self, key)

    def optional(self, key: str, read: Callable[[Fields], T]) -> T | None:
        """The result of `read` on the mapping `key`, or None if that is absent."""
        return read(self.child(key)) if self.values.get(key) is not None else None

    def raw_list(self, key: str, limit: int = INT32_MAX) -> list[Any]:
        """A field that is a list of at most `limit` entries. The entries themselves are not checked."""
        value = self.values.get(key)
        if type(value) is list:
            if len(value) > limit:
                self.check_limit(key, len(value), limit)
            return value
        if value is not None:
            self.refuse(key, f"{_describe_value(value)} is not a list", "write it as a list, even with one entry")
        return []

    def children(self, key: str, limit: int = INT32_MAX) -> list[Fields]:
        """A field that is a list of mappings. A null entry is an empty mapping, as it is for the API server."""
        if self.values.get(key) is None:
            return []
        children = []
        for index, value in enumerate(self.raw_list(key, limit)):
            child = Fields(value, self, key, index)
            if type(value) is not dict:
                child.values = EMPTY
                if value is not None:
                    child.refuse(None, f"{_describe_value(value)} is not a mapping", "write it as fields with values")
            children.append(child)
        return children

    def texts(self, key: str, limit: int = INT32_MAX) -> tuple[str, ...]:
        """A field that is a list of strings. A null entry is an empty string."""
        if key not in self.values:
            return ()
        values = self.raw_list(key, limit)
        if None in values:
            values = ["" if value is None else value for value in values]
        for index, value in enumerate(values):
            if type(value) is not str:
                Fields(EMPTY, self, key, index).refuse(None, f"{quote(value)} is not a string", "put it in quotes")
                return tuple(map(str, values))
        return tuple(values)

    def sorted_keys(self, name_format: NameFormat) -> list[str]:
        """The mapping's keys, each of which must be in the given format."""
        return sorted([self.check_format(key, key, name_format) for key in self.values])

    def json(self) -> bytes:
        """The mapping as JSON. Keys are sorted, so that equal mappings give equal bytes."""
        try:
            return _to_json(self.values)
        except TypeError:
            self.refuse(None, "holds a key that is not a string", "put every key in quotes")
            return b"{}"


def memoised(read: Callable[Concatenate[Fields, P], T]) -> Callable[Concatenate[Fields, P], T]:
    """Cache a reader's results by the contents of the mapping, since many objects have identical parts.

    The reader's result must depend only on those contents and on its positional arguments.
    """
    cache: BoundedCache[object, T] = BoundedCache(_CACHE_ENTRIES)

    @functools.wraps(read)
    def cached(fields: Fields, /, *arguments: Any) -> T:
        packed = pack(fields.values)
        key = (packed, arguments) if arguments else packed
        found = cache.get(key, _NOT_CACHED)
        if found is not _NOT_CACHED:
            return found
        problems_before = fields.problem_count()
        found = read(fields, *arguments)  # type: ignore[call-arg]
        # A cache hit reports no errors or unsupported fields, so a part that had any must not be cached.
        if len(packed) <= _MAX_CACHED_BYTES and fields.problem_count() == problems_before:
            cache.remember(key, found)
        return found

    return cast("Callable[Concatenate[Fields, P], T]", cached)


def interned(value: H) -> H:
    """Return one shared object for all equal values, which saves memory and lets later caches compare by identity."""
    found: H | None = _interned.get(value)
    return _interned.remember(value, value) if found is None else found


def _describe_value(value: object) -> str:
    """A value for an error message. A collection's values are left out, since they may be environment variables."""
    if isinstance(value, dict):
        return f"a mapping of {quote(list(value)[:8])}"
    return f"a list of {len(value)}" if isinstance(value, list) else quote(value)


def _did_you_mean(key: object, known: Set[str]) -> str:
    """A hint that names the known field most similar to `key`, or "" if none is close."""
    return _closest(key, frozenset(known)) if isinstance(key, str) and len(key) < 64 else ""


@functools.lru_cache(maxsize=1024)
def _closest(key: str, known: frozenset[str]) -> str:
    by_lower = {name.lower(): name for name in known}
    near = difflib.get_close_matches(key.lower(), by_lower, n=1, cutoff=_MIN_SIMILARITY)
    return f"did you mean {by_lower[near[0]]}?" if near else ""
