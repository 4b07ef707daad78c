"""Which pods keep a pod off a node, through host ports or required anti-affinity."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from moorage_server.model.pods import Pod, PodTopologyRules
from moorage_server.plugins.node_ports.ports import ports_conflict
from moorage_server.plugins.pod_topology.affinity_terms import AffinityRules, PodSelector, affinity_rules
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.plugins.pod_topology.spread_constraints import SpreadRule, spread_rules
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import NodeState, PodInfo

SAME_NODE = ""
"""Stands for a topology key in a conflict over a host port."""


def affinities(pod: Pod) -> AffinityRules:
    return affinity_rules(pod.topology or PodTopologyRules())


def required_spreads(pod: Pod) -> tuple[SpreadRule, ...]:
    return spread_rules(pod.topology.spread, pod.meta.namespace, pod.node_constraints)[0] if pod.topology else ()


def hard_selectors(pod: Pod) -> Iterator[PodSelector]:
    """The selectors of the pod's required affinity, anti-affinity and spread constraints."""
    rules = affinities(pod)
    apart = (rule.pod_selector for rule in rules.anti_affinity)
    return filter(None, (rules.required_pods, *apart, *(rule.pod_selector for rule in required_spreads(pod))))


def selects(selector: PodSelector | None, pod: Pod, state: ClusterState) -> bool:
    return selector is not None and selector.matches(pod.meta, state.index(TopologyIndex).namespace_labels)


def selected_pods(selector: PodSelector | None, state: ClusterState) -> list[PodInfo]:
    """The bound and held pods that match."""
    rows = state.index(TopologyIndex).pod_counts(selector).rows if selector else ()
    return [each for row in rows for each in state.nodes.at(row).pods.values() if selects(selector, each.pod, state)]


def keys_apart(arriving: Pod, placed: Pod, state: ClusterState) -> set[str]:
    """The topology keys in whose domains the first pod cannot join the second."""
    theirs = (rule for rule in affinities(placed).for_later_pods if rule.weight is None)
    keys = {rule.topology_key for rule in theirs if selects(rule.pod_selector, arriving, state)}
    keys |= {
        rule.topology_key for rule in affinities(arriving).anti_affinity if selects(rule.pod_selector, placed, state)
    }
    if any(ports_conflict(one, other) for one in arriving.ports for other in placed.ports):
        keys.add(SAME_NODE)
    return keys


def domain_of(node: NodeState, key: str) -> str | None:
    """None if the node lacks the label, so that anti-affinity does not apply to it."""
    return node.name if key == SAME_NODE else node.existing.meta.labels.get(key)


class PodsInTheWay:
    """The pods that keep one pod off each node. Use it only while the state is as it was at the start."""

    def __init__(self, pod: Pod, state: ClusterState) -> None:
        self._pod, self._state, index = pod, state, state.index(TopologyIndex)
        counted = [(rule, index.pod_counts(rule.pod_selector).rows) for rule in affinities(pod).anti_affinity]
        counted += [(each.rule, each.pod_counts.rows) for each in index.rules_selecting(pod.meta)]
        self._nodes: defaultdict[tuple[str, str | None], set[NodeState]] = defaultdict(set)
        """By topology key and domain, the nodes that have such pods."""
        for rule, rows in counted:
            for node in map(state.nodes.at, rows if rule.weight is None else ()):
                if node.node is not None and (domain := domain_of(node, rule.topology_key)) is not None:
                    self._nodes[rule.topology_key, domain].add(node)
        self._keys = sorted({key for key, _ in self._nodes})
        self._found: dict[tuple[str, str | None], list[PodInfo]] = {}

    def of(self, node: NodeState) -> list[PodInfo]:
        keys = [SAME_NODE, *self._keys] if self._pod.ports else self._keys
        return [pod_info for key in keys for pod_info in self._in_domain(key, node)]

    def _in_domain(self, key: str, node: NodeState) -> list[PodInfo]:
        if (domain := (key, domain_of(node, key))) not in self._found:
            nodes = [node] if key == SAME_NODE else sorted(self._nodes.get(domain, ()), key=lambda each: each.name)
            pods = (pod_info for each in nodes for _, pod_info in sorted(each.pods.items()))
            self._found[domain] = [each for each in pods if key in keys_apart(self._pod, each.pod, self._state)]
        return self._found[domain]
