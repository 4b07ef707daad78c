"""Charges a gang to its queue as a whole, and gives each of its pod sets one flavor.

The search for nodes knows nothing of quota. For each choice of flavors, in order, this works out which members the
quota allows, searches with each of them kept to its flavor's nodes, and then checks the charge again with the devices
that were really chosen. If those cost too much, it searches once more on the nodes whose devices cost least.

A hold is the record of a placed pod's node and devices. A slot is a pod set in one resource group of its queue.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice, product
from math import prod

import msgspec

from moorage_server.model.reasons import CauseCode
from moorage_server.model.search_budget import OutOfTime
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.quota.accounts import Entry, QueueAccount, Shortage
from moorage_server.plugins.quota.charges import charge_of_held_claims, charge_of_requests
from moorage_server.plugins.quota.index import QuotaIndex, keys_read
from moorage_server.plugins.quota.ledger import Ledger, entries_of
from moorage_server.plugins.quota.shortages import describe_all, refusal
from moorage_server.scheduler.cycle import failed
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.gang.cheapest_devices import cheapest_devices
from moorage_server.scheduler.gang.pod_sets import FlavorChoice, PodSets, Slot, required_members
from moorage_server.scheduler.gang.report import GangPlacement
from moorage_server.scheduler.gang.tree import GangTree
from moorage_server.state.columns import Mask
from moorage_server.state.records import Change, Hold, Outcome

MAX_FLAVOR_CHOICES = 256

Search = Callable[[Context, dict[str, Decision]], GangPlacement]
"""Places the gang without the members that have these decisions already, and leaves its holds in the state."""
_ByQueue = Mapping[QueueAccount, list[Entry]]
"""A charge, for each queue that it goes to."""


def place_within_quota(tree: GangTree, context: Context, search: Search) -> GangPlacement:
    ledger = context.state.index(QuotaIndex).ledger() if context.gang_flavors is None else None
    return search(context, {}) if ledger is None else _GangQuota(tree, context, search, ledger).place()


class _GangQuota:
    def __init__(self, tree: GangTree, context: Context, search: Search, ledger: Ledger) -> None:
        self._tree, self._context, self._search, self._ledger = tree, context, search, ledger
        self._sets = sets = PodSets(tree.pods, tree.groups, context)
        self._pods, self._requests, self._refused = sets.pods, sets.requests, sets.refused
        self._shortages: list[Shortage] = []
        """Why the flavors that were passed over have too little quota."""
        self._may_fit_on_other_devices = False

    def place(self) -> GangPlacement:
        if not self._requests:
            return self._search_with({}, self._refused)
        candidates = self._flavors_with_quota()
        is_complete = prod(map(len, candidates.values())) <= MAX_FLAVOR_CHOICES
        best: tuple[GangPlacement, list[Change]] | None = None
        try:
            for choice in self._choices(candidates):
                self._context.budget.check()
                if (found := self._try(choice)) and (best is None or _rank(found[0]) > _rank(best[0])):
                    best = found
                    if len(_holds(best[0])) == len(self._pods) - len(self._refused):
                        break
        except OutOfTime:
            is_complete = False
        placement, changes = best or (self._refusal(), [])
        if changes:
            self._keep(changes)
        else:
            is_proven = is_complete and self._is_minimum_fixed() and not self._may_fit_on_other_devices
            self._add_to_refusal(placement, is_proven, note_shortages=best is not None)
        return placement

    def _flavors_with_quota(self) -> dict[Slot, list[str]]:
        """The flavors that each slot may have, best first, without those that lack the quota for it alone."""
        required, candidates = required_members(self._tree, self._refused), {}
        for slot, names in self._sets.flavors.items():
            queue, needed = slot[1], [key for key in self._sets.members[slot] if key in required]
            entries = {name: self._sets.entries(needed, {slot: name}).get(queue, []) for name in names}
            short = {name: shortage for name in names if (shortage := queue.shortage(entries[name]))}
            self._shortages += short.values()
            candidates[slot] = [name for name in names if name not in short]
            if queue.spec.fungibility.next_before_borrowing:
                candidates[slot].sort(key={name: queue.would_borrow(entries[name]) for name in names}.__getitem__)
        return candidates

    def _choices(self, candidates: Mapping[Slot, list[str]]) -> Iterator[FlavorChoice]:
        """First the choice that Kueue would make, in which each slot takes the first flavor with quota left for it."""
        if not all(candidates.values()):
            return
        required, first = required_members(self._tree, self._refused), dict[Slot, str]()
        with ExitStack() as taken:
            for slot, names in candidates.items():
                needed = [key for key in self._sets.members[slot] if key in required]
                fitting = (name for name in names if not _take(self._sets.entries(needed, {slot: name}), taken))
                first[slot] = next(fitting, names[0])
        yield first
        for names_chosen in islice(product(*candidates.values()), MAX_FLAVOR_CHOICES):
            if (choice := dict(zip(candidates, names_chosen, strict=True))) != first:
                yield choice

    def _try(self, choice: FlavorChoice) -> tuple[GangPlacement, list[Change]] | None:
        """The search's result in these flavors, and its changes, which are undone. None if the quota is too small."""
        least = {key: self._sets.entries([key], choice) for key in self._requests if key not in self._refused}
        if (left_out := self._over_quota(least, self._refused)) is None:
            return None
        if found := self._search_within_quota(choice, left_out, {}):
            return found
        nodes, rules = dict[str, Mask](), self._sets.rules(choice)
        for key in least:
            if (rule := rules[key]) and (cheapest := cheapest_devices(self._pods[key], rule, self._context)):
                least[key], nodes[key] = self._sets.entries([key], choice, cheapest.charge), cheapest.nodes
        if not nodes or (left_out := self._over_quota(least, self._refused)) is None:
            return None
        # A mix of cheaper and costlier devices is not searched for, so a refusal from here on is not proven.
        self._may_fit_on_other_devices = True
        found = self._search_within_quota(choice, left_out, nodes)
        return found if found and _holds(found[0]) else None

    def _search_within_quota(
        self, choice: FlavorChoice, left_out: dict[str, Decision] | None, cheapest: Mapping[str, Mask]
    ) -> tuple[GangPlacement, list[Change]] | None:
        """Searches again without the optional members whose devices turn out to cost too much."""
        refused = dict(self._refused)
        while left_out is not None:
            refused |= left_out
            with self._context.state.fork() as fork:
                placement = self._search_with(choice, refused, cheapest)
                changes = list(fork.changes())
            self._ledger.settle()
            holds = {key: hold for key, each in placement.decisions.items() if (hold := each.hold)}
            charges = {key: self._charge_of(hold) for key, hold in holds.items() if key in self._requests}
            if (left_out := self._over_quota(charges, self._pods.keys() - holds.keys())) == {}:
                return placement, changes
        return None

    def _charge_of(self, hold: Hold) -> _ByQueue:
        """Its node gives the flavors, since its devices may take a resource for which its pod set has chosen none."""
        queue = self._requests[hold.pod.meta.key].queue
        charge = charge_of_requests(hold.requests) + charge_of_held_claims(hold.claims, self._context.state)
        return {queue: entries_of(charge, queue, self._ledger.flavors_on(hold.node, queue))}

    def _over_quota(self, charges: Mapping[str, _ByQueue], absent: Collection[str]) -> dict[str, Decision] | None:
        """Refusals for the optional members that lack the quota. None if the required ones lack it."""
        required, over = required_members(self._tree, absent), dict[str, Shortage]()
        with ExitStack() as taken:
            if shortage := _take(_joined(charges[key] for key in charges if key in required), taken):
                self._shortages.append(shortage)
                return None
            for key, charge in charges.items():
                if key not in required and (shortage := _take(charge, taken)):
                    over[key] = shortage
            errors = {each: refusal(each.queue.name, describe_all([each], self._ledger)) for each in set(over.values())}
        return {key: failed(self._pods[key], errors[shortage]) for key, shortage in over.items()}

    def _search_with(
        self, choice: FlavorChoice, refused: Mapping[str, Decision], cheapest: Mapping[str, Mask] = {}
    ) -> GangPlacement:
        return self._search(replace(self._context, gang_flavors=self._sets.rules(choice, cheapest)), dict(refused))

    def _keep(self, changes: list[Change]) -> None:
        for key, _, record in changes:
            self._context.state.put(key, record)
        self._ledger.settle()
        for queue in {request.queue for request in self._requests.values()}:
            self._context.reads.update(keys_read(queue))

    def _refusal(self) -> GangPlacement:
        """No choice of flavors has the quota, or the time ran out before one was tried."""
        first = next(iter(self._requests.values()))
        error = refusal(first.queue.name, describe_all(self._shortages, self._ledger)) if self._shortages else None
        refusals = {key: failed(pod, error or OutOfTime()) for key, pod in self._pods.items()}
        return self._search_with({}, refusals | self._refused)

    def _add_to_refusal(self, placement: GangPlacement, is_proven: bool, *, note_shortages: bool) -> None:
        """Add to a refusal what the search for nodes did not know."""
        decisions = [decision for key, decision in placement.decisions.items() if key not in self._refused]
        note = ""
        if note_shortages and self._shortages:
            text = describe_all(self._shortages, self._ledger)
            cause, note = refusal(self._shortages[0].queue.name, text).cause, f" Also, {text}."
            for decision in decisions:
                if any(each.code is CauseCode.GANG for each, _ in decision.funnel):
                    decision.funnel = [*decision.funnel, (cause, 0)]
        if not is_proven:
            note += " Not every choice of members, flavors and devices was tried."
        for decision in decisions:
            decision.message = _with_note(decision.message, note)
            if not is_proven and decision.outcome is Outcome.UNSCHEDULABLE:
                decision.outcome = Outcome.UNDECIDED
        placement.outcomes = [
            each if each.placed else msgspec.structs.replace(each, message=_with_note(each.message, note))
            for each in placement.outcomes
        ]

    def _is_minimum_fixed(self) -> bool:
        """Whether every way to meet the gang takes as many members of each pod set as `required_members` does."""
        tree = self._tree

        def is_fixed(group: Group) -> bool:
            pod_sets = {self._sets.pod_set_of.get(pod.meta.key) for pod in group.all_pods}
            if tree.needed[group] in (0, tree.size[group]) or len(pod_sets) == 1:
                return True
            in_subgroups = sum(tree.needed[each] for each in group.subgroups)
            return (
                group.min_subgroups == len(group.subgroups)
                and tree.needed[group] == in_subgroups
                and all(map(is_fixed, group.subgroups))
            )

        return is_fixed(tree.root)


def _joined(charges: Iterable[_ByQueue]) -> _ByQueue:
    joined: dict[QueueAccount, list[Entry]] = {}
    for charge in charges:
        for queue, entries in charge.items():
            joined.setdefault(queue, []).extend(entries)
    return joined


def _take(by_queue: _ByQueue, taken: ExitStack) -> Shortage | None:
    """Charge these to their queues until `taken` is closed, unless one lacks the quota."""
    for queue, entries in by_queue.items():
        if shortage := queue.shortage(entries):
            return shortage
        taken.enter_context(queue.charged(entries))
    return None


def _with_note(message: str, note: str) -> str:
    return f"{message.removesuffix('.')}.{note}" if note else message


def _holds(placement: GangPlacement) -> list[Decision]:
    return [decision for decision in placement.decisions.values() if decision.hold]


def _rank(placement: GangPlacement) -> tuple[int, bool, int]:
    """The most members placed. Among refusals, one that is not proven, and then the one that came closest."""
    placed = len(_holds(placement))
    is_undecided = any(each.outcome is Outcome.UNDECIDED for each in placement.decisions.values())
    return placed, is_undecided and not placed, placement.outcomes[0].fitted
