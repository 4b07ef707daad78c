"""Estimates how large a regular expression in a CEL device selector is once RE2 has compiled it.

The CEL engine compiles the pattern again for every call, so a short pattern such as `x{1000}` can be expensive. The
cost estimate uses this to refuse such selectors.
"""

from __future__ import annotations

import re

MAX_COMPUTED_PATTERN_SIZE = 500
"""The limit for a pattern that is not a literal, and whose size is therefore known only when the selector runs."""

_TOKEN = re.compile(
    r"\\Q.*?(?:\\E|$)"  # Quoted text: \Qa.b\E
    r"|\\[pPx]\{[^}]*\}?"  # An escape with braces: \p{Greek} or \x{10FFFF}
    r"|\\[pP]?."  # Any other escape: \d or \pL
    r"|\[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]])*\]?"  # A character class: [^a-z] or [[:alpha:]_]
    r"|\{[0-9]+(?:,[0-9]*)?\}"  # A repeat count: {3}, {3,} or {3,5}
    r"|.",
    re.DOTALL,
)
"""One token of a pattern: quoted text, an escape, a character class, a repeat count, or a single character."""
_UNICODE_CLASS_SIZE = 3000
"""The instructions counted for each Unicode class, which stands for many ranges of characters."""
_MAX_REPEATS = 1000
"""RE2 rejects a larger repeat count."""
_MAX_REPEAT_DIGITS = 5
"""Enough to tell that a count is over the limit, without converting a number of any length."""
_NON_ASCII_FACTOR = 10
"""A token that can match non-ASCII text needs instructions for each length of UTF-8 sequence."""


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
            # {3,5} makes five copies, and {3,} makes three. {0} counts as one, which has already been added.
            counts = [int(number[:_MAX_REPEAT_DIGITS] or 1) for number in token[1:-1].split(",")]
            repeats = min(max(counts), _MAX_REPEATS) or 1
            open_groups[-1] += last_size * (repeats - 1)
            last_size *= repeats
        else:
            last_size = _atom_size(token)
            open_groups[-1] += last_size
    return sum(open_groups)


def require_small_pattern(pattern: str) -> str:
    """Return a pattern that a selector computed while it ran, or raise ValueError if it is too large."""
    if len(pattern) > MAX_COMPUTED_PATTERN_SIZE or program_size(pattern) > MAX_COMPUTED_PATTERN_SIZE:
        raise ValueError("a computed regular expression is too large; write it as a literal")
    return pattern


def _atom_size(token: str) -> int:
    """The instructions for one character, escape, character class or quoted text."""
    matches_non_ascii = token == "." or token.startswith(("[^", "\\D", "\\S", "\\W")) or not token.isascii()
    unicode_classes = token.lower().count("\\p")
    return len(token) * (_NON_ASCII_FACTOR if matches_non_ascii else 1) + _UNICODE_CLASS_SIZE * unicode_classes
