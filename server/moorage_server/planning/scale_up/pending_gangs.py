"""Finds the gangs among a scale-up request's pods, and the templates whose nodes cannot be known to suit their levels.

A *template* describes nodes that can be added, and a *node type* is a template with values for its open labels.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from moorage_server.model.pods import AffinityTerm, Pod
from moorage_server.planning.scale_up.draft import PendingGang
from moorage_server.planning.scale_up.node_types import build_samples
from moorage_server.planning.scale_up.nodes.new_nodes import TemplateVariant
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group, Level
from moorage_server.plugins.gangs.topology import label_level
from moorage_server.plugins.pod_topology.affinity_terms import affinity_rules
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.preemption.gang_needs import ties_pods_together
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.placement import gangs_of
from moorage_server.state.node_table import NodeState

_LABELS_OF_MACHINES = (
    "accelerator.topograph.run/",
    "cloud.google.com/gce-topology-",
    "fabric.topograph.run/",
    "network.topology.nvidia.com/",
    "nvidia.com/gpu.clique",
    "topology.k8s.aws/network-node-layer-",
    "topology.k8s.aws/ultraserver-id",
)
"""Prefixes of the labels that say where a machine stands. Another machine of the same pool may stand elsewhere."""
_NEW_DOMAIN = "allow a new one with --new-domain or the template's newDomains"


def gangs_to_plan(demand: Demand, context: Context) -> list[Group]:
    """The demand's gangs, without those whose pods bin packing can take one by one, which needs fewer nodes."""
    return [
        gang for gang in gangs_of(demand, context) if demand.gang or ties_pods_together(gang) or _needs_outcome(gang)
    ]


def _needs_outcome(gang: Group) -> bool:
    """The response has an outcome for every Kubernetes PodGroup with a minCount, even if that is 1."""
    return gang.min_pods > 0 and any(pod.group for pod in gang.pods)


def singles_of(demand: Demand, gangs: Sequence[Group]) -> list[Pod]:
    """The pods that are in no gang."""
    members = {key for gang in gangs for key in _member_keys(gang)}
    return [] if demand.gang else [pod for pod in demand.pods if pod.meta.key not in members]


def level_labels(gangs: Sequence[Group]) -> dict[str, tuple[str, ...]]:
    """For every pending member, by key, the labels of the levels that its gang uses and of those above them."""
    labels: dict[str, tuple[str, ...]] = {}
    for gang in gangs:
        names = (
            level.name
            for group in gang.walk()
            for used in (group.required, group.preferred)
            if used is not None
            for level in _down_to(used, group)
        )
        labels |= dict.fromkeys((pod.meta.key for pod in gang.all_pods), tuple(dict.fromkeys(names)))
    return labels


def pending_gangs(demand: Demand, variants: Sequence[TemplateVariant], context: Context) -> list[PendingGang]:
    """The demand's gangs, with levels that cover a sample node of each type. Leaves the state as it was."""
    with context.state.fork():
        samples = build_samples(variants, context)
        rows, gangs = [sample.row for sample in samples], []
        for group in gangs_to_plan(demand, context):
            members = _member_keys(group)
            pods = demand.pods if demand.gang else [pod for pod in demand.pods if pod.meta.key in members]
            unknown = {}
            for node_type, (variant, sample) in enumerate(zip(variants, samples, strict=True)):
                if problem := next(_unknown_levels(group, variant, sample), ""):
                    unknown[node_type] = problem
            levels = _affinity_levels(group, context)
            _split_by_affinity(group, levels, context)
            gangs.append(PendingGang(replace(demand, pods=pods), group, rows, list(levels.values()), unknown))
    return gangs


def _member_keys(gang: Group) -> set[str]:
    return {key for group in gang.walk() for key in (*group.placed, *(pod.meta.key for pod in group.pods))}


def _down_to(level: Level, group: Group) -> tuple[Level, ...]:
    return group.topology[: group.topology.index(level) + 1]


def _unknown_levels(gang: Group, variant: TemplateVariant, sample: NodeState) -> Iterator[str]:
    """Why a node of this type is not known to be in a domain of a level that the gang requires."""
    spec = variant.template.spec
    stated = {each.key for each in (*spec.requirements, *spec.new_domains)}
    if spec.pool:
        stated.update(spec.pool.labels, (each.key for each in spec.pool.requirements))
    for group in gang.walk():
        if group.required is None or not group.all_pods:
            continue
        needs = f"{group.name} must be within one domain of {group.required.name}"
        if not group.required.ids[sample.row]:
            # Members that are outside this group can still use the node.
            if len(group.all_pods) == len(gang.all_pods):
                yield f"{needs}, and the template does not say which one a new node is in; {_NEW_DOMAIN}"
        elif spec.copy and group.required.name.startswith(_LABELS_OF_MACHINES) and group.required.name not in stated:
            yield (
                f"{needs}, and a new node need not be in that of {spec.copy}; "
                f"if the pool keeps its nodes there, give that label in the template's requirements, "
                f"or else {_NEW_DOMAIN}"
            )


def _affinity_levels(gang: Group, context: Context) -> dict[str, Level]:
    """A level for each topology key of the members' required affinity."""
    terms = (term for pod in gang.all_pods if pod.topology for term in pod.topology.affinity)
    return {term.topology_key: label_level(context.state, term.topology_key) for term in terms}


def _split_by_affinity(gang: Group, levels: Mapping[str, Level], context: Context) -> None:
    """Make a subgroup of each set of members that must be near each other, as a JobSet's exclusive Jobs must.

    Nodes are then chosen for a whole set. Otherwise its first pod may take a domain that cannot hold the others.
    """
    namespace_labels, size = context.state.index(TopologyIndex).namespace_labels, len(gang.all_pods)
    for group in list(gang.walk()):
        by_terms = defaultdict[tuple[AffinityTerm, ...], list[Pod]](list)
        for pod in group.pods:
            selector = affinity_rules(pod.topology).required_pods if pod.topology else None
            selects_itself = selector is not None and selector.matches(pod.meta, namespace_labels)
            by_terms[pod.topology.affinity if pod.topology and selects_itself else ()].append(pod)
        if any(terms and len(pods) < size for terms, pods in by_terms.items()):
            group.pods = by_terms.pop((), [])
            for terms, pods in by_terms.items():
                level = levels[terms[0].topology_key]
                group.subgroups.append(Group(group.name, pods, topology=(level,), required=level))
