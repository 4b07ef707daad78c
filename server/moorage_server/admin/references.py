"""Whether holds, reservations and observed objects agree with each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

from moorage_server.admin.contents import Contents
from moorage_server.admin.findings import Finding, Kind
from moorage_server.model.base import same_uid
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.state import keys
from moorage_server.state.records import Hold, Phase, Reservation


def inconsistencies(contents: Contents) -> Iterator[Finding]:
    members = {name: frozenset(reservation.holds) for name, reservation in contents.reservations.items()}
    by_pod: defaultdict[str, list[Hold]] = defaultdict(list)
    for hold in contents.holds:
        by_pod[hold.pod.meta.key].append(hold)
        listed = hold.id in members.get(hold.reservation, ())
        problems = (_reservation_problem(hold, contents, listed), *_observation_problems(hold, contents))
        yield from (Finding(Kind.INCONSISTENT, keys.hold_key(hold), problem) for problem in problems if problem)
    for key, holds in by_pod.items():
        if any(same_uid(one.pod.meta.uid, other.pod.meta.uid) for one, other in combinations(holds, 2)):
            yield Finding(Kind.PROMISED_TWICE, f"pod {key}", f"it has {len(holds)} holds")
    yield from _reservation_findings(contents)


def _reservation_problem(hold: Hold, contents: Contents, listed: bool) -> str:
    reservation = contents.reservations.get(hold.reservation)
    if reservation is None:
        return f"its reservation, {hold.reservation}, does not exist"
    if reservation.ending:
        return f"its reservation, {reservation.id}, has ended"
    if not listed:
        return f"its reservation, {reservation.id}, does not list it"
    if hold.phase is Phase.LEASED and not reservation.deadline:
        return f"it is leased, and its reservation, {reservation.id}, has no deadline"
    return ""


def _observation_problems(hold: Hold, contents: Contents) -> Iterator[str]:
    pod = contents.objects(Pod).get(hold.pod.meta.key)
    node = pod.node if pod is not None and same_uid(pod.meta.uid, hold.pod.meta.uid) and not pod.finished else ""
    if hold.phase is Phase.BOUND:
        if not node:
            yield "it has given way to a bound pod that does not exist"
        return
    if node:
        yield f"its pod is bound to {node}, and has not taken over from it"
    if hold.displaced:
        return
    if hold.node not in contents.objects(Node):
        yield f"its node, {hold.node}, does not exist, and it is not displaced"
    for held in hold.claims:
        claim = contents.objects(ResourceClaim).get(held.key)
        if not held.keeps and (claim is None or claim.allocation is None):
            yield f"it relies on claim {held.key}, which is not allocated, and it is not displaced"


def _reservation_findings(contents: Contents) -> Iterator[Finding]:
    holding = {hold.reservation for hold in contents.holds}
    requests: dict[tuple[str, str], Reservation] = {}
    for reservation in contents.reservations.values():
        key = keys.reservation_key(reservation.id)
        if not reservation.ending and reservation.id not in holding:
            yield Finding(Kind.INCONSISTENT, key, "it has no hold, and has not ended")
        if bool(reservation.ending) != bool(reservation.forget_at):
            yield Finding(Kind.INCONSISTENT, key, "it must be due to be forgotten if, and only if, it has ended")
        first = requests.setdefault((reservation.owner, reservation.request_id), reservation)
        if reservation.request_id and first is not reservation:
            yield Finding(Kind.PROMISED_TWICE, key, f"its request also made reservation {first.id}")
