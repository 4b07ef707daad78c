"""Estimates how large a regular expression in a CEL device selector is once RE2 has compiled it.

The CEL engine compiles the pattern again for every call, so a short pattern such as `x{1000}` can be expensive. The
cost estimate uses this to refuse such selectors.
"""

from __future__ import annotations

import re

MAX_COMPUTED_PATTERN_SIZE = 500
"""The limit for a pattern that is not a literal, and whose size is therefore known only when the selector runs."""

_TOKEN = re.compile(
    r"\\Q.*?(?:\\E|$)|\\[pPx]\{[^}]*\}?|\\[pP]?.|\[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]])*\]?|\{[0-9]+(?:,[0-9]*)?\}|.",
    re.DOTALL,
)
"""One token of a pattern: quoted text, an escape, a character class, a repeat count, or a single character."""
_UNICODE_CLASS_SIZE = 3000
_MAX_REPEATS = 1000


def program_size(pattern: str) -> int:
    """A generous estimate of the instructions, given that RE2 unrolls repeats and expands classes into UTF-8 bytes."""
    open_groups = [0]  # The size so far of the whole pattern, and of each group that is still open.
    last_size = 0  # The size of the atom or group to which a repeat count would apply.
    for token in _TOKEN.findall(pattern):
        if token == "(":
            open_groups.append(1)
            last_size = 0
        elif token == ")" and len(open_groups) > 1:
            last_size = open_groups.pop()
            open_groups[-1] += last_size
        elif token[0] == "{" and len(token) > 1:
            repeats = min(max(int(number[:5] or 1) for number in token[1:-1].split(",")), _MAX_REPEATS) or 1
            open_groups[-1] += last_size * (repeats - 1)
            last_size *= repeats
        else:
            last_size = _atom_size(token)
            open_groups[-1] += last_size
    return sum(open_groups)


def require_small_pattern(pattern: str) -> str:
    if len(pattern) > MAX_COMPUTED_PATTERN_SIZE or program_size(pattern) > MAX_COMPUTED_PATTERN_SIZE:
        raise ValueError("a computed regular expression is too large; write it as a literal")
    return pattern


def _atom_size(token: str) -> int:
    matches_non_ascii = token == "." or token.startswith(("[^", "\\D", "\\S", "\\W")) or not token.isascii()
    return len(token) * (10 if matches_non_ascii else 1) + _UNICODE_CLASS_SIZE * token.lower().count("\\p")
