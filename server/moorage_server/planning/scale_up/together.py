"""Places pods that must be together, although they are not a gang, in a scale-up plan.

Pods are *linked* if one has required affinity to the other, or if they share a claim that is still to be allocated or
bound. The first of them to be placed decides the host or the zone for the rest, and may choose one that is too small or
that another's volume cannot reach. So a group of linked pods is tried in each such domain, and the best result is kept.

The *draft* is the plan so far: nodes and pods added to the in-memory cluster state, which can be undone. A *shape* is a
group of equivalent pods, and a *node type* is a kind of node that can be added.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import partial
from itertools import islice, zip_longest
from typing import NamedTuple

import numpy as np

from moorage_server.model.base import object_key
from moorage_server.model.pods import AffinityTerm, Pod
from moorage_server.model.resources import PODS
from moorage_server.model.storage import PersistentVolumeClaim
from moorage_server.planning.scale_up.draft import DraftCheckpoint, DraftPlan
from moorage_server.planning.scale_up.growth import AllowedNodes, add_one_by_one, anywhere
from moorage_server.planning.scale_up.nodes.label_aliases import HOSTNAME
from moorage_server.planning.scale_up.shapes import PendingShape, selects_labels_of
from moorage_server.state.columns import Mask

_MAX_DOMAINS = 32
"""Of each kind: existing hosts, node types, and the values of each label."""
_MAX_TRIAL_PLACEMENTS = 8192
"""A large group is tried in fewer domains."""


class _Domain(NamedTuple):
    allowed: AllowedNodes
    least_cost: float = 0
    """No result in the domain costs less."""


def incomplete_groups(draft: DraftPlan, pods: Sequence[Pod]) -> list[list[Pod]]:
    """The groups of linked pods of which the draft has placed some, but not all."""
    placed = {decision.key for decision in draft.placed()}
    if all(pod.meta.key in placed for pod in pods):
        return []
    groups = _linked_groups(draft, [pod for pod in pods if draft.shape_of(pod).may_fit])
    return [group for group in groups if 0 < sum(pod.meta.key in placed for pod in group) < len(group)]


def place_together(draft: DraftPlan, group: Sequence[Pod]) -> list[Pod]:
    """Place as many of the pods as possible, at the lowest cost, and return the others."""
    pods, start = _interleaved(draft, group), draft.checkpoint()
    best, best_score = anywhere(draft), (0, 0, 0.0)
    for allowed, least_cost in islice(_domains(draft, pods), max(_MAX_TRIAL_PLACEMENTS // len(pods), 4)):
        if best_score <= (-len(pods), 0, least_cost):
            continue
        unplaced = _place_starting_in(draft, pods, allowed)
        if not unplaced and len(draft.nodes) == start.nodes:
            return []
        if (score := draft.score(start)) < best_score:
            best, best_score = allowed, score
        draft.undo(start)
    return _place_starting_in(draft, pods, best)


def _place_starting_in(draft: DraftPlan, pods: Sequence[Pod], allowed: AllowedNodes) -> list[Pod]:
    """A pod that does not fit the domain may still fit elsewhere, since not every link is about that domain."""
    unplaced = add_one_by_one(draft, pods, allowed)
    return add_one_by_one(draft, unplaced, anywhere(draft)) if 0 < len(unplaced) < len(pods) else unplaced


def _linked_groups(draft: DraftPlan, pods: Sequence[Pod]) -> list[list[Pod]]:
    shapes = dict.fromkeys(map(draft.shape_of, pods))
    terms = dict.fromkeys(term for shape in shapes for term in _affinity(shape))
    links = {shape: list(_links(draft, shape, terms)) for shape in shapes}
    shapes_by_link = defaultdict(list)
    for shape, own in links.items():
        for link in own:
            shapes_by_link[link].append(shape)
    first_of: dict[PendingShape, PendingShape] = {}
    for first in shapes:
        waiting = [first] if links[first] else []
        while waiting:
            if (shape := waiting.pop()) not in first_of:
                first_of[shape] = first
                waiting += [other for link in links[shape] for other in shapes_by_link.pop(link, ())]
    groups = defaultdict(list)
    for pod in pods:
        if (shape := draft.shape_of(pod)) in first_of:
            groups[first_of[shape]].append(pod)
    return list(groups.values())


def _links(draft: DraftPlan, shape: PendingShape, terms: Collection[AffinityTerm]) -> Iterator[Hashable]:
    """The affinity terms and the claims by which the shape's pods may be linked to others."""
    pod, namespace = shape.pod, shape.pod.meta.namespace
    yield from _affinity(shape)
    for term in terms:
        if (namespace in term.namespaces or term.namespace_selector is not None) and selects_labels_of(term, pod):
            yield term
    if shape.shares_claims:
        yield from (
            ("devices", namespace, entry.claim or pod.group) for entry in pod.claims if entry.claim or pod.group
        )
    for volume in pod.volumes:
        claim = draft.context.state.objects(PersistentVolumeClaim).get(object_key(namespace, volume.claim))
        if volume.claim and not (claim and claim.spec.volume):
            yield "volume", namespace, volume.claim


def _affinity(shape: PendingShape) -> tuple[AffinityTerm, ...]:
    return shape.pod.topology.affinity if shape.pod.topology else ()


def _interleaved(draft: DraftPlan, pods: Sequence[Pod]) -> list[Pod]:
    """One pod of each shape in turn, so that those which others follow do not fill a node by themselves."""
    by_shape = defaultdict(list)
    for pod in sorted(pods, key=lambda pod: bool(_affinity(draft.shape_of(pod)))):
        by_shape[draft.shape_of(pod)].append(pod)
    return [pod for turn in zip_longest(*by_shape.values()) for pod in turn if pod is not None]


def _domains(draft: DraftPlan, pods: Sequence[Pod]) -> Iterator[_Domain]:
    """The places in which to start the group, taking the kinds of domain in turn."""
    shapes = dict.fromkeys(map(draft.shape_of, pods))
    keys = sorted({key for shape in shapes for key in shape.pinned_labels} - {HOSTNAME})
    kinds = [_existing_hosts(draft, pods), *(_label_values(draft, pods, key) for key in keys), _new_hosts(draft, pods)]
    for turn in zip_longest(*[list(islice(kind, _MAX_DOMAINS)) for kind in kinds]):
        yield from filter(None, turn)
    yield _Domain(anywhere(draft))


def _existing_hosts(draft: DraftPlan, pods: Sequence[Pod]) -> Iterator[_Domain]:
    """Each node that has the free resources for the whole group, and that suits one of its pods."""
    state, total = draft.context.state, Counter({PODS: len(pods)})
    for pod in pods:
        total.update({name: amount for name, amount in draft.shape_of(pod).pod.requests if "/" not in name})
    mask = draft.feasible_nodes(pods)
    for name, amount in total.items():
        mask &= state.resources.free(name) >= amount
    no_types = np.zeros(len(draft.node_types.allowed), np.bool_)
    for name in sorted(state.nodes.at(row).name for row in mask.nonzero()[0].tolist()):
        yield _Domain(AllowedNodes(no_types, partial(state.nodes.named, (name,))))


def _new_hosts(draft: DraftPlan, pods: Sequence[Pod]) -> Iterator[_Domain]:
    """Each node type, used only for nodes that are added for this group. Types with room for all of it come first."""
    problem, nodes = draft.node_types.problem, _nodes_added_since(draft, draft.checkpoint())
    need = problem.need[:, :, [draft.shape_of(pod).index for pod in pods]].sum(axis=2).max(axis=0)
    usable = _usable_types(draft, pods).nonzero()[0].tolist()
    # Needs are fractions of an empty node, and 1.001 allows for rounding.
    for node_type in sorted(usable, key=lambda each: (max(need.item(each), 1.001), problem.price.item(each))):
        yield _Domain(AllowedNodes(np.arange(len(need)) == node_type, nodes), problem.price.item(node_type))


def _label_values(draft: DraftPlan, pods: Sequence[Pod], key: str) -> Iterator[_Domain]:
    """Each value that the label has on the node types or on the usable nodes, such as each zone."""
    state, node_types, usable = draft.context.state, draft.node_types, _usable_types(draft, pods)
    of_types = [variant.labels.get(key) for variant in node_types.variants] + [None] * len(node_types.upcoming_groups)
    column = state.nodes.label(key)
    of_nodes = sorted(
        filter(None, (column.values[each] for each in set(column.ids[draft.feasible_nodes(pods)].tolist())))
    )
    for value in dict.fromkeys([*(of_types[node_type] for node_type in usable.nonzero()[0].tolist()), *of_nodes]):
        if value is not None:
            in_domain = usable & np.array([other == value for other in of_types])
            yield _Domain(AllowedNodes(in_domain, partial(state.masks.label_equals, key, value)))


def _usable_types(draft: DraftPlan, pods: Sequence[Pod]) -> Mask:
    shapes = [draft.shape_of(pod).index for pod in pods]
    usable: Mask = draft.node_types.allowed[:, shapes].any(axis=1) & draft.below_limit()
    usable[len(draft.node_types.variants) :] = False  # The remaining types are nodes that are already starting.
    return usable


def _nodes_added_since(draft: DraftPlan, start: DraftCheckpoint) -> Callable[[], Mask]:
    return lambda: draft.context.state.nodes.named([node.name for node in draft.nodes[start.nodes :]])
