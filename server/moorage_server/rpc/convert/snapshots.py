"""Parses a Snapshot request, and turns a copy of a cluster's state into the stream of responses.

`cluster_view` takes the copy. The work here comes afterwards, so it holds up no other request on the cluster. A hold is
the place (a node and devices) that a reservation keeps for a pod until the pod is bound.

A section is a part of the response that the caller can ask for, such as nodes or pods. A position is a commit in the
store's log, given by its revision number and its random id, which the API calls history.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from moorage.v1 import common_pb2, hold_pb2
from moorage.v1 import snapshot_pb2 as pb
from moorage_server.model import taints
from moorage_server.model.base import same_uid
from moorage_server.model.claims import Allocation, DeviceResult
from moorage_server.model.errors import InvalidInput
from moorage_server.model.node_health import is_dead
from moorage_server.model.pod_workloads import workload_of
from moorage_server.model.pods import HostPort, Pod
from moorage_server.model.resources import PODS
from moorage_server.model.selectors import LabelSelector
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.utilisation import most_utilised, newest_by_pool, node_utilisation
from moorage_server.plugins.node_ports import ports
from moorage_server.plugins.quota.queue_names import QueueNames
from moorage_server.rpc.cluster_view import ClaimView, NodeView, Snapshot, SnapshotFilter, holds_by_pod
from moorage_server.rpc.convert import requests, responses
from moorage_server.rpc.convert.device_states import binding_readiness, device_states
from moorage_server.rpc.convert.message_size import PART_BYTES, SizeBudget
from moorage_server.state import keys
from moorage_server.state.records import Hold, Phase
from moorage_store import Position

_Item = pb.Topology | pb.NodeState | pb.PodState | pb.ClaimState | pb.PoolState | pb.VolumeClaimUse | hold_pb2.Hold
_KINDS_BY_RESOURCE = {"pods": "Pod", "podgroups": "PodGroup"}


@dataclass(frozen=True)
class SnapshotQuery:
    """A validated Snapshot request. `filter` applies when the copy is taken, and the rest when it is written."""

    filter: SnapshotFilter
    sections: frozenset[int]
    namespace: str
    pod_selector: LabelSelector | None
    scheduler: str


def parse_query(request: pb.SnapshotRequest) -> SnapshotQuery:
    all_sections = frozenset(pb.Section.values()) - {pb.SECTION_UNSPECIFIED}
    sections = frozenset(request.sections) or all_sections - {pb.SECTION_DEVICES}
    if unknown := sections - all_sections:
        raise InvalidInput("sections", f"{min(unknown)} is not a section", f"use {', '.join(pb.Section.keys()[1:])}")
    devices = pb.SECTION_DEVICES in sections
    include = SnapshotFilter(
        nodes=frozenset(request.nodes),
        node_selector=requests.label_selector(request.node_selector, "node_selector"),
        node_details=pb.SECTION_NODES in sections,
        claims=pb.SECTION_CLAIMS in sections,
        pools=devices or pb.SECTION_POOLS in sections,
        devices=devices,
        pod_gpus=devices and pb.SECTION_PODS in sections,
        gpu_kinds=frozenset(request.gpu_kinds),
    )
    pod_selector = requests.label_selector(request.pod_selector, "pod_selector")
    return SnapshotQuery(include, sections, request.namespace, pod_selector, request.scheduler_name)


class _PodEntry(NamedTuple):
    pod: Pod
    node: str
    """The node that the pod is bound to or held on. Empty while it is pending."""
    status: pb.PodStatus.ValueType
    hold: Hold | None


class SnapshotWriter:
    def __init__(self, snapshot: Snapshot, query: SnapshotQuery) -> None:
        self._snapshot, self._query = snapshot, query
        self._holds = holds_by_pod(snapshot)
        self._pools = newest_by_pool(snapshot.slices)
        self._queues = QueueNames(snapshot.local_queues, snapshot.kueue_workloads)

    def parts(self, position: Position) -> Iterator[pb.SnapshotResponse]:
        """Yields the responses. Each has the same position, and the first has the statistics."""
        part = pb.SnapshotResponse(revision=position.revision, history=responses.history(position))
        budget = SizeBudget(PART_BYTES)
        if pb.SECTION_STATISTICS in self._query.sections:
            self._fill_statistics(part.statistics)
        for field, item in self._items():
            if not budget.takes(item):
                yield part
                part = pb.SnapshotResponse(revision=part.revision, history=part.history)
                budget.restart_with(item)
            getattr(part, field).append(item)
        yield part

    def _items(self) -> Iterator[tuple[str, _Item | hold_pb2.Reservation]]:
        """Yields each item with the name of the repeated field of the response that it goes in."""
        snapshot, sections = self._snapshot, self._query.sections
        yield from (("topologies", topology) for topology in snapshot.topologies)
        yield from (("nodes", self._node(view)) for view in sorted(snapshot.nodes, key=lambda v: v.node.meta.name))
        if pb.SECTION_PODS in sections:
            yield from (("pods", self._pod(each)) for each in self._pods if self._includes_pod(each.pod, each.node))
        for view in sorted(snapshot.claims, key=lambda view: view.key):
            if self._includes_claim(view):
                yield "claims", _claim(view)
        yield from (("volume_claims", use) for use in self._volume_claims())
        if pb.SECTION_HOLDS in sections:
            yield from self._holds_and_reservations()
        for key in sorted(snapshot.pool_problems):
            yield from (("pools", pool) for pool in self._pool(key))

    @cached_property
    def _pods(self) -> list[_PodEntry]:
        """Every unfinished pod once, whether it is known from the cluster, from a hold, or from both."""
        entries, shown = [], set()
        for pod in self._snapshot.pods:
            if pod.finished:
                continue
            hold = self._hold_of(pod)
            if hold is not None:
                shown.add(hold.id)
            if pod.node:
                known = pod.node in self._snapshot.node_names
                entries.append(_PodEntry(pod, pod.node, pb.POD_STATUS_BOUND if known else pb.POD_STATUS_ORPHANED, hold))
            elif hold is not None:
                entries.append(_PodEntry(hold.pod, hold.node, pb.POD_STATUS_HELD, hold))
            else:
                entries.append(_PodEntry(pod, "", pb.POD_STATUS_PENDING, None))
        holds = (hold for key, hold in self._snapshot.holds.items() if key not in shown)
        entries += [_PodEntry(hold.pod, hold.node, pb.POD_STATUS_HELD, hold) for hold in holds]
        return sorted(entries, key=lambda entry: (entry.pod.meta.namespace, entry.pod.meta.name, entry.pod.meta.uid))

    @cached_property
    def _results_by_pool(self) -> dict[tuple[str, str], list[DeviceResult]]:
        """The allocated devices of each pool. Admin access is left out, since it does not use a device up."""
        results = defaultdict(list)
        for allocation in self._snapshot.allocations:
            for result in allocation.results:
                if not result.admin:
                    results[result.driver, result.pool].append(result)
        return results

    @cached_property
    def _pools_by_node(self) -> dict[str, list[tuple[str, str]]]:
        """The pools whose slices all belong to one node."""
        pools = defaultdict(list)
        for key, slices in self._pools.items():
            nodes = {
                resource_slice.available_on.node if resource_slice.available_on else "" for resource_slice in slices
            }
            if len(nodes) == 1:
                pools[nodes.pop()].append(key)
        return pools

    def _hold_of(self, pod: Pod) -> Hold | None:
        return next((h for h in self._holds.get(pod.meta.key, ()) if same_uid(h.pod.meta.uid, pod.meta.uid)), None)

    def _includes_pod(self, pod: Pod, node: str) -> bool:
        query, selected = self._query, self._snapshot.selected
        return (
            (selected is None or node in selected)
            and query.namespace in ("", pod.meta.namespace)
            and (query.pod_selector is None or query.pod_selector.matches(pod.meta.labels))
        )

    def _includes_claim(self, view: ClaimView) -> bool:
        selected = self._snapshot.selected
        if self._query.namespace not in ("", keys.split_object_key(view.key)[0]):
            return False
        return (
            selected is None
            or _allocated_node(view.allocation) in selected
            or any(h.node in selected for h in view.holds)
        )

    def _node(self, view: NodeView) -> pb.NodeState:
        node, requested = view.node, view.requested
        occupied: Counter[str] = Counter()
        for pod_info in view.pods:
            if pod_info.hold is None and self._placed_by_another_scheduler(pod_info.pod):
                occupied[PODS] += 1
                occupied.update(dict(pod_info.requests))
        host_ports = {port for pod_info in view.pods for port in pod_info.pod.ports}
        names = node.allocatable.keys() | requested.keys()
        message = pb.NodeState(
            name=node.meta.name,
            labels=node.meta.labels,
            allocatable=node.allocatable,
            capacity=node.capacity,
            requested={name: responses.int64(requested.get(name, 0)) for name in names},
            free={name: responses.int64(node.allocatable.get(name, 0) - requested.get(name, 0)) for name in names},
            occupied={name: responses.int64(amount) for name, amount in occupied.items()},
            unschedulable=node.unschedulable,
            not_ready=is_dead(node),
            hyper_nodes=self._snapshot.hyper_nodes.get(node.meta.name),
            taints=map(taints.describe, node.taints),
            host_ports=map(ports.describe, sorted(host_ports, key=_port_order)),
            attached_volumes={driver: count for driver, (count, _) in view.attached.items()},
        )
        if pools := self._pools_by_node.get(node.meta.name):
            slices = (resource_slice for key in pools for resource_slice in self._pools[key])
            results = (result for key in pools for result in self._results_by_pool.get(key, ()))
            if busiest := most_utilised(node_utilisation(slices, results)):
                message.busiest_pool, message.device_utilisation = busiest.name, busiest.utilisation
        if view.groups is not None:
            offered, used = view.groups
            message.group_allocatable.update({each.name: each.allocatable for each in offered.resources})
            taken = Counter(dict(used)) + Counter({each.name: each.used_externally for each in offered.resources})
            message.group_used.update({name: responses.int64(amount) for name, amount in taken.items()})
        return message

    def _pod(self, entry: _PodEntry) -> pb.PodState:
        pod, meta = entry.pod, entry.pod.meta
        message = pb.PodState(
            namespace=meta.namespace,
            name=meta.name,
            node=entry.node,
            uid=meta.uid,
            status=entry.status,
            requests={name: responses.int64(amount) for name, amount in pod.requests},
            labels=meta.labels,
            priority=pod.priority or 0,
            terminating=meta.deleting,
            reservation_id=entry.hold.reservation if entry.hold else "",
            scheduler_name=pod.scheduler,
            queue=self._queues.of(pod),
            gpus=self._snapshot.pod_gpus.get((meta.key, meta.uid), 0),
        )
        kind, name = workload_of(meta)
        if name:
            message.owner.kind, message.owner.namespace, message.owner.name = kind, meta.namespace, name
        return message

    def _placed_by_another_scheduler(self, pod: Pod) -> bool:
        """Decided by the pod's schedulerName if the query names a scheduler, and otherwise by its having no hold."""
        if self._query.scheduler:
            return pod.scheduler != self._query.scheduler
        return self._hold_of(pod) is None

    def _volume_claims(self) -> Iterator[pb.VolumeClaimUse]:
        if not self._snapshot.volume_claims:
            return
        shown = {entry.pod.meta.key for entry in self._pods if self._includes_pod(entry.pod, entry.node)}
        for key, users in self._snapshot.volume_claims.items():
            if pods := sorted(keys.split_object_key(user)[1] for user in users if user in shown):
                namespace, name = keys.split_object_key(key)
                yield pb.VolumeClaimUse(namespace=namespace, name=name, pods=pods)

    def _holds_and_reservations(self) -> Iterator[tuple[str, hold_pb2.Hold | hold_pb2.Reservation]]:
        snapshot, shown = self._snapshot, set()
        for hold_id, hold in sorted(snapshot.holds.items()):
            if self._includes_pod(hold.pod, hold.node):
                shown.add(hold.reservation)
                message = hold_pb2.Hold()
                responses.fill_hold(message, hold, hold_id not in snapshot.unbound_volumes)
                yield "holds", message
        leased = {hold.reservation for hold in snapshot.holds.values() if hold.phase is Phase.LEASED}
        for key in sorted(shown):
            reservation = hold_pb2.Reservation()
            responses.fill_reservation(reservation, snapshot.reservations[key], key in leased)
            yield "reservations", reservation

    @cached_property
    def _device_counts(self) -> dict[tuple[str, str], tuple[int, int]]:
        """For each pool, how many devices its slices list, and how many of those are allocated."""
        counts = {}
        for key, slices in self._pools.items():
            listed = {device.name for resource_slice in slices for device in resource_slice.devices}
            allocated = listed.intersection(result.device for result in self._results_by_pool.get(key, ()))
            counts[key] = len(listed), len(allocated)
        return counts

    def _pool(self, key: tuple[str, str]) -> Iterator[pb.PoolState]:
        """Yields one message for the pool, or several if its devices are included and there are many."""
        driver, name = key
        node, problem = self._snapshot.pool_problems[key]
        listed, allocated = self._device_counts[key]
        (usage,) = node_utilisation(self._pools[key], self._results_by_pool.get(key, ()))
        view = self._snapshot.pool_views.get(key)
        header = pb.PoolState(driver=driver, name=name, node=node, problem=problem)
        header.device_count, header.allocated_count, header.utilisation = listed, allocated, usage.utilisation
        message, budget = copy(header), SizeBudget(PART_BYTES)
        for device in device_states(view) if view else ():
            if not budget.takes(device):
                yield message
                message = copy(header)
                budget.restart_with(device)
            message.devices.append(device)
        yield message

    def _fill_statistics(self, message: pb.Statistics) -> None:
        snapshot = self._snapshot
        statuses = Counter(entry.status for entry in self._pods)
        phases = Counter(hold.phase for hold in snapshot.holds.values())
        message.objects.update({kind: count for kind, count in snapshot.objects.items() if count})
        message.pod_phases.update(Counter(pod.phase for pod in snapshot.pods))
        message.pending_pods, message.orphaned_pods = statuses[pb.POD_STATUS_PENDING], statuses[pb.POD_STATUS_ORPHANED]
        message.leased_holds, message.confirmed_holds = phases[Phase.LEASED], phases[Phase.CONFIRMED]
        message.displaced_holds = sum(1 for hold in snapshot.holds.values() if hold.displaced)
        for listed, allocated in self._device_counts.values():
            message.devices += listed
            message.allocated_devices += allocated


def _port_order(port: HostPort) -> tuple[int, str, str]:
    return port.port, port.protocol, port.address


def _allocated_node(allocation: Allocation | None) -> str:
    """The one node that the allocation's node selector names, or "" if it is not tied to a single node."""
    selector = allocation.node_selector if allocation else None
    if not selector or len(selector.terms) != 1:
        return ""
    fields = selector.terms[0].fields
    return next((field.values[0] for field in fields if field.operator == "In" and len(field.values) == 1), "")


def _claim(view: ClaimView) -> pb.ClaimState:
    namespace, name = keys.split_object_key(view.key)
    claim, allocation = view.claim, view.allocation
    message = pb.ClaimState(namespace=namespace, name=name, held=view.held, node=_allocated_node(allocation))
    users = {}
    for consumer in claim.reserved_for if claim else ():
        users[_KINDS_BY_RESOURCE.get(consumer.resource, consumer.resource), consumer.name] = consumer.uid
    users |= {(Pod.kind, hold.pod.meta.name): hold.pod.meta.uid for hold in view.holds}
    for (kind, user), uid in users.items():
        message.consumers.append(common_pb2.ObjectRef(kind=kind, namespace=namespace, name=user, uid=uid))
    message.full = len(users) >= consumers.MAX_CONSUMERS
    if claim and (owner := claim.meta.controller):
        message.owner.CopyFrom(
            common_pb2.ObjectRef(kind=owner.kind, namespace=namespace, name=owner.name, uid=owner.uid)
        )
    if allocation is not None:
        message.allocation_json = allocation.text.decode()
        message.devices.extend(f"{result.driver}/{result.pool}/{result.device}" for result in allocation.results)
        message.ready_to_bind, message.binding_failure = binding_readiness(
            allocation, claim.device_status if claim else ()
        )
    return message
