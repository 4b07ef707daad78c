"""Lets CEL device selectors that differ only in the strings they compare share one compiled program.

Compiling is slow, and many selectors are alike, such as `model == "a100"` and `model == "h100"`. Such strings are
replaced with numbered placeholders before compiling, and are passed in a variable when the program runs.
"""

from __future__ import annotations

import re

from moorage_server.plugins.dra.cel.tree import ExprNode

LITERALS_VARIABLE = "@literals"

_PADDING = "`"
_PLACEHOLDER_LENGTH = 64
"""Longer strings stay in place, so the cost that is estimated with placeholders holds for the real strings too."""
_NEEDS_A_REAL_LEXER = re.compile(r"""[\\`]|//|\"\"\"|'''""")
"""Escapes, comments, triple quotes and the padding character. An expression with any of these is left as it is."""
_STRING = re.compile(r"""("[^"]*"|'[^']*')""")
_SHORT_ASCII = re.compile(rf"[ -~]{{0,{_PLACEHOLDER_LENGTH}}}")
# These three test the text around a string. Before it: `==`, `!=`, `quantity(` or `semver(`, or else `in [`. After it:
# something that ends the operand, such as `)` or `&&`, so that `"a".size()` is left alone.
_AFTER_COMPARISON = re.compile(r"(?:[=!]=|\b(?:quantity|semver)\()\s*$")
_AFTER_IN_LIST_START = re.compile(r"\bin\s*\[\s*$")
_ENDS_OPERAND = re.compile(r"\s*(?:[),\]&|?:]|$)")


def extract_literals(expression: str) -> tuple[str, list[str]]:
    """The expression with placeholders, and the strings that they stand for.

    Map keys and regular expressions stay in place, because compiling needs to see them.
    """
    if _NEEDS_A_REAL_LEXER.search(expression):
        return expression, []
    parts = _STRING.split(expression)  # The quoted strings are at the odd positions.
    literals: list[str] = []
    in_list = False
    for index in range(1, len(parts), 2):
        before, text, after = parts[index - 1], parts[index][1:-1], parts[index + 1]
        in_list = bool(_AFTER_IN_LIST_START.search(before)) or (in_list and before.strip() == ",")
        is_compared = in_list or _AFTER_COMPARISON.search(before)
        if is_compared and _ENDS_OPERAND.match(after) and _SHORT_ASCII.fullmatch(text):
            placeholder = str(len(literals)).ljust(_PLACEHOLDER_LENGTH, _PADDING)
            parts[index] = f'"{placeholder}"'
            literals.append(text)
    return "".join(parts), literals


def replace_placeholders(node: ExprNode) -> ExprNode:
    """The syntax tree with each placeholder replaced by a lookup in the list LITERALS_VARIABLE."""
    if (text := node.string_value) is not None and text.endswith(_PADDING):
        index = ExprNode("constant", "int", value=int(text.rstrip(_PADDING)))
        return ExprNode("call", "_[_]", [ExprNode("ident", LITERALS_VARIABLE), index])
    return node.with_args([replace_placeholders(arg) for arg in node.args]) if node.args else node
