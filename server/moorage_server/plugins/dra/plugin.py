"""The DynamicResources plugin, which places a pod's ResourceClaims as kube-scheduler's plugin of that name does.

A claim that is already allocated limits the pod to the nodes that can reach its devices. A claim whose devices the
caller preselected only needs checking. The remaining claims form a demand (claims to allocate together), for which the
device index searches each node. A row is a node's position in the NumPy arrays, and an equivalence class is a set of
rows on which that search has the same result.

A hold is Moorage's record of a pod that it has reserved on a node. A claim is observed if Apply or Sync has reported
that it exists in Kubernetes. An entry is a name in the pod's spec.resourceClaims.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from moorage_server.model.base import KubeObject, object_key
from moorage_server.model.claims import Allocation, DeviceResult
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Cause, CauseCode, Reason, Unschedulable
from moorage_server.model.slices import OPTIONAL_NODE_OPERATIONS
from moorage_server.plugins.base import UNRESOLVABLE, Assignment, Context, HoldTracker, Plugin, scores_by_class
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.allocator.demand import DeviceDemand
from moorage_server.plugins.dra.extended_resources import backing_classes
from moorage_server.plugins.dra.hold_tracker import ClaimTracker
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.dra.index.devices import DeviceIndex, DevicesFound
from moorage_server.plugins.dra.pod_claims import ResolvedClaim, resolve_claims, resolve_extended_claim
from moorage_server.plugins.dra.selector_validation import validate_selectors
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Ids, Mask, Scores
from moorage_server.state.holders import MAX_HOLDERS
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import Hold
from moorage_server.state.transaction import Transaction

_MAX_SUBREQUESTS = 8
"""Kubernetes' limit on the length of a request's firstAvailable list."""
_SUBREQUEST_SCORE_RANGE = 200
"""The score of a node on which every request gets its first subrequest."""
_CANNOT_SKIP = Cause(
    CauseCode.NODE_FEATURES, OPTIONAL_NODE_OPERATIONS, f"do not declare the feature {OPTIONAL_NODE_OPERATIONS}"
)


@dataclass(slots=True)
class ClaimVariant:
    """The claims that a pod needs on one set of nodes.

    Most pods have a single variant. A pod with extended resources can have several, because it needs a generated claim
    only on the nodes that do not offer those resources through a device plugin.
    """

    claims: list[ResolvedClaim]
    """All the claims, whether they are allocated or not."""
    by_claim: frozenset[str]
    """The extended resources that a generated claim provides on these nodes."""
    rows: Mask | None
    """The nodes to which the variant applies. None means all nodes."""
    preselected: list[tuple[ResolvedClaim, Allocation]]
    """The unallocated claims whose devices the caller chose."""
    to_allocate: list[ResolvedClaim]
    """The other unallocated claims, for which devices must be found."""
    demand: DeviceDemand | None
    """The demand for those other claims. None if there are none."""
    preferred: Callable[[int], tuple[int, ...]] | None = None
    """Gives the devices to try first on a row. The packing plugin sets it when it scores nodes."""


def _build_variant(
    pod: Pod,
    claims: list[ResolvedClaim],
    context: Context,
    by_claim: frozenset[str] = frozenset(),
    rows: Mask | None = None,
) -> ClaimVariant:
    preselected, unallocated = [], []
    # Two entries of a pod can name the same claim.
    for claim in {claim.key: claim for claim in claims}.values():
        results = context.chosen.get((pod.meta.key, claim.entry)) if context.chosen else None
        if claim.allocation is not None:
            _check_choice_matches_allocation(claim, results)
        elif results is not None:
            preselected.append((claim, Allocation(results, None, b"")))
        elif claim.claim.allocation is not None and not claim.observed:
            # The claim came with the request and is not in the cluster, so its allocation is only the caller's choice.
            preselected.append((claim, claim.claim.allocation))
        else:
            unallocated.append(claim)
    demand = _build_demand(unallocated, context) if unallocated else None
    return ClaimVariant(claims, by_claim, rows, preselected, unallocated, demand)


def _build_demand(claims: list[ResolvedClaim], context: Context) -> DeviceDemand:
    devices = context.state.index(DeviceIndex)
    try:
        demand = devices.demand(tuple([claim.claim.spec for claim in claims]))
    except CannotEvaluate as error:
        raise _with_claim_names(claims, error) from None
    devices.evaluate_selectors(demand, context.budget)
    return demand


def _with_claim_names(claims: list[ResolvedClaim], error: CannotEvaluate) -> CannotEvaluate:
    return CannotEvaluate(f"ResourceClaim {' or '.join(claim.key for claim in claims)}: {error}")


def _check_choice_matches_allocation(claim: ResolvedClaim, results: Sequence[DeviceResult] | None) -> None:
    """Raise Unschedulable if the caller chose devices for a claim that is already allocated other ones."""

    def devices(results: Sequence[DeviceResult]) -> list[str]:
        return sorted(f"{result.driver}/{result.pool}/{result.device}" for result in results)

    assert claim.allocation is not None
    if results is not None and devices(results) != (allocated := devices(claim.allocation.results)):
        phrase = f"ResourceClaim {claim.key} already has other devices than those chosen: {', '.join(allocated)}"
        raise Unschedulable(Cause(CauseCode.CLAIM_UNAVAILABLE, claim.key, phrase))


def _nodes_by_missing_resources(resources: list[str], context: Context) -> dict[frozenset[str], Mask]:
    """Group the nodes by which of these extended resources they do not offer through a device plugin."""
    groups = {frozenset[str](): context.state.nodes.alive}
    for resource in resources:
        offers = context.state.resources.offers(resource)
        split = {}
        for missing, rows in groups.items():
            split[missing] = rows & offers
            split[missing | {resource}] = rows & ~offers
        groups = {missing: rows for missing, rows in split.items() if rows.any()}
    return groups


class DynamicResources(Plugin):
    """An instance places one pod. `prepare` makes it, or returns None for a pod that needs no claims."""

    __slots__ = ("_context", "_devices", "_pod", "variants")
    searches = True  # A node that passes `filter` can still fail in `allocate`.
    modelled = True  # The shortcuts of the gang search and of the planners account for devices.

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> DynamicResources | None:
        backing = backing_classes(pod, context.state) if pod.extended else None
        if not pod.claims and not backing:
            return None
        claims = resolve_claims(pod, context)
        if not backing:
            return cls(pod, [_build_variant(pod, claims, context)], context)
        variants = []
        for missing, rows in _nodes_by_missing_resources(sorted(backing), context).items():
            classes = {resource: backing[resource] for resource in missing}
            extended = [resolve_extended_claim(pod, classes, context)] if classes else []
            variants.append(_build_variant(pod, claims + extended, context, missing, rows))
        return cls(pod, variants, context)

    @staticmethod
    def indexes(state: ClusterState) -> list[Index]:
        devices = DeviceIndex(state.nodes, state.masks)
        return [devices, ClaimIndex(devices, state.holds)]

    @staticmethod
    def check_hold(state: ClusterState, node: NodeState, hold: Hold) -> str | None:
        """Why the hold can no longer have the devices of one of its claims. None if it still can."""
        for claim in hold.claims:
            observed = state.index(ClaimIndex).observed.get(claim.key)
            # Once the cluster shows the claim as allocated, that allocation counts instead of the hold's.
            if not claim.reserves_devices or (observed and observed.allocation):
                continue
            if cause := state.index(DeviceIndex).conflict(claim.key):
                return f"claim {claim.key}: {cause}"
        return None

    @staticmethod
    def validate(obj: KubeObject) -> None:
        validate_selectors(obj)

    @staticmethod
    def hold_tracker(transaction: Transaction) -> HoldTracker:
        return ClaimTracker(transaction)

    def __init__(self, pod: Pod, variants: list[ClaimVariant], context: Context) -> None:
        self._pod = pod
        self.variants = variants
        self._context = context
        self._devices = context.state.index(DeviceIndex)

    def variant_on(self, row: int) -> ClaimVariant:
        for variant in self.variants:
            if variant.rows is None or variant.rows[row]:
                return variant
        raise AssertionError("every node is in one variant")

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        """For each way in which an allocated claim limits the nodes: the cause to report, and the rows that pass."""
        for variant in self.variants:
            for claim in variant.claims:
                if claim.allocation is not None and claim.allocation.node_selector is not None:
                    available = self._context.state.masks.selector(claim.allocation.node_selector)
                    yield _unreachable(claim), available if variant.rows is None else available | ~variant.rows
                if claim.allocation is not None and claim.allocation.skips_node_operations:
                    declared = self._context.state.nodes.declaring(OPTIONAL_NODE_OPERATIONS)
                    yield _CANNOT_SKIP, declared if variant.rows is None else declared | ~variant.rows

    def filter(self, mask: Mask) -> None:
        for _, available in self.checks():
            mask &= available
        for variant in self.variants:
            if variant.demand is None:
                continue
            variant_mask = mask if variant.rows is None else mask & variant.rows
            if self._devices.may_abort(variant.demand):
                try:
                    self._search_each_class(variant.demand, variant_mask)
                except CannotEvaluate as error:
                    raise _with_claim_names(variant.to_allocate, error) from None
            self._devices.filter_nodes(variant.demand, variant_mask)
            if variant.rows is not None:
                mask &= variant_mask | ~variant.rows

    def equivalence_classes(self) -> Ids | None:
        if any(variant.preselected for variant in self.variants):
            return None
        if len(self.variants) == 1 and (demand := self.variants[0].demand) is not None:
            return self._devices.equivalence_classes(demand)
        classes = np.zeros(self._context.state.nodes.size, np.int32)
        for index, variant in enumerate(self.variants):
            # Interleave the numbers of the variants, so that rows of different variants never share a class.
            within_variant = 0 if variant.demand is None else self._devices.equivalence_classes(variant.demand)
            np.copyto(
                classes,
                within_variant * len(self.variants) + index,
                where=True if variant.rows is None else variant.rows,
            )
        return classes

    def why_not_allocated(self, assignment: Assignment) -> Cause | None:
        variant, row = self.variant_on(assignment.node.row), assignment.node.row
        if variant.preselected:
            return self.allocate(assignment)
        if variant.demand is None:
            return None
        phrase, assignment.search = self._devices.refusal(
            variant.demand, row, self._context.policy, self._context.budget
        )
        return _no_devices(phrase) if phrase else None

    def allocate(self, assignment: Assignment) -> Cause | None:
        """Choose devices on the assignment's node and record them in it. Returns the cause if that fails."""
        row = assignment.node.row
        variant = self.variant_on(row)
        if not variant.preselected:
            return self._allocate_remaining(variant, assignment, {})
        with self._take_preselected(variant, row) as taken:
            if isinstance(taken, Reason):
                return taken.cause
            return self._allocate_remaining(variant, assignment, taken)

    def explain(self, node: NodeState) -> list[Reason]:
        variant = self.variant_on(node.row)
        reasons = []
        for claim in variant.claims:
            if claim.allocation is None:
                continue
            if not consumers.available_on(replace(claim.claim, allocation=claim.allocation), node.existing):
                detail = f"claim {claim.key} has devices that it cannot reach"
                reasons.append(Reason(_unreachable(claim), detail, holders=self._pods_using(claim.key)))
            if (
                claim.allocation.skips_node_operations
                and OPTIONAL_NODE_OPERATIONS not in node.existing.declared_features
            ):
                detail = f"claim {claim.key} has skipNodeOperations, which needs the feature {OPTIONAL_NODE_OPERATIONS}"
                reasons.append(Reason(_CANNOT_SKIP, detail))
        with self._take_preselected(variant, node.row) as taken:
            reason = taken if isinstance(taken, Reason) else self._explain_demand(variant, node.row)
        return reasons if reason is None else [*reasons, reason]

    def scores(self, feasible: Mask) -> Iterator[tuple[str, Scores]]:
        """As in kube-scheduler, a node scores higher if it can meet earlier entries of firstAvailable lists."""
        claims = self.variants[0].to_allocate if self.variants else ()
        prioritised = [request for claim in claims for request in claim.claim.spec.requests if request.prioritised]
        if not prioritised or (classes := self.equivalence_classes()) is None:
            return
        worst = len(prioritised) * _MAX_SUBREQUESTS

        def score(row: int) -> float:
            if (demand := self.variant_on(row).demand) is None:
                return 0
            found = self._devices.search(demand, row, self._context.policy, self._context.budget)
            return (
                _SUBREQUEST_SCORE_RANGE * (worst - sum(found.ranks)) / worst if isinstance(found, DevicesFound) else 0
            )

        reachable = feasible.copy()
        for _, available in self.checks():
            reachable &= available
        yield "device-alternatives", scores_by_class(classes, reachable, score)

    def distance(self) -> Scores | None:
        """A node that lacks the devices is much further from fitting than one whose devices are in use."""

        def measure(row: int) -> float:
            if (demand := self.variant_on(row).demand) is None:
                return 0
            fraction_if_empty, fraction_now = self._devices.coverage(demand, row)
            if fraction_if_empty < 1:
                # 2 - fraction runs from 1 (almost enough devices) to 2 (none).
                return UNRESOLVABLE * (2 - fraction_if_empty)
            return 2 - fraction_now if fraction_now < 1 else 0

        classes = self.equivalence_classes()
        return None if classes is None else scores_by_class(classes, self._context.state.nodes.alive, measure)

    def _explain_demand(self, variant: ClaimVariant, row: int) -> Reason | None:
        """Why no devices can be found on this node for the variant's demand. None if they can."""
        demand, budget = variant.demand, self._context.budget
        if demand is None or isinstance(self._devices.search(demand, row, self._context.policy, budget), DevicesFound):
            return None
        detail, funnels = self._devices.explain(demand, row, [claim.key for claim in variant.to_allocate], budget)
        holders = sorted({pod for funnel in funnels for key in funnel.holders for pod in self._pods_using(key)})
        return Reason(self._why_not(demand, row), detail, holders=tuple(holders[:MAX_HOLDERS]), funnels=funnels)

    def _allocate_remaining(
        self, variant: ClaimVariant, assignment: Assignment, allocations: dict[str, Allocation]
    ) -> Cause | None:
        """Search for the demand's devices, and record all claims in the assignment. `allocations` is by claim key."""
        context, demand, row = self._context, variant.demand, assignment.node.row
        if demand is not None:
            prefer = variant.preferred(row) if variant.preferred else ()
            found = self._devices.search(demand, row, context.policy, context.budget, prefer)
            assignment.search = found.statistics
            if not isinstance(found, DevicesFound):
                return self._why_not(demand, row)
            results = self._devices.allocations(demand, row, found, seed=context.reservation + self._pod.meta.key)
            for claim, allocation in zip(variant.to_allocate, results, strict=True):
                allocations[claim.key] = allocation
        assignment.claims = tuple(
            [claim.to_held_claim(claim.allocation or allocations[claim.key]) for claim in variant.claims]
        )
        assignment.by_claim = variant.by_claim
        return None

    @contextmanager
    def _take_preselected(self, variant: ClaimVariant, row: int) -> Iterator[dict[str, Allocation] | Reason]:
        """Check the devices that the caller chose, and count them as allocated until the `with` block ends.

        This keeps the search from giving them to the pod's other claims. Yields their allocations by claim key, or the
        reason why one claim cannot have its devices.
        """
        allocations: dict[str, Allocation] = {}
        try:
            for claim, allocation in variant.preselected:
                seed = self._context.reservation + claim.key
                checked = self._devices.validate(claim.claim.spec, allocation, row, self._context.budget, seed)
                if isinstance(checked, str):
                    cause = Cause(
                        CauseCode.DEVICES, claim.key, f"cannot give claim {claim.key} the devices chosen for it"
                    )
                    yield Reason(cause, f"claim {claim.key}: {checked}")
                    return
                allocations[claim.key] = checked
                self._devices.add_allocation(claim.key, checked)
            yield dict(allocations)
        finally:
            for key in allocations:
                self._devices.remove_allocation(key)

    def _search_each_class(self, demand: DeviceDemand, mask: Mask) -> None:
        """Search one node of each equivalence class, in order of name, so that any selector error is raised.

        kube-scheduler gives up on a pod whose selector fails on any feasible node, even if another node would fit.
        """
        nodes, classes, seen = self._context.state.nodes, self._devices.equivalence_classes(demand), set()
        for row in sorted(mask.nonzero()[0].tolist(), key=lambda row: nodes.at(row).name):
            if (equivalence_class := classes.item(row)) not in seen:
                seen.add(equivalence_class)
                self._devices.search(demand, row, self._context.policy, self._context.budget)

    def _why_not(self, demand: DeviceDemand, row: int) -> Cause:
        phrase, _ = self._devices.refusal(demand, row, self._context.policy, self._context.budget)
        return _no_devices(phrase)

    def _pods_using(self, key: str) -> tuple[str, ...]:
        """The keys of the first few pods that use a claim, through a hold or through status.reservedFor."""
        claims = self._context.state.index(ClaimIndex)
        # A hold's id starts with its pod's namespace and name.
        users = {object_key(*keys.split_hold_id(hold_id)[:2]) for hold_id in claims.holders(key)}
        if claim := claims.observed.get(key):
            pods = (consumer.name for consumer in claim.reserved_for if consumer.resource == "pods")
            users.update(object_key(claim.meta.namespace, name) for name in pods)
        return tuple(sorted(users)[:MAX_HOLDERS])


@lru_cache(maxsize=1024)
def _no_devices(phrase: str) -> Cause:
    return Cause(CauseCode.DEVICES, "", phrase)


def _unreachable(claim: ResolvedClaim) -> Cause:
    return Cause(CauseCode.CLAIM_UNAVAILABLE, claim.key, f"cannot reach the devices that claim {claim.key} already has")
