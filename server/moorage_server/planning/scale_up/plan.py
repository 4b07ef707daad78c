"""Answers a ScaleUp request: which nodes to add from some templates, and where each pending pod then goes.

The plan is built in a draft: tentative changes to the cluster's state, which are undone at the end. An *upcoming* node
exists, but is still starting. A *shape* is a group of equivalent pods.

A *template* describes nodes that can be added, and its *open labels* are those whose values the plan chooses. The
*demand* is the request's pods and options. A *gang* is a set of pods that must be placed together, and a *single* is a
pod in no gang.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import numpy as np

from moorage_server.manifests import MAX_DEMAND_PODS
from moorage_server.model.base import Json, Labels
from moorage_server.model.errors import InvalidInput
from moorage_server.model.node_pools import NodePool
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.policies import DaemonSet
from moorage_server.model.requirements import Requirements
from moorage_server.planning.daemon_pods import is_daemon_pod
from moorage_server.planning.scale_up.draft import DraftPlan, PendingGang, PlacementStep, keeping_markings
from moorage_server.planning.scale_up.new_domains import NewDomains
from moorage_server.planning.scale_up.node_types import measure_node_types
from moorage_server.planning.scale_up.nodes.daemon_sets import (
    expected_pods,
    start_daemon_sets,
    start_pending_daemon_pods,
)
from moorage_server.planning.scale_up.nodes.node_pools import Unused, pool_templates
from moorage_server.planning.scale_up.nodes.nominated import count_nominated
from moorage_server.planning.scale_up.nodes.templates import (
    TEMPLATE_ANNOTATION,
    ResolvedTemplate,
    Template,
    resolve_templates,
)
from moorage_server.planning.scale_up.nodes.upcoming import UpcomingNode, has_only_daemon_pods, simulate_upcoming_nodes
from moorage_server.planning.scale_up.open_labels import OpenLabels
from moorage_server.planning.scale_up.pending_gangs import gangs_to_plan, level_labels, pending_gangs, singles_of
from moorage_server.planning.scale_up.placing import place_pods
from moorage_server.planning.scale_up.planned_placements import (
    PODS_ANNOTATION,
    earlier_placements,
    placement_annotations,
)
from moorage_server.planning.scale_up.refusals import ScaleUpRefusal, explain_refusals
from moorage_server.planning.scale_up.shapes import PendingShape, shapes_of
from moorage_server.planning.scale_up.solver.lower_bound import lower_bound
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.preemption.gang_needs import take_held_places
from moorage_server.reservations.leases import SECOND
from moorage_server.reservations.reserve import context_for
from moorage_server.scheduler import explanation
from moorage_server.scheduler.cycle import place
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.placement import Decisions, place_all, with_pending_members
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import GangOutcome, Outcome, Unreadable
from moorage_server.state.transaction import Transaction

DEFAULT_STARTUP_LIMIT = 15 * 60 * SECOND
"""A node that is older than this, and has still not started, does not count as upcoming."""
_MAX_UPCOMING_GROUPS = 32


@dataclass(frozen=True, slots=True)
class PlannedNode:
    """A node that the caller should add."""

    name: str
    template: Template
    requirements: Requirements
    """The values that the template's open labels may still take, given the node's pods."""
    labels: Labels
    """The labels that the plan assumed, which are one way to meet `requirements`."""
    pods: Sequence[Decision]
    manifests: Sequence[Json]
    """The Node, and the objects that come with it."""
    new_domains: Labels


@dataclass(slots=True)
class ScaleUpPlan:
    """The answer to a ScaleUp request."""

    decided: Decisions = field(default_factory=lambda: Decisions([]))
    """A decision for every pod. The placed pods come first, in the order in which they should be reserved."""
    nodes: Sequence[PlannedNode] = ()
    lower_bound: float = 0.0
    """No nodes that hold the same pods as `nodes` can cost less than this."""
    refusals: Sequence[ScaleUpRefusal] = ()
    upcoming: Sequence[UpcomingNode] = ()
    unreadable_daemon_sets: Sequence[Unreadable] = ()
    """The plan keeps no room for these."""
    unused: Sequence[Unused] = ()


def plan_scale_up(
    transaction: Transaction,
    demand: Demand,
    templates: Sequence[Template],
    startup_limit: int = DEFAULT_STARTUP_LIMIT,
    pools: Sequence[NodePool] = (),
) -> ScaleUpPlan:
    """Plan for the demand's pods or, if it has none, the cluster's pending pods. The caller must undo the changes."""
    state = transaction.state
    context = context_for(transaction, demand)
    state.undecoded.decode_all(context.budget)
    demand = with_pending_members(replace(demand, pods=demand.pods or _pending_pods(state)), context)
    daemon_sets = expected_pods(context)
    resolved = resolve_templates(templates, daemon_sets, state)
    unused: Sequence[Unused] = ()
    if pools:
        templates, unused = pool_templates(pools, resolved)
        resolved = resolve_templates(templates, daemon_sets, state)
    created_after = f"{datetime.fromtimestamp((transaction.now - startup_limit) / SECOND, UTC):%Y-%m-%dT%H:%M:%SZ}"
    plan = ScaleUpPlan(upcoming=simulate_upcoming_nodes(resolved, created_after, context), unused=unused)
    plan.unreadable_daemon_sets = [each for _, each in sorted(state.unreadable.items()) if each.kind == DaemonSet.kind]
    start_pending_daemon_pods(context, skipped={pod.meta.key for pod in demand.pods})
    # The DaemonSet controller may not have created the pods of a new node yet.
    recent = {name for name, node in state.objects(Node).items() if node.meta.created >= created_after}
    for name in sorted(recent.union(node.name for node in plan.upcoming)) if daemon_sets else ():
        start_daemon_sets(name, daemon_sets, context)
    settled = take_held_places(demand, context)
    gang_members = {pod.meta.key for gang in gangs_to_plan(demand, context) for pod in gang.all_pods}
    settled |= count_nominated(demand.pods, context)
    demand.pods = [pod for pod in demand.pods if pod.meta.key not in settled or pod.meta.key in gang_members]

    _plan_pods(plan, demand, resolved, context)
    plan.decided.decisions = [each for each in plan.decided.decisions if each.key not in settled]
    plan.decided.decisions += settled.values()
    return plan


def _plan_pods(plan: ScaleUpPlan, demand: Demand, templates: Sequence[ResolvedTemplate], context: Context) -> None:
    """Fill in a plan that has only its upcoming nodes."""
    # All the templates have the same aliases and DaemonSets.
    state, aliases, daemon_sets = context.state, templates[0].aliases, templates[0].daemon_sets
    if demand.excluded_nodes:
        named = frozenset(state.objects(Node)) if demand.nodes is None else demand.nodes
        demand = replace(demand, nodes=keeping_markings(named - demand.excluded_nodes))
    groups = gangs_to_plan(demand, context)
    singles = singles_of(demand, groups)
    already_placed = [pod for pod in singles if is_placed(state, pod.meta.key, pod.meta.uid)]
    singles = [pod for pod in singles if not is_placed(state, pod.meta.key, pod.meta.uid)]
    waiting = [*singles, *(pod for group in groups for pod in group.all_pods)]
    if not waiting:
        if demand.pods:
            plan.decided = place_all(demand, context)
        return

    shapes = shapes_of(waiting, level_labels(groups), aliases, context)
    distinct_shapes = list(dict.fromkeys(shapes.values()))
    daemon_pods = [*daemon_sets.values(), *(pod for template in templates for pod in template.pods)]
    open_labels = OpenLabels(distinct_shapes, daemon_pods, aliases, state.nodes)
    earlier = earlier_placements(state, shapes.keys(), demand.nodes)
    own_labels = {key for template in templates for key in template.own_labels}
    upcoming_groups = _group_upcoming(
        plan.upcoming, state, own_labels, demand.nodes, already_planned=set(earlier.values())
    )
    with state.fork() as fork:
        new_domains = NewDomains(shapes, groups, state.nodes)
        node_types = measure_node_types(templates, upcoming_groups, distinct_shapes, open_labels, new_domains, context)
        gangs = pending_gangs(demand, node_types.variants, context) if groups else []
        draft = DraftPlan(context, fork, node_types, shapes, considered=demand.nodes)
        place_pods(draft, gangs, singles, earlier)
        plan.decided = _collect_decisions(draft, gangs, singles)
        refused = {decision.key for decision in plan.decided.decisions if decision.outcome is Outcome.UNSCHEDULABLE}
        if already_placed:
            plan.decided.decisions += place_all(replace(demand, pods=already_placed), context).decisions
        plan.refusals = explain_refusals(draft, [pod for pod in waiting if pod.meta.key in refused], gangs)
        plan.nodes = _planned_nodes(draft, open_labels)
    # Either all the templates have a price, or none has.
    if templates[0].spec.price is not None:
        plan.lower_bound = _cost_lower_bound(draft, plan.nodes)


def _pending_pods(state: ClusterState) -> list[Pod]:
    """Leaves out DaemonSet pods, which wait for one particular node, and gated pods, which wait for their owner."""
    pods = [
        pod
        for pod in state.objects(Pod).values()
        if not (pod.node or pod.finished or pod.meta.deleting or pod.gates or is_daemon_pod(pod))
        and not is_placed(state, pod.meta.key, pod.meta.uid)
    ]
    if len(pods) > MAX_DEMAND_PODS:
        raise InvalidInput(
            "demand", f"the cluster has {len(pods):,} pending pods", f"give up to {MAX_DEMAND_PODS:,} of them"
        )
    return sorted(pods, key=lambda pod: (-(pod.priority or 0), pod.meta.created, pod.meta.key))


def _group_upcoming(
    upcoming: Sequence[UpcomingNode],
    state: ClusterState,
    own_labels: Collection[str],
    considered: Collection[str] | None,
    already_planned: Collection[str],
) -> list[list[str]]:
    """The names of identical, empty upcoming nodes, in groups. Bin packing treats a group as a free type of node."""
    device_index = state.index(DeviceIndex)
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for each in upcoming:
        name, node_state = each.name, state.nodes.by_name[each.name]
        is_considered = considered is None or name in considered
        if is_considered and name not in already_planned and has_only_daemon_pods(node_state):
            node = node_state.existing
            labels = frozenset((key, value) for key, value in node.meta.labels.items() if key not in own_labels)
            devices = sorted((part.driver, len(part.devices)) for part in device_index.slices_on(name))
            resources = frozenset(node.allocatable.items()), frozenset(node_state.requested.items())
            groups[each.template, labels, node.taints, resources, tuple(devices)].append(name)
    return sorted(groups.values(), key=len, reverse=True)[:_MAX_UPCOMING_GROUPS]


def _collect_decisions(draft: DraftPlan, gangs: Sequence[PendingGang], singles: Sequence[Pod]) -> Decisions:
    """A decision for every pod. What has no place is tried once more as Reserve would try it, to get the reasons."""
    placed_gangs = {step.subject for step in draft.steps if isinstance(step.subject, PendingGang)}
    placed_keys = {decision.key for decision in draft.placed()}
    unplaced: list[Decision] = []
    refused_gangs: list[GangOutcome] = []
    for gang in gangs:
        if gang not in placed_gangs:
            decided = draft.place_gang(gang)
            if not any(decision.hold for decision in decided.decisions):
                unplaced += decided.decisions
                refused_gangs += decided.gangs
    explained: dict[PendingShape, Decision] = {}
    for pod in singles:
        if pod.meta.key not in placed_keys and (refusal := _place_or_explain(draft, pod, explained)):
            unplaced.append(refusal)
    # These are the remaining members of gangs that were placed in part.
    unplaced += [decision for step in draft.steps for decision in step.decisions if decision.hold is None]
    return Decisions(draft.placed() + unplaced, [gang for step in draft.steps for gang in step.gangs] + refused_gangs)


def _place_or_explain(draft: DraftPlan, pod: Pod, explained: dict[PendingShape, Decision]) -> Decision | None:
    """Why the pod has no place, or None if it fits after all. `explained` caches one refusal for each shape."""
    meta, shape = pod.meta, draft.shape_of(pod)
    if meta.key in draft.search_errors:
        return draft.search_errors[meta.key]
    if (cached := explained.get(shape)) is not None:
        if not (pod.claims and cached.near_misses):
            return replace(cached, key=meta.key, uid=meta.uid)
        # The cached details about the closest nodes name the other pod's claims, so keep only the summary.
        message = explanation.describe(draft.context.state.nodes.count, cached.funnel)
        return Decision(meta.key, meta.uid, cached.outcome, message=message, funnel=cached.funnel)
    draft.context.budget.next_search()
    decision = place(pod, draft.context, draft.usable_nodes([pod]))
    if decision.hold is not None:
        draft.steps.append(PlacementStep(pod, [decision], len(draft.nodes)))
        return None
    if decision.outcome is Outcome.UNSCHEDULABLE:
        explained[shape] = decision
    return decision


def _planned_nodes(draft: DraftPlan, open_labels: OpenLabels) -> list[PlannedNode]:
    placed, pods_by_node = draft.placed(), defaultdict(list)
    for decision in placed:
        pods_by_node[decision.node].append(decision)
    placements = placement_annotations(placed, [node.name for node in draft.nodes])
    planned = []
    for node in draft.nodes:
        variant, pods = draft.node_types.variants[node.node_type], pods_by_node[node.name]
        manifests = [obj.document() for obj in node.objects]
        metadata = manifests[0]["metadata"]
        metadata["annotations"] = {
            **(metadata.get("annotations") or {}),
            TEMPLATE_ANNOTATION: variant.template.spec.name,
            PODS_ANNOTATION: placements[node.name],
        }
        shapes = dict.fromkeys(draft.shapes[decision.key] for decision in pods)
        requirements = open_labels.final_requirements(variant.template, variant.choice, shapes)
        planned.append(
            PlannedNode(
                node.name, variant.template.spec, requirements, metadata["labels"], pods, manifests, variant.new_domains
            )
        )
    return planned


def _cost_lower_bound(draft: DraftPlan, nodes: Sequence[PlannedNode]) -> float:
    """The bound is for the pods on the new nodes, so the upcoming nodes are not on offer."""
    node_types = draft.node_types
    shapes = [draft.shapes[decision.key].index for node in nodes for decision in node.pods]
    limits = node_types.problem.limits.copy()
    limits[len(limits) - len(node_types.upcoming_groups) :] = 0
    counts = np.bincount(shapes, minlength=len(node_types.pod_costs))
    return lower_bound(replace(node_types.problem, limits=limits), counts, node_types.shares_add_up)
