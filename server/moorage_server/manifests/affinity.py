"""Reads a pod's nodeSelector, node affinity, tolerations, pod affinity and topology spread constraints."""

from __future__ import annotations

from moorage_server.manifests.fields import Fields, interned, memoised
from moorage_server.manifests.metadata import read_labels
from moorage_server.manifests.names import DNS_LABEL, LABEL_KEY
from moorage_server.manifests.selectors import (
    label_selector,
    node_selector,
    node_selector_term,
    node_toleration,
    selector_of,
)
from moorage_server.model.base import Value
from moorage_server.model.errors import quote
from moorage_server.model.pods import AffinityTerm, NodeConstraints, PodTopologyRules, SpreadConstraint
from moorage_server.model.selectors import Expression, LabelSelector, NodeSelectorTerm, Toleration

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_POLICIES = ("Honor", "Ignore")
_TERM_FIELDS = frozenset(
    {"labelSelector", "namespaces", "topologyKey", "namespaceSelector", "matchLabelKeys", "mismatchLabelKeys"}
)
_SPREAD_FIELDS = frozenset({
    "maxSkew", "topologyKey", "whenUnsatisfiable", "labelSelector", "minDomains", "nodeAffinityPolicy",
    "nodeTaintsPolicy", "matchLabelKeys",
})  # fmt: skip
_DEFAULT_TOLERATIONS = tuple(
    Toleration(f"node.kubernetes.io/{state}", "Exists", "", "NoExecute", 300) for state in ("not-ready", "unreachable")
)


class OwningPod(Value, frozen=True):
    """What is needed from a pod's metadata to read its affinity terms and spread constraints."""

    namespace: str
    accepted: bool = False
    """Whether the pod may be an old one, which the API server lets keep an invalid selector in a spread constraint."""
    labels: tuple[tuple[str, str], ...] = ()
    """Needed only to resolve matchLabelKeys and mismatchLabelKeys."""
    from_api_server: bool = False


@memoised
def read_node_constraints(spec: Fields) -> NodeConstraints:
    affinity = spec.child("affinity").child("nodeAffinity")
    affinity.allow_only({_REQUIRED, _PREFERRED})
    tolerations = [node_toleration(each) for each in spec.children("tolerations")]
    # As in the DefaultTolerationSeconds admission plugin. A toleration with an empty key covers every taint.
    covered = {each.key for each in tolerations if each.effect in ("", "NoExecute")}
    if "" not in covered:
        tolerations += [each for each in _DEFAULT_TOLERATIONS if each.key not in covered]
    constraints = NodeConstraints(
        selector=tuple(sorted(read_labels(spec.child("nodeSelector")).items())),
        required=affinity.optional(_REQUIRED, node_selector),
        preferred=tuple(map(_preferred_node_term, affinity.children(_PREFERRED))),
        tolerations=tuple(tolerations),
    )
    return interned(constraints)


@memoised
def read_topology(spec: Fields, pod: OwningPod) -> PodTopologyRules | None:
    """The pod affinity, anti-affinity and spread constraints of a pod's spec, or None if it has none."""
    affinity = spec.child("affinity")
    affinity.allow_only({"nodeAffinity", "podAffinity", "podAntiAffinity"})
    required, preferred = _pod_affinity_terms(affinity.child("podAffinity"), pod)
    required_anti, preferred_anti = _pod_affinity_terms(affinity.child("podAntiAffinity"), pod)
    spread = tuple(_spread_constraint(each, pod) for each in spec.children("topologySpreadConstraints"))
    identities = (f"{each.topology_key}, {'DoNotSchedule' if each.required else 'ScheduleAnyway'}" for each in spread)
    spec.require_unique("topologySpreadConstraints", identities)
    if not (required or required_anti or preferred or preferred_anti or spread):
        return None
    return interned(PodTopologyRules(required, required_anti, preferred, preferred_anti, spread))


def _preferred_node_term(fields: Fields) -> tuple[int, NodeSelectorTerm]:
    fields.allow_only({"weight", "preference"})
    return fields.integer("weight", 1, 100), node_selector_term(fields.child("preference"))


def _pod_affinity_terms(fields: Fields, pod: OwningPod) -> tuple[tuple[AffinityTerm, ...], tuple[AffinityTerm, ...]]:
    """The required terms and the preferred terms of a podAffinity or podAntiAffinity."""
    fields.allow_only({_REQUIRED, _PREFERRED})
    preferred = []
    for each in fields.children(_PREFERRED):
        each.allow_only({"weight", "podAffinityTerm"})
        preferred.append(_pod_affinity_term(each.child("podAffinityTerm"), pod, each.integer("weight", 1, 100)))
    return tuple(_pod_affinity_term(each, pod, weight=0) for each in fields.children(_REQUIRED)), tuple(preferred)


def _pod_affinity_term(fields: Fields, pod: OwningPod, weight: int) -> AffinityTerm:
    fields.allow_only(_TERM_FIELDS)
    for key in set(fields.texts("matchLabelKeys")).intersection(fields.texts("mismatchLabelKeys")):
        fields.refuse("matchLabelKeys", f"{quote(key)} is also in mismatchLabelKeys", "keep it in one of them")
    selector = fields.optional("labelSelector", label_selector)
    for key, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn")):
        # The API server merges these once, at creation, and does not follow labels that change later.
        selector = _merge_label_keys(selector, fields, key, operator, pod, keep_merged=pod.from_api_server)
    namespaces = frozenset(fields.check_format("namespaces", name, DNS_LABEL) for name in fields.texts("namespaces"))
    namespace_selector = fields.optional("namespaceSelector", label_selector)
    if not namespaces and namespace_selector is None:
        namespaces = frozenset([pod.namespace])
    return AffinityTerm(fields.name("topologyKey", LABEL_KEY), selector, namespaces, namespace_selector, weight)


def _spread_constraint(fields: Fields, pod: OwningPod) -> SpreadConstraint:
    fields.allow_only(_SPREAD_FIELDS)
    required = fields.enum("whenUnsatisfiable", ("DoNotSchedule", "ScheduleAnyway")) == "DoNotSchedule"
    if fields.has("minDomains") and not required:
        fields.refuse("minDomains", "is set with ScheduleAnyway", "remove it, or use DoNotSchedule")
    return SpreadConstraint(
        topology_key=fields.required_text("topologyKey"),
        max_skew=fields.integer("maxSkew", 1),
        required=required,
        selector=_spread_selector(fields, pod),
        min_domains=fields.integer("minDomains", 1, default=1),
        honour_affinity=fields.enum("nodeAffinityPolicy", _POLICIES, "Honor") == "Honor",
        honour_taints=fields.enum("nodeTaintsPolicy", _POLICIES, "Ignore") == "Honor",
    )


def _spread_selector(fields: Fields, pod: OwningPod) -> LabelSelector | None:
    """An invalid selector in an old pod is unsupported. That does not matter once the pod is bound."""
    errors: list[str] = []
    if pod.accepted:
        fields = fields.with_values(fields.values)
        fields.ignored_errors = errors
    selector = fields.optional("labelSelector", label_selector)
    selector = _merge_label_keys(selector, fields, "matchLabelKeys", "In", pod, keep_merged=False)
    if errors:
        fields.report_unsupported("labelSelector")
        return None
    return selector


def _merge_label_keys(
    selector: LabelSelector | None, fields: Fields, field: str, operator: str, pod: OwningPod, *, keep_merged: bool
) -> LabelSelector | None:
    """Add to the selector an expression for each of the pod's labels that `field`, such as matchLabelKeys, lists.

    With `keep_merged`, a key that the API server has already merged into the selector is left as it is.
    """
    keys = {fields.check_format(field, key, LABEL_KEY) for key in fields.texts(field)}
    if not keys:
        return selector
    if selector is None:
        fields.refuse(field, "is set without a labelSelector", "add one; {} selects every pod")
        return None
    if keep_merged:
        keys -= {each.key for each in selector.expressions if each.operator == operator and len(each.values) == 1}
    added = [Expression(key, operator, (value,)) for key, value in pod.labels if key in keys]
    return selector_of([*selector.expressions, *added])
