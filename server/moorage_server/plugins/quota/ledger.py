"""What each placed pod is charged, and to which ClusterQueue.

Nothing of this is stored. It follows from the cluster's records, so a pod is charged the same whether it is held or
bound, and whoever placed it. In particular, a pod's flavor is the first of its queue's that its node has the labels of.

A change only marks the pods that it may concern, and `settle` charges them again when the accounts are next read. A pod
that is still undecoded is charged by its outline, unless it has claims or Kueue may have admitted it.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from moorage_server.model.base import Labels, object_key
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.queues import (
    QUEUE_LABEL,
    ClusterQueue,
    Cohort,
    KueueWorkload,
    LocalQueue,
    ResourceFlavor,
    ResourceGroup,
)
from moorage_server.model.resources import PODS
from moorage_server.model.slices import ResourceSlice
from moorage_server.plugins.dra.index.claims import generated_owner
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.pod_claims import observed_claims
from moorage_server.plugins.quota.accounts import Entry, FlavorResource, QueueAccount, open_accounts
from moorage_server.plugins.quota.charges import Charge, charge_of_claim, charge_of_held_claims, charge_of_requests
from moorage_server.plugins.quota.replacements import beyond, predecessor_of
from moorage_server.plugins.quota.workloads import AdmittedWorkloads, links_from
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import PodInfo, pod_info_of
from moorage_server.state.records import Hold, Phase

DEFAULT_QUEUE = "default"


class _Posting(NamedTuple):
    """The charge of one record: a hold or a bound pod."""

    queue: QueueAccount | None
    entries: list[Entry]
    workload: str
    """The key of the admitted Workload whose count of pods it uses up. Empty if there is none."""
    sources: list[Hashable]
    """What else it was worked out from: the keys of claims, links to Workloads, the name of its namespace, or the
    record key of the pod that it replaces.
    """
    is_terminating: bool = False


class Ledger:
    """Valid until a queue, cohort, flavor or DeviceClass changes."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self.token = object()
        """Stands for this ledger in the keys of caches, which must not keep the ledger itself alive."""
        self.queues = open_accounts(state.objects(ClusterQueue), state.objects(Cohort))
        self.flavors = state.objects(ResourceFlavor)
        self.local_queues: dict[str, dict[str, LocalQueue]] = {}
        """By namespace, and then by name."""
        for local in state.objects(LocalQueue).values():
            self.local_queues.setdefault(local.meta.namespace, {})[local.meta.name] = local
        self.workloads = AdmittedWorkloads(state.objects(KueueWorkload).values())
        self.workload_pods: Counter[str] = Counter()
        """How many pods are placed under each admitted Workload, by its key."""
        self._divisible_slices = sum(map(_has_parts_of_devices, state.objects(ResourceSlice).values()))
        self._postings: dict[str, _Posting] = {}
        self._by_queue: dict[QueueAccount | None, set[str]] = {}
        self._by_source: dict[Hashable, set[str]] = {}
        self._stale: set[str] = set()
        self.terminating: set[str] = set()
        """The pods of queues that are being deleted. This and the four above have record keys."""
        self._largest_users: dict[QueueAccount, dict[Hashable, list[tuple[str, int]]]] = {}
        for name in state.nodes.by_name:
            self.node_changed(name)

    @property
    def has_only_whole_devices(self) -> bool:
        return not self._divisible_slices

    def record_changed(self, key: str, exists: bool) -> None:
        if exists or key in self._postings:
            self._stale.add(key)
        else:
            self._stale.discard(key)
        if key in self._by_source:
            self._sources_changed([key])

    def hold_changed(self, old: Hold | None, new: Hold | None) -> None:
        for hold in filter(None, (old, new)):
            self.record_changed(keys.hold_key(hold), new is not None)
            # The hold of a bound pod keeps the allocations that the cluster has not reported yet.
            if hold.phase is Phase.BOUND and (key := keys.key_of(hold.pod)) in self._postings:
                self._stale.add(key)

    def node_changed(self, name: str) -> None:
        self._stale.update(self.records_on(name))

    def records_on(self, node_name: str) -> list[str]:
        """The record keys of the holds and bound pods on a node."""
        node = self._state.nodes.by_name.get(node_name)
        return [*node.decoded_pods, *(pod.key for pod in node.undecoded_pods)] if node else []

    def claim_changed(self, claim: ResourceClaim) -> None:
        self._sources_changed([claim.meta.key])
        if generated := generated_owner(claim):
            owner, _ = generated
            key = keys.observed_key(owner.kind, object_key(claim.meta.namespace, owner.name))
            if key in self._postings:
                self._stale.add(key)

    def slice_changed(self, resource_slice: ResourceSlice, step: int) -> None:
        self._divisible_slices += step * _has_parts_of_devices(resource_slice)
        devices = self._state.index(DeviceIndex)
        self._sources_changed(devices.claims_in_pool(resource_slice.driver, resource_slice.pool))

    def workload_changed(self, old: KueueWorkload | None, new: KueueWorkload | None) -> None:
        links = self.workloads.put(old, new)
        self._sources_changed([*links, *{namespace for namespace, _, _ in links}])

    def settle(self) -> None:
        """Bring the accounts up to date."""
        for key in self._stale:
            if old := self._postings.pop(key, None):
                self._post(key, old, -1)
            if (new := self._posting_of(key)) and self._state.holds.replacements:
                new = self._beyond_predecessor(key, new)
            if new:
                self._postings[key] = new
                self._post(key, new, 1)
        self._stale.clear()

    def queue_of(self, key: str) -> QueueAccount | None:
        """The queue that the hold or bound pod with this record key is charged to."""
        return posting.queue if (posting := self._postings.get(key)) else None

    def records_of(self, queue: QueueAccount) -> Iterable[str]:
        """The record keys of the holds and bound pods that are charged to a queue, in no particular order."""
        return self._by_queue.get(queue, ())

    def charged_for(self, key: str) -> list[Entry]:
        return posting.entries if (posting := self._postings.get(key)) else []

    def is_queued(self, placed: PodInfo) -> bool:
        return self.queue_of(record_key_of(placed)) is not None

    def users_of(self, claim_key: str) -> Iterable[str]:
        """The record keys of the holds and bound pods that are charged for a claim."""
        return self._by_source.get(claim_key, ())

    def largest_users(self, queue: QueueAccount, what: FlavorResource, count: int) -> list[tuple[str, int]]:
        """The namespace/name of the pods that are charged the most of this, with the amounts."""
        # A full queue refuses many pods in a row, and each refusal names these.
        known = self._largest_users.setdefault(queue, {})
        if (what, count) not in known:
            amounts = (
                (-sum(amount for _, each, amount in self._postings[key].entries if each == what), _pod_key(key))
                for key in self._by_queue.get(queue, ())
            )
            known[what, count] = [(pod, -amount) for amount, pod in heapq.nsmallest(count, amounts)]
        return known[what, count]

    def local_queue_of(self, pod: Pod) -> LocalQueue | None:
        return self.local_queues[pod.meta.namespace].get(pod.meta.labels.get(QUEUE_LABEL) or DEFAULT_QUEUE)

    def flavor_on(self, node_name: str, group: ResourceGroup) -> str | None:
        """The first of the group's flavors whose labels the node has."""
        node = self._state.objects(Node).get(node_name)
        labels: Labels = node.meta.labels if node else {}
        for name in group.flavors:
            if (flavor := self.flavors.get(name)) and flavor.node_labels.items() <= labels.items():
                return name
        return None

    def flavors_on(self, node_name: str, queue: QueueAccount) -> dict[ResourceGroup, str]:
        """A pod that another scheduler put on a node of no flavor counts under the first."""
        flavors = {}
        for group in queue.spec.groups:
            if group.flavors:
                flavors[group] = (len(group.flavors) > 1 and self.flavor_on(node_name, group)) or group.flavors[0]
        return flavors

    def _sources_changed(self, sources: Iterable[Hashable]) -> None:
        for source in sources:
            self._stale.update(self._by_source.get(source, ()))

    def _post(self, key: str, posting: _Posting, step: int) -> None:
        if posting.queue is not None:
            posting.queue.charge(posting.entries, step)
            self._largest_users.pop(posting.queue, None)
        if posting.workload and (count := self.workload_pods.pop(posting.workload, 0) + step):
            self.workload_pods[posting.workload] = count
        if posting.is_terminating:
            self.terminating ^= {key}
        if step > 0:
            self._by_queue.setdefault(posting.queue, set()).add(key)
            for source in posting.sources:
                self._by_source.setdefault(source, set()).add(key)
            return
        self._by_queue[posting.queue].discard(key)
        for source in set(posting.sources):
            self._by_source[source].discard(key)
            if not self._by_source[source]:
                del self._by_source[source]

    def _posting_of(self, key: str) -> _Posting | None:
        if (placed := self._placed_pod(key)) is None or (
            namespace := placed.pod.meta.namespace
        ) not in self.local_queues:
            return None
        pod, sources, workload = placed.pod, list[Hashable](), ""
        sources += [link for link, _ in links_from(pod)] if namespace in self.workloads.namespaces else [namespace]
        if admitted := self.workloads.find(pod):
            queue = self.queues.get(admitted.admission.cluster_queue)
            workload = "" if pod.meta.deleting else admitted.workload
        else:
            local = self.local_queue_of(pod)
            queue = self.queues.get(local.cluster_queue) if local else None
        if queue is None:
            return _Posting(None, [], workload, sources)
        charge = charge_of_requests(placed.requests)
        if pod.claims or pod.extended_claim or (placed.hold and placed.hold.claims):
            charge += self._device_charge(placed, sources)
        entries = entries_of(charge, queue, self.flavors_on(placed.node, queue))
        covered = [(claim, what, amount) for claim, what, amount in entries if what[0]]
        return _Posting(queue, covered, workload, sources, pod.meta.deleting)

    def _beyond_predecessor(self, key: str, posting: _Posting) -> _Posting:
        """A pod that a plan moves and its replacement are charged as one, until the first is gone."""
        if (replaced := predecessor_of(key, _pod_key(key), self._state)) is None:
            return posting
        posting.sources.append(replaced.record_key)
        theirs = self._posting_of(replaced.record_key) if replaced.shares_charge else None
        if theirs is None or theirs.queue is not posting.queue:
            return posting
        entries, sources = beyond(posting.entries, theirs.entries), posting.sources + theirs.sources
        return posting._replace(entries=entries, workload="", sources=sources)

    def _placed_pod(self, key: str) -> PodInfo | None:
        state = self._state
        if outlined := state.undecoded.get(key):
            outline, namespace = outlined.outline, outlined.outline.meta.namespace
            needs_more = outline.claims or outlined.claims or namespace in self.workloads.namespaces
            if not needs_more or namespace not in self.local_queues:
                return PodInfo(outline, outlined.node, outline.requests)
        return pod_info_of(state.records.get(key), state.features.minor)

    def _device_charge(self, placed: PodInfo, sources: list[Hashable]) -> Charge:
        state, pod, hold = self._state, placed.pod, placed.hold
        charge = Charge()
        if hold is None:
            hold = next(
                (each for each in state.holds_of(pod.meta.key, pod.meta.uid) if each.phase is Phase.BOUND), None
            )
            held = {claim.key for claim in hold.claims} if hold else ()
            names = (pod.extended_claim, *(entry.claim or entry.generated for entry in pod.claims))
            sources += [object_key(pod.meta.namespace, name) for name in names if name]
            for claim in observed_claims(state, pod):
                sources.append(claim.meta.key)
                if claim.allocation is not None and claim.meta.key not in held:
                    charge += charge_of_claim(claim.meta.key, claim.spec, claim.allocation, state)
        if hold is not None:
            sources += [claim.key for claim in hold.claims]
            charge += charge_of_held_claims(hold.claims, state)
        return charge


def entries_of(charge: Charge, queue: QueueAccount, flavors: Mapping[ResourceGroup, str]) -> list[Entry]:
    """The charge in these flavors, leaving out the groups that have none. A resource of no group gets the flavor "".

    As in Kueue, the number of pods counts only if the queue covers it.
    """
    entries = []
    for claim, resource, amount in charge:
        group = queue.group_of.get(resource)
        if amount and (resource != PODS if group is None else group in flavors):
            entries.append((claim, (flavors[group] if group else "", resource), amount))
    return entries


def record_key_of(placed: PodInfo) -> str:
    return keys.hold_key(placed.hold) if placed.hold else keys.key_of(placed.pod)


def _pod_key(record_key: str) -> str:
    """The keys of a pod and of its hold both have the pod's namespace and name after their kind."""
    return "/".join(record_key.split("/", 3)[1:3])


def _has_parts_of_devices(resource_slice: ResourceSlice) -> bool:
    return any(device.consumes or device.shareable for device in resource_slice.devices)
