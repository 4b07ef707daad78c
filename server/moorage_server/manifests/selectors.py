"""Reads label selectors, node selectors, taints and tolerations.

The `read_` functions take values that a request gives on their own. The others read a part of a manifest.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from moorage_server.manifests.fields import EMPTY, Fields
from moorage_server.manifests.metadata import read_labels
from moorage_server.manifests.names import LABEL_KEY, LABEL_VALUE
from moorage_server.model.base import Json
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.label_names import INT64_MAX, INT64_MIN
from moorage_server.model.selectors import Expression, LabelSelector, NodeSelector, NodeSelectorTerm, Taint, Toleration

NODE_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
DEVICE_EFFECTS = ("NoSchedule", "NoExecute", "None")
MAX_SELECTOR_LENGTH = 16 * 1024

_SET_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")
_NODE_OPERATORS = (*_SET_OPERATORS, "Gt", "Lt")
# One character of a key or value: anything but white space and the selector's own punctuation.
_TOKEN = r"[^\s,()=!<>]"
# One requirement and the comma after it: `!absent`, `key`, `key <sign> value` or `key <word> (values)`.
_REQUIREMENT = re.compile(
    rf"\s*+(?:!\s*+(?P<absent>{_TOKEN}++)|(?P<key>{_TOKEN}++)\s*+"
    rf"(?:(?P<sign>==|=|!=)\s*+(?P<value>{_TOKEN}*+)|(?P<word>in|notin)\s*+\((?P<values>[^()]*+)\))?)\s*+(?:,(?=.)|\Z)",
    re.DOTALL,
)


def read_label_selector(text: str) -> LabelSelector:
    """Reads kubectl's -l syntax, such as "tier=web,zone in (a,b),!canary". Empty text selects everything."""
    if len(text) > MAX_SELECTOR_LENGTH:
        raise InvalidInput("selector", f"has {len(text):,} characters", f"use at most {MAX_SELECTOR_LENGTH:,}")
    text = text.strip()
    fields = Fields(EMPTY, step="selector")
    expressions, position = [], 0
    while position < len(text):
        match = _REQUIREMENT.match(text, position)
        if match is None:
            fix = "join key=value, key!=value, key, !key, key in (a,b) or key notin (a,b) with commas"
            raise InvalidInput("selector", f"{quote(text[position:])} is not a label requirement", fix)
        if match["word"]:
            operator, listed = "NotIn" if match["word"] == "notin" else "In", match["values"].split(",")
        elif match["sign"]:
            operator, listed = "NotIn" if match["sign"] == "!=" else "In", [match["value"]]
        else:
            operator, listed = "DoesNotExist" if match["absent"] else "Exists", []
        values = tuple(fields.check_format(None, value.strip(), LABEL_VALUE) for value in listed)
        expressions.append(
            Expression(fields.check_format(None, match["absent"] or match["key"], LABEL_KEY), operator, values)
        )
        position = match.end()
    return selector_of(expressions)


def read_expression(document: Json, path: str = "") -> Expression:
    """Read one node selector requirement: key, operator and values. `path` names it in errors."""
    return _expression(document_fields(document, path), _NODE_OPERATORS)


def read_taint(document: Json, path: str = "") -> Taint:
    return taint(document_fields(document, path), NODE_EFFECTS)


def document_fields(document: object, path: str) -> Fields:
    """Wrap a value as Fields at `path`, or raise InvalidInput if it is not a mapping."""
    if type(document) is not dict:
        raise InvalidInput(path, f"a {type(document).__name__} is not a mapping", "write it as fields with values")
    return Fields(document, step=path)


def selector_of(expressions: Iterable[Expression]) -> LabelSelector:
    """A selector with its expressions and their values sorted and deduplicated, so that equal ones compare equal."""
    parts = {(each.key, each.operator, tuple(sorted(set(each.values)))) for each in expressions}
    return LabelSelector(tuple(Expression(*part) for part in sorted(parts)))


def label_selector(fields: Fields) -> LabelSelector:
    fields.allow_only({"matchLabels", "matchExpressions"})
    equal = [Expression(key, "In", (value,)) for key, value in read_labels(fields.child("matchLabels")).items()]
    return selector_of(equal + [_expression(each, _SET_OPERATORS) for each in fields.children("matchExpressions")])


def node_selector(fields: Fields) -> NodeSelector:
    fields.require("nodeSelectorTerms")
    fields.allow_only({"nodeSelectorTerms"})
    return NodeSelector(tuple(map(node_selector_term, fields.children("nodeSelectorTerms"))))


def node_selector_term(fields: Fields) -> NodeSelectorTerm:
    fields.allow_only({"matchExpressions", "matchFields"})
    return NodeSelectorTerm(
        tuple(_expression(each, _NODE_OPERATORS) for each in fields.children("matchExpressions")),
        tuple(map(_field_expression, fields.children("matchFields"))),
    )


def taint(fields: Fields, effects: tuple[str, ...]) -> Taint:
    fields.allow_only({"key", "value", "effect", "timeAdded"})
    return Taint(
        fields.name("key", LABEL_KEY), fields.optional_name("value", LABEL_VALUE), fields.enum("effect", effects)
    )


def device_toleration(fields: Fields) -> Toleration:
    return _toleration(fields, ("Equal", "Exists"), DEVICE_EFFECTS)


def node_toleration(fields: Fields) -> Toleration:
    toleration = _toleration(fields, ("Equal", "Exists", "Gt", "Lt"), NODE_EFFECTS)
    if not toleration.key and toleration.operator != "Exists":
        fields.refuse("operator", f"is {toleration.operator} without a key", "set a key, or use Exists to match all")
    if toleration.seconds is not None and toleration.effect != "NoExecute":
        fields.refuse("effect", f"is {quote(toleration.effect)} with tolerationSeconds", "use NoExecute")
    return toleration


def _toleration(fields: Fields, operators: tuple[str, ...], effects: tuple[str, ...]) -> Toleration:
    fields.allow_only({"key", "operator", "value", "effect", "tolerationSeconds"})
    operator, value = fields.enum("operator", operators, "Equal"), fields.text("value")
    if operator == "Equal":
        fields.check_format("value", value, LABEL_VALUE)
    elif operator == "Exists" and value:
        fields.refuse("value", f"is {quote(value)} with operator Exists", "remove it, or use Equal")
    elif operator != "Exists" and not re.fullmatch(r"0|-?[1-9][0-9]{0,18}", value):
        fields.refuse("value", f"{quote(value)} is not an integer", f"{operator} compares whole numbers")
    return Toleration(
        fields.optional_name("key", LABEL_KEY),
        operator,
        value,
        fields.enum("effect", effects, ""),
        fields.optional_integer("tolerationSeconds", INT64_MIN, INT64_MAX),
    )


def _expression(fields: Fields, operators: tuple[str, ...]) -> Expression:
    fields.allow_only({"key", "operator", "values"})
    key, operator, values = fields.name("key", LABEL_KEY), fields.enum("operator", operators), fields.texts("values")
    if operator in ("In", "NotIn") and not values:
        fields.refuse("values", "is missing or empty", f"give {operator} at least one value")
    elif operator in ("Exists", "DoesNotExist") and values:
        fields.refuse("values", f"is {quote(list(values))}", f"give {operator} no values")
    elif operator in ("Gt", "Lt") and len(values) != 1:
        fields.refuse("values", f"is {quote(list(values))}", f"give {operator} exactly one value")
    return Expression(key, operator, values)


def _field_expression(fields: Fields) -> Expression:
    """Read an entry of matchFields, which can only name one node."""
    fields.enum("key", ("metadata.name",))
    expression = _expression(fields, ("In", "NotIn"))
    if len(expression.values) != 1:
        fields.refuse("values", f"is {quote(list(expression.values))}", "name one node in each requirement")
    return expression
