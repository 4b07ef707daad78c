"""Chooses the Topology that a gang's levels belong to.

It is the one that the workload names, or else that of its Kueue flavor, or else the one that lists the levels. A level
that no Topology lists is that node label alone.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import takewhile

from moorage_server.model.base import KubeObject, object_key
from moorage_server.model.custom_resources import KaiTopology, KueueTopology
from moorage_server.model.errors import quote
from moorage_server.model.pods import Pod
from moorage_server.model.queues import QUEUE_LABEL, ClusterQueue, LocalQueue, ResourceFlavor
from moorage_server.model.reasons import CannotEvaluate, Unschedulable, missing_object
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.lookup import find_object, known_objects, require_mirrored
from moorage_server.plugins.gangs.topology.levels import GroupLevels, levels_of_labels
from moorage_server.plugins.gangs.topology.specs import (
    TopologySpec,
    read_spec,
    read_topology,
)
from moorage_server.state.conflict_keys import node_label_key
from moorage_server.state.keys import observed_key

_KINDS: tuple[type[KubeObject], ...] = (KueueTopology, KaiTopology)

_Candidate = tuple[type[KubeObject], TopologySpec]


def label_levels(context: Context, key: str) -> GroupLevels:
    """Requires one value of a node label, whatever Topologies there are."""
    return _group_levels(context, (key,), key, "")


def find_levels(
    context: Context,
    required: str = "",
    preferred: str = "",
    *,
    name: str = "",
    kind: type[KubeObject] | None = None,
    pod: Pod | None = None,
    parent: GroupLevels | None = None,
) -> GroupLevels:
    """The levels of a group that asks for these. Raises CannotEvaluate or Unschedulable.

    `name` is the Topology that the workload names, and `kind` is the kind of Topology of the workload's own scheduler.
    `pod` is any member, whose queue decides between Topologies. `parent` is the result for the enclosing group.
    """
    wanted = [level for level in (required, preferred) if level]
    if not wanted:
        return GroupLevels()
    source = parent.source if parent else None
    if source is None or name not in ("", source.name) or not _lists(source, wanted):
        source = _named(context, name, wanted, kind) if name else _listing(context, wanted, kind, pod)
    if source is not None:
        label_of = source.label_of
        return _group_levels(context, source.labels, label_of.get(required, ""), label_of.get(preferred, ""), source)
    labels: tuple[str, ...] = ()
    if required:
        labels = (required,)
        if preferred and (source := _listing(context, labels, kind, pod)):
            labels = _path_to(source, required)
        required = labels[-1]
    if not preferred or preferred in labels:
        return _group_levels(context, labels, required, preferred)
    # A mere preference for a label must not rule out the nodes that lack it.
    return _group_levels(context, (*labels, preferred), required, preferred, optional=preferred)


def _group_levels(
    context: Context,
    labels: tuple[str, ...],
    required: str,
    preferred: str,
    source: TopologySpec | None = None,
    optional: str = "",
) -> GroupLevels:
    context.reads.update(map(node_label_key, labels))
    levels = levels_of_labels(context.state, labels, optional)
    by_label = dict(zip(labels, levels, strict=True))
    return GroupLevels(levels, by_label.get(required), by_label.get(preferred), source)


def _named(context: Context, name: str, wanted: Sequence[str], kind: type[KubeObject] | None) -> TopologySpec:
    # KAI used Kueue's kind before it had its own, so a name may be of either kind.
    context.reads.update(observed_key(each.kind, name) for each in _KINDS)
    kinds = [each for each in _KINDS if _exists(context, each, name)]
    found: list[_Candidate] = []
    for each in [kind] if kind is not None and kind in kinds else kinds:
        if obj := find_object(context, each, name):
            found.append((each, read_spec(obj, read_topology)))
    if not found:
        _require_mirrored(context, kind)
        raise Unschedulable(missing_object(kind.kind if kind else "Topology", name))
    if listing := [(each, spec) for each, spec in found if _lists(spec, wanted)]:
        return _agreed(listing, wanted)
    each, spec = found[0]
    level = next(level for level in wanted if level not in spec.label_of)
    raise CannotEvaluate(f"{each.kind} {name} has no level {quote(level)}; use one of {', '.join(spec.labels)}")


def _exists(context: Context, kind: type[KubeObject], name: str) -> bool:
    state, key = context.state, observed_key(kind.kind, name)
    return key in state.records or key in state.unreadable or (kind.kind, name) in context.supplied


def _listing(
    context: Context, wanted: Sequence[str], kind: type[KubeObject] | None, pod: Pod | None
) -> TopologySpec | None:
    """The Topology that lists the levels, or None if none does."""
    found: list[_Candidate] = []
    for each in _KINDS:
        specs = (read_spec(obj, read_topology) for _, obj in sorted(known_objects(context, each).items()))
        found += [(each, spec) for spec in specs if _lists(spec, wanted)]
    if not found:
        _require_mirrored(context, kind)
        return None
    if pod is not None and len({spec.labels for _, spec in found}) > 1:
        names = set(_topologies_of_flavors(context, pod))
        found = [(each, spec) for each, spec in found if each is KueueTopology and spec.name in names] or found
    return _agreed(found, wanted)


def _agreed(found: Sequence[_Candidate], wanted: Sequence[str]) -> TopologySpec:
    """The levels that all these Topologies begin with. They must have the same paths to the wanted levels."""
    (first_kind, first), *others = found
    labels = first.labels
    for kind, other in others:
        for level in wanted:
            if (path := _path_to(first, level)) != (other_path := _path_to(other, level)):
                raise CannotEvaluate(
                    f"{first_kind.kind} {first.name} ({', '.join(path)}) and {kind.kind} {other.name} "
                    f"({', '.join(other_path)}) disagree about the level {quote(level)}; "
                    "name one in the workload, or in the ResourceFlavor that it uses"
                )
        pairs = takewhile(lambda pair: pair[0] == pair[1], zip(labels, other.labels, strict=False))
        labels = tuple(label for label, _ in pairs)
    if labels == first.labels:
        return first
    return TopologySpec("", labels, {name: label for name, label in first.label_of.items() if label in labels})


def _topologies_of_flavors(context: Context, pod: Pod) -> Iterator[str]:
    """The Topologies named by those flavors of the pod's Kueue queue that its node selector and affinity admit."""
    queue = pod.meta.labels.get(QUEUE_LABEL)
    local = find_object(context, LocalQueue, object_key(pod.meta.namespace, queue)) if queue else None
    cluster_queue = find_object(context, ClusterQueue, local.cluster_queue) if local else None
    for name in (name for group in cluster_queue.groups for name in group.flavors) if cluster_queue else ():
        if (flavor := find_object(context, ResourceFlavor, name)) and flavor.is_selected_by(pod.node_constraints):
            yield flavor.topology


def _require_mirrored(context: Context, kind: type[KubeObject] | None) -> None:
    for each in [kind] if kind else _KINDS:
        require_mirrored(context.state, each)


def _lists(spec: TopologySpec, wanted: Sequence[str]) -> bool:
    return all(level in spec.label_of for level in wanted)


def _path_to(spec: TopologySpec, level: str) -> tuple[str, ...]:
    """The labels from the widest level down to this one."""
    return spec.labels[: spec.labels.index(spec.label_of[level]) + 1]
