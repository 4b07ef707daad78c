"""Changes to the size and the topology level of a gang.

Each scheduler writes these in its own way, so they are made to the tree of groups that all markings are read into.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

from moorage_server.model.changes import ChangeKind
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.markings.controllers import role_of
from moorage_server.plugins.gangs.members import NO_LEVELS, with_levels
from moorage_server.plugins.gangs.topology import find_levels, label_levels
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.demand_gangs import gangs_of
from moorage_server.scheduler.what_if.relaxation import Relaxation


class _FewerPods(Relaxation):
    def __init__(self, whole: Group) -> None:
        """`whole` has the demand's gangs as its subgroups, and its other pods as its own."""
        super().__init__(ChangeKind.PODS, "")
        self._keys = _keys(whole)
        self._last_first = _alike_parts(whole)[:0:-1]
        self._counts = [len(self._keys) - gone for gone in accumulate(map(len, self._last_first), initial=0)]
        # A gang that lacks members fits with all the pods that it has, once its minimum is lowered.
        self._first = 0 if any(map(_lacks_members, whole.walk())) else 1
        self.steps = len(self._counts) - self._first

    def value(self, step: int) -> str:
        return str(self._counts[self._first + step - 1])

    def check(self, value: str) -> None:
        if value not in (allowed := list(map(str, self._counts[self._first :]))):
            fix = f"use {', '.join(allowed if len(allowed) < 5 else [*allowed[:2], '...', allowed[-1]])}"
            raise InvalidInput("value", f"the {len(self._keys):,} pods cannot be cut to {quote(value)}", fix)

    def apply(self, value: str, demand: Demand, context: Context) -> Demand:
        kept = self._keys.difference(*self._last_first[: self._counts.index(int(value))])

        def revise(root: Group) -> None:
            if not kept.isdisjoint(_keys(root)):
                _keep_only(root, kept)

        pods = [pod for pod in demand.pods if pod.meta.key in kept]
        return replace(demand, pods=pods, gang_revisions=(*demand.gang_revisions, revise))

    def describe(self, value: str) -> str:
        count, total = int(value), len(self._keys)
        if count == total:
            return "lower the gang's size to the members that it has"
        return f"ask for {total - count:,} pod{'s' * (total - count > 1)} fewer ({count:,} of these {total:,})"


class _WiderLevel(Relaxation):
    def __init__(self, level: str, wider: Sequence[str]) -> None:
        """`wider` has the levels above this one, narrowest first."""
        super().__init__(ChangeKind.LEVEL, level)
        self._values = [*wider, ""]
        self.steps = len(self._values)

    def value(self, step: int) -> str:
        return self._values[step - 1]

    def check(self, value: str) -> None:
        if value not in self._values:
            fix = f"give {' or '.join([*self._values[:-1], 'no value'])}"
            raise InvalidInput("value", f"{quote(value)} is not a level above {self.subject}", fix)

    def apply(self, value: str, demand: Demand, context: Context) -> Demand:
        own = {pod.meta.key for pod in demand.pods}

        def revise(root: Group) -> None:
            for group in () if own.isdisjoint(_keys(root)) else root.walk():
                if group.required and group.required.name == self.subject:
                    _require(group, value, context)

        return replace(demand, gang_revisions=(*demand.gang_revisions, revise))

    def describe(self, value: str) -> str:
        return f"require one {value} instead of one {self.subject}" if value else f"stop requiring one {self.subject}"


def gang_changes(demand: Demand, context: Context) -> Iterator[Relaxation]:
    roots = gangs_of(demand, context)
    wider: dict[str, list[str]] = {}
    for group in (group for root in roots for group in root.walk()):
        if group.required and group.required.name not in wider:
            wider[group.required.name] = _levels_above(group, context)
    # Widest first, since a level that was widened to the next one must not be widened again with that.
    yield from (_WiderLevel(level, above) for level, above in sorted(wider.items(), key=lambda each: len(each[1])))
    members = set[str]().union(*map(_keys, roots))
    fewer = _FewerPods(Group("", [pod for pod in demand.pods if pod.meta.key not in members], roots))
    if fewer.steps:
        yield fewer


def _levels_above(group: Group, context: Context) -> list[str]:
    """Narrowest first. A marking that names only a label gets them from a Topology that lists it."""
    assert group.required is not None
    name, levels = group.required.name, group.topology
    if len(levels) == 1:
        with suppress(CannotEvaluate, Unschedulable):
            levels = find_levels(context, name).topology
    names = [level.name for level in levels]
    return names[: names.index(name)][::-1] if name in names else []


def _require(group: Group, name: str, context: Context) -> None:
    group.domain, group.required = None, next((level for level in group.topology if level.name == name), None)
    if group.required is None and group.preferred is None:
        with_levels(group, label_levels(context, name) if name else NO_LEVELS)


def _alike_parts(group: Group) -> list[set[str]]:
    """The pods' keys in each of the replicas, slices or single pods that most of the group is made of, in order."""
    by_shape: dict[Hashable, list[Group]] = {}
    for pod in group.pods:
        by_shape.setdefault(_shape(pod), []).append(Group("", [pod]))
    for each in group.subgroups:
        # A subgroup that has running members cannot be left out whole.
        shapes = each if each.already_counted else frozenset(Counter(map(_shape, each.all_pods)).items())
        by_shape.setdefault(shapes, []).append(each)
    parts = max(by_shape.values(), key=lambda alike: sum(len(each.all_pods) for each in alike), default=[])
    return _alike_parts(parts[0]) if len(parts) == 1 and parts[0] in group.subgroups else list(map(_keys, parts))


def _shape(pod: Pod) -> Hashable:
    return role_of(pod), pod.requests, pod.node_constraints, tuple((each.name, each.template) for each in pod.claims)


def _keep_only(group: Group, kept: Set[str]) -> None:
    """Remove the other pods, which include any placeholders for those that were left out, and lower the minimums."""
    group.pods = [pod for pod in group.pods if pod.meta.key in kept]
    for subgroup in group.subgroups:
        _keep_only(subgroup, kept)
    group.subgroups = [each for each in group.subgroups if _size(each)]
    group.min_pods = min(group.min_pods, _size(group))
    group.min_subgroups = min(group.min_subgroups, len(group.subgroups))


def _lacks_members(group: Group) -> bool:
    return _size(group) < group.min_pods


def _size(group: Group) -> int:
    return group.already_counted + len(group.all_pods)


def _keys(group: Group) -> set[str]:
    return {pod.meta.key for pod in group.all_pods}
