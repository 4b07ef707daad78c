"""Matches one node against a nodeSelector or required node affinity, exactly as kube-scheduler does."""

from __future__ import annotations

from functools import lru_cache

from moorage_server.model.label_names import is_label_key, is_label_value, parse_int64
from moorage_server.model.nodes import Node
from moorage_server.model.pods import NodeConstraints
from moorage_server.model.requirements import Requirement, Requirements
from moorage_server.model.selectors import Expression, NodeSelector, NodeSelectorTerm

NAME_FIELD = "metadata.name"


def matches_node_constraints(constraints: NodeConstraints, node: Node) -> bool:
    """Whether the node meets both the pod's node selector and its required node affinity."""
    labels = node.meta.labels
    if any(labels.get(key) != value for key, value in constraints.selector):
        return False
    return constraints.required is None or selects(constraints.required, node)


def selects(selector: NodeSelector, node: Node) -> bool:
    """Whether the node matches any term of the selector."""
    return any(term_matches(term, node) for term in selector.terms)


def term_matches(term: NodeSelectorTerm, node: Node) -> bool:
    parsed = term_requirements(term)
    if parsed is None:
        return False
    labels, fields = parsed
    return labels.admits(node.meta.labels) and all(field.admits(node.meta.name) for field in fields.items)


@lru_cache(maxsize=16384)
def term_requirements(term: NodeSelectorTerm) -> tuple[Requirements, Requirements] | None:
    """Parse a term into its requirements on a node's labels and those on the node's name.

    Returns None if the term matches no node: it is empty, it contradicts itself, or kube-scheduler cannot parse it.
    """
    if not (term.expressions or term.fields):
        return None
    if not (all(map(_is_label_expression, term.expressions)) and all(map(_is_field_expression, term.fields))):
        return None
    # kube-scheduler reads every field other than metadata.name as the empty string.
    if not all(Requirement.of(field).admits("") for field in term.fields if field.key != NAME_FIELD):
        return None
    labels = Requirements.of(term.expressions)
    fields = Requirements.of(field for field in term.fields if field.key == NAME_FIELD)
    return None if labels.is_empty or fields.is_empty else (labels, fields)


def _is_label_expression(expression: Expression) -> bool:
    """Whether kube-scheduler can parse this entry of matchExpressions.

    The operand of Gt or Lt must also be a valid label value, so a negative number is invalid.
    """
    values = expression.values
    if not (is_label_key(expression.key) and all(map(is_label_value, values))):
        return False
    match expression.operator:
        case "In" | "NotIn":
            return bool(values)
        case "Exists" | "DoesNotExist":
            return not values
        case "Gt" | "Lt":
            return len(values) == 1 and parse_int64(values[0]) is not None
    return False


def _is_field_expression(expression: Expression) -> bool:
    """Whether kube-scheduler can parse this entry of matchFields."""
    return expression.operator in ("In", "NotIn") and len(expression.values) == 1
