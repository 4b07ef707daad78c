"""Nodes that are on their way: they exist, but are still starting or have not published their devices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from moorage_server.manifests.resources import is_extended
from moorage_server.model import taints
from moorage_server.model.base import Labels
from moorage_server.model.label_names import WELL_KNOWN_LABELS, normalise_label
from moorage_server.model.nodes import Node
from moorage_server.planning.scale_up.new_nodes import put_all, start_daemons
from moorage_server.planning.scale_up.templates import TEMPLATE_ANNOTATION, Blueprint, as_ready, is_daemon, reread
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.node_copy import copy_node
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import NodeState

_INSTANCE_TYPE = "node.kubernetes.io/instance-type"
_UNREACHABLE = "node.kubernetes.io/unreachable"


@dataclass(frozen=True, slots=True)
class Upcoming:
    name: str
    template: str
    waits_for: list[str]


def count_upcoming(blueprints: Sequence[Blueprint], born_after: str, context: Context) -> list[Upcoming]:
    """Changes each such node in the fork to what it will be. `born_after` is a time in RFC 3339."""
    state, kinds = context.state, _Kinds(blueprints)
    found = []
    for node in list(state.objects(Node).values()):
        meta = node.meta
        if (meta.created and meta.created < born_after) or meta.deleting or node.unschedulable:
            continue
        starting = node.ready is False or any(map(taints.is_startup_taint, node.taints))
        if (starting or kinds.may_lack_devices(node, state)) and _may_be_new(node, state.nodes.by_name[meta.name]):
            context.budget.next_search()
            blueprint = kinds.recognise(node, sure_to_be_new=starting or bool(meta.created))
            if waits_for := _finish(node, blueprint, context):
                found.append(Upcoming(meta.name, blueprint.template.name if blueprint else "", waits_for))
    return sorted(found, key=lambda each: each.name)


def is_blank(node: NodeState) -> bool:
    """Whether it has only the pods that came with it."""
    return all(is_daemon(each.pod) for each in node.pods.values())


def _may_be_new(node: Node, row: NodeState) -> bool:
    """An old node that has broken looks much the same, and must not stand in for a working one."""
    if any(taint.key == _UNREACHABLE for taint in node.taints):
        return False
    return bool(node.meta.created) or all(each.hold or is_daemon(each.pod) for each in row.pods.values())


class _Kinds:
    """Tells which template a node was made from."""

    def __init__(self, blueprints: Sequence[Blueprint]) -> None:
        self._index: dict[Hashable, list[Blueprint]] = defaultdict(list)
        # Of several that match, the one that promises the fewest devices is the safe guess.
        for blueprint in sorted(blueprints, key=lambda each: (len(each.slices), len(_extended(each)))):
            self._index[TEMPLATE_ANNOTATION, blueprint.template.name].append(blueprint)
            self._index[_size(blueprint.node)].append(blueprint)
            if kind := _instance_type(blueprint.labels):
                self._index[kind].append(blueprint)
        self._drivers = {each: {part.driver for part in each.slices} for each in blueprints}
        self._extended = {each: _extended(each) for each in blueprints}

    def may_lack_devices(self, node: Node, state: ClusterState) -> bool:
        """A quick test, for every node of the cluster."""
        if not (candidates := self._candidates(node)):
            return False
        slices = state.index(DeviceIndex).slices_on(node.meta.name)
        whole = {each.driver for each in slices if each.slice_count <= len(slices)}
        return any(
            not (self._drivers[each] <= whole and all(map(node.allocatable.get, self._extended[each])))
            for each in candidates
        )

    def recognise(self, node: Node, sure_to_be_new: bool) -> Blueprint | None:
        if named := self._named(node):
            return named[0]
        labels = {normalise_label(key): value for key, value in node.meta.labels.items()}
        for each in self._candidates(node) or ():
            if kind := _instance_type(each.labels):
                if kind == _instance_type(labels):
                    return each
            elif each.open.admits(labels):
                own = {
                    key: value for key, value in each.labels.items() if normalise_label(key) not in WELL_KNOWN_LABELS
                }
                # Size alone would take any idle machine without devices for one that is about to have some.
                if own.items() <= node.meta.labels.items() and (own or sure_to_be_new):
                    return each
        return None

    def _named(self, node: Node) -> list[Blueprint] | None:
        return self._index.get((TEMPLATE_ANNOTATION, node.meta.annotations.get(TEMPLATE_ANNOTATION)))

    def _candidates(self, node: Node) -> list[Blueprint] | None:
        return self._named(node) or self._index.get(_instance_type(node.meta.labels)) or self._index.get(_size(node))


def _size(node: Node) -> Hashable:
    return node.allocatable.get("cpu"), node.allocatable.get("memory")


def _instance_type(labels: Labels) -> str | None:
    return labels.get(_INSTANCE_TYPE) or labels.get("beta.kubernetes.io/instance-type")


def _extended(blueprint: Blueprint) -> list[str]:
    return sorted(name for name, amount in blueprint.node.allocatable.items() if amount and is_extended(name))


def _finish(node: Node, blueprint: Blueprint | None, context: Context) -> list[str]:
    """Gives what the node was waiting for."""
    state, name = context.state, node.meta.name
    passing = [taint for taint in node.taints if taints.is_startup_taint(taint)]
    waits_for = [f"taint {taints.describe(taint)}" for taint in passing] or ["readiness"] * (node.ready is False)
    document = as_ready(node, passing)
    if blueprint is not None:
        room = {resource: str(blueprint.node.allocatable[resource]) for resource in _extended(blueprint)}
        room = {resource: amount for resource, amount in room.items() if not node.allocatable.get(resource)}
        status = document["status"]
        status["allocatable"] = {**(status.get("allocatable") or status.get("capacity") or {}), **room}
        waits_for += [f"resource {resource}" for resource in room]
        waits_for += [f"slices of {driver}" for driver in _publish(name, blueprint, state)]
    if waits_for:
        put_all([reread(document)], state)
        start_daemons(name, context)
    return waits_for


def _publish(name: str, blueprint: Blueprint, state: ClusterState) -> list[str]:
    """Stands the template's slices in for those of each driver whose own have not all arrived."""
    arrived = state.index(DeviceIndex).slices_on(name)
    whole = {each.driver for each in arrived if not state.index(DeviceIndex).standing(each.driver, each.pool)[1]}
    if missing := sorted({each.driver for each in blueprint.slices} - whole):
        for each in arrived:
            if each.driver in missing:
                state.put(keys.key_of(each), None)
        slices = [each for each in blueprint.slices if each.driver in missing]
        put_all(copy_node(blueprint.node, slices, (), (), name)[1:], state)
    return missing
