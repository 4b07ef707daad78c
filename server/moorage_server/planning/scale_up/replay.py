"""Carries a draft out again from the start, as a caller would: every node first, and then the pods in order.

A draft that grew step by step may not survive that, because a later node is one more domain to spread over.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.planning.scale_up.draft import Draft, Gang, Mark, Step
from moorage_server.planning.scale_up.gangs import cover
from moorage_server.planning.scale_up.growth import everywhere, settle

_ROUNDS_WITH_GROWTH = 4


def finish(draft: Draft, start: Mark) -> None:
    """Leaves a draft without idle nodes that works in the order of its steps, and on smaller nodes where it can."""
    _make_sound(draft, start)
    offers, steps, score = _used(draft), list(draft.steps), draft.score()
    if (cheaper := _downsized(draft)) != offers:
        _replay(draft, start, cheaper, steps, grow=True)
        _make_sound(draft, start)
        if draft.score() >= score:
            _replay(draft, start, offers, steps, grow=False)
            _make_sound(draft, start)


def _make_sound(draft: Draft, start: Mark) -> None:
    """After the rounds that may add nodes, each round only takes some away, so this ends."""
    rounds = 0
    while len(used := _used(draft)) < len(draft.nodes) or _depends_on_order(draft):
        _replay(draft, start, used, list(draft.steps), grow=rounds < _ROUNDS_WITH_GROWTH)
        rounds += 1


def _depends_on_order(draft: Draft) -> bool:
    """Whether a node was added after a pod was placed that it could have made a difference to."""
    earlier = [step for step in draft.steps if step.nodes < len(draft.nodes)]
    daemons = any(isinstance(each, Pod) and each.topology for node in draft.nodes for each in node.objects)
    return any(daemons or draft.shapes[decision.key].tangled for step in earlier for decision in step.placed)


def _used(draft: Draft) -> dict[str, int]:
    homes = {decision.node for step in draft.steps for decision in step.placed}
    return {node.name: node.offer for node in draft.nodes if node.name in homes}


def _downsized(draft: Draft) -> dict[str, int]:
    """Each node's cheapest offer that the model thinks enough, with the same labels wherever exact ones matter."""
    catalogue, spare, offers = draft.catalogue, draft.spare(), _used(draft)
    problem, designs, held = catalogue.problem, catalogue.designs, defaultdict(list)
    for decision in (decision for step in draft.steps for decision in step.placed):
        held[decision.node].append(draft.shapes[decision.key])
    for name, offer in offers.items():
        among = (problem.price < problem.price[offer]) & (spare[problem.family] > 0)
        among[len(designs) :] = False
        for key in {key for shape in held[name] for key in shape.pins}:
            among[: len(designs)] &= np.array([d.labels.get(key) == designs[offer].labels.get(key) for d in designs])
        if load := problem.cheapest([shape.index for shape in held[name]], among):
            offers[name] = load.offer
            spare[problem.family[offer]] += 1
            spare[problem.family[load.offer]] -= 1
    return offers


def _replay(draft: Draft, start: Mark, offers: Mapping[str, int], steps: Sequence[Step], grow: bool) -> None:
    draft.undo(start)
    renamed = {name: draft.add(offer) for name, offer in offers.items()}
    # A step that fails may pass once the others are in place.
    while len(failed := [step for step in steps if not _repeat(draft, step, renamed)]) < len(steps):
        steps = failed
    pods = [step.what for step in steps if isinstance(step.what, Pod)]
    for gang in (step.what for step in steps if isinstance(step.what, Gang)):
        if grow:
            cover(draft, gang)
        else:
            draft.place_gang(gang)
    if grow:
        settle(draft, pods, everywhere(draft))
    else:
        draft.place_each(pods)


def _repeat(draft: Draft, step: Step, renamed: Mapping[str, str]) -> bool:
    homes = [renamed.get(decision.node, decision.node) for decision in step.placed]
    if isinstance(step.what, Pod):
        return draft.place_on(step.what, homes[0])
    mark = draft.mark()
    if sum(each.hold is not None for each in draft.place_gang(step.what, homes).decisions) >= len(homes):
        return True
    draft.undo(mark)
    return False
