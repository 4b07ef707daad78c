"""Reads Kueue's ClusterQueues, LocalQueues, Cohorts, ResourceFlavors, WorkloadPriorityClasses and Workloads.

A field that Moorage cannot evaluate, such as a queue's admission checks, does not make the object invalid: beside a
running Kueue it concerns no pod that Kueue has admitted. It is collected, and the other pods of the queue are refused.
"""

from __future__ import annotations

from moorage_server.manifests.fields import INT32_MIN, Fields
from moorage_server.manifests.metadata import read_labels
from moorage_server.manifests.names import LABEL_KEY, SUBDOMAIN
from moorage_server.manifests.selectors import NODE_EFFECTS, label_selector, node_toleration, taint
from moorage_server.model.base import Meta
from moorage_server.model.errors import quote
from moorage_server.model.quantity import NANO
from moorage_server.model.queues import (
    ClusterQueue,
    Cohort,
    FlavorFungibility,
    KueueWorkload,
    LocalQueue,
    QueuePreemption,
    ResourceFlavor,
    ResourceGroup,
    ResourceQuota,
    WorkloadAdmission,
    WorkloadPriorityClass,
)

_MAX_GROUPS, _MAX_ENTRIES, _MAX_TAINTS = 16, 64, 8
_STOP_POLICIES = ("None", "Hold", "HoldAndDrain")
_USAGE_BASED = "UsageBasedAdmissionFairSharing"
_QUEUE_FIELDS = (
    "resourceGroups", "namespaceSelector", "queueingStrategy", "flavorFungibility", "preemption", "stopPolicy",
    "fairSharing", "admissionScope",
)  # fmt: skip


def read_cluster_queue(root: Fields, meta: Meta, packed: bytes) -> ClusterQueue:
    is_v1beta1 = root.text("apiVersion").endswith("/v1beta1")
    cohort, other = ("cohort", "cohortName") if is_v1beta1 else ("cohortName", "cohort")
    spec = _spec(root, cohort, *_QUEUE_FIELDS)
    if spec.has(other):
        spec.refuse(other, "is not a field in this apiVersion", f"write {cohort}")
    scope = _only(spec.child("admissionScope"), "admissionMode")
    by_usage = scope.enum("admissionMode", (_USAGE_BASED, "NoAdmissionFairSharing"), "") == _USAGE_BASED
    return ClusterQueue(
        meta,
        packed,
        parent=spec.optional_name(cohort, SUBDOMAIN),
        groups=_resource_groups(spec),
        namespaces=spec.optional("namespaceSelector", label_selector),
        stop_policy=spec.enum("stopPolicy", _STOP_POLICIES, "None"),
        fungibility=_fungibility(spec.child("flavorFungibility")),
        strict_fifo=spec.enum("queueingStrategy", ("StrictFIFO", "BestEffortFIFO"), "BestEffortFIFO") == "StrictFIFO",
        preemption=_preemption(spec.child("preemption")),
        weight=_weight(spec),
        unsupported=spec.unsupported_paths("spec") + (("spec.admissionScope.admissionMode",) if by_usage else ()),
    )


def read_cohort(root: Fields, meta: Meta, packed: bytes) -> Cohort:
    spec = _spec(root, "parentName", "resourceGroups", "fairSharing")
    parent = spec.optional_name("parentName", SUBDOMAIN)
    return Cohort(meta, packed, parent, _resource_groups(spec), _weight(spec), spec.unsupported_paths("spec"))


def read_local_queue(root: Fields, meta: Meta, packed: bytes) -> LocalQueue:
    spec = _spec(root, "clusterQueue", "stopPolicy", "fairSharing")
    name, stop_policy = spec.optional_name("clusterQueue", SUBDOMAIN), spec.enum("stopPolicy", _STOP_POLICIES, "None")
    return LocalQueue(meta, packed, name, stop_policy, _weight(spec), spec.unsupported_paths("spec"))


def read_flavor(root: Fields, meta: Meta, packed: bytes) -> ResourceFlavor:
    spec = _spec(root, "nodeLabels", "nodeTaints", "tolerations", "topologyName")
    return ResourceFlavor(
        meta,
        packed,
        node_labels=read_labels(spec.child("nodeLabels")),
        taints=tuple([taint(each, NODE_EFFECTS) for each in spec.children("nodeTaints", _MAX_TAINTS)]),
        tolerations=tuple(map(node_toleration, spec.children("tolerations", _MAX_TAINTS))),
        topology=spec.optional_name("topologyName", SUBDOMAIN),
        unsupported=spec.unsupported_paths("spec"),
    )


def read_priority_class(root: Fields, meta: Meta, packed: bytes) -> WorkloadPriorityClass:
    root.require("value")
    return WorkloadPriorityClass(meta, packed, root.integer("value", INT32_MIN, default=0))


def read_workload(root: Fields, meta: Meta, packed: bytes) -> KueueWorkload:
    spec, status = root.child("spec"), root.child("status")
    conditions = {each.text("type") for each in status.children("conditions") if each.text("status") == "True"}
    if not status.has("admission") or "Admitted" not in conditions or "Finished" in conditions:
        return KueueWorkload(meta, packed)
    admission = status.child("admission")
    # A pod set that is admitted whole need not repeat its count.
    counts = {each.text("name", "main"): each.integer("count", default=1) for each in spec.children("podSets")}
    for each in admission.children("podSetAssignments"):
        name = each.text("name", "main")
        counts[name] = each.integer("count", default=counts.get(name, 1))
    queue = admission.name("clusterQueue", SUBDOMAIN)
    return KueueWorkload(meta, packed, WorkloadAdmission(queue, sum(counts.values()), meta.owners))


def _spec(root: Fields, *known: str) -> Fields:
    return _only(root.child("spec").collecting_unsupported(), *known)


def _only(fields: Fields, *known: str) -> Fields:
    fields.refuse_typos(set(known))
    fields.allow_only(set(known))
    return fields


def _resource_groups(spec: Fields) -> tuple[ResourceGroup, ...]:
    groups = tuple(map(_resource_group, spec.children("resourceGroups", _MAX_GROUPS)))
    spec.require_unique("resourceGroups", (name for group in groups for name in group.resources))
    spec.require_unique("resourceGroups", (name for group in groups for name in group.flavors))
    return groups


def _resource_group(group: Fields) -> ResourceGroup:
    covered = _only(group, "coveredResources", "flavors").texts("coveredResources", _MAX_ENTRIES)
    group.require("flavors")
    names, quotas = [], []
    for flavor in group.children("flavors", _MAX_ENTRIES):
        names.append(_only(flavor, "name", "resources").name("name", SUBDOMAIN))
        own = [_quota(each, names[-1]) for each in flavor.children("resources", _MAX_ENTRIES)]
        if (listed := sorted(each.resource for each in own)) != sorted(covered):
            fix = f"give a quota for each of coveredResources, {quote(list(covered))}"
            flavor.refuse("resources", f"has {quote(listed)}", fix)
        quotas += own
    return ResourceGroup(covered, tuple(names), tuple(quotas))


def _quota(fields: Fields, flavor: str) -> ResourceQuota:
    _only(fields, "name", "nominalQuota", "borrowingLimit", "lendingLimit").require("nominalQuota")
    borrowing, lending = (
        fields.quantity(key).nanos if fields.has(key) else None for key in ("borrowingLimit", "lendingLimit")
    )
    nominal = fields.quantity("nominalQuota").nanos
    return ResourceQuota(flavor, fields.name("name", LABEL_KEY), nominal, borrowing, lending)


def _fungibility(fields: Fields) -> FlavorFungibility:
    """Borrow and Preempt are v1beta1's words for MayStopSearch."""
    _only(fields, "whenCanBorrow", "whenCanPreempt", "preference")
    stop, go_on = "MayStopSearch", "TryNextFlavor"
    preferences = ("BorrowingOverPreemption", "PreemptionOverBorrowing")
    return FlavorFungibility(
        fields.enum("whenCanBorrow", (stop, go_on, "Borrow"), stop) == go_on,
        fields.enum("whenCanPreempt", (stop, go_on, "Preempt"), go_on) == go_on,
        fields.enum("preference", preferences, preferences[0]) == preferences[1],
    )


def _preemption(fields: Fields) -> QueuePreemption:
    _only(fields, "withinClusterQueue", "reclaimWithinCohort", "borrowWithinCohort")
    borrow = _only(fields.child("borrowWithinCohort"), "policy", "maxPriorityThreshold")
    return QueuePreemption(
        fields.enum("withinClusterQueue", ("Never", "LowerPriority", "LowerOrNewerEqualPriority"), "Never"),
        fields.enum("reclaimWithinCohort", ("Never", "LowerPriority", "Any"), "Never"),
        borrow.enum("policy", ("Never", "LowerPriority"), "Never"),
        borrow.optional_integer("maxPriorityThreshold", INT32_MIN),
    )


def _weight(spec: Fields) -> int:
    sharing = _only(spec.child("fairSharing"), "weight")
    return sharing.quantity("weight").nanos if sharing.has("weight") else NANO
