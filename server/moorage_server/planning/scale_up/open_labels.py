"""Chooses values for the *open labels* of a node template: those with a choice of values, such as any of three zones.

This works like the requirements of a Karpenter NodePool. Before planning, `choices` lists the combinations of values
that make a difference to the pending pods or to DaemonSets, and scale-up tries each as a type of node. After planning,
`final_requirements` says which values a planned node may still have, so that the caller keeps as much choice as it can.

A requirement's `min_values` is the number of values that must stay possible. A *shape* is a group of equivalent pods.
An *alternative* is a pod's node selector combined with one term of its required node affinity. A label is *pinned* if
its exact value matters to a pod, as the zone does to a pod that is spread over zones.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice, product

from moorage_server.model.base import Labels
from moorage_server.model.pods import NodeConstraints, Pod
from moorage_server.model.requirements import Mismatch, MismatchKind, Requirement, Requirements
from moorage_server.model.selectors import Expression
from moorage_server.planning.scale_up.nodes.label_aliases import LabelAliases
from moorage_server.planning.scale_up.nodes.templates import ResolvedTemplate
from moorage_server.planning.scale_up.shapes import PendingShape, label_alternatives
from moorage_server.plugins.volumes.matching import ZONE
from moorage_server.state.node_table import NodeTable

_MAX_OPTIONS_PER_LABEL = 64


class OpenLabels:
    """Knows what the pending pods and the DaemonSets require of node labels, and chooses values accordingly."""

    def __init__(
        self, shapes: Sequence[PendingShape], daemon_pods: Iterable[Pod], aliases: LabelAliases, nodes: NodeTable
    ) -> None:
        self._aliases, self._nodes = aliases, nodes
        node_choices = dict.fromkeys(shape.pod.node_constraints for shape in shapes)
        of_pods = [alternative for choice in node_choices for alternative in label_alternatives(choice)]
        of_daemons = [alternative for pod in daemon_pods for alternative in label_alternatives(pod.node_constraints)]
        self._pod_alternatives = list(
            dict.fromkeys(alternative.normalised(aliases.standard) for alternative in of_pods)
        )
        self._pod_requirements = _by_key(self._pod_alternatives)
        self._daemon_requirements = _by_key(
            Requirements((requirement,)).normalised(aliases.standard)
            for alternative in of_daemons
            for requirement in alternative
        )
        self._pinned = {key for shape in shapes for key in shape.pinned_labels}
        keys = {requirement.key for alternative in of_daemons for requirement in alternative}
        keys.update(key for shape in shapes for key in shape.label_keys)
        self._alias_keys = {key for key in keys if aliases.source(key) != key}
        """The keys in use whose values follow from another label, such as beta.kubernetes.io/arch."""

    def choices(self, template: ResolvedTemplate, max_choices: int) -> list[Requirements]:
        """The ways to narrow a template's open labels that are worth trying, the least narrow first.

        If there would be more than `max_choices` combinations, it gives only those that some pod asks for.
        """
        offered = [template.open.get(key) or Requirement(key) for key in sorted(template.open_keys)]
        options = [self._options(requirement) for requirement in offered]
        if math.prod(map(len, options)) <= max_choices:
            return [Requirements.all_of(combination) for combination in product(*options)]
        choices = []
        for alternative in (Requirements(), *self._pod_alternatives):
            wanted = Requirements(tuple(item for item in alternative if item.key in template.open_keys))
            if template.open.mismatches(wanted, template.unmentioned):
                continue
            narrowed = template.open.narrowed(wanted, template.unmentioned)
            values = [self._single_values(narrowed.get(item.key) or item) or [item] for item in offered]
            for combination in islice(product(*values), max_choices):
                choices.append(narrowed.intersection(Requirements.all_of(combination)))
        return list(dict.fromkeys(choices))

    def node_labels(self, template: ResolvedTemplate, choice: Requirements) -> dict[str, str]:
        """A new node's labels. A label is also set under the other keys by which the pods know it."""
        return template.labels_with(choice, self._alias_keys)

    def final_requirements(
        self, template: ResolvedTemplate, choice: Requirements, shapes: Iterable[PendingShape]
    ) -> Requirements:
        """What a node with these pods requires of its open labels. Any such values serve as well as `choice`."""
        labels, keys = choice.labels(), template.open_keys
        fixed = [key for key, _ in template.spec.new_domains]
        if fixed and (zone := choice.get(ZONE)) and zone.min_values <= 1 and ZONE in labels:
            fixed.append(ZONE)  # All the nodes of a new rack stand in one zone.
        requirements = template.open.intersection(Requirements.of_labels((key, labels[key]) for key in fixed))
        for shape in shapes:
            wanted = _alternative_met(shape.pod.node_constraints, template, choice) or Requirements()
            pinned = Requirements.all_of(_same_value(key, labels) for key in shape.pinned_labels & keys)
            requirements = requirements.narrowed(wanted.intersection(pinned), template.unmentioned)
        # Rule out values that would change which DaemonSets run on the node, since the plan counted their resources.
        for key in sorted(keys):
            for of_daemon in self._daemon_requirements.get(key, ()):
                matches = of_daemon.admits(labels.get(key))
                same_result = Requirements((of_daemon if matches else _negation(of_daemon, labels),))
                if not requirements.mismatches(same_result, template.unmentioned):
                    requirements = requirements.narrowed(same_result, template.unmentioned)
        return requirements

    def _options(self, offered: Requirement) -> list[Requirement]:
        """The ways to narrow one open label that make a difference to some pod, starting with `offered` itself."""
        wanted = list(self._pod_requirements.get(offered.key, ()))
        if offered.finite_values:
            # Try the values with and without each DaemonSet, since it takes room on the node.
            for of_daemon in self._daemon_requirements.get(offered.key, ()):
                matching = frozenset(filter(of_daemon.admits, offered.finite_values))
                wanted += [of_daemon, Requirement(offered.key, matching)]
        # Intersections let pods with different requirements share a node.
        options = {offered}
        for requirement in wanted:
            to_narrow = options if len(options) < _MAX_OPTIONS_PER_LABEL else {offered}
            narrowed = [option.intersection(requirement) for option in to_narrow]
            options |= {option for option in narrowed if not option.is_empty and option.has_enough_values}
        if offered.min_values > 1:
            narrowest = [one for one in options if not any(other != one and _includes(one, other) for other in options)]
            return list(dict.fromkeys([offered, *sorted(narrowest, key=lambda option: str(option.expressions()))]))
        # Without a minimum, only the value that the node ends up with matters, so one option for each value is enough.
        by_value: dict[str | None, Requirement] = {}
        for option in (offered, *sorted([*options, *self._single_values(offered)], key=str)):
            by_value.setdefault(None if option.absent else option.any_value(), option)
        return list(by_value.values())

    def _single_values(self, offered: Requirement) -> list[Requirement]:
        """One requirement for each value on offer, if the label's exact value matters to some pod.

        If infinitely many values are on offer, it takes those that the cluster's nodes have or its volumes ask for.
        """
        if offered.key not in self._pinned or offered.min_values > 1:
            return []
        values = offered.finite_values
        if values is None:
            column = self._nodes.label(offered.key)
            values = frozenset(filter(None, (column.values[value_id] for value_id in set(column.ids.tolist()))))
            for key, wanted in self._aliases.storage_labels.items():
                if self._aliases.standard(key) == offered.key:
                    values = values.union(wanted)
        admitted = sorted(filter(offered.admits, values))[:_MAX_OPTIONS_PER_LABEL]
        return [offered.intersection(_same_value(offered.key, {offered.key: value})) for value in admitted]


def keeps_min_values(shape: PendingShape, template: ResolvedTemplate, choice: Requirements) -> bool:
    """Whether the pod accepts every value of a choice, for each label on which the template sets `min_values`."""
    if _pinned_despite_min_values(shape, template):
        return False
    return _alternative_met(shape.pod.node_constraints, template, choice) is not None


def label_mismatches(shape: PendingShape, template: ResolvedTemplate) -> list[Mismatch]:
    """Why no choice of labels suits a pod, for the node affinity term that comes closest. Empty if some choice does."""
    aliases = template.aliases
    offered = Requirements.of_labels(template.labels.items()).normalised(aliases.standard).intersection(template.open)
    undecided = template.unmentioned.union(template.own_labels, template.alias_keys.difference(template.labels))
    offered = offered.intersection(Requirements.of_labels((key, "new") for key, _ in template.spec.new_domains))
    by_alternative = (
        offered.mismatches(alternative.normalised(aliases.standard), undecided)
        for alternative in label_alternatives(shape.pod.node_constraints)
    )
    return min(by_alternative, key=len, default=[]) + _pinned_despite_min_values(shape, template)


def _pinned_despite_min_values(shape: PendingShape, template: ResolvedTemplate) -> list[Mismatch]:
    """The labels for which the pod needs one exact value, while the template must keep several possible."""
    return [
        Mismatch(MismatchKind.TOO_FEW_VALUES, _same_value(offered.key, Requirements((offered,)).labels()), offered)
        for offered in template.open
        if offered.min_values > 1 and offered.key in shape.pinned_labels
    ]


def _alternative_met(of_pod: NodeConstraints, template: ResolvedTemplate, choice: Requirements) -> Requirements | None:
    """The first of a pod's node affinity alternatives that a choice of labels meets, ignoring per-node labels."""
    keys = (each.key for alternative in label_alternatives(of_pod) for each in alternative)
    labels = template.aliases.standardised(template.labels_with(choice, keys))
    with_minimum = [chosen for chosen in choice if chosen.min_values > 1]
    for alternative in label_alternatives(of_pod):
        wanted = alternative.normalised(template.aliases.standard)
        if any(unmet.key not in template.own_labels for unmet in wanted.unmet(labels)):
            continue
        pairs = ((wanted.get(chosen.key), chosen) for chosen in with_minimum)
        if all(required is None or _includes(required, chosen) for required, chosen in pairs):
            return wanted
    return None


def _includes(wide: Requirement, narrow: Requirement) -> bool:
    return narrow.intersection(wide) == narrow


def _same_value(key: str, labels: Labels) -> Requirement:
    """Requires a label to have the value that it has in `labels`, or to be absent if it is absent there."""
    return Requirement.of(Expression(key, "In", (labels[key],)) if key in labels else Expression(key, "DoesNotExist"))


def _negation(requirement: Requirement, labels: Labels) -> Requirement:
    """Admits only values that `requirement` rejects. `labels` must not meet `requirement`."""
    if requirement.bounds:
        # The opposite of a range of numbers is not one requirement, so keep to the value that is known to be outside.
        return _same_value(requirement.key, labels)
    return Requirement(requirement.key, requirement.values, not requirement.complement, not requirement.absent)


def _by_key(alternatives: Iterable[Requirements]) -> dict[str, list[Requirement]]:
    """The distinct requirements on each label."""
    by_key = defaultdict(list)
    for requirement in dict.fromkeys(requirement for alternative in alternatives for requirement in alternative):
        by_key[requirement.key].append(requirement)
    return by_key
