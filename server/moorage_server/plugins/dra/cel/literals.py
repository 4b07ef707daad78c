"""Takes the compared strings out of an expression, so that selectors which differ only in those are compiled once."""

from __future__ import annotations

import re

from moorage_server.plugins.dra.cel.tree import Node

VARIABLE = "@literals"

_PAD = "`"
_WIDTH = 64
"""A placeholder is as long as the longest string that it stands for, so the estimated cost holds for each."""
_NEEDS_A_REAL_LEXER = re.compile(r"""[\\`]|//|\"\"\"|'''""")
_STRING = re.compile(r"""("[^"]*"|'[^']*')""")
_PLAIN = re.compile(rf"[ -~]{{0,{_WIDTH}}}")
_COMPARED = re.compile(r"(?:[=!]=|\b(?:quantity|semver)\()\s*$")
_LIST_OPENS = re.compile(r"\bin\s*\[\s*$")
_STANDS_ALONE = re.compile(r"\s*(?:[),\]&|?:]|$)")


def lift(expression: str) -> tuple[str, list[str]]:
    """The expression with placeholders, and the strings that they stand for. Keys and patterns stay where they are."""
    if _NEEDS_A_REAL_LEXER.search(expression):
        return expression, []
    parts, literals, in_list = _STRING.split(expression), list[str](), False
    for index in range(1, len(parts), 2):
        before, text = parts[index - 1], parts[index][1:-1]
        in_list = bool(_LIST_OPENS.search(before)) or (in_list and before.strip() == ",")
        if (in_list or _COMPARED.search(before)) and _STANDS_ALONE.match(parts[index + 1]) and _PLAIN.fullmatch(text):
            parts[index] = f'"{len(literals):{_PAD}<{_WIDTH}}"'
            literals.append(text)
    return "".join(parts), literals


def with_variables(node: Node) -> Node:
    """The tree of a lifted expression, reading each string from VARIABLE."""
    if (text := node.text) is not None and text.endswith(_PAD):
        return Node("call", "_[_]", [Node("ident", VARIABLE), Node("constant", "int", (), int(text.rstrip(_PAD)))])
    return node.having([with_variables(arg) for arg in node.args]) if node.args else node
