"""Chooses the flavors and the victims for a pending workload of a queue.

In each choice of flavors, Kueue's victims for the quota are tried first. If the pods then fit on no nodes, victims are
chosen for room instead, and whatever quota those leave missing is freed in Kueue's way. A set counts only once the real
scheduler has placed the pods without it, and the policies allow it for what those pods are really charged.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from moorage_server.model.verdict import Verdict
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.extended_resources import backing_classes
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.quota.accounts import Entry
from moorage_server.preemption.candidates import lowest_priority
from moorage_server.preemption.disruption_cost import Candidate, broken_budgets
from moorage_server.preemption.gang_needs import group_priorities
from moorage_server.preemption.reclaim.node_victims import NodeVictimFinder
from moorage_server.preemption.reclaim.objections import why_no_quota, why_no_room
from moorage_server.preemption.reclaim.pending import PendingWorkload
from moorage_server.preemption.reclaim.policy import EvictionReason, Policy
from moorage_server.preemption.reclaim.quota_victims import QuotaVictimFinder
from moorage_server.preemption.reclaim.running import RunningWorkload, RunningWorkloads
from moorage_server.preemption.victim_search import Preemptor, reprieve
from moorage_server.preemption.whole_demand import verdict_on
from moorage_server.scheduler.cycle import admitted
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import evict_all, named_claims
from moorage_server.scheduler.gang.pod_sets import FlavorChoice
from moorage_server.scheduler.gang.quota import MAX_FLAVOR_CHOICES
from moorage_server.scheduler.placement import place_all
from moorage_server.state import keys

_MAX_REFUSALS_SHOWN = 3


class Reclaimed(NamedTuple):
    victims: list[Candidate]
    queues_and_reasons: Mapping[tuple[str, str], tuple[str, str]]
    """By key and UID, each victim's ClusterQueue and Kueue's reason. Either may be empty."""
    preemptor: Preemptor


class Refused(NamedTuple):
    verdict: Verdict
    message: str


class _Found(NamedTuple):
    victims: list[RunningWorkload]
    policy: Policy


class Reclaim:
    """The search for one pending workload's victims."""

    def __init__(
        self, pending: PendingWorkload, demand: Demand, gangs: Sequence[Group], keep_budgets: bool, context: Context
    ) -> None:
        self._pending, self._demand, self._gangs, self._keep_budgets = pending, demand, gangs, keep_budgets
        self._context, self._state = replace(context, describes_refusals=False), context.state
        fellow_members = {key for gang in gangs for group in gang.walk() for key in group.placed}
        self._running = RunningWorkloads(pending.ledger, fellow_members, context)
        self._kept_claims = named_claims(pending.pods)
        self._budgets = self._running.budgets

    def victims(self) -> Reclaimed | Refused:
        """Leaves the state as it was."""
        pending = self._pending
        pending.ledger.settle()
        already_evicting = self._running.already_evicting() if pending.queue.spec.preemption.evicts else []
        # Pods that go anyway count as gone, or else others would be evicted for what they are about to free.
        with self._state.fork():
            self._evict(already_evicting)
            found = self._in_best_flavors(self._keep_budgets or bool(self._budgets))
            if isinstance(found, Refused) and self._budgets and not self._keep_budgets:
                found = self._in_best_flavors(False)
        if isinstance(found, Refused):
            return found
        reasons = found.policy.reasons(found.victims) or {}
        listed = self._running.candidates({each: each.priority for each in (*found.victims, *already_evicting)})
        preemptor = Preemptor(pending.pods, listed, False, self._context)
        victims = [listed.of(member) for each in found.victims for member in each.members]
        if already_evicting:
            is_enough = preemptor.victim_test(lambda: self._placed_charge(self._context) is not None)
            awaited = [listed.of(each.members[0]) for each in already_evicting]
            victims += [] if is_enough(victims) else reprieve(awaited, lambda some: is_enough([*victims, *some]))
            reasons |= dict.fromkeys(already_evicting, EvictionReason.ALREADY_EVICTING)
        queues_and_reasons = {
            ref: (each.queue.name if each.queue else "", str(reasons.get(each, "")))
            for each in (*found.victims, *already_evicting)
            for ref in each.refs
        }
        return Reclaimed(victims, queues_and_reasons, preemptor)

    def _in_best_flavors(self, keep_budgets: bool) -> _Found | Refused:
        """Goes through the flavors as far as flavorFungibility says."""
        order, found, refusals = self._pending.queue.spec.fungibility, [], list[Refused]()
        for number, choice in enumerate(self._pending.flavor_choices()):
            if number == MAX_FLAVOR_CHOICES:
                refusals.insert(0, Refused(Verdict.UNDECIDED, "not every choice of flavors was tried"))
                break
            if isinstance(result := self._in_flavors(choice, keep_budgets), Refused):
                refusals.append(result)
                continue
            result.policy.assume(result.victims)
            borrows, evicts = result.policy.would_borrow(), bool(result.victims)
            if not (evicts and order.next_before_preempting) and not (borrows and order.next_before_borrowing):
                return result
            # Kueue prefers no victims (0) to those of other queues (1), and those to victims in its own queue (2).
            eviction = evicts + any(each.queue is self._pending.queue for each in result.victims)
            found.append(((borrows, eviction) if order.preempts_before_borrowing else (eviction, borrows), result))
        if found:
            return min(found, key=lambda each: each[0])[1]
        is_proven = all(each.verdict is Verdict.BLOCKED for each in refusals)
        messages = list(dict.fromkeys(each.message for each in refusals))[:_MAX_REFUSALS_SHOWN]
        note = "; no PodDisruptionBudget may be broken" if keep_budgets and self._budgets else ""
        return Refused(Verdict.BLOCKED if is_proven else Verdict.UNDECIDED, ". Also, ".join(messages) + note)

    def _in_flavors(self, choice: FlavorChoice, keep_budgets: bool) -> _Found | Refused:
        policy = self._policy(self._pending.entries(choice))
        if (for_quota := self._for_quota(policy, (), keep_budgets)) is None:
            return Refused(Verdict.BLOCKED, why_no_quota(policy))
        if found := self._confirmed(for_quota, policy):
            return found if found.policy is policy else self._without_needless(found, for_quota)
        on_nodes = replace(self._context, gang_flavors=self._pending.pod_sets.rules(choice))
        self._pending.ledger.settle()
        for_room, is_proven = NodeVictimFinder(policy, for_quota).find(
            self._demand, self._gangs, self._without_queue, self._running, keep_budgets, on_nodes
        )
        if for_room is not None:
            # Devices may cost more than was known before they were chosen.
            if self._may_have_devices and (charge := self._charge_without(for_room, on_nodes)) is not None:
                policy = self._policy(charge)
            victims = self._for_quota(policy, for_room, keep_budgets)
            if victims is not None and (found := self._confirmed(victims, policy)):
                return self._without_needless(found, for_room) if len(victims) > len(for_room) else found
            if self._for_quota(policy, (), keep_budgets) is None:
                return Refused(Verdict.UNDECIDED, why_no_quota(policy))
            is_proven = False
        self._pending.ledger.settle()
        return Refused(Verdict.BLOCKED if is_proven else Verdict.UNDECIDED, why_no_room(policy, is_proven))

    def _without_needless(self, found: _Found, doubtful: Sequence[RunningWorkload]) -> _Found:
        """Give back those of the `doubtful` victims that can be spared.

        Victims that were added for quota may have made room too, and the pods may have gone to another flavor.
        """
        for victim in sorted(doubtful, key=lambda each: each.importance, reverse=True):
            rest = [each for each in found.victims if each is not victim]
            if found.policy.is_enough(rest):
                found = self._confirmed(rest, found.policy) or found
        return found

    def _policy(self, entries: Sequence[Entry]) -> Policy:
        self._pending.ledger.settle()
        return Policy(self._pending, entries, self._running, self._state.settings.fair_sharing)

    def _for_quota(
        self, policy: Policy, given: Sequence[RunningWorkload], keep_budgets: bool
    ) -> list[RunningWorkload] | None:
        def tolerates(victims: Sequence[RunningWorkload]) -> bool:
            members = (member for each in victims for member in each.members)
            return not broken_budgets(Candidate(each, 0, self._budgets.charges(each), 0) for each in members)

        finder = QuotaVictimFinder(policy, self._context.budget, tolerates if keep_budgets and self._budgets else None)
        return finder.find(given)

    def _confirmed(self, victims: list[RunningWorkload], policy: Policy) -> _Found | None:
        """Place the pods without these victims. None if they do not fit, or the policies forbid it for their charge.

        Reserve may choose other flavors, members or devices than the policy was made for.
        """
        if (charge := self._charge_without(victims, self._context)) is None:
            return None
        if sorted(charge) != sorted(policy.entries) and not (policy := self._policy(charge)).is_enough(victims):
            return None
        return _Found(victims, policy)

    def _charge_without(self, victims: Sequence[RunningWorkload], context: Context) -> list[Entry] | None:
        with self._state.fork():
            self._evict(victims)
            return self._placed_charge(context)

    def _placed_charge(self, context: Context) -> list[Entry] | None:
        """Place the pods, and give the charge of as many as are required. None if they do not fit."""
        decided, pending = place_all(self._demand, context), self._pending
        if verdict_on(self._gangs, decided) is not Verdict.POSSIBLE:
            return None
        pending.ledger.settle()
        required = set(pending.required)
        holds = sorted(
            (each.hold for each in decided.decisions if each.hold), key=lambda hold: hold.pod.meta.key not in required
        )
        return [entry for hold in holds[: len(required)] for entry in pending.ledger.charged_for(keys.hold_key(hold))]

    def _evict(self, victims: Sequence[RunningWorkload]) -> None:
        evict_all(self._state, [ref for each in victims for ref in each.refs], self._kept_claims)

    @cached_property
    def _may_have_devices(self) -> bool:
        return any(pod.claims or backing_classes(pod, self._state) for pod in self._pending.pods)

    @cached_property
    def _without_queue(self) -> list[RunningWorkload]:
        """No queue's policy protects pods without a queue, so they go by the pods' own priority, as in Kubernetes."""
        pods, of_groups = self._pending.pods, group_priorities(self._gangs)
        priority = min(of_groups.get(pod.meta.key, admitted(pod, self._context).priority or 0) for pod in pods)
        if priority <= lowest_priority(self._state):
            return []
        return self._running.without_queue(pods, priority)
