"""The ways other than resources in which nominated pods keep another pod off their node.

As in kube-scheduler, a nominated pod counts only when its own node is filtered. Its anti-affinity over a zone, for
example, leaves the zone's other nodes open. It never satisfies an affinity or makes a skew smaller, because the other
plugins check those rules without it. A row is a node's index in the NumPy arrays.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import Cause, CauseCode, Reason
from moorage_server.model.storage import PersistentVolumeClaim
from moorage_server.plugins import group_resources
from moorage_server.plugins.base import Context
from moorage_server.plugins.node_ports import ports
from moorage_server.plugins.nominated_pods.index import Nominations
from moorage_server.plugins.nominated_pods.rooms import first_in_line
from moorage_server.plugins.pod_topology.affinity_terms import PodSelector, affinity_rules, describe
from moorage_server.plugins.pod_topology.domains import included_domains
from moorage_server.plugins.pod_topology.index import TopologyIndex
from moorage_server.plugins.pod_topology.spread_constraints import spread_rules
from moorage_server.plugins.volumes.in_tree import (
    Attachment,
    describe_disk,
    disk_name,
    inline_attachments,
    inline_disks,
)
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.plugins.volumes.matching import claim_keys, is_read_write_once_pod
from moorage_server.plugins.volumes.pod_claims import find_claims
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.holders import MAX_HOLDERS

_Conflicts = Iterator[tuple[int, Reason]]
"""Rows, each with a reason why the pod cannot go there."""


def conflicts(pod: Pod, nominations: Nominations, context: Context) -> _Conflicts:
    if pod.ports:
        yield from _host_ports(pod, nominations)
    if pod.volumes:
        yield from _volumes(pod, nominations, context)
    if pod.topology is not None:
        yield from _spread(pod, nominations, context.state)
        yield from _own_anti_affinity(pod, nominations, context.state)
    yield from _their_anti_affinity(pod, nominations, context.state)
    if nominations.rooms:
        yield from _devices(pod, nominations, context.state)


def named(pods: list[Pod]) -> str:
    """A noun phrase such as "nominated pod default/a" or "nominated pods default/a and 2 more"."""
    first = pods[0].meta.key
    return f"nominated pod {first}" if len(pods) == 1 else f"nominated pods {first} and {len(pods) - 1} more"


def holders(pods: list[Pod]) -> tuple[str, ...]:
    return tuple(pod.meta.key for pod in pods[:MAX_HOLDERS])


def _devices(pod: Pod, nominations: Nominations, state: ClusterState) -> _Conflicts:
    """Held room keeps all of a node's devices, since it is not known yet which of them its pods will get."""
    cause = Cause(CauseCode.DEVICES, "", "have their devices kept for workloads ahead in line")
    for row, pods in nominations.by_row.items():
        if not _uses_devices(pod, node := state.nodes.at(row).existing):
            continue
        if users := [each for each in pods if each.meta.key in nominations.rooms and _uses_devices(each, node)]:
            detail = f"its devices are kept for {first_in_line(nominations.rooms[users[0].meta.key])}"
            yield row, Reason(cause, detail, holders=holders(users))


def _uses_devices(pod: Pod, node: Node) -> bool:
    """An extended resource that the node does not list can only come from a DRA device."""
    by_dra = (name for _, requests in pod.extended for name, _ in requests if not node.allocatable.get(name))
    return bool(pod.claims or any(by_dra) or group_resources.pod_annotation(pod))


def _host_ports(pod: Pod, nominations: Nominations) -> _Conflicts:
    for port in pod.ports:
        text = ports.describe(port)
        cause = Cause(CauseCode.HOST_PORT, text, f"have port {text} kept for a nominated pod")
        for row, pods in nominations.by_row.items():
            if users := [each for each in pods if any(ports.ports_conflict(port, used) for used in each.ports)]:
                yield row, Reason(cause, f"host port {text} is kept for {named(users)}", holders=holders(users))


def _volumes(pod: Pod, nominations: Nominations, context: Context) -> _Conflicts:
    index, claims = context.state.index(VolumeIndex), find_claims(pod, context).all
    wanted = _attachments(pod, claims, index)
    for row, all_pods in nominations.by_row.items():
        if not (pods := [each for each in all_pods if each.volumes]):
            continue
        for key in (claim.meta.key for claim in claims if is_read_write_once_pod(claim)):
            if users := [each for each in pods if key in claim_keys(each)]:
                cause = Cause(
                    CauseCode.VOLUME_IN_USE, key, f"have ReadWriteOncePod claim {key} kept for a nominated pod"
                )
                yield row, Reason(cause, f"claim {key} is kept for {named(users)}", holders=holders(users))
        for disk, exclusive in inline_disks(pod).items():
            uses = ((each, inline_disks(each)) for each in pods)
            if users := [each for each, disks in uses if disk in disks and (exclusive or disks[disk])]:
                text = describe_disk(disk)
                cause = Cause(CauseCode.VOLUME_IN_USE, disk_name(disk), f"have {text} kept for a nominated pod")
                yield row, Reason(cause, f"{text} is kept for {named(users)}", holders=holders(users))
        for reason in _attach_limits(wanted, pods, index):
            yield row, reason


def _attach_limits(wanted: set[Attachment], pods: list[Pod], index: VolumeIndex) -> Iterator[Reason]:
    """The drivers whose limit on the pods' node has no room for both their volumes and the wanted ones."""
    node, limits = pods[0].nominated_node, index.limits
    theirs = [_attachments(each, filter(None, map(index.claims.get, claim_keys(each))), index) for each in pods]
    kept = set[Attachment]().union(*theirs)
    added = {driver for driver, handle in wanted - kept if not limits.pods(node, (driver, handle))}
    for excess in limits.exceeded_limits(node, wanted | kept):
        driver = excess.driver
        users = [each for each, own in zip(pods, theirs, strict=True) if any(name == driver for name, _ in own)]
        if users and driver in added:
            cause = Cause(CauseCode.VOLUME_LIMIT, driver, f"have the last volumes of {driver} kept for nominated pods")
            detail = f"{driver}: would exceed the limit of {excess.limit} volumes, counting those of {named(users)}"
            yield Reason(cause, detail, holders=holders(users))


def _attachments(pod: Pod, claims: Iterable[PersistentVolumeClaim], index: VolumeIndex) -> set[Attachment]:
    return {*inline_attachments(pod), *filter(None, map(index.attachment, claims))}


def _spread(pod: Pod, nominations: Nominations, state: ClusterState) -> _Conflicts:
    assert pod.topology is not None
    index = state.index(TopologyIndex)
    for rule in spread_rules(pod.topology.spread, pod.meta.namespace, pod.node_constraints)[0]:
        if rule.pod_selector is None:
            continue
        key, max_skew, selected = (
            rule.constraint.topology_key,
            rule.constraint.max_skew,
            describe(rule.constraint.selector),
        )
        domains = included_domains(key, rule.inclusion, state.nodes, state.masks)
        for row, pods in _selected(rule.pod_selector, nominations, index):
            if not domains.counted[row]:
                continue
            counts, domain = (
                index.by_domain(index.pod_counts(rule.pod_selector), domains).counts.copy(),
                domains.ids[row],
            )
            counts[domain] += len(pods)
            minimum = int(counts[domains.present].min()) if domains.count >= rule.constraint.min_domains else 0
            if (skew := int(counts[domain]) + rule.self_match_count(pod.meta.labels) - minimum) > max_skew:
                phrase = f"would skew the {selected} by more than {max_skew} over {key}, counting nominated pods"
                detail = f"topology spread: skew would be {skew}, over maxSkew {max_skew}, counting {named(pods)}"
                yield row, Reason(Cause(CauseCode.TOPOLOGY_SPREAD, key, phrase), detail, skew, max_skew, holders(pods))


def _own_anti_affinity(pod: Pod, nominations: Nominations, state: ClusterState) -> _Conflicts:
    assert pod.topology is not None
    for rule in affinity_rules(pod.topology).anti_affinity:
        key, selected = rule.topology_key, describe(rule.pod_selector.selector)
        cause = Cause(CauseCode.POD_ANTI_AFFINITY, key, f"have nominated {selected}")
        for row, pods in _selected(rule.pod_selector, nominations, state.index(TopologyIndex)):
            if key in state.nodes.at(row).existing.meta.labels:
                yield row, Reason(cause, f"pod anti-affinity: it selects {named(pods)}", holders=holders(pods))


def _their_anti_affinity(pod: Pod, nominations: Nominations, state: ClusterState) -> _Conflicts:
    labels_of = state.index(TopologyIndex).namespace_labels
    for row, other in nominations.with_anti_affinity:
        assert other.topology is not None
        labels = state.nodes.at(row).existing.meta.labels
        for rule in affinity_rules(other.topology).for_later_pods:
            # A weight of None marks required anti-affinity.
            if rule.weight is None and rule.topology_key in labels and rule.pod_selector.matches(pod.meta, labels_of):
                phrase = "have a nominated pod whose anti-affinity repels this one"
                cause = Cause(CauseCode.EXISTING_ANTI_AFFINITY, rule.topology_key, phrase)
                detail = f"the anti-affinity of {named([other])} keeps this pod off the node"
                yield row, Reason(cause, detail, holders=holders([other]))
                break


def _selected(selector: PodSelector, nominations: Nominations, index: TopologyIndex) -> Iterator[tuple[int, list[Pod]]]:
    """The rows that have nominated pods which match the selector, each with those pods."""
    for row, pods in nominations.by_row.items():
        if matching := [each for each in pods if selector.matches(each.meta, index.namespace_labels)]:
            yield row, matching
