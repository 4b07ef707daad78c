"""How large a regular expression's program can be. The engine compiles a pattern anew for every call."""

from __future__ import annotations

import re

LARGEST_COMPUTED_PROGRAM = 500
"""The bound for a pattern that is not a literal, and so can be measured only when it is used."""

_TOKEN = re.compile(
    r"\\Q.*?(?:\\E|$)|\\[pPx]\{[^}]*\}?|\\[pP]?.|\[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]])*\]?|\{[0-9]+(?:,[0-9]*)?\}|.",
    re.DOTALL,
)
_UNICODE_CLASS = 3000
_MOST_REPEATS = 1000


def program_size(pattern: str) -> int:
    """A generous count of instructions: counted repeats are unrolled, and classes become UTF-8 automata."""
    groups, last = [0], 0
    for token in _TOKEN.findall(pattern):
        if token == "(":
            groups.append(1)
            last = 0
        elif token == ")" and len(groups) > 1:
            last = groups.pop()
            groups[-1] += last
        elif token[0] == "{" and len(token) > 1:
            repeats = min(max(int(number[:5] or 1) for number in token[1:-1].split(",")), _MOST_REPEATS) or 1
            groups[-1] += last * (repeats - 1)
            last *= repeats
        else:
            last = _atom_size(token)
            groups[-1] += last
    return sum(groups)


def bounded(pattern: str) -> str:
    if len(pattern) > LARGEST_COMPUTED_PROGRAM or program_size(pattern) > LARGEST_COMPUTED_PROGRAM:
        raise ValueError("a computed regular expression is too large; write it as a literal")
    return pattern


def _atom_size(token: str) -> int:
    wide = token == "." or token.startswith(("[^", "\\D", "\\S", "\\W")) or not token.isascii()
    return len(token) * (10 if wide else 1) + _UNICODE_CLASS * token.lower().count("\\p")
