"""The scale-up plan, from a demand and templates to nodes and decisions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import numpy as np

from moorage_server.manifests import MOST_PODS
from moorage_server.model.base import Json, Labels
from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import Pod
from moorage_server.model.policies import DaemonSet
from moorage_server.model.requirements import Requirements
from moorage_server.planning.scale_up.catalogue import survey
from moorage_server.planning.scale_up.draft import Draft, Gang, Step
from moorage_server.planning.scale_up.gangs import cover, place_whole, split_gangs
from moorage_server.planning.scale_up.growth import buy, everywhere, settle
from moorage_server.planning.scale_up.lower_bound import lower_bound
from moorage_server.planning.scale_up.open_labels import Wishes
from moorage_server.planning.scale_up.planned_placements import PODS_ANNOTATION, promised_places, promises
from moorage_server.planning.scale_up.refusals import Refusal, refusals
from moorage_server.planning.scale_up.replay import finish
from moorage_server.planning.scale_up.shapes import Shape, shapes_of
from moorage_server.planning.scale_up.templates import (
    HOSTNAME,
    TEMPLATE_ANNOTATION,
    Template,
    blueprint_of,
    is_daemon,
)
from moorage_server.planning.scale_up.upcoming import Upcoming, count_upcoming, is_blank
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.reservations.leases import SECOND
from moorage_server.reservations.reserve import context_for
from moorage_server.scheduler import explanation as explaining
from moorage_server.scheduler.cycle import place
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.placement import Decided, place_all
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import GangOutcome, Outcome
from moorage_server.state.transaction import Transaction

DEFAULT_STARTUP_LIMIT = 15 * 60 * SECOND
_MOST_STANDING_GROUPS = 32


@dataclass(frozen=True, slots=True)
class PlannedNode:
    name: str
    template: Template
    requirements: Requirements
    labels: Labels
    pods: Sequence[Decision]
    manifests: Sequence[Json]


@dataclass(slots=True)
class Plan:
    decided: Decided = field(default_factory=lambda: Decided([]))
    """The pods with a place come first, in the order in which they were given it."""
    nodes: Sequence[PlannedNode] = ()
    lower_bound: float = 0.0
    refusals: Sequence[Refusal] = ()
    upcoming: Sequence[Upcoming] = ()


def plan_scale_up(
    transaction: Transaction, demand: Demand, templates: Sequence[Template], startup_limit: int = DEFAULT_STARTUP_LIMIT
) -> Plan:
    """A demand without pods stands for the cluster's pending ones. The caller undoes what this leaves in the state."""
    state = transaction.state
    demand = replace(demand, pods=demand.pods or _pending(state))
    context = context_for(transaction, demand)
    blueprints = [blueprint_of(template, state) for template in templates]
    born_after = datetime.fromtimestamp((transaction.now - startup_limit) / SECOND, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    plan = Plan(upcoming=count_upcoming(blueprints, born_after, context))
    gangs, singles = split_gangs(demand, context)
    settled = [pod for pod in singles if is_placed(state, pod.meta.key, pod.meta.uid)]
    singles = [pod for pod in singles if not is_placed(state, pod.meta.key, pod.meta.uid)]
    gang_keys = {pod.meta.key: gang.topology_key for gang in gangs for pod in gang.waiting}
    shapes = shapes_of([*singles, *(pod for gang in gangs for pod in gang.waiting)], gang_keys, context)
    if not shapes:
        plan.decided = place_all(demand, context) if demand.pods else plan.decided
        return plan

    kinds = list(dict.fromkeys(shapes.values()))
    daemons = [each.pod for _, each in sorted(state.objects(DaemonSet).items())]
    wishes = Wishes(kinds, [*daemons, *(pod for each in blueprints for pod in each.pods)], state.nodes)
    promised = promised_places(state, shapes.keys(), demand.nodes)
    standing = _standing(plan.upcoming, state, demand.nodes, set(promised.values()))
    with state.fork() as fork:
        draft = Draft(context, fork, survey(blueprints, standing, kinds, wishes, context), shapes, demand.nodes)
        _arrange(draft, gangs, singles, promised)
        plan.decided, refused = _conclude(draft, gangs, singles)
        if settled:
            plan.decided.decisions += place_all(replace(demand, pods=settled), context).decisions
        plan.refusals = refusals(draft, refused, gang_keys)
        plan.nodes = _planned_nodes(draft, wishes)
    if templates[0].price is not None:
        plan.lower_bound = _bound(draft, plan.nodes)
    return plan


def _pending(state: ClusterState) -> list[Pod]:
    """A DaemonSet's pod waits for one node, and a gated pod for its owner, so new nodes are not for them."""
    pods = [
        pod
        for pod in state.objects(Pod).values()
        if not (pod.node or pod.finished or pod.meta.deleting or pod.gates or is_daemon(pod))
        and not is_placed(state, pod.meta.key, pod.meta.uid)
    ]
    if len(pods) > MOST_PODS:
        raise InvalidInput("demand", f"the cluster has {len(pods):,} pending pods", f"give up to {MOST_PODS:,} of them")
    return sorted(pods, key=lambda pod: (-(pod.priority or 0), pod.meta.created, pod.meta.key))


def _standing(
    upcoming: Sequence[Upcoming], state: ClusterState, considered: Collection[str] | None, promised: Collection[str]
) -> list[list[str]]:
    """Groups of like nodes that are on their way and empty, which are worth packing as carefully as new ones."""
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for each in upcoming:
        row = state.nodes.by_name[each.name]
        if is_blank(row) and each.name not in promised and (considered is None or each.name in considered):
            node = row.existing
            labels = frozenset(item for item in node.meta.labels.items() if item[0] != HOSTNAME)
            devices = sorted((part.driver, len(part.devices)) for part in state.index(DeviceIndex).slices_on(each.name))
            room = frozenset(node.allocatable.items()), frozenset(row.requested.items())
            groups[each.template, labels, node.taints, room, tuple(devices)].append(each.name)
    return sorted(groups.values(), key=len, reverse=True)[:_MOST_STANDING_GROUPS]


def _arrange(draft: Draft, gangs: Sequence[Gang], singles: Sequence[Pod], promised: Mapping[str, str]) -> None:
    start, table, by_key = draft.mark(), draft.context.state.nodes, {pod.meta.key: pod for pod in singles}
    gangs = [gang for gang in gangs if gang.waiting and not _keep_promise(draft, gang, promised)]
    kept = {key for key, node in promised.items() if key in by_key and draft.place_on(by_key[key], node)}
    gangs = [gang for gang in gangs if not place_whole(draft, gang)]
    # Free room goes to the pods that would cost the most on new nodes, and first to those that can have none.
    waiting = [pod for pod in singles if pod.meta.key not in kept]
    waiting.sort(key=lambda pod: (-(draft.shapes[pod.meta.key].pod.priority or 0), -(draft.worth_of(pod) or np.inf)))
    standing = [name for names in draft.catalogue.standing for name in names]
    waiting = draft.place_each(waiting, ~table.named(standing))

    for gang in gangs:
        cover(draft, gang)
    tangled = settle(draft, [pod for pod in waiting if draft.shapes[pod.meta.key].tangled], everywhere(draft))
    plain = [pod for pod in waiting if not draft.shapes[pod.meta.key].tangled]
    begun = [name for name in standing if not is_blank(table.by_name[name])] + [node.name for node in draft.nodes]
    if begun:
        plain = draft.place_each(plain, table.named(begun))
    settle(draft, buy(draft, plain, everywhere(draft)) + tangled, everywhere(draft))
    finish(draft, start)


def _keep_promise(draft: Draft, gang: Gang, promised: Mapping[str, str]) -> bool:
    nodes = [promised.get(pod.meta.key, "") for pod in gang.waiting]
    return all(nodes) and place_whole(draft, gang, nodes)


def _conclude(draft: Draft, gangs: Sequence[Gang], singles: Sequence[Pod]) -> tuple[Decided, list[Pod]]:
    """Every decision, and the pods that have no place. Those are asked about once more, for Reserve's reasons."""
    done = {step.what if isinstance(step.what, Gang) else step.what.meta.key for step in draft.steps}
    others, outcomes = list[Decision](), list[GangOutcome]()
    for decided in (draft.place_gang(gang) for gang in gangs if gang not in done):
        if not any(each.hold for each in decided.decisions):
            others += decided.decisions
            outcomes += decided.gangs
    explained: dict[Shape, Decision] = {}
    for pod in singles:
        if pod.meta.key not in done and (refusal := _refusal(draft, pod, explained)):
            others.append(refusal)
    placed = [decision for step in draft.steps for decision in step.placed]
    others += [decision for step in draft.steps for decision in step.decisions if decision.hold is None]
    refused = {each.key for each in others if each.outcome is Outcome.UNSCHEDULABLE}
    waiting = (*singles, *(pod for gang in gangs for pod in gang.waiting))
    outcomes[:0] = [outcome for step in draft.steps for outcome in step.gangs]
    return Decided(placed + others, outcomes), [pod for pod in waiting if pod.meta.key in refused]


def _refusal(draft: Draft, pod: Pod, explained: dict[Shape, Decision]) -> Decision | None:
    """None if the pod fits after all."""
    meta, shape = pod.meta, draft.shapes[pod.meta.key]
    if meta.key in draft.unjudged:
        return draft.unjudged[meta.key]
    if (like := explained.get(shape)) is not None:
        if not (pod.claims and like.near_misses):
            return replace(like, key=meta.key, uid=meta.uid)
        # The near misses name the other pod's claims.
        message = explaining.describe(draft.context.state.nodes.count, like.funnel)
        return Decision(meta.key, meta.uid, like.outcome, message=message, funnel=like.funnel)
    draft.context.budget.next_search()
    decision = place(pod, draft.context, draft.open_to([pod]))
    if decision.hold is not None:
        draft.steps.append(Step(pod, [decision], len(draft.nodes)))
        return None
    if decision.outcome is Outcome.UNSCHEDULABLE:
        explained[shape] = decision
    return decision


def _planned_nodes(draft: Draft, wishes: Wishes) -> list[PlannedNode]:
    pods = defaultdict(list)
    for decision in (placed := [decision for step in draft.steps for decision in step.placed]):
        pods[decision.node].append(decision)
    planned, noted = [], promises(placed, [node.name for node in draft.nodes])
    for node in draft.nodes:
        design, held = draft.catalogue.designs[node.offer], pods[node.name]
        template, manifests = design.blueprint.template, [each.document() for each in node.objects]
        metadata = manifests[0]["metadata"]
        notes = {TEMPLATE_ANNOTATION: template.name, PODS_ANNOTATION: noted[node.name]}
        metadata["annotations"] = {**(metadata.get("annotations") or {}), **notes}
        shapes = dict.fromkeys(draft.shapes[each.key] for each in held)
        requirements = wishes.narrowed(design.blueprint, design.choice, shapes)
        planned.append(PlannedNode(node.name, template, requirements, metadata["labels"], held, manifests))
    return planned


def _bound(draft: Draft, nodes: Sequence[PlannedNode]) -> float:
    catalogue = draft.catalogue
    shapes = [draft.shapes[each.key].index for node in nodes for each in node.pods]
    limits = catalogue.problem.limits.copy()
    limits[len(limits) - len(catalogue.standing) :] = 0
    counts = np.bincount(shapes, minlength=len(catalogue.worth))
    return lower_bound(replace(catalogue.problem, limits=limits), counts, catalogue.additive_shares)
