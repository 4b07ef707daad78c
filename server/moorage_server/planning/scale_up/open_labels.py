"""Open labels: which choices of them are worth trying, and what is left open once a node has its pods."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice, product

from moorage_server.model.base import Labels
from moorage_server.model.label_names import normalise_label
from moorage_server.model.pods import NodeChoice, Pod
from moorage_server.model.requirements import Mismatch, MismatchKind, Requirement, Requirements
from moorage_server.model.selectors import Expression
from moorage_server.planning.scale_up.shapes import Shape, alternatives, required_terms
from moorage_server.planning.scale_up.templates import HOSTNAME, Blueprint
from moorage_server.state.node_table import NodeTable

_MOST_OPTIONS = 64


class Wishes:
    """What the pods of a plan, and the DaemonSets, ask of labels."""

    def __init__(self, shapes: Sequence[Shape], daemons: Iterable[Pod], nodes: NodeTable) -> None:
        self._nodes = nodes
        written = [
            each for choice in dict.fromkeys(shape.pod.choice for shape in shapes) for each in alternatives(choice)
        ]
        of_daemons = [item for pod in daemons for each in alternatives(pod.choice) for item in each]
        self._whole = list(dict.fromkeys(each.normalised() for each in written))
        self._of_pods = _by_key(item for each in self._whole for item in each)
        self._of_daemons = _by_key(item for each in of_daemons for item in Requirements((each,)).normalised())
        self._pinned = {key for shape in shapes for key in shape.pins}
        keys = {item.key for each in written for item in each}.union(item.key for item in of_daemons)
        keys.update(term.topology_key for shape in shapes for term in required_terms(shape.pod.topology))
        self._old_spellings = {key for key in keys if normalise_label(key) != key}

    def choices(self, blueprint: Blueprint, most: int) -> list[Requirements]:
        """Ways to narrow a template, the widest first. Beyond `most`, only those that some pod needs are kept."""
        bases = [blueprint.open.get(key) or Requirement(key) for key in sorted(blueprint.open_keys)]
        options = [self._options(base) for base in bases]
        if math.prod(map(len, options)) <= most:
            return [Requirements.all_of(each) for each in product(*options)]
        found: dict[Requirements, None] = {}
        for wish in (Requirements(), *self._whole):
            wish = Requirements(tuple(item for item in wish if item.key in blueprint.open_keys))
            if not blueprint.open.mismatches(wish, blueprint.unmentioned):
                narrowed = blueprint.open.narrowed(wish, blueprint.unmentioned)
                splits = [self._split(narrowed.get(base.key) or base) or [base] for base in bases]
                for parts in islice(product(*splits), most):
                    choice = narrowed.intersection(Requirements.all_of(parts))
                    found[choice] = None
        return list(found)

    def labels(self, blueprint: Blueprint, choice: Requirements) -> dict[str, str]:
        """An old spelling is set beside the current one wherever something selects on it."""
        chosen = choice.labels()
        labels = blueprint.labels | chosen
        source = chosen if blueprint.template.copy else labels
        spellings = sorted(self._old_spellings.union(blueprint.node.meta.labels))
        return {key: source[normalise_label(key)] for key in spellings if normalise_label(key) in source} | labels

    def narrowed(self, blueprint: Blueprint, choice: Requirements, shapes: Iterable[Shape]) -> Requirements:
        """The open labels of a node with these pods. Any values that meet them would serve as well as the chosen."""
        labels, keys = choice.labels(), blueprint.open_keys
        requirements = blueprint.open
        for shape in shapes:
            wish = _met_by(shape.pod.choice, blueprint, choice) or Requirements()
            pins = Requirements.all_of(_exactly(key, labels) for key in shape.pins & keys)
            requirements = requirements.narrowed(wish.intersection(pins), blueprint.unmentioned)
        # Other values could bring other DaemonSets, whose room was not counted.
        for asked in (item for key in sorted(keys) for item in self._of_daemons.get(key, ())):
            alike = Requirements((asked if asked.admits(labels.get(asked.key)) else _other_than(asked, labels),))
            if not requirements.mismatches(alike, blueprint.unmentioned):
                requirements = requirements.narrowed(alike, blueprint.unmentioned)
        return requirements

    def _options(self, base: Requirement) -> list[Requirement]:
        wishes = list(self._of_pods.get(base.key, ()))
        if base.finite_values:
            for wish in self._of_daemons.get(base.key, ()):
                wishes += [wish, Requirement(base.key, frozenset(filter(wish.admits, base.finite_values)))]
        found = {base}
        for wish in wishes:
            narrower = (each.intersection(wish) for each in (found if len(found) < _MOST_OPTIONS else [base]))
            found |= {each for each in narrower if not each.is_empty and each.has_enough_values}
        if base.min_values > 1:
            narrowest = [one for one in found if not any(other != one and _covers(one, other) for other in found)]
            return list(dict.fromkeys([base, *sorted(narrowest, key=lambda each: str(each.expressions()))]))
        # Without a minimum, only the value that the node ends up with matters.
        by_value: dict[str | None, Requirement] = {}
        for each in (base, *sorted([*found, *self._split(base)], key=str)):
            by_value.setdefault(None if each.absent else each.any_value(), each)
        return list(by_value.values())

    def _split(self, base: Requirement) -> list[Requirement]:
        """One for each value, if exact values matter. Of endless values, those that the cluster's nodes have."""
        if base.key not in self._pinned or base.min_values > 1:
            return []
        values = base.finite_values
        if values is None:
            column = self._nodes.label(base.key)
            values = frozenset(filter(None, map(column.values.__getitem__, set(column.ids.tolist()))))
        admitted = sorted(filter(base.admits, values))[:_MOST_OPTIONS]
        return [base.intersection(_exactly(base.key, {base.key: value})) for value in admitted]


def keeps_minimums(shape: Shape, blueprint: Blueprint, choice: Requirements) -> bool:
    """Whether the pod leaves every value of a choice open wherever the template asks for a minimum of them."""
    return not _over_pinned(shape, blueprint) and _met_by(shape.pod.choice, blueprint, choice) is not None


def mismatches(shape: Shape, blueprint: Blueprint) -> list[Mismatch]:
    """Why no choice of labels suits a pod, for the term that comes closest. Empty if one does."""
    offered = Requirements.of_labels(blueprint.labels.items()).normalised().intersection(blueprint.open)
    wishes = (each.normalised() for each in alternatives(shape.pod.choice))
    found = (offered.mismatches(wish, blueprint.unmentioned | {HOSTNAME}) for wish in wishes)
    return min(found, key=len, default=[]) + _over_pinned(shape, blueprint)


def _over_pinned(shape: Shape, blueprint: Blueprint) -> list[Mismatch]:
    wide = (item for item in blueprint.open if item.min_values > 1 and item.key in shape.pins)
    return [
        Mismatch(MismatchKind.TOO_FEW_VALUES, _exactly(each.key, Requirements((each,)).labels()), each) for each in wide
    ]


def _met_by(wanted: NodeChoice, blueprint: Blueprint, choice: Requirements) -> Requirements | None:
    """The first of a pod's alternatives that a choice meets."""
    labels = {normalise_label(key): value for key, value in blueprint.labels.items()} | choice.labels()
    for wish in (each.normalised() for each in alternatives(wanted)):
        minimums = ((wish.get(item.key), item) for item in choice if item.min_values > 1)
        if all(item.key == HOSTNAME for item in wish.unmet(labels)) and all(
            asked is None or _covers(asked, item) for asked, item in minimums
        ):
            return wish
    return None


def _covers(wide: Requirement, narrow: Requirement) -> bool:
    return narrow.intersection(wide) == narrow


def _exactly(key: str, labels: Labels) -> Requirement:
    return Requirement.of(Expression(key, "In", (labels[key],)) if key in labels else Expression(key, "DoesNotExist"))


def _other_than(wish: Requirement, labels: Labels) -> Requirement:
    """Values that a requirement does not admit, given labels that it does not."""
    if wish.bounds:
        return _exactly(wish.key, labels)
    return Requirement(wish.key, wish.values, not wish.complement, not wish.absent)


def _by_key(items: Iterable[Requirement]) -> dict[str, list[Requirement]]:
    by_key = defaultdict(list)
    for item in dict.fromkeys(items):
        by_key[item.key].append(item)
    return by_key
