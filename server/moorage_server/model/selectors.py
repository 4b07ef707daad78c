"""Label selectors, node selectors, taints and tolerations, as Kubernetes writes them."""

from __future__ import annotations

from moorage_server.model.base import Labels, Value


class Expression(Value, frozen=True):
    key: str
    operator: str
    """In, NotIn, Exists or DoesNotExist; in a node selector also Gt or Lt."""
    values: tuple[str, ...] = ()


class LabelSelector(Value, frozen=True):
    """All expressions must hold, so none selects everything. matchLabels are read as In. Sorted, so equal selectors
    compare equal."""

    expressions: tuple[Expression, ...] = ()

    def matches(self, labels: Labels) -> bool:
        for expression in self.expressions:
            value = labels.get(expression.key)
            match expression.operator:
                case "In":
                    holds = value in expression.values
                case "NotIn":
                    holds = value not in expression.values
                case "Exists":
                    holds = value is not None
                case _:
                    holds = value is None
            if not holds:
                return False
        return True


class NodeSelectorTerm(Value, frozen=True):
    """All parts must hold. A term with no parts matches no node."""

    expressions: tuple[Expression, ...] = ()
    fields: tuple[Expression, ...] = ()


class NodeSelector(Value, frozen=True):
    """Terms are alternatives."""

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
