"""The remedies that leave the request as it is: moves, victims and new nodes. Each comes from its own planner.

A planner gets the same demand and defaults as from its own RPC, so that the full plan is the one summarised here.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from moorage_server.model.placement_policy import Policy
from moorage_server.model.pods import Pod
from moorage_server.model.search_budget import OutOfTime
from moorage_server.model.verdict import Verdict
from moorage_server.planning.make_room.plan import make_room
from moorage_server.planning.remedies.node_choice import nodes_to_copy
from moorage_server.planning.remedies.remedy import Remedy, RemedyKind, Search
from moorage_server.planning.remedies.trials import Trials
from moorage_server.planning.scale_up.nodes.label_aliases import HOSTNAME
from moorage_server.planning.scale_up.nodes.templates import Template
from moorage_server.planning.scale_up.plan import ScaleUpPlan, plan_scale_up
from moorage_server.plugins.gangs.groups import Group
from moorage_server.preemption.preempt import preempt
from moorage_server.preemption.running_gangs import BrokenGang
from moorage_server.preemption.whole_demand import verdict_on
from moorage_server.scheduler.placement import gangs_of
from moorage_server.scheduler.pod_gpus import GpuCounter
from moorage_server.state.records import Outcome

OUT_OF_TIME = "the search ran out of time"
_MAX_NAMES = 3


def find_moves(trials: Trials) -> Remedy | Search:
    with trials.fork():
        plan = make_room(trials.demand, None, (), trials.context, trials.transaction.now)
    if plan.verdict is not Verdict.POSSIBLE:
        return Search(RemedyKind.MOVES, plan.verdict, plan.message)
    if not plan.moves:
        return Search(RemedyKind.MOVES, Verdict.BLOCKED, "no pod is in its way")
    pods, gpus = [move.origin.pod for move in plan.moves], sum(move.gpus for move in plan.moves)
    text = f"move {_pods(pods, gpus)}{_harm(plan.broken_gangs)}"
    return Remedy(RemedyKind.MOVES, {}, plan.proven_least, text, pods, gpus)


def find_victims(trials: Trials, namespaces: Collection[str] | None) -> Remedy | Search:
    with trials.fork():
        plan = preempt(trials.demand, False, trials.context)
    if plan.verdict is not Verdict.POSSIBLE:
        return Search(RemedyKind.VICTIMS, plan.verdict, plan.message)
    if not plan.victims:
        return Search(RemedyKind.VICTIMS, Verdict.BLOCKED, "no pod is in its way")
    counter, victims = GpuCounter(trials.transaction.state), [each.candidate.pod_info for each in plan.victims]
    if namespaces is not None and any(each.pod.meta.namespace not in namespaces for each in victims):
        return Search(RemedyKind.VICTIMS, Verdict.BLOCKED, "the plan would evict pods of another namespace")
    pods, gpus = [each.pod for each in victims], sum(map(counter.of, victims))
    budgets = sorted({name for each in plan.victims for name in each.broken_budgets})
    # The victims of a nominated pod may all have been evicted already.
    verb = "wait for the end of" if all(pod.meta.deleting for pod in pods) else "evict"
    text = f"{verb} {_pods(pods, gpus)}{_harm(plan.broken_gangs, budgets)}"
    return Remedy(RemedyKind.VICTIMS, {}, plan.least_harm, text, pods, gpus)


def find_nodes(trials: Trials) -> Remedy | Search:
    if trials.demand.nodes is not None:
        return Search(RemedyKind.NODES, Verdict.BLOCKED, "only the nodes that were named are considered", tried=False)
    gangs = gangs_of(trials.demand, trials.context)
    with trials.fork():
        _, refused = trials.place(explained=True)
    if not (names := nodes_to_copy(trials.demand.pods, gangs, refused, trials.context)):
        return Search(RemedyKind.NODES, Verdict.BLOCKED, "no node would take the pods even if it were empty")
    while True:
        plan = _scale_up(trials, names)
        verdict = Verdict.UNDECIDED if plan is None else verdict_on(gangs, plan.decided)
        if plan is None or verdict is not Verdict.POSSIBLE:
            message = f"copies of {_names(names)} do not help" if verdict is Verdict.BLOCKED else OUT_OF_TIME
            return Search(RemedyKind.NODES, verdict, message, copied_nodes=names)
        copies = Counter(node.template.copy for node in plan.nodes)
        # The full plan is asked for with only the nodes that are copied, so that is the plan to check.
        if len(copies) in (0, len(names)):
            return _nodes_remedy(plan, copies, names, gangs)
        names = sorted(copies)


def _scale_up(trials: Trials, names: Sequence[str]) -> ScaleUpPlan | None:
    """None if it ran out of time."""
    templates = [Template(f"copy-{number}", name) for number, name in enumerate(names)]
    with suppress(OutOfTime), trials.fork():
        return plan_scale_up(trials.transaction, replace(trials.demand, policy=Policy.PACK), templates)
    return None


def _nodes_remedy(
    plan: ScaleUpPlan, copies: Counter[str], names: Sequence[str], gangs: Sequence[Group]
) -> Remedy | Search:
    if copies:
        parts = (f"{count:,} node{'s' * (count > 1)} like {name}" for name, count in sorted(copies.items()))
        # A copy is in its original's rack, and the same machine in another rack might not help.
        levels = {group.required.name for gang in gangs for group in gang.walk() if group.required} - {HOSTNAME}
        where = f" in the same {' and '.join(sorted(levels))}" if levels else ""
        return Remedy(RemedyKind.NODES, plan=f"add {' and '.join(part + where for part in parts)}", copies=copies)
    used = {each.node for each in plan.decided.decisions if each.outcome is Outcome.PLACED}
    if starting := [node.name for node in plan.upcoming if node.name in used]:
        return Remedy(RemedyKind.NODES, plan=f"wait for {_names(starting)} to start", copies=dict.fromkeys(names, 0))
    return Search(
        RemedyKind.NODES, Verdict.BLOCKED, "it needs no new node if it is packed, or once its victims are gone"
    )


def _pods(pods: Sequence[Pod], gpus: float) -> str:
    count = f"{round(gpus, 2):,g} GPU{'s' * (round(gpus, 2) != 1)}"
    names = _names([pod.meta.key for pod in pods])
    return f"{len(pods):,} pod{'s' * (len(pods) > 1)}{f' with {count}' if gpus else ''} ({names})"


def _harm(gangs: Sequence[BrokenGang], budgets: Sequence[str] = ()) -> str:
    broken = [*(f"PodDisruptionBudget {name}" for name in budgets), *(gang.name for gang in gangs)]
    return f", which breaks {_names(broken)}" if broken else ""


def _names(names: Sequence[str]) -> str:
    return ", ".join(names[:_MAX_NAMES]) + (f" and {len(names) - _MAX_NAMES:,} more" if names[_MAX_NAMES:] else "")
