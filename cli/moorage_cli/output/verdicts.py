"""A plan's verdict, as an exit code and as a word."""

from moorage.v1.verdict_pb2 import VERDICT_BLOCKED, VERDICT_POSSIBLE, Verdict
from moorage_cli.exits import Exit
from moorage_cli.output.screen import BAD, DOUBTFUL, GOOD, Cell


def verdict_exit(verdict: Verdict.ValueType) -> Exit:
    return {VERDICT_POSSIBLE: Exit.DONE, VERDICT_BLOCKED: Exit.DOES_NOT_FIT}.get(verdict, Exit.UNDECIDED)


def verdict_cell(verdict: Verdict.ValueType, possible: str, blocked: str) -> Cell:
    return {VERDICT_POSSIBLE: (possible, GOOD), VERDICT_BLOCKED: (blocked, BAD)}.get(verdict, ("undecided", DOUBTFUL))
