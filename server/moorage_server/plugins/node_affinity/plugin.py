"""Node name, cordons, taints, node selector and node affinity: the rules that read only the node itself."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from moorage_server.model import taints
from moorage_server.model.label_names import suggest_label
from moorage_server.model.node_selection import selects, term_requirements
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import Cause, Code, Reason
from moorage_server.model.requirements import Requirement
from moorage_server.model.selectors import NodeSelector, NodeSelectorTerm, Taint
from moorage_server.plugins.base import Context, Plugin
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask, Scores
from moorage_server.state.node_table import NodeState

_CORDONED = Cause(Code.NODE_UNSCHEDULABLE, "", "are cordoned")
_SOFT = ("PreferNoSchedule",)
_AFFINITY_WEIGHT = 200
_TAINT_WEIGHT = 300


class NodeAffinity(Plugin):
    __slots__ = ("_choice", "_pinned", "_state")
    modelled = True

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> NodeAffinity:
        return cls(pod, context.state)

    def __init__(self, pod: Pod, state: ClusterState) -> None:
        self._choice, self._pinned, self._state = pod.choice, pod.node, state

    def filter(self, mask: Mask) -> None:
        mask &= self._state.masks.remember(self._choice, self._allowed)
        if self._pinned:
            mask &= self._state.nodes.named((self._pinned,))

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        nodes, masks, choice = self._state.nodes, self._state.masks, self._choice
        if self._pinned:
            yield self._not_named(), nodes.named((self._pinned,))
        yield _CORDONED, self._uncordoned()
        kinds = nodes.taints()
        first = [kind and next(iter(taints.untolerated(kind[0], choice.tolerations)), None) for kind in kinds.values]
        for taint in sorted(set(filter(None, first)), key=taints.describe):
            yield _tainted(taint), np.array([each != taint for each in first]).take(kinds.ids)
        for key, value in choice.selector:
            yield self._lacking(key, value), masks.label_equals(key, value)
        if choice.required is not None:
            yield from self._affinity_steps(choice.required)

    def explain(self, node: NodeState) -> list[Reason]:
        choice, observed, reasons = self._choice, node.existing, []
        if self._pinned and self._pinned != node.name:
            reasons.append(Reason(self._not_named(), f"the pod names node {self._pinned}"))
        if observed.unschedulable and not self._tolerates_cordon():
            reasons.append(Reason(_CORDONED, "it is cordoned"))
        for taint in taints.untolerated(observed.taints, choice.tolerations):
            reasons.append(Reason(_tainted(taint), f"the pod does not tolerate its taint {taints.describe(taint)}"))
        for key, value in choice.selector:
            if observed.meta.labels.get(key) != value:
                reasons.append(Reason(self._lacking(key, value), f"wants {key}={value}, {_label_of(observed, key)}"))
        if choice.required is not None and not selects(choice.required, observed):
            misses = " or ".join(_term_miss(term, observed) for term in choice.required.terms)
            reasons.append(Reason(_no_term(choice.required), f"node affinity wants {misses}"))
        return reasons

    def scores(self, feasible: Mask) -> Iterator[tuple[str, Scores]]:
        masks, choice = self._state.masks, self._choice
        if choice.preferred:
            weights = masks.remember(("preferred", choice.preferred), self._preferred_weights)
            yield "node-affinity", weights * np.float32(_AFFINITY_WEIGHT / max((weights * feasible).max(), 1))
        for counts in masks.remember(("soft taints", choice.tolerations), self._soft_taints):
            if most := (counts * feasible).max():
                yield "taints", _TAINT_WEIGHT - counts * np.float32(_TAINT_WEIGHT / most)

    def _allowed(self) -> Mask:
        masks = self._state.masks
        return masks.chosen(self._choice) & masks.tolerated(self._choice.tolerations) & self._uncordoned()

    def _tolerates_cordon(self) -> bool:
        return not taints.untolerated((taints.UNSCHEDULABLE,), self._choice.tolerations)

    def _uncordoned(self) -> Mask:
        nodes = self._state.nodes
        if self._tolerates_cordon():
            return nodes.alive
        return self._state.masks.remember("uncordoned", lambda: nodes.taints().where(lambda k: not (k and k[1])))

    def _affinity_steps(self, required: NodeSelector) -> Iterator[tuple[Cause, Mask]]:
        masks = self._state.masks
        if len(required.terms) == 1 and (parts := term_requirements(required.terms[0])):
            for requirement in parts[0]:
                phrase = f"do not meet node affinity {requirement}{self._hint_for(requirement)}"
                yield Cause(Code.NODE_AFFINITY, requirement.key, phrase), masks.requirement(requirement)
            if not parts[1].items:
                return
        yield _no_term(required), masks.selector(required)

    def _preferred_weights(self) -> Scores:
        weights = np.zeros(self._state.nodes.size, np.float32)
        for weight, term in self._choice.preferred:
            weights += np.float32(weight) * self._state.masks.term(term)
        return weights

    def _soft_taints(self) -> tuple[Scores, ...]:
        """How many PreferNoSchedule taints each node has against the pod; nothing if no node has any."""
        kinds, tolerations = self._state.nodes.taints(), self._choice.tolerations
        counts = [len(taints.untolerated(kind[0], tolerations, _SOFT)) if kind else 0 for kind in kinds.values]
        return (np.array(counts, np.float32).take(kinds.ids),) if any(counts) else ()

    def _not_named(self) -> Cause:
        absent = "" if self._state.nodes.find(self._pinned) else ", and which does not exist"
        return Cause(Code.NODE_NAME, self._pinned, f"are not {self._pinned}, which the pod names{absent}")

    def _lacking(self, key: str, value: str) -> Cause:
        return Cause(Code.NODE_SELECTOR, key, f"lack label {key}={value}{self._hint(key)}")

    def _hint_for(self, requirement: Requirement) -> str:
        return "" if requirement.admits(None) else self._hint(requirement.key)

    def _hint(self, key: str) -> str:
        def known() -> frozenset[str]:
            return frozenset(name for node in self._state.objects(Node).values() for name in node.meta.labels)

        def hint() -> str:
            meant = suggest_label(key, self._state.masks.remember("label keys", known))
            return f" (no node has that key; did you mean {meant}?)" if meant else ""

        return "" if self._state.nodes.label(key).ids.any() else self._state.masks.remember(("hint", key), hint)


def _tainted(taint: Taint) -> Cause:
    return Cause(Code.TAINT, taint.key, f"have untolerated taint {taints.describe(taint)}")


def _no_term(required: NodeSelector) -> Cause:
    many = len(required.terms) > 1
    return Cause(Code.NODE_AFFINITY, "", f"do not meet {'any term of the' if many else 'the'} pod's node affinity")


def _label_of(node: Node, key: str) -> str:
    value = node.meta.labels.get(key)
    return "and it has no such label" if value is None else f"and it has {key}={value}"


def _term_miss(term: NodeSelectorTerm, node: Node) -> str:
    parts = term_requirements(term)
    if parts is None:
        return "a term that no node can meet"
    unmet = parts[0].unmet(node.meta.labels)
    return f"{unmet[0]}, {_label_of(node, unmet[0].key)}" if unmet else str(parts[1])
