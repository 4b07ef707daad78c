"""The plugin that keeps pods away from whatever an unreadable object may affect.

An Unreadable record stands for an object that Kubernetes has and Moorage could not read. A pod that refers to such an
object is refused. Other pods lose only the nodes that the record rules out for them. A mask has one boolean for each
row (a node's index in the NumPy arrays), and a hold is the place reserved for a pod that is not bound yet.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from moorage_server.model.base import same_uid
from moorage_server.model.claims import DeviceResult
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import Cause, CauseCode, Reason, Unschedulable
from moorage_server.model.slices import ResourceSlice
from moorage_server.plugins.base import Context, Plugin
from moorage_server.plugins.unreadable.index import FencedPoolIndex, covers_pool
from moorage_server.plugins.unreadable.references import (
    ANY_DRIVER,
    allocated_devices,
    device_drivers,
    referenced_keys,
    volume_claim_keys,
)
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import Hold, Unreadable
from moorage_server.state.unreadable import explain


class UnreadableObjects(Plugin):
    __slots__ = ("_fences",)
    modelled = True  # Like a node selector, it rules out the same nodes wherever other pods are placed.

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> UnreadableObjects | None:
        state = context.state
        if not state.unreadable:
            return None
        own = state.unreadable.get(keys.key_of(pod))
        if own is not None and same_uid(own.uid, pod.meta.uid):
            raise Unschedulable(_cause(own, explain(own)))
        referenced, drivers = set(referenced_keys(pod, context)), device_drivers(pod, context)
        allocated = list(allocated_devices(pod, context))
        fences = []
        for key, record in sorted(state.unreadable.items()):
            if key in referenced or not referenced.isdisjoint(record.references):
                raise Unschedulable(_cause(record, explain(record)))
            # Only a device's slice says what the device takes of its node, even if it is allocated already.
            if record.kind == ResourceSlice.kind and _covers_any(record, allocated):
                raise Unschedulable(_cause(record, explain(record)))
            if (ruled_out := _ruled_out(record, pod, drivers, state)) is not None:
                fences.append((record, ~ruled_out))
        return cls(fences) if fences else None

    @staticmethod
    def indexes(state: ClusterState) -> list[Index]:
        return [FencedPoolIndex(state)]

    @staticmethod
    def check_hold(state: ClusterState, node: NodeState, hold: Hold) -> str | None:
        """The unreadable object may have taken the hold's room, devices or volumes, so it cannot be confirmed."""
        for _, record in sorted(state.unreadable.items()):
            claims = (claim for claim in hold.claims if claim.reserves_devices or record.kind == ResourceSlice.kind)
            devices = (result for claim in claims for result in claim.allocation.results)
            on_its_node = record.node == node.name and not record.pools
            shares_volume = not volume_claim_keys(hold.pod).isdisjoint(record.references)
            if on_its_node or shares_volume or _covers_any(record, devices):
                return explain(record)
        return None

    def __init__(self, fences: list[tuple[Unreadable, Mask]]) -> None:
        self._fences = fences
        """Each record that applies to the pod, with the rows that it leaves."""

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        for record, passes in self._fences:
            yield _node_cause(record), passes

    def explain(self, node: NodeState) -> list[Reason]:
        return [Reason(_node_cause(record), explain(record)) for record, passes in self._fences if not passes[node.row]]


def _covers_any(record: Unreadable, devices: Iterable[DeviceResult]) -> bool:
    return any(covers_pool(record, each.driver, each.pool) for each in devices)


def _ruled_out(record: Unreadable, pod: Pod, drivers: set[str], state: ClusterState) -> Mask | None:
    """The nodes that a record rules out for a pod that may be allocated devices of these drivers."""
    if record.pools:
        applies = drivers and any(not driver or drivers & {driver, ANY_DRIVER} for driver, _ in record.pools)
        return state.index(FencedPoolIndex).nodes_reaching(record) if applies else None
    if not record.node:
        return None
    mask = state.nodes.named([record.node])
    if node := state.nodes.find(record.node):
        for topology_key, namespace in record.domains:
            value = node.existing.meta.labels.get(topology_key)
            if value is not None and namespace in ("", pod.meta.namespace):
                mask |= state.masks.label_equals(topology_key, value)
    return mask


def _node_cause(record: Unreadable) -> Cause:
    field = record.problem.partition(": ")[0]
    return _cause(record, f"are affected by {record.kind} {record.key}, which cannot be read ({field})")


def _cause(record: Unreadable, phrase: str) -> Cause:
    return Cause(CauseCode.UNREADABLE_OBJECT, f"{record.kind} {record.key}", phrase)
