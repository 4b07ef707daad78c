"""Where one pod goes: filter every node with vector operations, score them, and search the best ones first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from moorage_server.manifests import admit
from moorage_server.model.base import object_key
from moorage_server.model.budget import OutOfTime
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodGroup, PriorityClass, RuntimeClass
from moorage_server.model.reasons import Cause, Code, Reason, Unjudgeable, Unplaceable
from moorage_server.plugins.base import Booking, Context
from moorage_server.plugins.dra import plugin as devices
from moorage_server.plugins.dra.pod_claims import find, missing
from moorage_server.plugins.group_resources import plugin as groups
from moorage_server.plugins.node_affinity import plugin as node_choice
from moorage_server.plugins.node_ports import plugin as ports
from moorage_server.plugins.node_resources import plugin as resources
from moorage_server.plugins.pod_topology import affinity, spread
from moorage_server.plugins.pod_topology import conflict_keys as topology_guards
from moorage_server.plugins.volumes import plugin as volumes
from moorage_server.scheduler import explanation as explaining
from moorage_server.scheduler.decision import Candidate, Decision
from moorage_server.scheduler.scores import best_first, score_parts, tie_breaker, total
from moorage_server.state import keys
from moorage_server.state.columns import Mask, Scores
from moorage_server.state.conflict_keys import CONFIGURATION
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import Hold, Outcome, Phase

# In kube-scheduler's order, which is also the order of a refusal's funnel.
_PREPARERS = tuple(rule.prepare for rule in (node_choice, ports, resources, volumes, spread, affinity, groups, devices))
_UNDECIDED = "the search ran out of time before it could place the pod or prove that it does not fit"


class Fitting:
    """One pod's rules, prepared against the state as it is now. Prepare again after any change to the state.

    The constructor raises Unplaceable and Unjudgeable; the methods raise Unjudgeable and OutOfTime.
    """

    __slots__ = ("context", "parts", "pod", "rules", "searching")

    def __init__(self, pod: Pod, context: Context) -> None:
        self.pod = pod = admitted(pod, context)
        self.context = context
        self.rules = [rule for prepare in _PREPARERS if (rule := prepare(pod, context)) is not None]
        self.searching = [rule for rule in self.rules if rule.searches]
        self.parts: list[tuple[str, Scores]] = []
        """The parts of each node's score, once `bookings` has started."""

    def feasible(self, considered: Mask | None = None) -> Mask:
        """A new mask of the nodes that pass every rule which needs no search."""
        alive = self.context.state.nodes.alive
        mask = alive.copy() if considered is None else alive & considered
        for rule in self.rules:
            if not rule.searches:
                rule.narrow(mask)
        return mask

    def bookings(self, considered: Mask | None = None) -> Iterator[Booking]:
        """What the pod would take on each node that can have it, best first."""
        context, nodes = self.context, self.context.state.nodes
        if not nodes.count:
            return
        mask = self.feasible(considered)
        self.parts = score_parts(self.pod, self.rules, mask, context)
        for rule in self.searching:
            rule.narrow(mask)
        for row in best_first(total(self.parts), mask, nodes, tie_breaker(self.pod, context.attempt)):
            booking = Booking(nodes.at(row))
            for rule in self.searching:
                context.budget.check()
                if rule.book(booking) is not None:
                    if (twins := rule.twins(row)) is not None:
                        mask &= ~twins
                    break
            else:
                yield booking

    def check(self, node: NodeState) -> list[Reason]:
        """Every way in which the pod fails on one node."""
        return [reason for rule in self.rules for reason in rule.check(node)]

    def hold(self, booking: Booking) -> Hold:
        """The hold for a booking. Notes what it relies on, but does not put it in the state."""
        context, reads = self.context, self.context.reads
        reads.add(CONFIGURATION)
        reads.update(topology_guards.read_by_pod(self.pod))
        for rule in self.rules:
            reads.update(rule.guards(booking))
        return Hold(
            self.pod,
            booking.node.name,
            context.reservation,
            Phase.LEASED,
            booking.claims,
            booking.volume_claims,
            booking.bindings,
            booking.groups,
            booking.by_claim,
        )


def decide(pod: Pod, context: Context, considered: Mask | None = None, candidates: int = 0) -> Decision:
    """Changes nothing. `considered` limits the nodes."""
    meta = pod.meta
    try:
        fitting = Fitting(pod, context)
        bookings = fitting.bookings(considered)
        if (best := next(bookings, None)) is None:
            return explaining.refusal(pod, fitting.rules, context, considered)
        decision = Decision(meta.key, meta.uid, Outcome.PLACED, best.node.name, fitting.hold(best), search=best.search)
        if candidates:
            others = (booking for _, booking in zip(range(candidates - 1), bookings, strict=False))
            decision.candidates = [_candidate(each.node, fitting.parts) for each in (best, *others)]
        return decision
    except (Unplaceable, Unjudgeable, OutOfTime) as error:
        return failed(pod, error)


def failed(pod: Pod, error: Unplaceable | Unjudgeable | OutOfTime) -> Decision:
    key, uid = pod.meta.key, pod.meta.uid
    if isinstance(error, Unplaceable):
        return Decision(key, uid, Outcome.UNSCHEDULABLE, message=str(error), funnel=[(error.cause, 0)])
    if isinstance(error, Unjudgeable):
        return Decision(key, uid, Outcome.ERROR, message=str(error))
    return Decision(key, uid, Outcome.UNDECIDED, message=_UNDECIDED, search=getattr(error, "statistics", None))


def place(pod: Pod, context: Context, considered: Mask | None = None, candidates: int = 0) -> Decision:
    """Decide, and put the hold in the state, so that later pods see it."""
    decision = decide(pod, context, considered, candidates)
    if decision.hold is not None:
        context.state.put(keys.hold_key(decision.hold), decision.hold)
    return decision


def _candidate(node: NodeState, parts: Sequence[tuple[str, Scores]]) -> Candidate:
    values = tuple((name, round(float(scores[node.row]), 4)) for name, scores in parts)
    return Candidate(node.name, round(sum(value for _, value in values), 4), values)


def admitted(pod: Pod, context: Context) -> Pod:
    """The pod as the API server would store it, unless something about it rules out every node."""
    if pod.unsupported:
        raise Unjudgeable(f"Moorage cannot evaluate {', '.join(pod.unsupported)}, and does not ignore a constraint")
    if pod.gates:
        gates = ", ".join(pod.gates)
        raise Unplaceable(Cause(Code.SCHEDULING_GATE, gates, f"the pod waits for its scheduling gates: {gates}"))
    if pod.group:
        group = find(PodGroup, object_key(pod.meta.namespace, pod.group), context)
        if group.unsupported:
            raise Unjudgeable(f"Moorage cannot evaluate {', '.join(group.unsupported)} of PodGroup {group.meta.key}")
    # The API server sets both, and has applied the classes by then.
    if pod.meta.created and pod.priority is not None:
        return pod
    runtime = find(RuntimeClass, pod.runtime_class, context) if pod.runtime_class else None
    classes = context.state.objects(PriorityClass)
    if not pod.priority_class:
        defaults = [each for each in classes.values() if each.global_default] if classes else None
        return admit(pod, runtime, min(defaults, key=lambda each: (each.value, each.meta.name)) if defaults else None)
    named = classes.get(pod.priority_class) or context.supplied.get((PriorityClass.kind, pod.priority_class))
    pod = admit(pod, runtime, named if isinstance(named, PriorityClass) else None)
    if pod.priority is None:
        raise Unplaceable(missing(PriorityClass.kind, pod.priority_class))
    return pod
