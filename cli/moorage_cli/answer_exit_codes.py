"""Chooses the exit code for a server's answer, so that a script can tell "fits" from "does not fit" and "undecided".

This is separate from `exits`, which loads at start-up, because the protobuf messages are slow to import.

A gang is a set of pods that are placed together or not at all. "Undecided" means that the server could say neither, for
example because its search ran out of time.
"""

from moorage.v1.decision_pb2 import OUTCOME_ALREADY_PLACED, OUTCOME_PLACED, OUTCOME_UNSCHEDULABLE
from moorage.v1.placement_pb2 import AllocateResponse, ReserveResponse
from moorage.v1.scale_up_pb2 import ScaleUpResponse
from moorage.v1.verdict_pb2 import VERDICT_BLOCKED, VERDICT_POSSIBLE, Verdict
from moorage_cli.exits import Exit


def exit_code_for_decisions(answer: AllocateResponse | ReserveResponse | ScaleUpResponse) -> Exit:
    """For an answer with one decision for each pod. It is a success only if every pod has a node."""
    # The exception is a gang given by flags: it succeeds once --min-count of its pods fit. A PodGroup's gang does not
    # count here, since the request may hold other pods too.
    if any(gang.placed and not gang.pod_group for gang in answer.gangs):
        return Exit.DONE
    failures = {decision.outcome for decision in answer.decisions} - {OUTCOME_PLACED, OUTCOME_ALREADY_PLACED}
    if not failures:
        return Exit.DONE
    return Exit.DOES_NOT_FIT if failures == {OUTCOME_UNSCHEDULABLE} else Exit.UNDECIDED


def exit_code_for_verdict(verdict: Verdict.ValueType) -> Exit:
    """For the overall result of a drain or preemption plan."""
    return {VERDICT_POSSIBLE: Exit.DONE, VERDICT_BLOCKED: Exit.DOES_NOT_FIT}.get(verdict, Exit.UNDECIDED)
