"""The gangs of a demand (a request's pods and options): the one it declares, and those its pods are marked with."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from moorage_server.model.pods import Pod
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.markings.registry import is_marked
from moorage_server.plugins.gangs.reading import Gangs, pending_members, read_gangs
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.placeholders import placeholders_for
from moorage_server.scheduler.requested_gang import requested_gang
from moorage_server.state import keys


def may_have_gangs(demand: Demand) -> bool:
    return demand.gang is not None or any(map(is_marked, demand.pods))


def read_demand_gangs(demand: Demand, context: Context) -> Gangs:
    """Raises only if the gang that the request declares is invalid."""

    def is_pending(pod: Pod) -> bool:
        return not is_placed(context.state, pod.meta.key, pod.meta.uid)

    requested = partial(requested_gang, demand.gang, demand.pods, context) if demand.gang else None
    only_built_in, revisions = _ignores_markings(demand), demand.gang_revisions
    return read_gangs(
        demand.pods, is_pending, context, only_built_in=only_built_in, requested=requested, revisions=revisions
    )


def gangs_of(demand: Demand, context: Context) -> list[Group]:
    """The outermost groups, for a plan. A gang that cannot be read has `impossible_because`. Changes no state."""
    with context.state.fork():
        for _, hold in placeholders_for(demand.pods, context.state):
            context.state.put(keys.hold_key(hold), None)
        return read_demand_gangs(demand, context).roots


def with_pending_members(demand: Demand, context: Context) -> Demand:
    """If the demand asks for it, a copy that has the other unbound members of its pods' gangs after its own pods."""
    # A declared gang's subgroups list all its pods.
    if not demand.add_pending_members or (demand.gang and demand.gang.subgroups):
        return demand
    ignores = _ignores_markings(demand)
    pods = [*demand.pods, *pending_members(demand.pods, context, only_built_in=ignores)]
    return replace(demand, pods=pods, add_pending_members=False, ignore_gang_markings=ignores)


def restricts_placement(gang: Group) -> bool:
    """False for a group that has only a priority or a disruption mode. Its pods are placed one by one."""
    return any(
        group.min_pods or group.min_subgroups or group.topology or group.impossible_because for group in gang.walk()
    )


def _ignores_markings(demand: Demand) -> bool:
    """One pod for one node has been decided by the caller, which runs its gangs itself."""
    return demand.ignore_gang_markings or (len(demand.pods) == 1 and len(demand.nodes or ()) == 1)
