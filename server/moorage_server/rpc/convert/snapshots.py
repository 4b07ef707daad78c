"""A snapshot as a stream of messages. This runs after the replica is free again."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from moorage.v1 import common_pb2, hold_pb2
from moorage.v1 import snapshot_pb2 as pb
from moorage_server.model import taints
from moorage_server.model.base import same_uid
from moorage_server.model.claims import Allocation, DeviceResult
from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import HostPort, Pod
from moorage_server.model.resources import PODS
from moorage_server.model.selectors import LabelSelector
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.utilisation import highest, newest_by_pool, node_utilisation
from moorage_server.plugins.node_ports import ports
from moorage_server.rpc.cluster_view import ClaimView, NodeView, Snapshot, Wanted, holds_by_pod
from moorage_server.rpc.convert import requests, responses
from moorage_server.rpc.convert.device_states import add_devices, binding_state
from moorage_server.state import keys
from moorage_server.state.records import Hold, Phase
from moorage_store import Position

_PART_BYTES = 1 << 20
"""Well under the 4 MiB that a stock client accepts."""
_Item = pb.NodeState | pb.PodState | pb.ClaimState | pb.PoolState | pb.VolumeClaimUse | hold_pb2.Hold
_DEVICES_A_MESSAGE = 1000
_RESOURCES = {"pods": "Pod", "podgroups": "PodGroup"}


@dataclass(frozen=True)
class Query:
    wanted: Wanted
    sections: frozenset[int]
    namespace: str
    pod_selector: LabelSelector | None
    scheduler: str


def query_of(request: pb.SnapshotRequest) -> Query:
    every = frozenset(pb.Section.values()) - {pb.SECTION_UNSPECIFIED}
    sections = frozenset(request.sections) or every - {pb.SECTION_DEVICES}
    if unknown := sections - every:
        raise InvalidInput("sections", f"{min(unknown)} is not a section", f"use {', '.join(pb.Section.keys()[1:])}")
    devices = pb.SECTION_DEVICES in sections
    wanted = Wanted(
        frozenset(request.nodes),
        requests.label_selector(request.node_selector, "node_selector"),
        pb.SECTION_NODES in sections,
        pb.SECTION_CLAIMS in sections,
        devices or pb.SECTION_POOLS in sections,
        devices,
    )
    selector = requests.label_selector(request.pod_selector, "pod_selector")
    return Query(wanted, sections, request.namespace, selector, request.scheduler_name)


class SnapshotWriter:
    def __init__(self, snapshot: Snapshot, query: Query) -> None:
        self._snapshot, self._query = snapshot, query
        self._holds = holds_by_pod(snapshot)
        self._pools = newest_by_pool(snapshot.slices)

    def parts(self, position: Position) -> Iterator[pb.SnapshotResponse]:
        part, size = pb.SnapshotResponse(revision=position.revision, history=responses.history(position)), 0
        if pb.SECTION_STATISTICS in self._query.sections:
            self._fill_statistics(part.statistics)
        for field, item in self._items():
            if size > _PART_BYTES:
                yield part
                part, size = pb.SnapshotResponse(revision=part.revision, history=part.history), 0
            getattr(part, field).append(item)
            size += item.ByteSize()
        yield part

    def _items(self) -> Iterator[tuple[str, _Item | hold_pb2.Reservation]]:
        snapshot, sections = self._snapshot, self._query.sections
        yield from (("nodes", self._node(view)) for view in sorted(snapshot.nodes, key=lambda v: v.node.meta.name))
        if pb.SECTION_PODS in sections:
            yield from (("pods", self._pod(*row)) for row in self._pods if self._shows(row[0], row[1]))
        for view in sorted(snapshot.claims, key=lambda view: view.key):
            if self._shows_claim(view):
                yield "claims", _claim(view)
        yield from (("volume_claims", use) for use in self._volume_claims())
        if pb.SECTION_HOLDS in sections:
            yield from self._holds_and_reservations()
        for key in sorted(snapshot.pool_problems):
            yield from (("pools", pool) for pool in self._pool(key))

    @cached_property
    def _pods(self) -> list[tuple[Pod, str, pb.PodStatus.ValueType, Hold | None]]:
        """Each pod once, with its node, whether it is observed, held or both."""
        rows, shown = [], set()
        for pod in self._snapshot.pods:
            if pod.finished:
                continue
            hold = self._hold_of(pod)
            if hold is not None:
                shown.add(hold.id)
            if pod.node:
                known = pod.node in self._snapshot.node_names
                rows.append((pod, pod.node, pb.POD_STATUS_BOUND if known else pb.POD_STATUS_ORPHANED, hold))
            elif hold is not None:
                rows.append((hold.pod, hold.node, pb.POD_STATUS_HELD, hold))
            else:
                rows.append((pod, "", pb.POD_STATUS_PENDING, None))
        holds = (hold for key, hold in self._snapshot.holds.items() if key not in shown)
        rows += [(hold.pod, hold.node, pb.POD_STATUS_HELD, hold) for hold in holds]
        return sorted(rows, key=lambda row: (row[0].meta.namespace, row[0].meta.name, row[0].meta.uid))

    @cached_property
    def _results(self) -> dict[tuple[str, str], list[DeviceResult]]:
        results = defaultdict(list)
        for allocation in self._snapshot.allocations:
            for result in allocation.results:
                if not result.admin:
                    results[result.driver, result.pool].append(result)
        return results

    @cached_property
    def _pools_on(self) -> dict[str, list[tuple[str, str]]]:
        pools = defaultdict(list)
        for key, slices in self._pools.items():
            if len(nodes := {piece.reach.node if piece.reach else "" for piece in slices}) == 1:
                pools[nodes.pop()].append(key)
        return pools

    def _hold_of(self, pod: Pod) -> Hold | None:
        return next((h for h in self._holds.get(pod.meta.key, ()) if same_uid(h.pod.meta.uid, pod.meta.uid)), None)

    def _shows(self, pod: Pod, node: str) -> bool:
        query, selected = self._query, self._snapshot.selected
        return (
            (selected is None or node in selected)
            and query.namespace in ("", pod.meta.namespace)
            and (query.pod_selector is None or query.pod_selector.matches(pod.meta.labels))
        )

    def _shows_claim(self, view: ClaimView) -> bool:
        selected = self._snapshot.selected
        if self._query.namespace not in ("", keys.split_object_key(view.key)[0]):
            return False
        return (
            selected is None or _only_node(view.allocation) in selected or any(h.node in selected for h in view.holds)
        )

    def _node(self, view: NodeView) -> pb.NodeState:
        node, requested = view.node, view.requested
        occupied: Counter[str] = Counter()
        for resident in view.residents:
            scheduler = self._query.scheduler
            if resident.hold is None and (
                resident.pod.scheduler != scheduler if scheduler else self._hold_of(resident.pod) is None
            ):
                occupied.update(dict(((PODS, 1), *resident.requests)))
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
            taints=map(taints.describe, node.taints),
            host_ports=map(ports.describe, sorted({p for r in view.residents for p in r.pod.ports}, key=_port_order)),
            attached_volumes={driver: count for driver, (count, _) in view.attached.items()},
        )
        if pools := self._pools_on.get(node.meta.name):
            slices = (piece for key in pools for piece in self._pools[key])
            if busiest := highest(node_utilisation(slices, (r for key in pools for r in self._results.get(key, ())))):
                message.busiest_pool, message.device_utilisation = busiest.name, busiest.utilisation
        if view.groups is not None:
            offered, used = view.groups
            message.group_allocatable.update({each.name: each.allocatable for each in offered.resources})
            taken = Counter(dict(used)) + Counter({each.name: each.set_aside for each in offered.resources})
            message.group_used.update({name: responses.int64(amount) for name, amount in taken.items()})
        return message

    def _pod(self, pod: Pod, node: str, status: pb.PodStatus.ValueType, hold: Hold | None) -> pb.PodState:
        meta = pod.meta
        return pb.PodState(
            namespace=meta.namespace,
            name=meta.name,
            node=node,
            uid=meta.uid,
            status=status,
            requests={name: responses.int64(amount) for name, amount in pod.requests},
            labels=meta.labels,
            priority=pod.priority or 0,
            terminating=meta.deleting,
            reservation_id=hold.reservation if hold else "",
            scheduler_name=pod.scheduler,
        )

    def _volume_claims(self) -> Iterator[pb.VolumeClaimUse]:
        if not self._snapshot.volume_claims:
            return
        shown = {pod.meta.key for pod, node, *_ in self._pods if self._shows(pod, node)}
        for key, users in self._snapshot.volume_claims.items():
            if pods := sorted(keys.split_object_key(user)[1] for user in users if user in shown):
                namespace, name = keys.split_object_key(key)
                yield pb.VolumeClaimUse(namespace=namespace, name=name, pods=pods)

    def _holds_and_reservations(self) -> Iterator[tuple[str, hold_pb2.Hold | hold_pb2.Reservation]]:
        snapshot, shown = self._snapshot, set()
        for hold_id, hold in sorted(snapshot.holds.items()):
            if self._shows(hold.pod, hold.node):
                shown.add(hold.reservation)
                responses.fill_hold(message := hold_pb2.Hold(), hold, hold_id not in snapshot.unbound_volumes)
                yield "holds", message
        leased = {hold.reservation for hold in snapshot.holds.values() if hold.phase is Phase.LEASED}
        for key in sorted(shown):
            responses.fill_reservation(reservation := hold_pb2.Reservation(), snapshot.reservations[key], key in leased)
            yield "reservations", reservation

    def _pool(self, key: tuple[str, str]) -> Iterator[pb.PoolState]:
        slices, results = self._pools[key], self._results.get(key, [])
        node, problem = self._snapshot.pool_problems[key]
        listed = {device.name for piece in slices for device in piece.devices}
        view = self._snapshot.pool_views.get(key)
        for start in range(0, max(len(view.devices) if view else 0, 1), _DEVICES_A_MESSAGE):
            message = pb.PoolState(driver=key[0], name=key[1], node=node, problem=problem, device_count=len(listed))
            message.allocated_count = len(listed & {result.device for result in results})
            message.utilisation = node_utilisation(slices, results)[0].utilisation
            if view is not None:
                add_devices(message, view, slice(start, start + _DEVICES_A_MESSAGE))
            yield message

    def _fill_statistics(self, message: pb.Statistics) -> None:
        snapshot = self._snapshot
        statuses = Counter(status for _, _, status, _ in self._pods)
        phases = Counter(hold.phase for hold in snapshot.holds.values())
        message.objects.update(+snapshot.objects)
        message.pod_phases.update(Counter(pod.phase for pod in snapshot.pods))
        message.pending_pods, message.orphaned_pods = statuses[pb.POD_STATUS_PENDING], statuses[pb.POD_STATUS_ORPHANED]
        message.leased_holds, message.confirmed_holds = phases[Phase.LEASED], phases[Phase.CONFIRMED]
        message.displaced_holds = sum(bool(hold.displaced) for hold in snapshot.holds.values())
        for key, slices in self._pools.items():
            listed = {device.name for piece in slices for device in piece.devices}
            message.devices += len(listed)
            message.allocated_devices += len(listed & {result.device for result in self._results.get(key, ())})


def _port_order(port: HostPort) -> tuple[int, str, str]:
    return port.port, port.protocol, port.address


def _only_node(allocation: Allocation | None) -> str:
    selector = allocation.node_selector if allocation else None
    fields = selector.terms[0].fields if selector and len(selector.terms) == 1 else ()
    return next((field.values[0] for field in fields if field.operator == "In" and len(field.values) == 1), "")


def _claim(view: ClaimView) -> pb.ClaimState:
    namespace, name = keys.split_object_key(view.key)
    claim, allocation = view.claim, view.allocation
    message = pb.ClaimState(namespace=namespace, name=name, held=view.held, node=_only_node(allocation))
    users = {(_RESOURCES.get(c.resource, c.resource), c.name): c.uid for c in claim.reserved_for} if claim else {}
    users |= {(Pod.kind, hold.pod.meta.name): hold.pod.meta.uid for hold in view.holds}
    for (kind, user), uid in users.items():
        message.consumers.append(common_pb2.ObjectRef(kind=kind, namespace=namespace, name=user, uid=uid))
    message.full = len(users) >= consumers.MOST_CONSUMERS
    if claim and (owner := next((owner for owner in claim.meta.owners if owner.controller), None)):
        message.owner.CopyFrom(
            common_pb2.ObjectRef(kind=owner.kind, namespace=namespace, name=owner.name, uid=owner.uid)
        )
    if allocation is not None:
        message.allocation_json = allocation.text.decode()
        message.devices.extend(f"{result.driver}/{result.pool}/{result.device}" for result in allocation.results)
        message.ready_to_bind, message.binding_failure = binding_state(allocation, claim.device_status if claim else ())
    return message
