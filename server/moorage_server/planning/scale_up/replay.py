"""The last step in building a scale-up plan: make sure that it works in the order in which a caller carries it out.

The *draft* (the plan so far) adds nodes and pods in turns, but a caller creates every node first and then places the
pods. That can change the result: a node that was added late is one more domain for an earlier pod's topology spread. So
the draft is undone and *replayed* in the caller's order. Replaying is also how unused nodes are dropped and cheaper
nodes are tried.

A *step* is the placement of one pod or one gang. A *shape* is a group of equivalent pods, and a *node type* is a kind
of node that can be added.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.planning.scale_up.draft import DraftCheckpoint, DraftPlan, PendingGang, PlacementStep
from moorage_server.planning.scale_up.gangs import add_nodes_for_gang
from moorage_server.planning.scale_up.growth import add_one_by_one, anywhere

_MAX_REPLAYS_THAT_ADD_NODES = 4


def finish_draft(draft: DraftPlan, start: DraftCheckpoint) -> None:
    """Leave a draft that has no unused node, works in the order of its steps, and uses cheaper nodes where it can."""
    _replay_until_valid(draft, start)
    nodes, steps, score = _used_nodes(draft), list(draft.steps), draft.score()
    cheaper = _cheaper_nodes(draft)
    if cheaper == nodes:
        return
    _replay(draft, start, cheaper, steps, may_add_nodes=True)
    _replay_until_valid(draft, start)
    if draft.score() >= score:
        # The model was too optimistic about the cheaper nodes, so go back to the original ones.
        _replay(draft, start, nodes, steps, may_add_nodes=False)
        _replay_until_valid(draft, start)


def _replay_until_valid(draft: DraftPlan, start: DraftCheckpoint) -> None:
    """This ends because only the first few replays may add nodes. Each later one can only remove some."""
    replays = 0
    while len(used := _used_nodes(draft)) < len(draft.nodes) or _depends_on_order(draft):
        _replay(draft, start, used, list(draft.steps), may_add_nodes=replays < _MAX_REPLAYS_THAT_ADD_NODES)
        replays += 1


def _depends_on_order(draft: DraftPlan) -> bool:
    """Whether some pod was placed before a node was added that could have changed where the pod fits."""
    early = [decision for step in draft.steps if step.new_node_count < len(draft.nodes) for decision in step.placed]
    daemon_pods = (obj for node in draft.nodes for obj in node.objects if isinstance(obj, Pod))
    if any(pod.topology for pod in daemon_pods):
        # A new node's own pods have affinity or spread rules, which could affect any pod.
        return bool(early)
    return any(draft.shapes[decision.key].depends_on_others for decision in early)


def _used_nodes(draft: DraftPlan) -> dict[str, int]:
    """The type of each new node that got a pod, by node name."""
    used = {decision.node for decision in draft.placed()}
    return {node.name: node.node_type for node in draft.nodes if node.name in used}


def _cheaper_nodes(draft: DraftPlan) -> dict[str, int]:
    """Like `_used_nodes`, but with the cheapest type that the bin packing model thinks enough for each node's pods."""
    problem, variants, rank = draft.node_types.problem, draft.node_types.variants, draft.node_types.rank
    remaining, nodes = draft.remaining_limits(), _used_nodes(draft)
    shapes_on = defaultdict(list)
    for decision in draft.placed():
        shapes_on[decision.node].append(draft.shapes[decision.key])
    for name, node_type in nodes.items():
        problem.take(remaining, node_type, -1)
        among = (problem.price < problem.price[node_type]) & (rank <= rank[node_type]) & problem.below_limit(remaining)
        # The remaining types are nodes that are already starting, which cannot be added.
        among[len(variants) :] = False
        # The replacement must keep the labels whose exact values matter to the pods, such as their zone.
        for key in {key for shape in shapes_on[name] for key in shape.pinned_labels}:
            value = variants[node_type].labels.get(key)
            among[: len(variants)] &= np.array([variant.labels.get(key) == value for variant in variants])
        if cheaper := problem.cheapest_node([shape.index for shape in shapes_on[name]], among):
            nodes[name] = cheaper.node_type
        problem.take(remaining, nodes[name])
    return nodes


def _replay(
    draft: DraftPlan,
    start: DraftCheckpoint,
    nodes: Mapping[str, int],
    steps: Sequence[PlacementStep],
    may_add_nodes: bool,
) -> None:
    """Undo the draft, add these nodes, and repeat the steps. Pods that no longer fit go wherever they can."""
    draft.undo(start)
    new_names = {name: draft.add_node(node_type) for name, node_type in nodes.items()}
    # A step that fails may succeed once the others are done, so retry for as long as any succeeds.
    while len(failed := [step for step in steps if not _repeat_step(draft, step, new_names)]) < len(steps):
        steps = failed
    gangs = [step.subject for step in steps if isinstance(step.subject, PendingGang)]
    pods = [step.subject for step in steps if isinstance(step.subject, Pod)]
    if may_add_nodes:
        for gang in gangs:
            add_nodes_for_gang(draft, gang)
        add_one_by_one(draft, pods, anywhere(draft))
    else:
        for gang in gangs:
            draft.place_gang(gang)
        draft.place_each(pods)


def _repeat_step(draft: DraftPlan, step: PlacementStep, new_names: Mapping[str, str]) -> bool:
    """Place a pod or a gang on the same nodes as before. Changes nothing if fewer pods fit than did then."""
    nodes = [new_names.get(decision.node, decision.node) for decision in step.placed]
    if isinstance(step.subject, Pod):
        return draft.place_on(step.subject, nodes[0])
    checkpoint = draft.checkpoint()
    decisions = draft.place_gang(step.subject, nodes).decisions
    if len([decision for decision in decisions if decision.hold is not None]) >= len(nodes):
        return True
    draft.undo(checkpoint)
    return False
