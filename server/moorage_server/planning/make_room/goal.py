"""The room that is wanted: places for a demand's pods, or empty nodes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from moorage_server.model.call_errors import NotFoundError
from moorage_server.model.errors import quote
from moorage_server.model.label_names import suggest_label
from moorage_server.model.node_health import takes_new_pods
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import Unschedulable
from moorage_server.model.selectors import LabelSelector
from moorage_server.model.verdict import Verdict
from moorage_server.planning.drain.node_pods import needs_new_node, pods_by_node
from moorage_server.planning.make_room.kinds import Kind, Kinds
from moorage_server.planning.make_room.movers import Movers
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group, Level
from moorage_server.plugins.gangs.topology.levels import levels_of_labels
from moorage_server.preemption.gang_needs import domain_masks, fewest_new_pods, group_with_level, with_followers
from moorage_server.preemption.whole_demand import verdict_on
from moorage_server.scheduler.cycle import CycleState
from moorage_server.scheduler.demand import Demand
from moorage_server.scheduler.eviction import is_placed
from moorage_server.scheduler.gang.tree import GangTree
from moorage_server.scheduler.placement import Decisions, gangs_of, place_all
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import PodInfo


@dataclass(frozen=True, slots=True)
class WholeNodes:
    count: int
    selector: LabelSelector | None = None
    topology_key: str = ""


@dataclass(slots=True, eq=False)
class GangPart:
    """A group of a gang, as counts. Its minimums are of new pods."""

    counts: Mapping[Kind, int]
    min_pods: int
    nodes: Mask
    level: Level | None = None
    """All its pods are in one domain of this level."""
    parts: list[GangPart] = field(default_factory=list)
    min_parts: int = 0
    copies: int = 1
    """How many equal slices it stands for."""

    def walk(self) -> Iterator[GangPart]:
        yield self
        for part in self.parts:
            yield from part.walk()


@dataclass(slots=True)
class GoalStatus:
    """Whether the room is there in some state, and where."""

    verdict: Verdict
    decided: Decisions = field(default_factory=lambda: Decisions([]))
    empty_nodes: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Counts:
    """A goal as the bounds and the integer program see it."""

    kinds: Kinds
    parts: list[GangPart]
    """All of these must be met."""
    needed: int
    """At least how many members that takes."""
    domains: list[Mask]
    """All the members are within one of these."""
    pods: Mapping[Kind, list[Pod]] = field(default_factory=dict)
    members: Counter[Kind] = field(init=False)

    def __post_init__(self) -> None:
        self.members = Counter()
        for part in (each for root in self.parts for each in root.walk()):
            self.members.update({kind: count * part.copies for kind, count in part.counts.items()})

    def fewest(self, kind: Kind) -> int:
        """At least how many members of this kind are needed."""
        return max(self.needed - (self.members.total() - self.members[kind]), 0)


class PodsGoal:
    """Places for the pods of a demand."""

    def __init__(self, demand: Demand, context: Context) -> None:
        self._demand, self.context, self._gangs = demand, context, gangs_of(demand, context)

    def check(self) -> GoalStatus:
        """What Reserve would answer now. Changes no state."""
        with self.context.state.fork():
            decided = place_all(self._demand, self.context)
        return GoalStatus(verdict_on(self._gangs, decided), decided)

    def counts(self, movers: Movers, move_context: Context) -> Counts:
        """Raises Unschedulable if no member could be placed whatever moves, and CannotEvaluate."""
        state, cycles, failure = self.context.state, [], None
        pods = with_followers(self._demand.pods, self._gangs)
        pending = [pod for pod in pods if not is_placed(state, pod.meta.key, pod.meta.uid)]
        for pod in pending:
            try:
                cycles.append(CycleState(pod, self.context))
            except Unschedulable as error:
                failure = failure or error
        if failure and not cycles:
            raise failure
        considered = state.nodes.alive if (limited := self._demand.considered(state.nodes)) is None else limited
        kinds, by_kind = Kinds(movers, pending, move_context), defaultdict[Kind, list[Pod]](list)
        kind_of = {}
        for cycle, kind in zip(cycles, kinds.of_members(cycles, considered), strict=True):
            kind_of[cycle.pod.meta.key] = kind
            by_kind[kind].append(cycle.pod)
        in_gangs = {pod.meta.key for gang in self._gangs for pod in gang.all_pods}
        alone = [pod for pod in pending if pod.meta.key not in in_gangs]
        gangs = [gang for gang in (*self._gangs, Group("", alone)) if gang.all_pods]
        parts = [_part(gang, GangTree(gang, state.nodes), kind_of) for gang in gangs]
        # A gang that has its minimum already needs all its new pods, as in `verdict_on`.
        for gang, part in zip(gangs, parts, strict=True):
            part.min_pods = max(part.min_pods, fewest_new_pods(gang) or len(gang.all_pods))
        domains = domain_masks(group_with_level(gangs[0]), considered, state.nodes) if len(gangs) == 1 else [considered]
        return Counts(kinds, parts, sum(part.min_pods for part in parts), domains, by_kind)


class WholeNodesGoal:
    """A number of nodes without pods, apart from those that need no new node, such as a DaemonSet's."""

    def __init__(self, wanted: WholeNodes, demand: Demand, context: Context) -> None:
        self._wanted, self.context, self._state, table = wanted, context, context.state, context.state.nodes
        _check_labels(wanted, [node.meta.labels for node in context.state.objects(Node).values()])
        considered = table.alive if (limited := demand.considered(table)) is None else limited
        self._nodes = [
            node
            for _, node in sorted(table.by_name.items())
            if considered[node.row]
            and takes_new_pods(node.existing)
            and (wanted.selector is None or wanted.selector.matches(node.existing.meta.labels))
        ]
        level = levels_of_labels(self._state, (wanted.topology_key,))[0] if wanted.topology_key else None
        self._mask = table.named([node.name for node in self._nodes])
        self._domains = domain_masks(Group("", required=level), self._mask, table)

    def too_few_nodes(self) -> str:
        """Says so if there would be too few nodes even without any pods. Otherwise empty."""
        most, key = max((int(domain.sum()) for domain in self._domains), default=0), self._wanted.topology_key
        if most >= self._wanted.count:
            return ""
        if not self._nodes:
            return "none of the nodes to consider is ready and uncordoned"
        where = f"no {key} has more than" if key else "there are only"
        return f"{where} {most:,} of the {self._wanted.count:,} ready, uncordoned nodes that are needed"

    def check(self) -> GoalStatus:
        """Of the domains with enough empty nodes, it takes the one with the fewest to spare."""
        table, count = self._state.nodes, self._wanted.count
        empty = table.named([name for name, pods in self._occupants().items() if not pods])
        enough = [rows for domain in self._domains if len(rows := (domain & empty).nonzero()[0].tolist()) >= count]
        if not enough:
            return GoalStatus(Verdict.BLOCKED)
        names = sorted(table.at(row).name for row in min(enough, key=len))
        return GoalStatus(Verdict.POSSIBLE, empty_nodes=names[:count])

    def counts(self, movers: Movers, move_context: Context) -> Counts:
        kind, count = Kind(None, self._mask.copy(), self._mask, self._mask), self._wanted.count
        for name, pods in self._occupants().items():
            # A nominated pod is on no node yet.
            kind.allowed[self._state.nodes.by_name[name].row] = all(each.pod.node and movers.of(each) for each in pods)
        part = GangPart({kind: count}, count, self._mask)
        return Counts(Kinds(movers, (), move_context), [part], count, self._domains)

    def _occupants(self) -> dict[str, list[PodInfo]]:
        """By node name, the pods that keep it from being empty."""
        return {
            name: [each for each in pods if not each.pod.meta.deleting and needs_new_node(each, self._state)]
            for name, pods in pods_by_node(self._nodes, self._state).items()
        }


Goal = PodsGoal | WholeNodesGoal


def _check_labels(wanted: WholeNodes, nodes: Sequence[Mapping[str, str]]) -> None:
    """A misspelt label must not look like a proof that there is no plan."""
    if wanted.selector and not any(map(wanted.selector.matches, nodes)):
        raise NotFoundError("no node matches the selector; check its labels")
    if (key := wanted.topology_key) and not any(key in labels for labels in nodes):
        close = suggest_label(key, (each for labels in nodes for each in labels))
        fix = f"did you mean {close}?" if close else "give a node label as the topology key"
        raise NotFoundError(f"no node has the label {quote(key)}; {fix}")


def _part(group: Group, tree: GangTree, kind_of: Mapping[str, Kind]) -> GangPart:
    """`kind_of` lacks the pods that can go nowhere."""
    counts = Counter(kind_of[pod.meta.key] for pod in group.pods if pod.meta.key in kind_of)
    lacking = tree.size[group] + 1 if group in tree.impossible else group.min_pods - tree.already_counted[group]
    part = GangPart(counts, max(lacking, 0), tree.mask(group), group.required, min_parts=group.min_subgroups)
    slices: dict[Hashable, GangPart] = {}
    for below in (_part(subgroup, tree, kind_of) for subgroup in group.subgroups):
        is_slice = not below.parts and 0 < below.min_pods == sum(below.counts.values())
        key = (tuple(below.counts.items()), below.level, below.nodes.tobytes()) if is_slice else below
        if slices.setdefault(key, below) is not below:
            slices[key].copies += 1
    part.parts = list(slices.values())
    return part
