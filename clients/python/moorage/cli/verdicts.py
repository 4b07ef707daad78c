"""A plan's verdict, as an exit code and as a word."""

from moorage.cli.exits import Exit
from moorage.cli.screen import BAD, DOUBTFUL, GOOD, Cell
from moorage.v1.verdict_pb2 import VERDICT_BLOCKED, VERDICT_POSSIBLE, Verdict


def verdict_exit(verdict: Verdict.ValueType) -> Exit:
    return {VERDICT_POSSIBLE: Exit.DONE, VERDICT_BLOCKED: Exit.DOES_NOT_FIT}.get(verdict, Exit.UNDECIDED)


def verdict_cell(verdict: Verdict.ValueType, possible: str, blocked: str) -> Cell:
    return {VERDICT_POSSIBLE: (possible, GOOD), VERDICT_BLOCKED: (blocked, BAD)}.get(verdict, ("undecided", DOUBTFUL))
