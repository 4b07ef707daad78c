"""Checks, for `moorage check`, that holds, reservations and the observed Kubernetes objects agree with each other.

A *hold* records the node and devices that are reserved for one pod. A *reservation* lists the holds that one Reserve
call made, and has their deadline. A hold that no longer fits the cluster must be marked as *displaced*.

An observed object is one that Apply or Sync has reported as existing in Kubernetes. A hold is *leased* while it can
still expire.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

from moorage_server.admin.cluster_records import ClusterRecords
from moorage_server.admin.findings import Finding, FindingKind
from moorage_server.model.base import same_uid
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.state import keys
from moorage_server.state.records import Hold, Phase, Reservation


def inconsistencies(records: ClusterRecords) -> Iterator[Finding]:
    listed_holds = {name: frozenset(reservation.holds) for name, reservation in records.reservations.items()}
    by_pod: defaultdict[str, list[Hold]] = defaultdict(list)
    for hold in records.holds:
        by_pod[hold.pod.meta.key].append(hold)
        listed = hold.id in listed_holds.get(hold.reservation, ())
        problems = (_reservation_problem(hold, records, listed), *_observation_problems(hold, records))
        yield from (Finding(FindingKind.INCONSISTENT, keys.hold_key(hold), problem) for problem in problems if problem)
    for key, holds in by_pod.items():
        if any(same_uid(one.pod.meta.uid, other.pod.meta.uid) for one, other in combinations(holds, 2)):
            yield Finding(FindingKind.PROMISED_TWICE, f"pod {key}", f"it has {len(holds)} holds")
    yield from _reservation_findings(records)


def _reservation_problem(hold: Hold, records: ClusterRecords, listed: bool) -> str:
    """What is wrong between a hold and its reservation, or ""; `listed` says whether the reservation lists it."""
    reservation = records.reservations.get(hold.reservation)
    if reservation is None:
        return f"its reservation, {hold.reservation}, does not exist"
    if reservation.end_cause:
        return f"its reservation, {reservation.id}, has ended"
    if not listed:
        return f"its reservation, {reservation.id}, does not list it"
    if hold.phase is Phase.LEASED and not reservation.deadline:
        return f"it is leased, and its reservation, {reservation.id}, has no deadline"
    return ""


def _observation_problems(hold: Hold, records: ClusterRecords) -> Iterator[str]:
    """Each way in which a hold has not kept up with the Pod, Node and ResourceClaims that were observed."""
    pod = records.objects(Pod).get(hold.pod.meta.key)
    bound_to = ""
    if pod is not None and same_uid(pod.meta.uid, hold.pod.meta.uid) and not pod.finished:
        bound_to = pod.node
    if hold.phase is Phase.BOUND:
        if not bound_to:
            yield "it has given way to a bound pod that does not exist"
        return
    if bound_to:
        yield f"its pod is bound to {bound_to}, and has not taken over from it"
    if hold.displaced:
        return
    if hold.node not in records.objects(Node):
        yield f"its node, {hold.node}, does not exist, and it is not displaced"
    for held in hold.claims:
        claim = records.objects(ResourceClaim).get(held.key)
        # A hold that does not keep the allocation itself depends on the one in the claim's status.
        if not held.reserves_devices and (claim is None or claim.allocation is None):
            yield f"it relies on claim {held.key}, which is not allocated, and it is not displaced"


def _reservation_findings(records: ClusterRecords) -> Iterator[Finding]:
    with_holds = {hold.reservation for hold in records.holds}
    by_request: dict[tuple[str, str], Reservation] = {}
    for reservation in records.reservations.values():
        key = keys.reservation_key(reservation.id)
        if not reservation.end_cause and reservation.id not in with_holds:
            yield Finding(FindingKind.INCONSISTENT, key, "it has no hold, and has not ended")
        if bool(reservation.end_cause) != bool(reservation.forget_at):
            yield Finding(FindingKind.INCONSISTENT, key, "it must be due to be forgotten if, and only if, it has ended")
        # A retry of a request must get the same reservation again, never a second one.
        first = by_request.setdefault((reservation.owner, reservation.request_id), reservation)
        if reservation.request_id and first is not reservation:
            yield Finding(FindingKind.PROMISED_TWICE, key, f"its request also made reservation {first.id}")
