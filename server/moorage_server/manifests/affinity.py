"""A pod's rules about nodes and about other pods."""

from __future__ import annotations

from moorage_server.manifests.fields import Fields, interned, memoised
from moorage_server.manifests.metadata import read_labels
from moorage_server.manifests.names import DNS_LABEL, KEY
from moorage_server.manifests.selectors import (
    label_selector,
    node_selector,
    node_selector_term,
    node_toleration,
    selector_of,
)
from moorage_server.model.base import Value
from moorage_server.model.errors import quote
from moorage_server.model.pods import AffinityTerm, NodeChoice, SpreadConstraint, Topology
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


class Subject(Value, frozen=True):
    """What the rules need to know about the pod that they belong to."""

    namespace: str
    labels: tuple[tuple[str, str], ...] = ()
    from_api_server: bool = False


@memoised
def read_choice(spec: Fields) -> NodeChoice:
    affinity = spec.child("affinity").child("nodeAffinity")
    affinity.only({_REQUIRED, _PREFERRED})
    tolerations = [node_toleration(each) for each in spec.children("tolerations")]
    covered = {each.key for each in tolerations if each.effect in ("", "NoExecute")}
    if "" not in covered:
        tolerations += [each for each in _DEFAULT_TOLERATIONS if each.key not in covered]
    choice = NodeChoice(
        tuple(sorted(read_labels(spec.child("nodeSelector")).items())),
        affinity.optional(_REQUIRED, node_selector),
        tuple(map(_preference, affinity.children(_PREFERRED))),
        tuple(tolerations),
    )
    return interned(choice)


@memoised
def read_topology(spec: Fields, subject: Subject) -> Topology | None:
    affinity = spec.child("affinity")
    affinity.only({"nodeAffinity", "podAffinity", "podAntiAffinity"})
    near, rather_near = _terms(affinity.child("podAffinity"), subject)
    apart, rather_apart = _terms(affinity.child("podAntiAffinity"), subject)
    spread = tuple(_spread(each, subject) for each in spec.children("topologySpreadConstraints"))
    kinds = (f"{each.topology_key}, {'DoNotSchedule' if each.required else 'ScheduleAnyway'}" for each in spread)
    spec.distinct("topologySpreadConstraints", kinds)
    parts = near, apart, rather_near, rather_apart, spread
    return interned(Topology(*parts)) if any(parts) else None


def _preference(fields: Fields) -> tuple[int, NodeSelectorTerm]:
    fields.only({"weight", "preference"})
    return fields.integer("weight", 1, 100), node_selector_term(fields.child("preference"))


def _terms(fields: Fields, subject: Subject) -> tuple[tuple[AffinityTerm, ...], tuple[AffinityTerm, ...]]:
    fields.only({_REQUIRED, _PREFERRED})
    preferred = []
    for each in fields.children(_PREFERRED):
        each.only({"weight", "podAffinityTerm"})
        preferred.append(_term(each.child("podAffinityTerm"), subject, each.integer("weight", 1, 100)))
    return tuple(_term(each, subject, 0) for each in fields.children(_REQUIRED)), tuple(preferred)


def _term(fields: Fields, subject: Subject, weight: int) -> AffinityTerm:
    fields.only(_TERM_FIELDS)
    for key in set(fields.texts("matchLabelKeys")).intersection(fields.texts("mismatchLabelKeys")):
        fields.refuse("matchLabelKeys", f"{quote(key)} is also in mismatchLabelKeys", "keep it in one of them")
    selector = fields.optional("labelSelector", label_selector)
    for key, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn")):
        # The API server merges these once, at creation, and does not follow labels that change later.
        selector = _merge(selector, fields, key, operator, subject, keep_merged=subject.from_api_server)
    namespaces = frozenset(fields.check("namespaces", name, DNS_LABEL) for name in fields.texts("namespaces"))
    namespace_selector = fields.optional("namespaceSelector", label_selector)
    if not namespaces and namespace_selector is None:
        namespaces = frozenset([subject.namespace])
    return AffinityTerm(fields.name("topologyKey", KEY), selector, namespaces, namespace_selector, weight)


def _spread(fields: Fields, subject: Subject) -> SpreadConstraint:
    fields.only(_SPREAD_FIELDS)
    required = fields.choice("whenUnsatisfiable", ("DoNotSchedule", "ScheduleAnyway")) == "DoNotSchedule"
    if fields.has("minDomains") and not required:
        fields.refuse("minDomains", "is set with ScheduleAnyway", "remove it, or use DoNotSchedule")
    selector = fields.optional("labelSelector", label_selector)
    return SpreadConstraint(
        fields.required_text("topologyKey"),
        fields.integer("maxSkew", 1),
        required,
        _merge(selector, fields, "matchLabelKeys", "In", subject, keep_merged=False),
        fields.integer("minDomains", 1, default=1),
        fields.choice("nodeAffinityPolicy", _POLICIES, "Honor") == "Honor",
        fields.choice("nodeTaintsPolicy", _POLICIES, "Ignore") == "Honor",
    )


def _merge(
    selector: LabelSelector | None, fields: Fields, field: str, operator: str, subject: Subject, *, keep_merged: bool
) -> LabelSelector | None:
    keys = {fields.check(field, key, KEY) for key in fields.texts(field)}
    if not keys:
        return selector
    if selector is None:
        fields.refuse(field, "is set without a labelSelector", "add one; {} selects every pod")
        return None
    if keep_merged:
        keys -= {each.key for each in selector.expressions if each.operator == operator and len(each.values) == 1}
    added = [Expression(key, operator, (value,)) for key, value in subject.labels if key in keys]
    return selector_of([*selector.expressions, *added])
