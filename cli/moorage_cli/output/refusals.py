"""Shows why a pod does not fit: the funnel over all nodes, then the nodes that come closest."""

from __future__ import annotations

from collections.abc import Sequence

from moorage.v1.decision_pb2 import (
    OUTCOME_UNDECIDED,
    OUTCOME_UNSCHEDULABLE,
    REASON_CODE_GANG,
    Decision,
    Failure,
    Reason,
    RequestFunnel,
)
from moorage_cli.output.screen import BAD, DOUBTFUL, FAINT, GOOD, STRONG, Cell, Screen, key_of
from moorage_cli.output.text import amount, counted, some_of

# What is true of the devices that a step leaves.
_STEPS = {
    "reachable": "on the node",
    "class": "of the class",
    "selector": "matching the selectors",
    "taken": "free",
    "taint": "with no untolerated taint",
    "capacity": "with enough capacity",
    "counters": "within the shared counters",
    "constraint": "meeting the constraints",
}
_MOST_STEPS = 12


def show_refusal(screen: Screen, decision: Decision) -> None:
    pod = (key_of(decision.pod), STRONG)
    if decision.outcome != OUTCOME_UNSCHEDULABLE:
        verdict = "is undecided" if decision.outcome == OUTCOME_UNDECIDED else "cannot be judged"
        screen.line(pod, " ", (verdict, DOUBTFUL), ":")
        screen.line(decision.message, indent=2)
        return
    steps = [reason for reason in decision.reasons if reason.nodes]
    total = sum(reason.nodes for reason in steps)
    where = f" on any of {total:,} nodes." if total > 1 else " on the only node." if total else ":"
    # The funnel is then that of the member that got stuck, and this pod alone might well fit.
    in_gang = any(reason.code == REASON_CODE_GANG for reason in decision.reasons)
    screen.line(pod, " ", ("does not fit", BAD), " with its gang:" if in_gang else where)
    about_the_pod = [reason.message for reason in decision.reasons if not reason.nodes]
    for message in about_the_pod if decision.reasons else [decision.message]:
        screen.line(message, indent=2)
    if steps:
        screen.line()
        if in_gang:
            screen.line(("What stops the next member", STRONG))
            screen.line()
        _show_funnel(screen, steps, total)
    if decision.near_misses:
        screen.line()
        screen.line(("Nearest misses", STRONG))
    for miss in decision.near_misses:
        screen.line()
        screen.line((miss.node, STRONG), indent=2)
        show_failures(screen, miss.failures, indent=4)


def _show_funnel(screen: Screen, steps: Sequence[Reason], total: int) -> None:
    lines = [(step.nodes, step.message) for step in steps]
    if len(lines) > _MOST_STEPS:
        rest = lines[_MOST_STEPS - 1 :]
        lines[_MOST_STEPS - 1 :] = [(sum(nodes for nodes, _ in rest), f"fail in {len(rest)} other ways")]
    width = max(len(f"{total:,}"), len("NODES"))
    rows: list[list[Cell]] = []
    left = total
    for nodes, message in lines:
        left -= nodes
        bar = (screen.bar(nodes / total, 16), BAD)
        rows.append([(f"{nodes:>{width},}", STRONG), bar, (f"{left:>{width},}", FAINT), _agreeing(nodes, message)])
    screen.table([f"{'NODES':>{width}}", "", f"{'LEFT':>{width}}", "WHY NOT"], rows, indent=2)


def _agreeing(count: int, phrase: str) -> str:
    """A reason is worded for several nodes."""
    verb, space, rest = phrase.partition(" ")
    singular = {"have": "has", "are": "is", "do": "does", "lack": "lacks", "fail": "fails"}
    return singular.get(verb, verb) + space + rest if count == 1 else phrase


def show_failures(screen: Screen, failures: Sequence[Failure], *, indent: int) -> None:
    for failure in failures:
        short = failure.wanted - failure.available
        measured = failure.HasField("wanted") and failure.HasField("available") and short > 0
        screen.line(failure.message, (f" ({amount(failure.subject, short)} short)" * measured, BAD), indent=indent)
        for funnel in failure.requests:
            if funnel.steps and funnel.steps[0].left:
                if len(failure.requests) > 1:
                    screen.line(f"request {funnel.request} wants {counted(funnel.wanted, 'device')}", indent=indent + 2)
                _show_devices(screen, funnel, indent + 2)
        # A claim may be allocated with no pod to show for it.
        claims = sorted({claim for funnel in failure.requests for claim in funnel.holders})
        if failure.holders:
            screen.line(("held by ", FAINT), some_of(failure.holders), indent=indent + 2)
        if len(claims) > len(failure.holders):
            screen.line(("taken by claims ", FAINT), some_of(claims), indent=indent + 2)


def _show_devices(screen: Screen, funnel: RequestFunnel, indent: int) -> None:
    """Steps that rule nothing out are left out."""
    most, before = funnel.steps[0].left, None
    rows: list[list[Cell]] = []
    for step in funnel.steps:
        if step.left != before:
            short = funnel.wanted - step.left
            bar = (screen.bar(step.left / most, 16), BAD if short > 0 else GOOD)
            verdict = (f"{short:,} short" if short > 0 and step.left == funnel.steps[-1].left else "", BAD)
            rows.append([f"{step.left:>{len(f'{most:,}')},}", bar, _STEPS.get(step.step, step.step), verdict])
        before = step.left
    screen.table([], rows, indent=indent)
