"""The plugin for node name, cordons, taints, node selector and node affinity, which read only the Node object.

It does the work of kube-scheduler's NodeName, NodeUnschedulable, TaintToleration and NodeAffinity. A row is a node's
index in the NumPy arrays, a mask has one boolean for each row, and `masks.cached` caches a result until a node changes.
A Cause's phrase follows a count of nodes, as in "3 are cordoned", and a Reason describes one node.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from moorage_server.model import taints
from moorage_server.model.label_names import suggest_label
from moorage_server.model.node_selection import selects, term_requirements
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import Cause, CauseCode, Reason
from moorage_server.model.requirements import Requirement
from moorage_server.model.selectors import NodeSelector, NodeSelectorTerm, Taint
from moorage_server.plugins.base import Context, Plugin
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Ids, Mask, Scores
from moorage_server.state.node_table import NodeState

_CORDONED = Cause(CauseCode.NODE_UNSCHEDULABLE, "", "are cordoned")
_PREFER_NO_SCHEDULE = ("PreferNoSchedule",)
_AFFINITY_WEIGHT = 200
"""The most points that a score can give: 100 times kube-scheduler's default weight for it, here and below."""
_TAINT_WEIGHT = 300


class NodeAffinity(Plugin):
    __slots__ = ("_constraints", "_node_name", "_state")
    modelled = True  # The shortcuts of the gang search and the planners account for this rule.

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> NodeAffinity:
        return cls(pod, context.state)

    def __init__(self, pod: Pod, state: ClusterState) -> None:
        self._constraints = pod.node_constraints
        """The pod's node selector, node affinity and tolerations."""
        self._node_name = pod.node
        self._state = state

    def filter(self, mask: Mask) -> None:
        mask &= self._state.masks.cached(self._constraints, self._allowed_rows)
        if self._node_name:
            mask &= self._state.nodes.named((self._node_name,))

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        nodes, masks, constraints = self._state.nodes, self._state.masks, self._constraints
        if self._node_name:
            yield self._not_the_named_node(), nodes.named((self._node_name,))
        yield _CORDONED, self._rows_passing_cordon()
        yield from self._taint_checks()
        for key, value in constraints.selector:
            yield self._missing_label(key, value), masks.label_equals(key, value)
        if constraints.required is not None:
            yield from self._affinity_checks(constraints.required)

    def explain(self, node: NodeState) -> list[Reason]:
        constraints, node_object, reasons = self._constraints, node.existing, []
        if self._node_name and self._node_name != node.name:
            reasons.append(Reason(self._not_the_named_node(), f"the pod names node {self._node_name}"))
        if node_object.unschedulable and not self._tolerates_cordon():
            reasons.append(Reason(_CORDONED, "it is cordoned"))
        for taint in taints.untolerated(node_object.taints, constraints.tolerations):
            reasons.append(
                Reason(_untolerated_taint(taint), f"the pod does not tolerate its taint {taints.describe(taint)}")
            )
        for key, value in constraints.selector:
            if node_object.meta.labels.get(key) != value:
                reasons.append(
                    Reason(self._missing_label(key, value), f"wants {key}={value}, {_describe_label(node_object, key)}")
                )
        if constraints.required is not None and not selects(constraints.required, node_object):
            mismatches = " or ".join(_describe_mismatch(term, node_object) for term in constraints.required.terms)
            reasons.append(Reason(_no_matching_term(constraints.required), f"node affinity wants {mismatches}"))
        return reasons

    def scores(self, feasible: Mask) -> Iterator[tuple[str, Scores]]:
        masks, constraints = self._state.masks, self._constraints
        if constraints.preferred:
            weights = masks.cached(("preferred", constraints.preferred), self._preferred_weights)
            # As in kube-scheduler, both scores are scaled by the highest value among the feasible nodes.
            yield "node-affinity", weights * np.float32(_AFFINITY_WEIGHT / max((weights * feasible).max(), 1))
        counts = masks.cached(("soft taints", constraints.tolerations), self._soft_taint_counts)
        if len(counts) and (highest := (counts * feasible).max()):
            yield "taints", _TAINT_WEIGHT - counts * np.float32(_TAINT_WEIGHT / highest)

    def _allowed_rows(self) -> Mask:
        masks = self._state.masks
        return (
            masks.chosen(self._constraints)
            & masks.tolerated(self._constraints.tolerations)
            & self._rows_passing_cordon()
        )

    def _tolerates_cordon(self) -> bool:
        return not taints.untolerated((taints.UNSCHEDULABLE,), self._constraints.tolerations)

    def _rows_passing_cordon(self) -> Mask:
        nodes = self._state.nodes
        if self._tolerates_cordon():
            return nodes.alive
        return self._state.masks.cached("uncordoned", lambda: nodes.taints().where(_is_uncordoned))

    def _taint_checks(self) -> Iterator[tuple[Cause, Mask]]:
        """One check for each taint. A node is reported only under the first of its taints that is not tolerated."""
        taint_lists, ids = self._taint_lists()
        untolerated = [taints.untolerated(each, self._constraints.tolerations) for each in taint_lists]
        first_taints = [found[0] if found else None for found in untolerated]
        for taint in sorted(set(filter(None, first_taints)), key=taints.describe):
            yield _untolerated_taint(taint), np.array([first != taint for first in first_taints]).take(ids)

    def _taint_lists(self) -> tuple[list[tuple[Taint, ...]], Ids]:
        """The few distinct lists of taints that nodes have, and each row's position among those lists."""
        column = self._state.nodes.taints()
        # Each value is a node's taints and whether it is cordoned. None counts as neither.
        values = [value or ((), False) for value in column.values]
        return [node_taints for node_taints, _cordoned in values], column.ids

    def _affinity_checks(self, required: NodeSelector) -> Iterator[tuple[Cause, Mask]]:
        """With a single term, each label requirement is a check of its own, so that a refusal can name the label."""
        masks = self._state.masks
        if len(required.terms) == 1 and (requirements := term_requirements(required.terms[0])):
            on_labels, on_fields = requirements
            for requirement in on_labels:
                phrase = f"do not meet node affinity {requirement}{self._requirement_hint(requirement)}"
                yield Cause(CauseCode.NODE_AFFINITY, requirement.key, phrase), masks.requirement(requirement)
            if not on_fields.items:
                return
        yield _no_matching_term(required), masks.selector(required)

    def _preferred_weights(self) -> Scores:
        weights = np.zeros(self._state.nodes.size, np.float32)
        for weight, term in self._constraints.preferred:
            weights += np.float32(weight) * self._state.masks.term(term)
        return weights

    def _soft_taint_counts(self) -> Scores:
        """Each node's number of untolerated PreferNoSchedule taints. The array is empty if no node has any."""
        taint_lists, ids = self._taint_lists()
        untolerated = [
            taints.untolerated(each, self._constraints.tolerations, _PREFER_NO_SCHEDULE) for each in taint_lists
        ]
        counts = np.array([len(found) for found in untolerated], np.float32)
        return counts.take(ids) if counts.any() else np.zeros(0, np.float32)

    def _not_the_named_node(self) -> Cause:
        absent = "" if self._state.nodes.find(self._node_name) else ", and which does not exist"
        return Cause(CauseCode.NODE_NAME, self._node_name, f"are not {self._node_name}, which the pod names{absent}")

    def _missing_label(self, key: str, value: str) -> Cause:
        return Cause(CauseCode.NODE_SELECTOR, key, f"lack label {key}={value}{self._spelling_hint(key)}")

    def _requirement_hint(self, requirement: Requirement) -> str:
        """A spelling hint, unless a node without the label meets the requirement anyway."""
        return "" if requirement.admits(None) else self._spelling_hint(requirement.key)

    def _spelling_hint(self, key: str) -> str:
        """If no node has this label key but one has a similar key, a suggestion to append to the message."""

        def label_keys() -> frozenset[str]:
            return frozenset(name for node in self._state.objects(Node).values() for name in node.meta.labels)

        def hint() -> str:
            suggestion = suggest_label(key, self._state.masks.cached("label keys", label_keys))
            return f" (no node has that key; did you mean {suggestion}?)" if suggestion else ""

        return "" if self._state.nodes.label(key).ids.any() else self._state.masks.cached(("hint", key), hint)


def _is_uncordoned(taints_and_cordon: tuple[tuple[Taint, ...], bool] | None) -> bool:
    if taints_and_cordon is None:
        return True
    _, cordoned = taints_and_cordon
    return not cordoned


def _untolerated_taint(taint: Taint) -> Cause:
    return Cause(CauseCode.TAINT, taint.key, f"have untolerated taint {taints.describe(taint)}")


def _no_matching_term(required: NodeSelector) -> Cause:
    many = len(required.terms) > 1
    return Cause(CauseCode.NODE_AFFINITY, "", f"do not meet {'any term of the' if many else 'the'} pod's node affinity")


def _describe_label(node: Node, key: str) -> str:
    value = node.meta.labels.get(key)
    return "and it has no such label" if value is None else f"and it has {key}={value}"


def _describe_mismatch(term: NodeSelectorTerm, node: Node) -> str:
    """The first requirement of the term that the node fails, in words."""
    requirements = term_requirements(term)
    if requirements is None:
        return "a term that no node can meet"
    on_labels, on_fields = requirements
    unmet = on_labels.unmet(node.meta.labels)
    return f"{unmet[0]}, {_describe_label(node, unmet[0].key)}" if unmet else str(on_fields)
