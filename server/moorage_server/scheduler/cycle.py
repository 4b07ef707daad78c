"""Where one pod goes: filter every node with vector operations, score them, and search the best ones first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from moorage_server.manifests import admit
from moorage_server.model.base import object_key
from moorage_server.model.budget import OutOfTime
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodGroup, PriorityClass, RuntimeClass
from moorage_server.model.reasons import CannotEvaluate, Cause, Code, Reason, Unschedulable, missing_object
from moorage_server.plugins.base import Assignment, Context
from moorage_server.plugins.registry import PLUGINS
from moorage_server.scheduler import explanation as explaining
from moorage_server.scheduler.decision import Decision, ScoredNode
from moorage_server.scheduler.scores import best_first, score_parts, tie_breaker, total
from moorage_server.state import keys
from moorage_server.state.columns import Mask, Scores
from moorage_server.state.conflict_keys import CONFIGURATION
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import Hold, Outcome, Phase

_UNDECIDED = "the search ran out of time before it could place the pod or prove that it does not fit"


class CycleState:
    """One pod's rules, prepared against the state as it is now. Prepare again after any change to the state.

    The constructor raises Unplaceable and Unjudgeable; the methods raise Unjudgeable and OutOfTime.
    """

    __slots__ = ("context", "plugins", "pod", "score_parts", "searching")

    def __init__(self, pod: Pod, context: Context) -> None:
        self.pod = pod = admitted(pod, context)
        self.context = context
        self.plugins = [plugin for each in PLUGINS if (plugin := each.prepare(pod, context)) is not None]
        self.searching = [rule for rule in self.plugins if rule.searches]
        self.score_parts: list[tuple[str, Scores]] = []
        """The parts of each node's score, once `bookings` has started."""

    def feasible(self, considered: Mask | None = None) -> Mask:
        """A new mask of the nodes that pass every rule which needs no search."""
        alive = self.context.state.nodes.alive
        mask = alive.copy() if considered is None else alive & considered
        for rule in self.plugins:
            if not rule.searches:
                rule.filter(mask)
        return mask

    def assignments(self, considered: Mask | None = None) -> Iterator[Assignment]:
        """What the pod would take on each node that can have it, best first."""
        context, nodes = self.context, self.context.state.nodes
        if not nodes.count:
            return
        mask = self.feasible(considered)
        self.score_parts = score_parts(self.pod, self.plugins, mask, context)
        for rule in self.searching:
            rule.filter(mask)
        for row in best_first(total(self.score_parts), mask, nodes, tie_breaker(self.pod, context.attempt)):
            booking = Assignment(nodes.at(row))
            for rule in self.searching:
                context.budget.check()
                if rule.allocate(booking) is not None:
                    if (twins := rule.equivalent_rows(row)) is not None:
                        mask &= ~twins
                    break
            else:
                yield booking

    def explain(self, node: NodeState) -> list[Reason]:
        """Every way in which the pod fails on one node."""
        return [reason for rule in self.plugins for reason in rule.explain(node)]

    def hold(self, booking: Assignment) -> Hold:
        """The hold for a booking. Notes what it relies on, but does not put it in the state."""
        context, reads = self.context, self.context.reads
        reads.add(CONFIGURATION)
        for plugin_class in PLUGINS:
            reads.update(plugin_class.common_conflict_keys(self.pod))
        for rule in self.plugins:
            reads.update(rule.conflict_keys(booking))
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
        fitting = CycleState(pod, context)
        bookings = fitting.assignments(considered)
        if (best := next(bookings, None)) is None:
            return explaining.refusal(pod, fitting.plugins, context, considered)
        decision = Decision(meta.key, meta.uid, Outcome.PLACED, best.node.name, fitting.hold(best), search=best.search)
        if candidates:
            others = (booking for _, booking in zip(range(candidates - 1), bookings, strict=False))
            decision.candidates = [_candidate(each.node, fitting.score_parts) for each in (best, *others)]
        return decision
    except (Unschedulable, CannotEvaluate, OutOfTime) as error:
        return failed(pod, error)


def failed(pod: Pod, error: Unschedulable | CannotEvaluate | OutOfTime) -> Decision:
    key, uid = pod.meta.key, pod.meta.uid
    if isinstance(error, Unschedulable):
        return Decision(key, uid, Outcome.UNSCHEDULABLE, message=str(error), funnel=[(error.cause, 0)])
    if isinstance(error, CannotEvaluate):
        return Decision(key, uid, Outcome.ERROR, message=str(error))
    return Decision(key, uid, Outcome.UNDECIDED, message=_UNDECIDED, search=getattr(error, "statistics", None))


def place(pod: Pod, context: Context, considered: Mask | None = None, candidates: int = 0) -> Decision:
    """Decide, and put the hold in the state, so that later pods see it."""
    decision = decide(pod, context, considered, candidates)
    if decision.hold is not None:
        context.state.put(keys.hold_key(decision.hold), decision.hold)
    return decision


def _candidate(node: NodeState, parts: Sequence[tuple[str, Scores]]) -> ScoredNode:
    values = tuple((name, round(float(scores[node.row]), 4)) for name, scores in parts)
    return ScoredNode(node.name, round(sum(value for _, value in values), 4), values)


def admitted(pod: Pod, context: Context) -> Pod:
    """The pod as the API server would store it, unless something about it rules out every node."""
    if pod.unsupported:
        raise CannotEvaluate(f"Moorage cannot evaluate {', '.join(pod.unsupported)}, and does not ignore a constraint")
    if pod.gates:
        gates = ", ".join(pod.gates)
        raise Unschedulable(Cause(Code.SCHEDULING_GATE, gates, f"the pod waits for its scheduling gates: {gates}"))
    if pod.group:
        group = context.find(PodGroup, object_key(pod.meta.namespace, pod.group))
        if group.unsupported:
            raise CannotEvaluate(f"Moorage cannot evaluate {', '.join(group.unsupported)} of PodGroup {group.meta.key}")
    # The API server sets both, and has applied the classes by then.
    if pod.meta.created and pod.priority is not None:
        return pod
    runtime = context.find(RuntimeClass, pod.runtime_class) if pod.runtime_class else None
    classes = context.state.objects(PriorityClass)
    if not pod.priority_class:
        defaults = [each for each in classes.values() if each.global_default] if classes else None
        return admit(pod, runtime, min(defaults, key=lambda each: (each.value, each.meta.name)) if defaults else None)
    named = classes.get(pod.priority_class) or context.supplied.get((PriorityClass.kind, pod.priority_class))
    pod = admit(pod, runtime, named if isinstance(named, PriorityClass) else None)
    if pod.priority is None:
        raise Unschedulable(missing_object(PriorityClass.kind, pod.priority_class))
    return pod
