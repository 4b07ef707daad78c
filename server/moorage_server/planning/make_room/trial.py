"""Makes a proposal's moves with the real scheduler, on a fork, and then checks that the room is there.

Nothing becomes a plan without passing here. A proposal that fails adds a restriction, which keeps the integer program
from proposing it again. Here a unit may also be a single pod.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from moorage_server.model.claims import Allocation, DeviceResult
from moorage_server.model.placement_policy import Policy
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.verdict import Verdict
from moorage_server.planning.drain.moves import Move
from moorage_server.planning.make_room.goal import Counts, Goal, GoalStatus
from moorage_server.planning.make_room.kinds import CAUSES_BEYOND_NODE, Kind
from moorage_server.planning.make_room.movers import Mover, Movers, evict, evicted
from moorage_server.planning.make_room.proposal import Conflict, Proposal, Restrictions
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.index.devices import DeviceIndex, DevicesFound
from moorage_server.scheduler.cycle import CycleState, place
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.fixed_places import Place, place_at
from moorage_server.state.records import Outcome

Unit = list[Mover]
Devices = dict[tuple[str, str], tuple[DeviceResult, ...]]
"""By pod key and the pod's name for the claim."""


@dataclass(slots=True)
class CheckedPlan:
    moves: list[Move]
    status: GoalStatus
    cost: int


class Trial:
    """One proposal. `context` is that of the moved pods."""

    def __init__(self, proposal: Proposal, goal: Goal, counts: Counts, movers: Movers, context: Context) -> None:
        self._proposal, self._goal, self._counts, self._movers = proposal, goal, counts, movers
        self._context, self._state = context, context.state
        self._targets = frozenset(self._state.nodes.at(row).name for _, row in proposal.members)
        units = {id(unit[0]): unit for unit in map(movers.unit_of, proposal.moves)}
        self._units = list(units.values())
        self._arriving = defaultdict[int, list[tuple[Kind, Mover | None]]](list)
        """By row. A member has no mover."""
        for (kind, row), count in proposal.members.items():
            self._arriving[row] += [(kind, None)] * count
        for mover, destination in proposal.moves.items():
            if destination is not None:
                self._arriving[destination].append((counts.kinds.of_mover[mover], mover))

    def run(self, restrictions: Restrictions) -> CheckedPlan | None:
        """None if the proposal does not work. It then adds to `restrictions`, if it can. Leaves the state as it was."""
        cost = self._movers.cost_of(self._proposal.moves)
        # The scheduler's own choice of nodes packs tightly, while the program's is any that fits.
        with self._state.fork():
            moves, stuck = self._move(sorted(self._units, key=_hardest_first), None)
            if not stuck and (status := self._goal.check()).verdict is Verdict.POSSIBLE:
                return CheckedPlan(moves, status, cost)
        with evicted(self._proposal.moves, self._state):
            devices, conflicts = self._allocate()
        if conflicts:
            restrictions.add_conflicts(conflicts)
            return None
        if stuck and None in self._proposal.moves.values():
            return None
        with self._state.fork():
            moves, stuck = self._move(self._in_order(), devices)
            if stuck:
                mover = stuck[0][0]
                evict(stuck[0], self._state)
                kinds = self._counts.kinds
                if (row := self._proposal.moves[mover]) is not None:
                    self._rule_out(kinds.of_mover[mover], kinds.replacements[mover], row, restrictions)
            elif (status := self._goal.check()).verdict is Verdict.POSSIBLE:
                return CheckedPlan(moves, status, cost)
            else:
                self._rule_out_failing_member(restrictions)
        return None

    def _in_order(self) -> list[Unit]:
        """Pods that leave a node which others are waiting for go first, so that nothing else takes their room."""
        awaited = set(self._proposal.moves.values())
        return sorted(self._units, key=lambda unit: all(mover.row not in awaited for mover in unit))

    def _move(self, units: list[Unit], devices: Devices | None) -> tuple[list[Move], list[Unit]]:
        """The moves that were made, and the units that could not move.

        With `devices`, even if that is empty, the pods go to the proposal's nodes. With None the scheduler chooses.
        """
        moves = list[Move]()
        while units:
            waiting = [unit for unit in units if not self._move_unit(unit, devices, moves)]
            if len(waiting) == len(units):
                # Pods that wait for each other may be freed by one that takes other devices, or another node.
                others: list[Devices | None] = [] if devices is None else [{}, None] if devices else [None]
                freed = next((unit for each in others for unit in units if self._move_unit(unit, each, moves)), None)
                if freed is None:
                    break
                waiting.remove(freed)
            units = waiting
        return moves, units

    def _move_unit(self, unit: Unit, devices: Devices | None, moves: list[Move]) -> bool:
        pods = [self._counts.kinds.replacements[mover] for mover in unit]
        rows = [self._proposal.moves[mover] for mover in unit]
        if devices is None or None in rows:
            demand, places, context = Demand(pods, excluded_nodes=self._targets), {}, self._context
        else:
            names = (self._state.nodes.at(row).name for row in rows if row is not None)
            places = {pod.meta.key: Place(name, {}) for pod, name in zip(pods, names, strict=True)}
            demand, context = Demand(pods), replace(self._context, chosen=devices)
        self._context.budget.next_search()
        self._context.budget.check()
        with self._state.fork() as fork:
            evict(unit, self._state)
            decisions = place_at(demand, places, context).decisions
            if any(decision.outcome is not Outcome.PLACED for decision in decisions):
                return False
            fork.keep()
        for mover, decision in zip(unit, decisions, strict=False):
            decision.gang = mover.group.unit.name if mover.group and mover.group.unit else ""
            moves.append(Move(mover.info, decision, mover.gpus))
        return True

    def _allocate(self) -> tuple[Devices, list[Conflict]]:
        """Devices for the moved pods that leave some for the members. Call it when all the moved pods are gone."""
        devices, conflicts = Devices(), []
        for row, arriving in self._arriving.items():
            kinds = [kind for kind, _ in arriving if kind.claims_on(row).demand]
            if not kinds:
                continue
            if (allocations := self._devices_for(kinds, row)) is None:
                conflicts.append(self._device_conflict(kinds, row))
                continue
            claims = ((mover, entry) for kind, mover in arriving for entry in kind.claims_on(row).entries)
            for (mover, entry), allocation in zip(claims, allocations, strict=True):
                # Another node's pods may have been given the same devices of a pool that both reach.
                is_own = not any(self._state.index(DeviceIndex).is_shared(r.driver, r.pool) for r in allocation.results)
                if mover and is_own:
                    devices[mover.info.pod.meta.key, entry] = allocation.results
        return devices, conflicts

    def _devices_for(self, kinds: Sequence[Kind], row: int) -> Sequence[Allocation] | None:
        """Allocates all the claims of one pod of each of these kinds together."""
        index, demands = self._state.index(DeviceIndex), (kind.claims_on(row).demand for kind in kinds)
        demand = index.demand(tuple(spec for each in demands if each for spec in each.specs))
        self._context.budget.next_search()
        found = index.search(demand, row, Policy.PACK, self._context.budget)
        return index.allocations(demand, row, found, str(row)) if isinstance(found, DevicesFound) else None

    def _device_conflict(self, kinds: list[Kind], row: int) -> Conflict:
        """Leaves out each pod that the conflict arises without, so that it rules out as many proposals as it can."""
        for kind in reversed(kinds.copy()):
            fewer = kinds.copy()
            fewer.remove(kind)
            if fewer and self._devices_for(fewer, row) is None:
                kinds = fewer
        staying = []
        with self._state.fork() as fork:
            for mover in sorted(self._staying_on(row), key=lambda mover: mover.cost):
                mark = fork.mark()
                evict(self._movers.unit_of(mover), self._state)
                if self._devices_for(kinds, row) is not None:
                    staying.append(mover)
                    fork.undo(mark)
        # Pods on other nodes may hold the devices of a pool that several nodes reach.
        return Conflict(row, Counter(kinds), staying, proven=not self._state.index(DeviceIndex).has_shared_pools)

    def _rule_out_failing_member(self, restrictions: Restrictions) -> None:
        """Place the members where the proposal has them, to see which one fails."""
        pods: Mapping[Kind, list[Pod]] = {kind: list(each) for kind, each in self._counts.pods.items()}
        for kind, row in self._proposal.members.elements() if pods else ():
            pod = pods[kind].pop()
            if not place(pod, self._goal.context, self._state.nodes.named((self._state.nodes.at(row).name,))).hold:
                self._rule_out(kind, pod, row, restrictions)
                return

    def _rule_out(self, kind: Kind, pod: Pod, row: int, restrictions: Restrictions) -> None:
        """The pod does not fit on this node, for a reason that counting did not see."""
        nodes = restrictions.nodes.get(kind, kind.allowed).copy()
        try:
            plugins = CycleState(pod, self._goal.context if kind in self._counts.members else self._context).plugins
        except (Unschedulable, CannotEvaluate):
            plugins, nodes[:] = [], False
        for cause, passes in (check for plugin in plugins for check in plugin.checks()):
            if cause.code in CAUSES_BEYOND_NODE:
                nodes &= passes
        if nodes[row]:
            arriving = Counter(each for each, _ in self._arriving[row])
            restrictions.add_conflicts([Conflict(row, arriving, self._staying_on(row), proven=False)])
        else:
            restrictions.keep_to(kind, nodes)

    def _staying_on(self, row: int) -> list[Mover]:
        return [mover for mover in self._movers.on(row).movers if mover not in self._proposal.moves]


def _hardest_first(unit: Collection[Mover]) -> tuple[int, ...]:
    return tuple(-sum(each) for each in zip(*((m.cost, m.freed("cpu"), m.freed("memory")) for m in unit), strict=True))
