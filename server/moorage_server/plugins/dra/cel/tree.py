"""The syntax tree of a CEL expression as plain Python objects, which the other modules here analyse and rewrite.

The CEL engine exposes a tree only as a serialized protobuf message (cel.expr). This module reads and writes that form,
and declares just the fields of it that are needed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from moorage_server.plugins.dra.cel.errors import SelectorInvalid
from moorage_server.plugins.dra.cel.proto_schema import declare_messages, message_class

_POOL = declare_messages(
    "syntax",
    {
        # These two have the wire format of google.protobuf.Any, in which the engine wraps a tree.
        "CheckedAny": "string url 1, Checked body 2",
        "ParsedAny": "string url 1, Parsed body 2",
        "Checked": "map:int64 bytes types 3, Expr expr 4",
        "Parsed": "Expr expr 2",
        "Expr": "int64 id 2, Constant constant 3, Ident ident 4, Select select 5, Call call 6, List list 7,"
        "Struct struct 8, Loop loop 9",
        "Constant": "int32 null 1, bool bool 2, int64 int 3, uint64 uint 4, double double 5, string string 6,"
        "bytes bytes 7",
        "Ident": "string name 1",
        "Select": "Expr operand 1, string field 2, bool test_only 3",
        "Call": "Expr target 1, string function 2, repeated Expr args 3",
        "List": "repeated Expr items 1, repeated int32 optional 2",
        "Struct": "string message 1, repeated Entry entries 2",
        "Entry": "Expr key 3, Expr value 4, bool optional 5",
        "Loop": "string first 1, Expr range 2, string accumulator 3, Expr start 4, Expr condition 5, Expr step 6,"
        "Expr result 7, string second 8",
    },
)
_CheckedAny = message_class(_POOL, "syntax.CheckedAny")
_ParsedAny = message_class(_POOL, "syntax.ParsedAny")
_PARSED_URL = "type.googleapis.com/cel.expr.ParsedExpr"
_BIND_MARKER = "#unused"
"""cel.bind() is parsed as a loop whose variable has this name."""

# A node's type is kept as a serialized cel.expr.Type, because types are only ever compared for equality.
# 0x0a is the tag of its field `dyn`, and 0x18 that of `primitive`, whose values are numbered from 1.
DYN = b"\x0a\x00"
BOOL, INT, UINT, DOUBLE, STRING, BYTES = (bytes([0x18, primitive]) for primitive in range(1, 7))


class ExprNode:
    """One node of the tree. Macros such as all() and map() are loops. The other fields' meaning depends on `kind`:

    | kind          | name            | args                                    | value                        |
    | constant      | its CEL type    |                                         | the value                    |
    | ident         | the variable    |                                         |                              |
    | select, has   | the field       | the operand                             |                              |
    | call          | the function    | any receiver, then the arguments        | whether it has a receiver    |
    | list          |                 | the items                               | indices of optional items    |
    | map           |                 | key, value, key, value...               | indices of optional entries  |
    | loop, bind    | the accumulator | range, start, condition, step, result   | the loop's two variables     |
    """

    __slots__ = ("args", "kind", "name", "type", "value")

    def __init__(
        self, kind: str, name: str, args: Sequence[ExprNode] = (), value: Any = None, type: bytes = DYN
    ) -> None:
        self.kind, self.name, self.args, self.value, self.type = kind, name, args, value, type

    def with_args(self, args: Sequence[ExprNode]) -> ExprNode:
        return ExprNode(self.kind, self.name, args, self.value, self.type)

    def walk(self) -> Iterator[ExprNode]:
        pending = [self]
        while pending:
            node = pending.pop()
            pending += node.args
            yield node

    @property
    def string_value(self) -> str | None:
        """The value, if this is a string literal."""
        return self.value if self.kind == "constant" and self.name == "string" else None


def string_literal(text: str) -> ExprNode:
    return ExprNode("constant", "string", value=text, type=STRING)


def read_checked(serialized: bytes) -> ExprNode:
    body = _CheckedAny.FromString(serialized).body
    return _read(body.expr, body.types)


def read_parsed(serialized: bytes) -> ExprNode:
    return _read(_ParsedAny.FromString(serialized).body.expr, {})


def write(root: ExprNode) -> bytes:
    """Serialize the tree for the engine. Types are left out, so the engine chooses overloads when it runs."""
    serialized: bytes = _ParsedAny(url=_PARSED_URL, body={"expr": _write(root)}).SerializeToString()
    return serialized


def _read(expr: Any, types: Any) -> ExprNode:
    # An Expr has its id, followed by the one field that says what kind of node it is.
    field, body = expr.ListFields()[-1]
    static_type = types.get(expr.id, DYN)
    match field.name:
        case "call":
            is_method = body.HasField("target")
            args = [body.target, *body.args] if is_method else body.args
            return ExprNode("call", body.function, [_read(arg, types) for arg in args], is_method, static_type)
        case "constant":
            field, value = body.ListFields()[0]
            return ExprNode("constant", field.name, (), value, static_type)
        case "ident" if body.name == "device.capacity":  # The checker declares this field as a variable, to type it.
            return ExprNode("select", "capacity", [ExprNode("ident", "device")], None, static_type)
        case "ident":
            return ExprNode("ident", body.name, (), None, static_type)
        case "select":
            return ExprNode(
                "has" if body.test_only else "select", body.field, [_read(body.operand, types)], None, static_type
            )
        case "list":
            return ExprNode("list", "", [_read(item, types) for item in body.items], tuple(body.optional), static_type)
        case "loop":
            parts = [_read(part, types) for part in (body.range, body.start, body.condition, body.step, body.result)]
            kind = "bind" if body.first == _BIND_MARKER else "loop"
            return ExprNode(kind, body.accumulator, parts, (body.first, body.second), static_type)
    if body.message:
        raise SelectorInvalid("a selector cannot build messages")
    parts = [_read(part, types) for entry in body.entries for part in (entry.key, entry.value)]
    return ExprNode(
        "map", "", parts, tuple(index for index, entry in enumerate(body.entries) if entry.optional), static_type
    )


def _write(node: ExprNode) -> dict[str, Any]:
    args = [_write(arg) for arg in node.args] if node.args else []
    match node.kind:
        case "call" if node.value:
            return {"call": {"function": node.name, "target": args[0], "args": args[1:]}}
        case "call":
            return {"call": {"function": node.name, "args": args}}
        case "constant":
            return {"constant": {node.name: node.value}}
        case "ident":
            return {"ident": {"name": node.name}}
        case "select" | "has":
            return {"select": {"operand": args[0], "field": node.name, "test_only": node.kind == "has"}}
        case "list":
            return {"list": {"items": args, "optional": node.value}}
        case "map":
            pairs = enumerate(zip(args[::2], args[1::2], strict=True))
            entries = [{"key": key, "value": value, "optional": index in node.value} for index, (key, value) in pairs]
            return {"struct": {"entries": entries}}
    parts = dict(zip(("range", "start", "condition", "step", "result"), args, strict=True))
    return {"loop": {"first": node.value[0], "second": node.value[1], "accumulator": node.name, **parts}}
