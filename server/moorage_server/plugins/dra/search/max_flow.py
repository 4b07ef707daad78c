"""Checks by maximum flow (bipartite matching) whether there are enough devices for a set of requests.

This is a relaxation of the device search. It respects counts, candidates and, in part, distinctAttribute constraints.
It ignores counters, and limits only how many shares a shareable device gives out. So a failure proves that the real
problem has no solution, while a success may be only a suggestion. An *option* is one alternative (subrequest) of a
request. Sets of devices and of graph nodes are bitmasks.

A *shareable* device has allowMultipleAllocations, and a *share* is one allocation of it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations

from moorage_server.plugins.dra.search.allocation_state import AllocationState
from moorage_server.plugins.dra.search.bitmasks import lowest_bit, set_bits, union
from moorage_server.plugins.dra.search.compiled_problem import CompiledProblem, PendingOption
from moorage_server.plugins.dra.search.progress import SearchProgress


class FlowNetwork:
    """A graph in which each edge carries at most one unit of flow, which is added along augmenting paths.

    The first `sink_count` nodes are the sinks, which usually stand for devices. Each absorbs one unit, or as many as
    `sink_capacities` gives for it.
    """

    def __init__(self, sink_count: int, sink_capacities: dict[int, int], progress: SearchProgress) -> None:
        self.edges = [0] * sink_count
        """For each node, the nodes that it has an edge to."""
        self.residual = [0] * sink_count
        """For each node, the nodes that it can still send to, including by reversing earlier flow."""
        self.sink_capacities = sink_capacities.copy()
        self.open_sinks = (1 << sink_count) - 1
        self.progress = progress

    def add_node(self, edges_to: int) -> int:
        """Returns the new node's number, which is one more than that of the previous node."""
        self.edges.append(edges_to)
        self.residual.append(edges_to)
        return len(self.edges) - 1

    def receivers(self, node: int) -> int:
        """The nodes to which this node sends flow."""
        return self.edges[node] & ~self.residual[node]

    def push(self, source: int, count: int) -> bool:
        """Send `count` more units from the source to the sinks, rerouting earlier ones if needed. False on failure."""
        residual = self.residual
        self.progress.steps += count
        for _ in range(count):
            adjacent_sinks = residual[source] & self.open_sinks
            path = [lowest_bit(adjacent_sinks), source] if adjacent_sinks else self._augmenting_path(source)
            if not path:
                return False
            sink = path[0]
            if self.sink_capacities.get(sink, 1) > 1:
                self.sink_capacities[sink] -= 1
            else:
                self.open_sinks ^= 1 << sink
            # Reverse each edge on the path, so that later flow can undo this unit.
            receiver = sink
            for sender in path[1:]:
                residual[sender] ^= 1 << receiver
                residual[receiver] |= 1 << sender
                receiver = sender
        return True

    def _augmenting_path(self, source: int) -> list[int]:
        """Breadth-first search for an open sink. Returns the path from that sink back to the source, or nothing."""
        self.progress.check_budget()
        residual, open_sinks = self.residual, self.open_sinks
        parents: dict[int, int] = {}
        queue, unseen = [source], ~(1 << source)
        for node in queue:
            children = residual[node] & unseen
            unseen ^= children
            while children:
                # Take the lowest bit. This loop is too hot to call set_bits.
                child = (children & -children).bit_length() - 1
                children &= children - 1
                parents[child] = node
                if residual[child] & open_sinks:
                    path = [lowest_bit(residual[child] & open_sinks), child]
                    while path[-1] != source:
                        path.append(parents[path[-1]])
                    return path
                queue.append(child)
        return []


def count_max_shares(allocation: AllocationState, options: Sequence[PendingOption]) -> dict[int, int]:
    """For each shareable candidate, an upper bound on how many of these options it can serve at once."""
    compiled = allocation.compiled
    similar = Counter((each.candidates, each.share_id) for each in options if each.candidates & compiled.shareable)
    max_shares = {}
    for device in set_bits(union(candidates for candidates, _ in similar) & compiled.shareable):
        compiled.progress.check_budget()
        shares = [
            (compiled.share_sizes[share_id].get(device, ()), copies)
            for (candidates, share_id), copies in similar.items()
            if candidates >> device & 1
        ]
        max_shares[device] = sum(copies for _, copies in shares)
        for position, resource in enumerate(compiled.capacity_resources[device]):
            # The largest number of shares fits into a capacity when the smallest go first.
            amounts = sorted([(size[position] if position < len(size) else 0, copies) for size, copies in shares])
            left, fitted = max(allocation.remaining[resource], 0), 0
            for amount, copies in amounts:
                if amount * copies > left:
                    max_shares[device] = min(max_shares[device], fitted + left // amount)
                    break
                left -= amount * copies
                fitted += copies
    return max_shares


def match_devices(
    compiled: CompiledProblem, options: Sequence[PendingOption], max_shares: dict[int, int]
) -> list[int] | None:
    """Devices for each option, with no unshareable device used twice. None proves that they cannot all be met.

    The answer may break the rules if counters, capacities or distinct constraints are involved.
    """
    # One network can enforce one distinct constraint for each option, so further constraints each get a further run.
    runs = max(len(option.distinct_constraints) for option in options)
    if runs and not _enough_distinct_values(compiled, options):
        return None
    for run in range(1, runs):
        if _solve_flow(compiled, options, max_shares, run) is None:
            return None
    return _solve_flow(compiled, options, max_shares, run=0)


def _solve_flow(
    compiled: CompiledProblem, options: Sequence[PendingOption], max_shares: dict[int, int], run: int
) -> list[int] | None:
    """Send flow from each option to its candidates. `run` selects which of its distinct constraints is enforced.

    Under a distinct constraint, the flow goes through a *gate* for each attribute value. A gate is an entry node and an
    exit node, and the single edge between them lets only one device with that value be used.
    """
    network = FlowNetwork(compiled.device_count, max_shares, compiled.progress)
    enforced: list[int | None] = []
    candidates_under: dict[int, int] = defaultdict(int)
    for option in options:
        if constraints := option.distinct_constraints:
            chosen = constraints[run % len(constraints)]
            candidates_under[chosen] |= option.candidates
            enforced.append(chosen)
        else:
            enforced.append(None)

    gates: dict[int, list[tuple[int, int]]] = defaultdict(list)
    exit_of: dict[int, int] = {}
    for gated, candidates in candidates_under.items():
        for devices in compiled.attributes[gated].value_groups:
            if devices & candidates:
                exit_node = network.add_node(devices & candidates)
                entry = network.add_node(1 << exit_node)
                exit_of[entry] = exit_node
                gates[gated].append((devices, entry))

    sources = []
    for option, constraint in zip(options, enforced, strict=True):
        if constraint is None:
            sources.append(network.add_node(option.candidates))
        else:
            entries = union(1 << entry for devices, entry in gates[constraint] if devices & option.candidates)
            sources.append(network.add_node(entries))

    # Options with few candidates go first, so that less flow has to be rerouted.
    by_size = [(each.candidates.bit_count(), source, each.count) for each, source in zip(options, sources, strict=True)]
    for _, source, count in sorted(by_size):
        if not network.push(source, count):
            return None

    matched = []
    for source, constraint in zip(sources, enforced, strict=True):
        receivers = network.receivers(source)
        if constraint is not None:
            receivers = union(network.receivers(exit_of[entry]) for entry in set_bits(receivers))
        matched.append(receivers)
    return matched


def _enough_distinct_values(compiled: CompiledProblem, options: Sequence[PendingOption]) -> bool:
    """Check what the gates cannot: attributes that are lists, and options under two distinct constraints at once."""
    by_list_constraint = defaultdict(list)
    by_constraint_pair = defaultdict(list)
    for option in options:
        for constraint in option.distinct_constraints:
            if compiled.attributes[constraint].has_lists:
                by_list_constraint[constraint].append(option)
        for pair in combinations(option.distinct_constraints, 2):
            by_constraint_pair[pair].append(option)
    if not all(_enough_list_values(compiled, constraint, under) for constraint, under in by_list_constraint.items()):
        return False
    return all(_enough_value_pairs(compiled, pair, under) for pair, under in by_constraint_pair.items())


def _enough_list_values(compiled: CompiledProblem, constraint: int, options: list[PendingOption]) -> bool:
    """A device uses up every value in its list, so there must be enough values even for the shortest lists."""
    values_of = compiled.attributes[constraint].values_of
    needed = 0
    for option in options:
        list_lengths = sorted(values_of[device].bit_count() for device in set_bits(option.candidates))
        needed += sum(list_lengths[: option.count])
    all_candidates = union(option.candidates for option in options)
    return needed <= union(values_of[device] for device in set_bits(all_candidates)).bit_count()


def _enough_value_pairs(compiled: CompiledProblem, constraints: tuple[int, int], options: list[PendingOption]) -> bool:
    """Each device uses up one value of each attribute, so enough values of the two must be matched through devices."""
    first_groups, second_groups = (compiled.attributes[constraint].value_groups for constraint in constraints)
    all_candidates = union(option.candidates for option in options)
    network = FlowNetwork(len(second_groups), {}, compiled.progress)
    first_nodes = 0
    for first in first_groups:
        paired = union(1 << sink for sink, second in enumerate(second_groups) if first & second & all_candidates)
        first_nodes |= 1 << network.add_node(paired)
    return network.push(network.add_node(first_nodes), sum(option.count for option in options))
