"""Prints why a pod does not fit.

First comes a funnel: a table in which each row is one reason, with the number of nodes that it rules out and the
number that are left. Then come the nearest misses: the nodes on which the pod comes closest to fitting, each with
all that fails there. A device request that fails gets a funnel of its own, over that node's devices.
"""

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
from moorage_cli.output.screen import BAD, BOLD, DIM, GOOD, WARNING, Cell, Screen, namespaced_name
from moorage_cli.output.text import pluralize, reason_for_node_count, short_list

# For each step of a device funnel, by its name in the API: what is true of the devices that pass it.
_DEVICE_STEP_LABELS = {
    "reachable": "on the node",
    "class": "of the class",
    "selector": "matching the selectors",
    "taken": "free",
    "taint": "with no untolerated taint",
    "capacity": "with enough capacity",
    "counters": "within the shared counters",
    "constraint": "meeting the constraints",
}
_MAX_FUNNEL_ROWS = 12


def show_refusal(screen: Screen, decision: Decision) -> None:
    """Explains one pod that was not placed. If the search gave no definite answer, it prints only the message."""
    pod = (namespaced_name(decision.pod), BOLD)
    if decision.outcome != OUTCOME_UNSCHEDULABLE:
        verdict = "is undecided" if decision.outcome == OUTCOME_UNDECIDED else "cannot be judged"
        screen.line(pod, " ", (verdict, WARNING), ":")
        screen.line(decision.message, indent=2)
        return
    total = sum(reason.nodes for reason in decision.reasons)
    # For a gang (pods that are placed all or none), the funnel is about the first member that found no node. This pod
    # alone might well fit.
    in_gang = any(reason.code == REASON_CODE_GANG for reason in decision.reasons)
    if in_gang:
        ending = " with its gang:"
    elif total > 1:
        ending = f" on any of {total:,} nodes."
    elif total == 1:
        ending = " on the only node."
    else:
        ending = ":"
    screen.line(pod, " ", ("does not fit", BAD), ending)
    # A reason that rules out no nodes is about the pod itself, such as a claim that does not exist.
    pod_messages = [reason.message for reason in decision.reasons if not reason.nodes]
    for message in pod_messages if decision.reasons else [decision.message]:
        screen.line(message, indent=2)
    show_node_reasons(screen, decision, "What stops the next member" if in_gang else "")


def show_node_reasons(screen: Screen, decision: Decision, heading: str) -> None:
    """Prints a refusal's funnel, under the heading if there is one, and its nearest misses."""
    if steps := [reason for reason in decision.reasons if reason.nodes]:
        screen.line()
        if heading:
            screen.line((heading, BOLD))
            screen.line()
        _show_node_funnel(screen, steps, sum(reason.nodes for reason in steps))
    if decision.near_misses:
        screen.line()
        screen.line(("Nearest misses", BOLD))
    for miss in decision.near_misses:
        screen.line()
        screen.line((miss.node, BOLD), indent=2)
        show_failures(screen, miss.failures, indent=4)


def _show_node_funnel(screen: Screen, steps: Sequence[Reason], total: int) -> None:
    lines = [(step.nodes, step.message) for step in steps]
    if len(lines) > _MAX_FUNNEL_ROWS:
        rest = lines[_MAX_FUNNEL_ROWS - 1 :]
        lines[_MAX_FUNNEL_ROWS - 1 :] = [(sum(nodes for nodes, _ in rest), f"fail in {len(rest)} other ways")]
    width = max(len(f"{total:,}"), len("NODES"))
    rows: list[list[Cell]] = []
    left = total
    for nodes, message in lines:
        left -= nodes
        bar = (screen.bar(nodes / total, 16), BAD)
        rows.append(
            [(f"{nodes:>{width},}", BOLD), bar, (f"{left:>{width},}", DIM), reason_for_node_count(nodes, message)]
        )
    screen.table([f"{'NODES':>{width}}", "", f"{'LEFT':>{width}}", "WHY NOT"], rows, indent=2)


def show_failures(screen: Screen, failures: Sequence[Failure], *, indent: int) -> None:
    """Prints every check that fails on one node, with how much is missing and who is using it."""
    for failure in failures:
        shortfall = f" ({failure.shortfall} short)" if failure.shortfall else ""
        screen.line(failure.message, (shortfall, BAD), indent=indent)
        for funnel in failure.requests:
            if funnel.steps and funnel.steps[0].left:
                if len(failure.requests) > 1:
                    screen.line(
                        f"request {funnel.request} wants {pluralize(funnel.wanted, 'device')}", indent=indent + 2
                    )
                _show_device_funnel(screen, funnel, indent + 2)
        # A claim can be allocated without a pod, so the claims are listed too if there are more of them than pods.
        claims = sorted({claim for funnel in failure.requests for claim in funnel.holders})
        if failure.holders:
            screen.line(("held by ", DIM), short_list(failure.holders), indent=indent + 2)
        if len(claims) > len(failure.holders):
            screen.line(("taken by claims ", DIM), short_list(claims), indent=indent + 2)


def _show_device_funnel(screen: Screen, funnel: RequestFunnel, indent: int) -> None:
    """Prints how many devices are left for a request after each step. Skips the steps that rule nothing out."""
    total, finally_left = funnel.steps[0].left, funnel.steps[-1].left
    width = len(f"{total:,}")
    previously_left = None
    rows: list[list[Cell]] = []
    for step in funnel.steps:
        if step.left != previously_left:
            missing = funnel.wanted - step.left
            bar = (screen.bar(step.left / total, 16), BAD if missing > 0 else GOOD)
            shortfall = f"{missing:,} short" if missing > 0 and step.left == finally_left else ""
            label = _DEVICE_STEP_LABELS.get(step.step, step.step)
            rows.append([f"{step.left:>{width},}", bar, label, (shortfall, BAD)])
        previously_left = step.left
    screen.table([], rows, indent=indent)
