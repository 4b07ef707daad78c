"""The error that the server raises for bad input, and how the caller's values are quoted in it."""

from __future__ import annotations

_MAX_QUOTE_LENGTH = 120


def quote(value: object) -> str:
    """A caller's value as it may appear in a message: escaped, and cut to a readable length."""
    text = repr(value)
    return text if len(text) <= _MAX_QUOTE_LENGTH else text[:_MAX_QUOTE_LENGTH] + "..."


class InvalidInput(Exception):
    """Refuses a whole request. Its text is "subject: field: problem; fix", where the subject names the object.

    For example: "Pod default/web: spec.x: '1GB' is not a quantity; use ...".
    """

    def __init__(self, field: str, problem: str, fix: str = "", subject: str = "") -> None:
        super().__init__(field, problem, fix, subject)
        self.field, self.problem, self.fix, self.subject = field, problem, fix, subject
        self.manifest_indexes: list[int] | None = None
        """If the error is in a request's manifests: those that may have it, or an empty list if any of them may."""

    def about(self, subject: str) -> InvalidInput:
        """A copy that names the object in which the error was found, unless it already names one."""
        return InvalidInput(self.field, self.problem, self.fix, self.subject or subject)

    def __str__(self) -> str:
        text = ": ".join(part for part in (self.subject, self.field, self.problem) if part)
        return f"{text}; {self.fix}" if self.fix else text
