"""Label requirements as sets that can be intersected, in the style of Karpenter's Requirements.

A Requirement is the set of values that one label may have. "The label is absent" counts as one more value, so NotIn and
DoesNotExist need no special cases.

Node selectors, node affinity and volume topology are matched with these sets. So are node templates, which describe the
nodes that a scale-up could add and may allow several values for a label.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from enum import Enum, auto
from itertools import count

from msgspec.structs import replace

from moorage_server.model.base import Labels, Value
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.label_names import (
    INT64_MAX,
    INT64_MIN,
    WELL_KNOWN_LABELS,
    normalise_label,
    parse_int64,
    suggest_label,
)
from moorage_server.model.selectors import Expression

_MAX_VALUES_SHOWN = 8


class Requirement(Value, frozen=True):
    """The values that one label may have: either those in `values`, or all except those.

    Build one with `of`. Requirements for the same set compare equal. `Requirement(key)` admits everything.
    """

    key: str
    values: frozenset[str] = frozenset()
    complement: bool = True
    """True if `values` lists the excluded values, False if it lists the admitted ones."""
    absent: bool = True
    """Whether the label may be missing."""
    bounds: tuple[int, int] | None = None
    """For Gt and Lt, the least and greatest integer admitted. Set only if `complement` is true."""
    min_values: int = 0
    """Karpenter's minValues: how many different values must remain possible for a new node."""

    @staticmethod
    def of(expression: Expression, min_values: int = 0) -> Requirement:
        """Raises InvalidInput for an unknown operator, or a Gt or Lt without exactly one integer."""
        key, values = expression.key, frozenset(expression.values)
        match expression.operator:
            case "In":
                return Requirement(key, values, complement=False, absent=False, min_values=min_values)
            case "NotIn":
                return Requirement(key, values, min_values=min_values)
            case "Exists":
                return Requirement(key, absent=False, min_values=min_values)
            case "DoesNotExist":
                return Requirement(key, complement=False, min_values=min_values)
            case "Gt":
                return _range_requirement(key, _bound_of(expression) + 1, INT64_MAX, frozenset(), min_values)
            case "Lt":
                return _range_requirement(key, INT64_MIN, _bound_of(expression) - 1, frozenset(), min_values)
        problem = f"{quote(expression.operator)} is not an operator"
        raise InvalidInput(f"requirement on {quote(key)}", problem, "use In, NotIn, Exists, DoesNotExist, Gt or Lt")

    def admits(self, value: str | None) -> bool:
        """Whether the label may have this value. None stands for an absent label."""
        if value is None:
            return self.absent
        if not self.complement:
            return value in self.values
        if value in self.values:
            return False
        return self.bounds is None or _is_within(value, *self.bounds)

    def intersection(self, other: Requirement) -> Requirement:
        """The values that both admit. The result has this requirement's key, and the greater `min_values`."""
        absent, min_values = self.absent and other.absent, max(self.min_values, other.min_values)
        if not (self.complement and other.complement):
            # At least one side lists its values, so keep those that the other side admits too.
            finite, remaining = (other, self) if self.complement else (self, other)
            values = frozenset(filter(remaining.admits, finite.values))
            return Requirement(self.key, values, complement=False, absent=absent, min_values=min_values)
        excluded = self.values | other.values
        if bounds := [side.bounds for side in (self, other) if side.bounds]:
            least, greatest = max(low for low, _ in bounds), min(high for _, high in bounds)
            return _range_requirement(self.key, least, greatest, excluded, min_values)
        return Requirement(self.key, excluded, absent=absent, min_values=min_values)

    @property
    def is_empty(self) -> bool:
        """Whether no node can meet it, not even one without the label."""
        return not (self.complement or self.values or self.absent)

    @property
    def finite_values(self) -> frozenset[str] | None:
        """The values admitted, or None if there are infinitely many.

        That includes any integer range, because "5", "05" and "005" are all the same number.
        """
        return None if self.complement else self.values

    @property
    def has_enough_values(self) -> bool:
        """Whether at least `min_values` values are admitted.

        In a range, each integer counts once however it is written.
        """
        if not self.complement:
            return len(self.values) >= self.min_values
        if self.bounds is None or not self.min_values:
            return True
        least, greatest = self.bounds
        excluded = [value for value in self.values if value == str(parse_int64(value))]
        return greatest - least + 1 - len(excluded) >= self.min_values

    def any_value(self) -> str | None:
        """A value that is admitted, the same one each time. None if there is none."""
        if not self.complement:
            return min(self.values, default=None)
        least, greatest = self.bounds or (0, INT64_MAX)
        return next(filter(self.admits, _integer_strings(least, greatest)))

    def expressions(self) -> tuple[Expression, ...]:
        """Expressions that together admit exactly this set."""
        key, values = self.key, tuple(sorted(self.values))
        if not self.complement:
            if values:
                return (Expression(key, "In", values),)
            missing = Expression(key, "DoesNotExist")
            # No single expression matches nothing, so the empty set is written as a contradiction.
            return (missing,) if self.absent else (Expression(key, "Exists"), missing)
        parts = []
        if self.bounds:
            least, greatest = self.bounds
            if least > INT64_MIN:
                parts.append(Expression(key, "Gt", (str(least - 1),)))
            if greatest < INT64_MAX:
                parts.append(Expression(key, "Lt", (str(greatest + 1),)))
        elif not self.absent:
            parts.append(Expression(key, "Exists"))
        if values:
            parts.append(Expression(key, "NotIn", values))
        return tuple(parts)

    def __str__(self) -> str:
        if self.is_empty:
            return f"{self.key} (no value can match)"
        return " and ".join(map(_format_expression, self.expressions())) or f"{self.key} (any value, or none)"


class MismatchKind(Enum):
    CONFLICT = auto()
    """The pod's requirement and the template have no value in common."""
    UNDEFINED = auto()
    """The template's nodes will not have the label."""
    TOO_FEW_VALUES = auto()
    """Fewer than `min_values` values would remain possible."""


class Mismatch(Value, frozen=True):
    """Why the nodes of a node template cannot meet one of a pod's requirements."""

    kind: MismatchKind
    wanted: Requirement
    """The pod's requirement."""
    offered: Requirement
    """What the template allows for that label."""
    known: tuple[str, ...] = ()
    """For an undefined label, the keys that the template does have."""

    @property
    def suggestion(self) -> str | None:
        """The label that the pod probably meant, if its key looks like a typo."""
        return suggest_label(self.wanted.key, self.known)

    def __str__(self) -> str:
        if self.kind is MismatchKind.CONFLICT:
            return f"wants {self.wanted}, but the template has {self.offered}"
        if self.kind is MismatchKind.TOO_FEW_VALUES:
            least = max(self.wanted.min_values, self.offered.min_values)
            return f"wants {self.wanted}, which leaves fewer than the {least} values that must stay open"
        hint = f" (did you mean {suggestion}?)" if (suggestion := self.suggestion) else ""
        return f"wants {self.wanted}, but the template has no such label{hint}"


class Requirements(Value, frozen=True):
    """Requirements that must all hold, at most one for each key, sorted by key. Build it with `of` or `all_of`."""

    items: tuple[Requirement, ...] = ()

    @staticmethod
    def of(expressions: Iterable[Expression]) -> Requirements:
        return Requirements.all_of(map(Requirement.of, expressions))

    @staticmethod
    def of_labels(labels: Iterable[tuple[str, str]]) -> Requirements:
        """Requirements that each key has exactly the given value, as in a nodeSelector."""
        return Requirements.of(Expression(key, "In", (value,)) for key, value in labels)

    @staticmethod
    def all_of(requirements: Iterable[Requirement]) -> Requirements:
        by_key: dict[str, Requirement] = {}
        for requirement in requirements:
            earlier = by_key.get(requirement.key)
            by_key[requirement.key] = requirement if earlier is None else earlier.intersection(requirement)
        return Requirements(tuple(by_key[key] for key in sorted(by_key)))

    def __iter__(self) -> Iterator[Requirement]:
        return iter(self.items)

    def get(self, key: str) -> Requirement | None:
        return next((requirement for requirement in self.items if requirement.key == key), None)

    def intersection(self, other: Requirements) -> Requirements:
        return Requirements.all_of(self.items + other.items)

    @property
    def is_empty(self) -> bool:
        """Whether no node can meet them."""
        return any(requirement.is_empty for requirement in self.items)

    def admits(self, labels: Labels) -> bool:
        return all(requirement.admits(labels.get(requirement.key)) for requirement in self.items)

    def unmet(self, labels: Labels) -> list[Requirement]:
        return [requirement for requirement in self.items if not requirement.admits(labels.get(requirement.key))]

    def normalised(self, standard: Callable[[str], str] = normalise_label) -> Requirements:
        """A copy with each key replaced by its standard spelling. Use it only to compare with node templates."""
        return Requirements.all_of(replace(item, key=standard(item.key)) for item in self.items)

    def mismatches(self, wanted: Requirements, open_keys: Collection[str] = WELL_KNOWN_LABELS) -> list[Mismatch]:
        """Treat these requirements as a node template, and list why its nodes cannot meet `wanted`. Empty if they can.

        A label that the template does not mention is absent from its nodes, unless it is one of `open_keys`, which may
        take any value.
        """
        found = []
        for requirement in wanted.items:
            key = requirement.key
            offered = self.get(key) or (Requirement(key) if key in open_keys else None)
            if offered is None:
                if not requirement.absent:
                    known = (*(item.key for item in self.items), *sorted(open_keys))
                    found.append(
                        Mismatch(MismatchKind.UNDEFINED, requirement, Requirement(key, complement=False), known)
                    )
            elif (both := offered.intersection(requirement)).is_empty:
                found.append(Mismatch(MismatchKind.CONFLICT, requirement, offered))
            elif not both.has_enough_values:
                found.append(Mismatch(MismatchKind.TOO_FEW_VALUES, requirement, offered))
        return found

    def narrowed(self, wanted: Requirements, open_keys: Collection[str] = WELL_KNOWN_LABELS) -> Requirements:
        """This node template, restricted to the nodes that also meet `wanted`, which must have no mismatches.

        Unlike `intersection`, this adds no key that is outside both the template and `open_keys`. Otherwise one pod's
        NotIn would add the key, and the next pod could then choose a value for a label that the nodes never get.
        """
        settable = (item for item in wanted.items if item.key in open_keys or self.get(item.key))
        return Requirements.all_of((*self.items, *settable))

    def labels(self) -> dict[str, str]:
        """One set of labels that meets the requirements. A label that may be absent is left out."""
        values = ((item.key, item.any_value()) for item in self.items if not item.absent)
        return {key: value for key, value in values if value is not None}

    def expressions(self) -> tuple[Expression, ...]:
        return tuple(expression for item in self.items for expression in item.expressions())

    def __str__(self) -> str:
        return ", ".join(map(str, self.items))


def _bound_of(expression: Expression) -> int:
    """The integer that a Gt or Lt expression compares with."""
    bound = parse_int64(expression.values[0]) if len(expression.values) == 1 else None
    if bound is None:
        problem = f"{expression.operator} cannot compare with {quote(list(expression.values))}"
        raise InvalidInput(f"requirement on {quote(expression.key)}", problem, "give exactly one 64-bit integer")
    return bound


def _range_requirement(key: str, least: int, greatest: int, excluded: frozenset[str], min_values: int) -> Requirement:
    """A requirement for the integers from `least` to `greatest`, apart from the `excluded` strings."""
    if least > greatest:
        return Requirement(key, complement=False, absent=False, min_values=min_values)
    inside = frozenset(value for value in excluded if _is_within(value, least, greatest))
    return Requirement(key, inside, absent=False, bounds=(least, greatest), min_values=min_values)


def _is_within(value: str, least: int, greatest: int) -> bool:
    number = parse_int64(value)
    return number is not None and least <= number <= greatest


def _integer_strings(least: int, greatest: int) -> Iterator[str]:
    """Yield every integer of a range as text, then all of them again with more and more leading zeros.

    Negative numbers come last in each round, because they are not valid label values.
    """
    for zeros in count():
        for number in range(max(least, 0), greatest + 1):
            yield "0" * zeros + str(number)
        for number in range(min(greatest, -1), least - 1, -1):
            yield "-" + "0" * zeros + str(-number)


def _format_expression(expression: Expression) -> str:
    """An expression in the syntax of kubectl's label selectors."""
    key, values = expression.key, expression.values
    match expression.operator, values:
        case "Exists", _:
            return key
        case "DoesNotExist", _:
            return f"!{key}"
        case operator, [value]:
            return key + {"In": "=", "NotIn": "!=", "Gt": ">", "Lt": "<"}[operator] + value
    shown = ", ".join(values[:_MAX_VALUES_SHOWN])
    more = f" and {len(values) - _MAX_VALUES_SHOWN} more" if len(values) > _MAX_VALUES_SHOWN else ""
    return f"{key} {'in' if expression.operator == 'In' else 'not in'} ({shown}{more})"
