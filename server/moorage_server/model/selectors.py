"""The types for label selectors, node selectors, taints and tolerations.

Node selectors are matched in `node_selection`, and tolerations in `taints`.
"""

from __future__ import annotations

from moorage_server.model.base import Labels, Value


class Expression(Value, frozen=True):
    """An entry of matchExpressions or matchFields."""

    key: str
    operator: str
    """In, NotIn, Exists or DoesNotExist; in a node selector also Gt or Lt."""
    values: tuple[str, ...] = ()


class LabelSelector(Value, frozen=True):
    """Matches labels that satisfy all of its expressions, so an empty selector matches everything.

    Each entry of matchLabels becomes an In expression. Expressions are sorted, so that equal selectors compare equal.
    """

    expressions: tuple[Expression, ...] = ()

    def matches(self, labels: Labels) -> bool:
        for expression in self.expressions:
            value = labels.get(expression.key)
            match expression.operator:
                case "In":
                    matched = value in expression.values
                case "NotIn":
                    matched = value not in expression.values
                case "Exists":
                    matched = value is not None
                case _:
                    matched = value is None
            if not matched:
                return False
        return True


class NodeSelectorTerm(Value, frozen=True):
    """Matches a node that satisfies all of its matchExpressions and matchFields. An empty term matches no node."""

    expressions: tuple[Expression, ...] = ()
    fields: tuple[Expression, ...] = ()


class NodeSelector(Value, frozen=True):
    """Matches a node that satisfies any of its terms."""

    terms: tuple[NodeSelectorTerm, ...]


class Taint(Value, frozen=True):
    key: str
    value: str
    effect: str


class Toleration(Value, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""
    seconds: int | None = None
