"""Typed access to one mapping of a manifest, with errors that say where they are.

New input is read strictly. Stored objects go through the same code leniently: a rule that fails is recorded as a lapse
and reading carries on, so a release that tightens a rule can still load what an earlier one accepted. Code after a
call to `refuse` must therefore cope with the value that it has just refused.
"""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Set
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import msgspec

from moorage_server.manifests.names import Form
from moorage_server.model.base import Json
from moorage_server.model.caching import BoundedCache
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.quantity import Quantity, parse_quantity

P = ParamSpec("P")
T = TypeVar("T")
H = TypeVar("H", bound=Hashable)

INT32 = 2**31 - 1
INT64 = 2**63 - 1
EXACT_FLOAT = 2**53
NOTHING: Json = {}

pack = msgspec.msgpack.Encoder().encode
_to_json = msgspec.json.Encoder(order="deterministic").encode

_CACHE_ENTRIES = 4096
_LARGEST_CACHED = 8192
_UNREAD: Any = object()
_interned: BoundedCache[Any, Any] = BoundedCache(4 * _CACHE_ENTRIES)


class Fields:
    """A null field counts as absent, as it does for the API server."""

    __slots__ = ("index", "lapses", "notes", "parent", "step", "values")

    lapses: list[str] | None
    """None: reading is strict."""
    notes: list[str] | None
    """The paths of unknown fields. None: they are refused."""

    def __init__(self, values: Json, parent: Fields | None = None, step: str = "", index: int | None = None) -> None:
        self.values = values
        self.parent = parent
        self.step = step
        self.index = index
        if parent is None:
            self.lapses = self.notes = None
        else:
            self.lapses = parent.lapses
            self.notes = parent.notes

    def path(self, key: object = None) -> str:
        path = self.parent.path(self.step) if self.parent else self.step
        if self.index is not None:
            path = f"{path}[{self.index}]"
        if key is None:
            return path
        if isinstance(key, str) and key.isascii() and key.isidentifier() and len(key) < 64:
            return f"{path}.{key}" if path else key
        return f"{path}[{quote(key)}]"

    def refuse(self, key: object, problem: str, fix: str) -> None:
        if self.lapses is None:
            raise InvalidInput(self.path(key), problem, fix)
        self.lapses.append(problem)

    def having(self, values: Json) -> Fields:
        """The same place in the manifest, showing only `values`."""
        twin = Fields(values, self.parent, self.step, self.index)
        twin.lapses, twin.notes = self.lapses, self.notes
        return twin

    def noting(self) -> Fields:
        """The same fields, for a part whose unknown fields are listed by `unsupported` instead of being refused."""
        twin = self.having(self.values)
        twin.notes = []
        return twin

    def unsupported(self, under: str) -> tuple[str, ...]:
        """The noted paths, as if this part were at `under`, so that they do not depend on where it was read."""
        if not self.notes:
            return ()
        start = len(self.path())
        return tuple(sorted({under + path[start:] for path in self.notes}))

    def cannot_evaluate(self, key: str, fix: str = "remove it") -> None:
        if self.notes is None:
            self.refuse(key, f"is not a field that Moorage knows, and holds {_sketch(self.values.get(key))}", fix)
        else:
            self.notes.append(self.path(key))

    def only(self, known: Set[str]) -> None:
        """For a part in which any field might constrain placement."""
        if not self.values.keys() <= known:
            for key, value in self.values.items():
                if key not in known and value is not None:
                    self.cannot_evaluate(key, "" if self.notes is not None else _suggest(key, known) or "remove it")

    def not_misspelt(self, known: Set[str]) -> None:
        """For a part to which newer clusters add harmless fields: only a near miss of a known name is refused."""
        if not self.values.keys() <= known:
            for key in self.values:
                if key not in known and (suggestion := _suggest(key, known)):
                    self.refuse(key, "is not a field", suggestion)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def require(self, key: str) -> None:
        if self.values.get(key) in (None, "", []):
            near = [other for other in self.values if other != key and _suggest(other, frozenset([key]))]
            self.refuse(key, "is missing or empty", f"did you mean it by {quote(near[0])}?" if near else "set it")

    def one_of(self, *keys: str) -> str:
        """The key that is set."""
        present = [key for key in keys if (value := self.values.get(key)) is not None and value != ""]
        if len(present) != 1:
            self.refuse(None, f"sets {' and '.join(present) or 'nothing'}", f"set exactly one of {', '.join(keys)}")
        return present[0] if present else keys[0]

    def distinct(self, key: str, names: Iterable[Hashable]) -> None:
        seen = set()
        for name in names:
            if name in seen:
                self.refuse(key, f"has {quote(name)} twice", "keep one, or rename the other")
            seen.add(name)

    def at_most(self, key: str | None, count: int, limit: int, noun: str = "entries") -> None:
        if count > limit:
            self.refuse(key, f"has {count:,} {noun}", f"Kubernetes allows {limit:,}")

    def text(self, key: str, default: str = "") -> str:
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

    def name(self, key: str, form: Form) -> str:
        value = self.values.get(key)
        if type(value) is str and value and form.fits(value):
            return value
        return self.check(key, self.required_text(key), form)

    def optional_name(self, key: str, form: Form) -> str:
        value = self.values.get(key)
        if value is None:
            return ""
        if type(value) is str and form.fits(value):
            return value
        value = self.text(key)
        return value and self.check(key, value, form)

    def check(self, key: object, value: str, form: Form) -> str:
        if type(value) is not str or not form.fits(value):
            self.refuse(key, f"{quote(value)} is not a valid {form.noun}", form.fix)
        return value

    def choice(self, key: str, allowed: Collection[str], default: str | None = None) -> str:
        """Required unless it has a default."""
        value = self.text(key, default or "")
        if value != default and value not in allowed:
            self.refuse(
                key, f"{quote(value)} is not allowed" if value else "is missing", f"use one of {', '.join(allowed)}"
            )
        return value

    def flag(self, key: str) -> bool:
        value = self.values.get(key)
        if value is not None and type(value) is not bool:
            self.refuse(key, f"{quote(value)} is not a boolean", "write true or false, without quotes")
        return value is True

    def optional_integer(self, key: str, low: int = 0, high: int = INT32) -> int | None:
        value = self.values.get(key)
        if value is None:
            return None
        if type(value) is float and value.is_integer() and abs(value) <= EXACT_FLOAT:
            value = int(value)
        if type(value) is not int:
            self.refuse(key, f"{quote(value)} is not an integer", "write a whole number, without quotes")
            return None
        if not low <= value <= high:
            self.refuse(key, f"{value} is out of range", f"use a number from {low} to {high}")
        return value

    def integer(self, key: str, low: int = 0, high: int = INT32, default: int | None = None) -> int:
        """Required unless it has a default."""
        value = self.optional_integer(key, low, high)
        if value is not None:
            return value
        if default is None:
            self.require(key)
        return low if default is None else default

    def quantity(self, key: str, signed: bool = False) -> Quantity:
        """Zero if it is absent."""
        value = self.values.get(key)
        try:
            amount = parse_quantity(value.strip() if type(value) is str else 0 if value is None else value)
        except ValueError as error:
            self.refuse(key, str(error), "write a number with an optional suffix, such as 500m, 2 or 512Mi")
            return Quantity(0)
        if amount.nanos < 0 and not signed:
            self.refuse(key, f"{quote(value)} is negative", "use zero or more")
        return amount

    def optional_quantity(self, key: str) -> Quantity | None:
        return self.quantity(key) if self.has(key) else None

    def child(self, key: str) -> Fields:
        """Empty if it is absent."""
        value = self.values.get(key)
        if type(value) is dict:
            return Fields(value, self, key)
        if value is not None:
            self.refuse(key, f"{_sketch(value)} is not a mapping", "write it as fields with values")
        return Fields(NOTHING, self, key)

    def optional(self, key: str, read: Callable[[Fields], T]) -> T | None:
        return read(self.child(key)) if self.values.get(key) is not None else None

    def items(self, key: str, limit: int = INT32) -> list[Any]:
        value = self.values.get(key)
        if type(value) is list:
            if len(value) > limit:
                self.at_most(key, len(value), limit)
            return value
        if value is not None:
            self.refuse(key, f"{_sketch(value)} is not a list", "write it as a list, even with one entry")
        return []

    def children(self, key: str, limit: int = INT32) -> list[Fields]:
        if self.values.get(key) is None:
            return []
        children = []
        for index, value in enumerate(self.items(key, limit)):
            child = Fields(value, self, key, index)
            if type(value) is not dict:
                child.values = NOTHING
                child.refuse(None, f"{_sketch(value)} is not a mapping", "write it as fields with values")
            children.append(child)
        return children

    def texts(self, key: str, limit: int = INT32) -> tuple[str, ...]:
        if key not in self.values:
            return ()
        values = self.items(key, limit)
        for index, value in enumerate(values):
            if type(value) is not str:
                Fields(NOTHING, self, key, index).refuse(None, f"{quote(value)} is not a string", "put it in quotes")
                return tuple(map(str, values))
        return tuple(values)

    def names(self, form: Form) -> list[str]:
        """The keys, sorted."""
        return sorted([self.check(key, key, form) for key in self.values])

    def json(self) -> bytes:
        """With sorted keys, so that equal values give equal bytes."""
        try:
            return _to_json(self.values)
        except TypeError:
            self.refuse(None, "holds a key that is not a string", "put every key in quotes")
            return b"{}"


def memoised(read: Callable[Concatenate[Fields, P], T]) -> Callable[Concatenate[Fields, P], T]:
    """Reads equal parts once. The reader must depend only on the part's values and on its positional arguments."""
    cache: BoundedCache[object, T] = BoundedCache(_CACHE_ENTRIES)

    @functools.wraps(read)
    def cached(fields: Fields, /, *arguments: Any) -> T:
        packed = pack(fields.values)
        key = (packed, arguments) if arguments else packed
        found = cache.get(key, _UNREAD)
        if found is not _UNREAD:
            return found
        before = len(fields.lapses or ()) + len(fields.notes or ())
        found = read(fields, *arguments)  # type: ignore[call-arg]
        # A hit would neither refuse nor note anything, so only parts that needed neither are kept.
        if len(packed) <= _LARGEST_CACHED and before == len(fields.lapses or ()) + len(fields.notes or ()):
            cache.remember(key, found)
        return found

    return cast("Callable[Concatenate[Fields, P], T]", cached)


def interned(value: H) -> H:
    """One object for equal values, which saves memory and lets later caches compare by identity."""
    found: H | None = _interned.get(value)
    return _interned.remember(value, value) if found is None else found


def _sketch(value: object) -> str:
    """A collection may hold environment variables, which must not reach an error message."""
    if isinstance(value, dict):
        return f"a mapping of {quote(list(value)[:8])}"
    return f"a list of {len(value)}" if isinstance(value, list) else quote(value)


def _suggest(key: object, known: Set[str]) -> str:
    return _closest(key, frozenset(known)) if isinstance(key, str) and len(key) < 64 else ""


@functools.lru_cache(maxsize=1024)
def _closest(key: str, known: frozenset[str]) -> str:
    by_lower = {name.lower(): name for name in known}
    near = difflib.get_close_matches(key.lower(), by_lower, 1, 0.83)
    return f"did you mean {by_lower[near[0]]}?" if near else ""
