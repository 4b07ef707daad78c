"""The scheduling cycle for one pod: filter all nodes, score them, then allocate on the best node that can.

Filtering and scoring work on NumPy arrays with one value for each node, so they are cheap. Allocating devices and
volumes needs a search, so it is tried on one node at a time, best first. The result is a decision, with a hold that
would keep the pod's room.

A hold is the record of that node and of the pod's devices and volumes. A row is a node's index in the NumPy arrays, and
a mask has one boolean for each row. Conflict keys name what a commit read and wrote, so that the store can reject one
that was decided on outdated data.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, islice

from moorage_server.manifests import admit
from moorage_server.model.base import object_key
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodGroup, PriorityClass, RuntimeClass
from moorage_server.model.reasons import CannotEvaluate, Cause, CauseCode, Reason, Unschedulable, missing_object
from moorage_server.model.search_budget import OutOfTime
from moorage_server.plugins.base import Assignment, Context
from moorage_server.plugins.registry import COMMON_CONFLICT_KEYS, PLUGINS
from moorage_server.scheduler import explanation
from moorage_server.scheduler.decision import Decision, ScoredNode
from moorage_server.scheduler.scores import best_first, ranking, score_parts, tie_breaker
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Mask, Scores
from moorage_server.state.conflict_keys import CONFIGURATION
from moorage_server.state.node_table import NodeState
from moorage_server.state.records import Hold, Outcome, Phase

_UNDECIDED = "the search ran out of time before it could place the pod or prove that it does not fit"


class CycleState:
    """The plugins that apply to one pod, prepared against the cluster as it is now. Make a new one after any change.

    The constructor raises Unschedulable and CannotEvaluate. The methods raise CannotEvaluate and OutOfTime.
    """

    __slots__ = ("context", "plugins", "pod", "score_parts", "searching")

    def __init__(self, pod: Pod, context: Context) -> None:
        self.pod = pod = admitted(pod, context)
        self.context = context
        self.plugins = [
            plugin for plugin_class in PLUGINS if (plugin := plugin_class.prepare(pod, context)) is not None
        ]
        self.searching = [plugin for plugin in self.plugins if plugin.searches]
        """The plugins that must search a node before it is known to fit."""
        self.score_parts: list[tuple[str, Scores]] = []
        """The named parts of each node's score, once `assignments` has started."""

    def feasible(self, considered: Mask | None = None) -> Mask:
        """A new mask of the nodes, among those considered, that pass every plugin which needs no search."""
        alive = self.context.state.nodes.alive
        mask = alive.copy() if considered is None else alive & considered
        for plugin in self.plugins:
            if not plugin.searches:
                plugin.filter(mask)
        return mask

    def assignments(self, considered: Mask | None = None) -> Iterator[Assignment]:
        """The nodes on which the pod fits, best first, each with the devices and volumes that it would get there.

        As in kube-scheduler, the pod's nominated node comes first, whatever its score.
        """
        context, nodes = self.context, self.context.state.nodes
        if not nodes.count:
            return
        mask = self.feasible(considered)
        self.score_parts = score_parts(self.pod, self.plugins, mask, context)
        for plugin in self.searching:
            plugin.filter(mask)
        scores = ranking(self.score_parts, mask, context)
        rows = best_first(scores, mask, nodes, tie_breaker(self.pod, context.attempt))
        if (nominated := nominated_node(self.pod, context.state)) is not None and mask[nominated.row]:
            mask[nominated.row] = False
            rows = chain((nominated.row,), rows)
        for row in rows:
            assignment = Assignment(nodes.at(row))
            for plugin in self.searching:
                context.budget.check()
                # A result is the cause of a failure. Nodes that would fail in the same way are not tried.
                if plugin.allocate(assignment) is not None:
                    if (equivalent := plugin.equivalent_rows(row)) is not None:
                        mask &= ~equivalent
                    break
            else:
                yield assignment

    def explain(self, node: NodeState) -> list[Reason]:
        """Every way in which the pod fails on one node."""
        return [reason for plugin in self.plugins for reason in plugin.explain(node)]

    def hold(self, assignment: Assignment) -> Hold:
        """The hold for an assignment. Adds the conflict keys that it relies on to the context, but changes no state."""
        context, reads = self.context, self.context.reads
        reads.add(CONFIGURATION)
        for keys_of in COMMON_CONFLICT_KEYS:
            reads.update(keys_of(self.pod))
        for plugin in self.plugins:
            reads.update(plugin.conflict_keys(assignment))
        return Hold(
            self.pod,
            assignment.node.name,
            context.reservation,
            Phase.LEASED,
            assignment.claims,
            assignment.volume_claims,
            assignment.bindings,
            assignment.groups,
            assignment.by_claim,
            device_requests=assignment.device_requests,
            extra_resources=assignment.extra_resources,
        )


def decide(pod: Pod, context: Context, considered: Mask | None = None, candidates: int = 0) -> Decision:
    """Choose a node without changing the state. `considered` limits the nodes, and `candidates` lists the best few."""
    meta = pod.meta
    try:
        cycle = CycleState(pod, context)
        assignments = cycle.assignments(considered)
        if (best := next(assignments, None)) is None:
            return explanation.refusal(pod, cycle.plugins, context, considered)
        decision = Decision(meta.key, meta.uid, Outcome.PLACED, best.node.name, cycle.hold(best), search=best.search)
        if candidates:
            others = islice(assignments, candidates - 1)
            decision.candidates = [_scored_node(each.node, cycle.score_parts) for each in (best, *others)]
        return decision
    except (Unschedulable, CannotEvaluate, OutOfTime) as error:
        return failed(pod, error)


def failed(pod: Pod, error: Unschedulable | CannotEvaluate | OutOfTime) -> Decision:
    """The decision for a pod whose cycle ended with an exception."""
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


def nominated_node(pod: Pod, state: ClusterState) -> NodeState | None:
    """The node in the pod's status.nominatedNodeName, according to the request or else to the cluster."""
    name = pod.nominated_node or (state.observed_pod(pod.meta.key, pod.meta.uid) or pod).nominated_node
    return state.nodes.find(name) if name else None


def _scored_node(node: NodeState, parts: Sequence[tuple[str, Scores]]) -> ScoredNode:
    values = tuple((name, round(float(scores[node.row]), 4)) for name, scores in parts)
    return ScoredNode(node.name, round(sum(value for _, value in values), 4), values)


def admitted(pod: Pod, context: Context) -> Pod:
    """The pod as the API server's admission would leave it, with its priority and runtime class applied.

    Raises Unschedulable or CannotEvaluate if something about the pod rules out every node.
    """
    if pod.unsupported:
        raise CannotEvaluate(f"Moorage cannot evaluate {', '.join(pod.unsupported)}, and does not ignore a constraint")
    if pod.gates:
        gates = ", ".join(pod.gates)
        raise Unschedulable(Cause(CauseCode.SCHEDULING_GATE, gates, f"the pod waits for its scheduling gates: {gates}"))
    if pod.group:
        group = context.find(PodGroup, object_key(pod.meta.namespace, pod.group))
        if group.unsupported:
            raise CannotEvaluate(f"Moorage cannot evaluate {', '.join(group.unsupported)} of PodGroup {group.meta.key}")
    # A pod with both of these has been through the API server, which has already applied its classes.
    if pod.meta.created and pod.priority is not None:
        return pod
    runtime = context.find(RuntimeClass, pod.runtime_class) if pod.runtime_class else None
    classes = context.state.objects(PriorityClass)
    # Like Kubernetes, take the lowest of the global default classes if there are several.
    if not pod.priority_class:
        defaults = [each for each in classes.values() if each.global_default] if classes else None
        return admit(pod, runtime, min(defaults, key=lambda each: (each.value, each.meta.name)) if defaults else None)
    named = classes.get(pod.priority_class) or context.supplied.get((PriorityClass.kind, pod.priority_class))
    pod = admit(pod, runtime, named if isinstance(named, PriorityClass) else None)
    if pod.priority is None:
        raise Unschedulable(missing_object(PriorityClass.kind, pod.priority_class))
    return pod
