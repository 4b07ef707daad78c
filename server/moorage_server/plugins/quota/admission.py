"""Finds a pending pod's queue, checks that the queue takes it, and lists the flavors that it may use.

A mask has one boolean for each node.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from moorage_server.model import taints
from moorage_server.model.base import KubeObject, object_key
from moorage_server.model.errors import quote
from moorage_server.model.pods import Pod
from moorage_server.model.policies import Namespace
from moorage_server.model.queues import (
    PRIORITY_LABEL,
    QUEUE_KINDS,
    QUEUE_LABEL,
    ClusterQueue,
    Cohort,
    KueueWorkload,
    LocalQueue,
    ResourceFlavor,
    ResourceGroup,
    WorkloadPriorityClass,
)
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.lookup import require_mirrored, unreadable
from moorage_server.plugins.quota.accounts import QueueAccount
from moorage_server.plugins.quota.charges import Charge, least_charge
from moorage_server.plugins.quota.index import QuotaIndex, queue_key
from moorage_server.plugins.quota.ledger import DEFAULT_QUEUE, Ledger, entries_of
from moorage_server.plugins.quota.shortages import describe_all, refusal
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask


@dataclass(slots=True)
class Request:
    """What a pod asks of its queue."""

    ledger: Ledger
    queue: QueueAccount
    charge: Charge
    """A lower bound, until its devices are chosen."""
    flavors: dict[ResourceGroup, list[str]]
    """For each group that it takes from, the flavors that its node selector, affinity and tolerations allow."""


def request_of(pod: Pod, context: Context, earlier: Counter[str] | None = None) -> Request | None:
    """None if quota cannot refuse the pod. Raises Unschedulable and CannotEvaluate.

    `earlier` counts the pods of each admitted Workload that are being placed together with this one.
    """
    state = context.state
    if not state.settings.enforces_queues or context.has_held_place:
        return None
    if state.settings.mirrored or state.unreadable:
        _require_local_queues(pod, state)
    ledger = state.index(QuotaIndex).ledger()
    if ledger is None or pod.meta.namespace not in ledger.local_queues:
        return None
    if admitted := ledger.workloads.find(pod):
        context.reads.add(keys.observed_key(KueueWorkload.kind, admitted.workload))
        name, placed = admitted.admission.cluster_queue, ledger.workload_pods[admitted.workload]
        if earlier is not None:
            placed += earlier[admitted.workload]
            earlier[admitted.workload] += 1
        if admitted.names_pod:
            return None
        if placed < admitted.admission.pods:
            context.reads.update([queue_key(ledger.queues[name])] if name in ledger.queues else ())
            return None
    else:
        name = _local_queue(pod, ledger).cluster_queue
        if context.defer_queued:
            raise refusal(name, f"the pod waits for its turn in ClusterQueue {name}")
    queue = _open_queue(name, pod, ledger, context)
    if priority_class := pod.meta.labels.get(PRIORITY_LABEL):
        require_mirrored(state, WorkloadPriorityClass)
        context.find(WorkloadPriorityClass, priority_class)
    charge = least_charge(pod, context, ledger.has_only_whole_devices)
    groups = dict.fromkeys([queue.group_of.get(resource) for _, resource, _ in charge])
    if None in groups and (uncovered := entries_of(charge, queue, {})) and (shortage := queue.shortage(uncovered)):
        raise refusal(name, describe_all([shortage], ledger))
    flavors = {group: _usable_flavors(pod, group, queue, ledger) for group in groups if group}
    return Request(ledger, queue, charge, flavors)


def nodes_by_flavor(group: ResourceGroup, ledger: Ledger, state: ClusterState) -> dict[str, Mask]:
    """The nodes of each of a group's flavors, as `Ledger.flavor_on` divides them. The masks must not be changed."""

    def divide() -> dict[str, Mask]:
        masks, rest = {}, state.nodes.alive.copy()
        for name in group.flavors:
            masks[name] = rest.copy()
            for key, value in ledger.flavors[name].node_labels.items():
                masks[name] &= state.masks.label_equals(key, value)
            rest &= ~masks[name]
        return masks

    return state.masks.cached((ledger.token, group.flavors), divide)


def _require_local_queues(pod: Pod, state: ClusterState) -> None:
    """Without them all, it is not known whether the pod has a queue."""
    require_mirrored(state, LocalQueue)
    for _, record in sorted(state.unreadable.items()):
        if record.kind == LocalQueue.kind and record.key.partition("/")[0] == pod.meta.namespace:
            raise unreadable(record)


def _local_queue(pod: Pod, ledger: Ledger) -> LocalQueue:
    namespace = pod.meta.namespace
    if (local := ledger.local_queue_of(pod)) is None:
        name = pod.meta.labels.get(QUEUE_LABEL)
        problem = f"has no LocalQueue {quote(name)}" if name else f"has no LocalQueue {DEFAULT_QUEUE}"
        names = ", ".join(sorted(ledger.local_queues[namespace])[:8])
        fix = f"set the pod's label {QUEUE_LABEL} to one of {names}"
        raise refusal(object_key(namespace, name or DEFAULT_QUEUE), f"no quota: namespace {namespace} {problem}; {fix}")
    _require_supported(local, local.unsupported)
    if local.stop_policy != "None":
        raise refusal(local.cluster_queue, f"no quota: LocalQueue {local.meta.key} has stopPolicy {local.stop_policy}")
    return local


def why_inactive(name: str, ledger: Ledger, state: ClusterState) -> str:
    """Why a ClusterQueue, which exists but may be unreadable, admits no pod. Empty if only a stopPolicy can stop it."""
    try:
        _require_readable(name, ledger, state)
        _require_path_supported(queue := ledger.queues[name])
    except (Unschedulable, CannotEvaluate) as error:
        return str(error)
    return (flaw := _flaw_of(queue, ledger)) and f"{queue.title} {flaw}"


def _open_queue(name: str, pod: Pod, ledger: Ledger, context: Context) -> QueueAccount:
    """The ClusterQueue's account, if the queue is active and takes pods of this namespace."""
    state, queue = context.state, ledger.queues.get(name)
    for kind in QUEUE_KINDS if state.settings.mirrored else ():
        require_mirrored(state, kind)
    if state.unreadable:
        _require_readable(name, ledger, state)
    if queue is None:
        raise refusal(name, f"no quota: the pod's ClusterQueue {quote(name)} does not exist")
    _require_path_supported(queue)
    if problem := _why_closed(queue, pod.meta.namespace, ledger, context):
        raise refusal(name, f"no quota: {queue.title} {problem}")
    return queue


def _why_closed(queue: QueueAccount, namespace: str, ledger: Ledger, context: Context) -> str:
    spec = queue.spec
    if spec.stop_policy != "None":
        return f"has stopPolicy {spec.stop_policy}"
    if flaw := _flaw_of(queue, ledger):
        return flaw
    if spec.namespaces is not None and spec.namespaces.expressions:
        found = context.state.objects(Namespace).get(namespace) or context.supplied.get((Namespace.kind, namespace))
        if not spec.namespaces.matches(found.meta.labels if found else {"kubernetes.io/metadata.name": namespace}):
            return f"has a namespaceSelector that does not match namespace {namespace}"
    return ""


def _flaw_of(queue: QueueAccount, ledger: Ledger) -> str:
    spec = queue.spec
    if queue.in_cycle:
        return f"is in Cohort {spec.parent}, whose parents form a cycle"
    for group in spec.groups:
        for name in group.flavors:
            if name not in ledger.flavors:
                return f"names ResourceFlavor {name}, which does not exist"
    if spec.namespaces is None:
        return "has no namespaceSelector, so it selects no namespace; write {} to select them all"
    return ""


def _require_readable(name: str, ledger: Ledger, state: ClusterState) -> None:
    """An unreadable queue or cohort may be in any tree of cohorts, and borrow there."""
    needed, in_cohort = {(ClusterQueue.kind, name)}, False
    if queue := ledger.queues.get(name):
        needed.update((ResourceFlavor.kind, flavor) for group in queue.spec.groups for flavor in group.flavors)
        in_cohort = bool(queue.spec.parent)
    for _, record in sorted(state.unreadable.items()):
        if (record.kind, record.key) in needed:
            raise unreadable(record)
        if in_cohort and record.kind in (ClusterQueue.kind, Cohort.kind):
            raise unreadable(record, "Every queue in a cohort is stopped while ")


def _require_path_supported(queue: QueueAccount) -> None:
    for account in queue.path():
        if account.spec is not None:
            _require_supported(account.spec, account.spec.unsupported)


def _require_supported(obj: KubeObject, paths: tuple[str, ...]) -> None:
    if paths:
        raise CannotEvaluate(f"Moorage cannot evaluate {', '.join(paths)} of {obj.kind} {obj.meta.key}")


def _usable_flavors(pod: Pod, group: ResourceGroup, queue: QueueAccount, ledger: Ledger) -> list[str]:
    usable, problems, constraints = [], [], pod.node_constraints
    for name in group.flavors:
        flavor = ledger.flavors[name]
        _require_supported(flavor, flavor.unsupported)
        if flavor.taints and (left := taints.untolerated(flavor.taints, constraints.tolerations + flavor.tolerations)):
            problems.append(f"{name} has the untolerated taint {taints.describe(left[0])}")
        elif not flavor.is_selected_by(constraints):
            problems.append(f"{name} does not match its node selector or affinity")
        else:
            usable.append(name)
    if not usable:
        raise refusal(queue.name, f"no quota: the pod can use no flavor of {queue.title}: {', '.join(problems)}")
    return usable
