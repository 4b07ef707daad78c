"""Tells a lack of quota from a lack of room, and finds the least quota to raise."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from moorage_server.model.pods import Pod
from moorage_server.model.queues import LocalQueue
from moorage_server.model.reasons import CannotEvaluate, CauseCode, Unschedulable
from moorage_server.model.verdict import Verdict
from moorage_server.planning.remedies.remedy import Remedy, RemedyKind, Steps
from moorage_server.planning.remedies.trials import Trials
from moorage_server.plugins.quota.admission import Request, request_of
from moorage_server.plugins.quota.charges import least_charge
from moorage_server.plugins.quota.index import QuotaIndex
from moorage_server.plugins.quota.ledger import Ledger, entries_of
from moorage_server.preemption.gang_needs import fewest_new_pods
from moorage_server.scheduler.placement import gangs_of
from moorage_server.scheduler.what_if.quota import MoreQuota, more_quota
from moorage_server.state import keys

_MAX_FLAVORS = 4
"""For how many flavors a raise is worked out."""


class Lacks(NamedTuple):
    quota: bool
    room: bool
    is_refused_by_queue: bool = False
    """Its queue would refuse it with any amount of quota."""


class QuotaNeeds:
    """What the demand of some trials needs of its queues. Make it only if `has_queues`."""

    def __init__(self, trials: Trials) -> None:
        self._trials, self._quotas = trials, list(more_quota(trials.demand, trials.context))
        self.unlimited: Steps = {each: each.steps for each in self._quotas}

    def lacks(self) -> Lacks:
        trials, is_over = self._trials, bool(self._shortfall("", whole_devices=False))
        with trials.assuming(self.unlimited):
            verdict, decided = trials.place(explained=True)
        if not any(cause.code is CauseCode.QUOTA for each in decided.decisions for cause, _ in each.funnel):
            return Lacks(quota=is_over or verdict is Verdict.POSSIBLE, room=verdict is Verdict.BLOCKED)
        # Without LocalQueues no quota applies, which leaves only the question of room.
        with trials.fork():
            state = trials.transaction.state
            for local in list(state.objects(LocalQueue).values()):
                state.put(keys.key_of(local), None)
            return Lacks(quota=True, room=trials.place()[0] is Verdict.BLOCKED, is_refused_by_queue=True)

    def remedies(self) -> Iterator[Remedy]:
        """The least raise with which the demand fits, for each flavor that has the room."""
        ledger, found = self._ledger(), list[set[Hashable]]()
        before = {each: (self._used(each, ledger), ledger.queues[each.queue].free(each.key)) for each in self._quotas}
        for flavor in self._flavors():
            # Another flavor of the same resource gets no more quota.
            rivals = {each.key[1] for each in self._quotas if each.key[0] == flavor}
            lifted = [each for each in self._quotas if each.key[0] == flavor or each.key[1] not in rivals]
            with self._trials.assuming({each: each.steps for each in lifted}):
                if self._trials.place()[0] is not Verdict.POSSIBLE:
                    continue
                ledger = self._ledger()
                wanted = {each: self._used(each, ledger) - before[each][0] for each in lifted}
            short = {each: amount - before[each][1] for each, amount in wanted.items() if amount}
            steps: Steps = {each: each.steps_for(amount) for each, amount in short.items() if amount > 0}
            if set(steps) not in found and self._trials.fits(steps):
                least, is_proven = self._trials.fewest_steps(steps)
                if set(least) not in found:
                    yield Remedy(RemedyKind.QUOTA, least, is_proven)
                found += [set(steps), set(least)]

    def raises_for_plans(self) -> list[Steps]:
        """What to raise, for each flavor, before looking for room. An empty one is first if the quota may suffice."""
        raises = [self._shortfall(flavor, whole_devices=True) for flavor in self._flavors()]
        if not self._shortfall("", whole_devices=False):
            raises.insert(0, {})
        return [each for number, each in enumerate(raises) if each not in raises[:number]]

    def _flavors(self) -> list[str]:
        """Those among which the demand may choose, or else one that stands for no choice."""
        groups = (names for _, request in self._requests() for names in request.flavors.values() if len(names) > 1)
        return list(dict.fromkeys(name for names in groups for name in names))[:_MAX_FLAVORS] or [""]

    def _shortfall(self, flavor: str, *, whole_devices: bool) -> Steps:
        """The raise that the pods need by their requests alone. Those that no flavor has the quota for get this one.

        What a device costs depends on which is chosen. It counts as a whole one with `whole_devices`, and otherwise as
        the least that it can cost.
        """
        context, ledger, charged = self._trials.context, self._ledger(), set()
        with ExitStack() as taken:
            for pods, request in self._requests():
                queue, as_whole = request.queue, whole_devices or ledger.has_only_whole_devices
                charge = tuple(part for pod in pods for part in least_charge(pod, context, as_whole))
                for group, names in request.flavors.items():
                    entries = {name: entries_of(charge, queue, {group: name}) for name in names}
                    fitting = (name for name in names if not queue.shortage(entries[name]))
                    chosen = entries[next(fitting, flavor if flavor in names else names[0])]
                    queue.charge(chosen, 1)
                    taken.callback(queue.charge, chosen, -1)
                    charged |= {(queue.name, key) for _, key, _ in chosen}
            free = {each: ledger.queues[each.queue].free(each.key) for each in self._quotas}
        short = (each for each in self._quotas if free[each] < 0 and (each.queue, each.key) in charged)
        return {each: each.steps_for(-free[each]) for each in short}

    def _requests(self) -> Iterator[tuple[Sequence[Pod], Request]]:
        """The pods that must be placed, in sets that get one flavor, each with what its first pod asks of its queue."""
        demand, context = self._trials.demand, self._trials.context
        gangs, sets = gangs_of(demand, context), dict[Hashable, list[Pod]]()
        for gang in gangs:
            for pod in gang.all_pods[: fewest_new_pods(gang) or None]:
                sets.setdefault((gang, pod.requests, pod.node_constraints), []).append(pod)
        members = {pod.meta.key for gang in gangs for pod in gang.all_pods}
        for pods in (*sets.values(), *([pod] for pod in demand.pods if pod.meta.key not in members)):
            with suppress(Unschedulable, CannotEvaluate):  # No amount of quota would help.
                if request := request_of(pods[0], context):
                    yield pods, request

    def _ledger(self) -> Ledger:
        ledger = self._trials.transaction.state.index(QuotaIndex).ledger()
        assert ledger is not None
        return ledger

    @staticmethod
    def _used(quota: MoreQuota, ledger: Ledger) -> int:
        return ledger.queues[quota.queue].used.get(quota.key, 0)


def has_queues(trials: Trials) -> bool:
    ledger = trials.transaction.state.index(QuotaIndex).ledger()
    return ledger is not None and any(pod.meta.namespace in ledger.local_queues for pod in trials.demand.pods)
