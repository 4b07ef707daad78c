"""Resource claims: those that are allocated must be available on the node, and the rest are allocated there."""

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
from moorage_server.model.reasons import CannotEvaluate, Cause, Code, Reason, Unschedulable
from moorage_server.plugins.base import UNRESOLVABLE, Assignment, Context, HoldTracker, Plugin, scores_by_class
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.allocator.demand import DeviceDemand
from moorage_server.plugins.dra.extended_resources import backing_classes
from moorage_server.plugins.dra.hold_tracker import ClaimTracker
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.dra.index.devices import DeviceIndex, Found
from moorage_server.plugins.dra.pod_claims import WantedClaim, wanted_claims, wanted_for_extended
from moorage_server.plugins.dra.selector_validation import validate_selectors
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Ids, Mask, Scores
from moorage_server.state.holders import MOST_HOLDERS
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import Hold
from moorage_server.state.transaction import Transaction

_ALTERNATIVES = 8
_ALTERNATIVE_WEIGHT = 200


@dataclass(slots=True)
class Variant:
    """What the pod needs on some of the nodes. Nodes differ in which extended resources they offer themselves."""

    wanted: list[WantedClaim]
    by_claim: frozenset[str]
    rows: Mask | None
    chosen: list[tuple[WantedClaim, Allocation]]
    """Unallocated claims whose devices are fixed, and only need checking."""
    open: list[WantedClaim]
    demand: DeviceDemand | None
    preferred: Callable[[int], tuple[int, ...]] | None = None
    """The devices to try first on a row, if the policy has chosen any while scoring it."""


def _variant(
    pod: Pod,
    wanted: list[WantedClaim],
    context: Context,
    by_claim: frozenset[str] = frozenset(),
    rows: Mask | None = None,
) -> Variant:
    chosen, unallocated = [], []
    for claim in {claim.key: claim for claim in wanted}.values():
        results = context.chosen.get((pod.meta.key, claim.entry)) if context.chosen else None
        if claim.allocation is not None:
            _check_choice_is_allocated(claim, results)
        elif results is not None:
            chosen.append((claim, Allocation(results, None, b"")))
        elif claim.claim.allocation is not None and not claim.observed:
            # Nothing was observed, so an allocation that came with the demand is only the caller's choice.
            chosen.append((claim, claim.claim.allocation))
        else:
            unallocated.append(claim)
    return Variant(wanted, by_claim, rows, chosen, unallocated, _demand(unallocated, context) if unallocated else None)


def _demand(claims: list[WantedClaim], context: Context) -> DeviceDemand:
    book = context.state.index(DeviceIndex)
    try:
        demand = book.demand(tuple([claim.claim.spec for claim in claims]))
    except CannotEvaluate as error:
        raise _about(claims, error) from None
    book.prepare(demand, context.budget)
    return demand


def _about(claims: list[WantedClaim], error: CannotEvaluate) -> CannotEvaluate:
    return CannotEvaluate(f"ResourceClaim {' or '.join(claim.key for claim in claims)}: {error}")


def _check_choice_is_allocated(claim: WantedClaim, results: Sequence[DeviceResult] | None) -> None:
    def devices(results: Sequence[DeviceResult]) -> list[str]:
        return sorted(f"{result.driver}/{result.pool}/{result.device}" for result in results)

    assert claim.allocation is not None
    if results is not None and devices(results) != (has := devices(claim.allocation.results)):
        phrase = f"ResourceClaim {claim.key} already has other devices than those chosen: {', '.join(has)}"
        raise Unschedulable(Cause(Code.CLAIM_UNAVAILABLE, claim.key, phrase))


def _by_lacking(resources: list[str], context: Context) -> dict[frozenset[str], Mask]:
    groups = {frozenset[str](): context.state.nodes.alive}
    for resource in resources:
        offers = context.state.resources.offers(resource)
        halves = (((key, rows & offers), (key | {resource}, rows & ~offers)) for key, rows in groups.items())
        groups = {key: rows for pair in halves for key, rows in pair if rows.any()}
    return groups


class DynamicResources(Plugin):
    __slots__ = ("_book", "_context", "_pod", "variants")
    searches = True
    modelled = True

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> DynamicResources | None:
        backing = backing_classes(pod, context.state) if pod.extended else None
        if not pod.claims and not backing:
            return None
        wanted = wanted_claims(pod, context)
        if not backing:
            return cls(pod, [_variant(pod, wanted, context)], context)
        variants = []
        for lacking, rows in _by_lacking(sorted(backing), context).items():
            classes = {resource: backing[resource] for resource in lacking}
            extended = [wanted_for_extended(pod, classes, context)] if classes else []
            variants.append(_variant(pod, wanted + extended, context, lacking, rows))
        return cls(pod, variants, context)

    @staticmethod
    def indexes(state: ClusterState) -> list[Index]:
        devices = DeviceIndex(state.nodes, state.masks)
        return [devices, ClaimIndex(devices)]

    @staticmethod
    def check_hold(state: ClusterState, node: NodeState, hold: Hold) -> str | None:
        for claim in hold.claims:
            observed = state.index(ClaimIndex).observed.get(claim.key)
            if (
                claim.keeps
                and not (observed and observed.allocation)
                and (cause := state.index(DeviceIndex).conflict(claim.key))
            ):
                return f"claim {claim.key}: {cause}"
        return None

    @staticmethod
    def validate(obj: KubeObject) -> None:
        validate_selectors(obj)

    @staticmethod
    def hold_tracker(transaction: Transaction) -> HoldTracker:
        return ClaimTracker(transaction)

    def __init__(self, pod: Pod, variants: list[Variant], context: Context) -> None:
        self._pod, self.variants, self._context, self._book = pod, variants, context, context.state.index(DeviceIndex)

    def variant_on(self, row: int) -> Variant:
        for variant in self.variants:
            if variant.rows is None or variant.rows[row]:
                return variant
        raise AssertionError("every node is in one variant")

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        for variant in self.variants:
            for claim in variant.wanted:
                if claim.allocation is not None and claim.allocation.node_selector is not None:
                    available = self._context.state.masks.selector(claim.allocation.node_selector)
                    yield _elsewhere(claim), available if variant.rows is None else available | ~variant.rows

    def filter(self, mask: Mask) -> None:
        for _, available in self.checks():
            mask &= available
        for variant in self.variants:
            if variant.demand is None:
                continue
            part = mask if variant.rows is None else mask & variant.rows
            if self._book.may_fail(variant.demand):
                try:
                    self._search_every_kind(variant.demand, part)
                except CannotEvaluate as error:
                    raise _about(variant.open, error) from None
            self._book.narrow(variant.demand, part)
            if variant.rows is not None:
                mask &= part | ~variant.rows

    def equivalence_classes(self) -> Ids | None:
        if any(variant.chosen for variant in self.variants):
            return None
        if len(self.variants) == 1 and (demand := self.variants[0].demand) is not None:
            return self._book.kinds(demand)
        kinds = np.zeros(self._context.state.nodes.size, np.int32)
        for index, variant in enumerate(self.variants):
            own = index + (0 if variant.demand is None else self._book.kinds(variant.demand) * len(self.variants))
            np.copyto(kinds, own, where=True if variant.rows is None else variant.rows)
        return kinds

    def why_not_allocated(self, booking: Assignment) -> Cause | None:
        variant, row = self.variant_on(booking.node.row), booking.node.row
        if variant.chosen:
            return self.allocate(booking)
        if variant.demand is None:
            return None
        phrase, booking.search = self._book.refusal(variant.demand, row, self._context.policy, self._context.budget)
        return _no_devices(phrase) if phrase else None

    def allocate(self, booking: Assignment) -> Cause | None:
        row = booking.node.row
        variant = self.variant_on(row)
        if not variant.chosen:
            return self._book_open(variant, booking, {})
        with self._chosen_taken(variant, row) as given:
            return given.cause if isinstance(given, Reason) else self._book_open(variant, booking, given)

    def explain(self, node: NodeState) -> list[Reason]:
        variant = self.variant_on(node.row)
        reasons = [
            Reason(
                _elsewhere(claim), f"claim {claim.key} has devices that it cannot reach", holders=self._users(claim.key)
            )
            for claim in variant.wanted
            if claim.allocation is not None
            and not consumers.available_on(replace(claim.claim, allocation=claim.allocation), node.existing)
        ]
        with self._chosen_taken(variant, node.row) as given:
            if isinstance(given, Reason):
                return [*reasons, given]
            demand, budget = variant.demand, self._context.budget
            if demand is None or isinstance(self._book.search(demand, node.row, self._context.policy, budget), Found):
                return reasons
            detail, funnels = self._book.explain(demand, node.row, [claim.key for claim in variant.open], budget)
            holders = sorted({pod for funnel in funnels for key in funnel.holders for pod in self._users(key)})
            cause = self._why_not(demand, node.row)
            return [*reasons, Reason(cause, detail, holders=tuple(holders[:MOST_HOLDERS]), funnels=funnels)]

    def scores(self, feasible: Mask) -> Iterator[tuple[str, Scores]]:
        """As in kube-scheduler, a node that can meet an earlier entry of a prioritised list is better."""
        wanted = self.variants[0].open if self.variants else ()
        listed = sum(request.prioritised for claim in wanted for request in claim.claim.spec.requests)
        if not listed or (kinds := self.equivalence_classes()) is None:
            return

        def score(row: int) -> float:
            demand = self.variant_on(row).demand
            found = demand and self._book.search(demand, row, self._context.policy, self._context.budget)
            worst = listed * _ALTERNATIVES
            return _ALTERNATIVE_WEIGHT * (worst - sum(found.ranks)) / worst if isinstance(found, Found) else 0

        reachable = feasible.copy()
        for _, available in self.checks():
            reachable &= available
        yield "device-alternatives", scores_by_class(kinds, reachable, score)

    def distance(self) -> Scores | None:
        def measure(row: int) -> float:
            demand = self.variant_on(row).demand
            equipped, part = (1.0, 1.0) if demand is None else self._book.coverage(demand, row)
            return UNRESOLVABLE * (2 - equipped) if equipped < 1 else 2 - part if part < 1 else 0

        kinds = self.equivalence_classes()
        return None if kinds is None else scores_by_class(kinds, self._context.state.nodes.alive, measure)

    def _book_open(self, variant: Variant, booking: Assignment, given: dict[str, Allocation]) -> Cause | None:
        context, demand, row = self._context, variant.demand, booking.node.row
        if demand is not None:
            prefer = variant.preferred(row) if variant.preferred else ()
            found = self._book.search(demand, row, context.policy, context.budget, prefer)
            booking.search = found.statistics
            if not isinstance(found, Found):
                return self._why_not(demand, row)
            allocations = self._book.allocations(demand, row, found, context.reservation + self._pod.meta.key)
            for claim, allocation in zip(variant.open, allocations, strict=True):
                given[claim.key] = allocation
        booking.claims = tuple([claim.held(claim.allocation or given[claim.key]) for claim in variant.wanted])
        booking.by_claim = variant.by_claim
        return None

    @contextmanager
    def _chosen_taken(self, variant: Variant, row: int) -> Iterator[dict[str, Allocation] | Reason]:
        """Check the fixed claims one by one, and count them as taken while the others are searched for."""
        given: dict[str, Allocation] = {}
        try:
            for claim, allocation in variant.chosen:
                seed = self._context.reservation + claim.key
                checked = self._book.validate(claim.claim.spec, allocation, row, self._context.budget, seed)
                if isinstance(checked, str):
                    cause = Cause(Code.DEVICES, claim.key, f"cannot give claim {claim.key} the devices chosen for it")
                    yield Reason(cause, f"claim {claim.key}: {checked}")
                    return
                given[claim.key] = checked
                self._book.charge(claim.key, checked)
            yield dict(given)
        finally:
            for key in given:
                self._book.refund(key)

    def _search_every_kind(self, demand: DeviceDemand, mask: Mask) -> None:
        """kube-scheduler gives up on a pod whose selector fails on any feasible node, even if another would do."""
        nodes, kinds, seen = self._context.state.nodes, self._book.kinds(demand), set()
        for row in sorted(mask.nonzero()[0].tolist(), key=lambda row: nodes.at(row).name):
            if (kind := kinds.item(row)) not in seen:
                seen.add(kind)
                self._book.search(demand, row, self._context.policy, self._context.budget)

    def _why_not(self, demand: DeviceDemand, row: int) -> Cause:
        return _no_devices(self._book.refusal(demand, row, self._context.policy, self._context.budget)[0])

    def _users(self, key: str) -> tuple[str, ...]:
        """The pods that use a claim."""
        claims = self._context.state.index(ClaimIndex)
        users = {object_key(*keys.split_hold_id(hold_id)[:2]) for hold_id in claims.holders(key)}
        if claim := claims.observed.get(key):
            pods = (consumer.name for consumer in claim.reserved_for if consumer.resource == "pods")
            users.update(object_key(claim.meta.namespace, name) for name in pods)
        return tuple(sorted(users)[:MOST_HOLDERS])


@lru_cache(maxsize=1024)
def _no_devices(phrase: str) -> Cause:
    return Cause(Code.DEVICES, "", phrase)


def _elsewhere(claim: WantedClaim) -> Cause:
    return Cause(Code.CLAIM_UNAVAILABLE, claim.key, f"cannot reach the devices that claim {claim.key} already has")
