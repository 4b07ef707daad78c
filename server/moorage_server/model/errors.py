"""The error for bad input."""

from __future__ import annotations

_LONGEST_QUOTE = 120


def quote(value: object) -> str:
    """A caller's value as it may appear in a message: escaped, and cut to a readable length."""
    text = repr(value)
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


class InvalidInput(Exception):
    """Refuses a whole request. Reads as "Pod default/web: spec.x: '1GB' is not a quantity; use ..."."""

    def __init__(self, field: str, problem: str, fix: str = "", subject: str = "") -> None:
        super().__init__(field, problem, fix, subject)
        self.field, self.problem, self.fix, self.subject = field, problem, fix, subject

    def about(self, subject: str) -> InvalidInput:
        """The same error, naming the object that it was found in."""
        return InvalidInput(self.field, self.problem, self.fix, self.subject or subject)

    def __str__(self) -> str:
        text = ": ".join(part for part in (self.subject, self.field, self.problem) if part)
        return f"{text}; {self.fix}" if self.fix else text
