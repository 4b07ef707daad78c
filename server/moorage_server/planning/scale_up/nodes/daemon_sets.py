"""Keeps room for DaemonSet pods in a scale-up plan, on new nodes and on existing nodes that are still to get them.

A DaemonSet's *expected pod* is the pod that it would create next. Admission can add to what its template requests, by
a LimitRange or an injected sidecar for example, so the requests are taken from its newest pod, as Karpenter does.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress

from moorage_server.model.base import Json, KubeObject, object_key, same_uid
from moorage_server.model.errors import InvalidInput
from moorage_server.model.node_selection import NAME_FIELD, matches_node_constraints
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.policies import DaemonSet
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.resources import PODS, shortfalls
from moorage_server.model.taints import untolerated
from moorage_server.planning.scale_up.nodes.simulation import parse_manifest, put_all, start_pod, with_node
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.pod_claims import generated_name
from moorage_server.scheduler.cycle import admitted
from moorage_server.scheduler.eviction import is_placed
from moorage_server.state.node_table import NodeState

_GENERATION_ANNOTATION = "deprecated.daemonset.template.generation"
_GENERATION_LABEL = "pod-template-generation"
"""On a pod, the value that the DaemonSet's annotation had when the pod was created."""
_CONTAINER_FIELDS = ("name", "image", "ports", "restartPolicy")


def daemon_set_of(pod: Pod) -> str:
    """The key of the pod's DaemonSet. Empty if it has none."""
    for owner in pod.meta.owners:
        if owner.kind == DaemonSet.kind:
            return object_key(pod.meta.namespace, owner.name)
    return ""


def expected_pods(context: Context) -> dict[str, Pod]:
    """The expected pod of each DaemonSet, by the DaemonSet's key."""
    daemon_sets = {key: each for key, each in context.state.objects(DaemonSet).items() if not each.meta.deleting}
    newest: dict[str, Pod] = {}
    for pod in context.state.objects(Pod).values() if daemon_sets else ():
        daemon_set = daemon_sets.get(key := daemon_set_of(pod))
        if daemon_set and any(same_uid(owner.uid, daemon_set.meta.uid) for owner in pod.meta.owners):
            other = newest.get(key, pod)
            if (pod.meta.created, pod.meta.key) >= (other.meta.created, other.meta.key):
                newest[key] = pod
    expected = {}
    for key, daemon_set in sorted(daemon_sets.items()):
        expected[key] = _with_requests_of(newest[key], daemon_set) if key in newest else daemon_set.pod
        with suppress(Unschedulable, CannotEvaluate):
            expected[key] = admitted(expected[key], context)
    return expected


def requests_more(pod: Pod, other: Pod) -> bool:
    """Whether the pod requests more of some resource than the other does."""
    amounts = dict(other.requests)
    return any(amount > amounts.get(name, 0) for name, amount in pod.requests)


def should_run_on(pod: Pod, node: Node) -> bool:
    """The DaemonSet controller's test: node name, node selector, node affinity and taints."""
    return (
        pod.node in ("", node.meta.name)
        and matches_node_constraints(pod.node_constraints, node)
        and not untolerated(node.taints, pod.node_constraints.tolerations)
    )


def pod_for_node(expected: Pod, node_name: str) -> Pod:
    return with_node(expected, node_name, generated_name(expected.meta.name, "", node_name))


def start_daemon_sets(
    node_name: str, expected: Mapping[str, Pod], context: Context
) -> tuple[list[Pod], list[KubeObject]]:
    """Start a pod of each DaemonSet that a node lacks and can run. Returns their expected pods, and the new objects."""
    node_state = context.state.nodes.by_name[node_name]
    present = {daemon_set_of(pod_info.pod) for pod_info in node_state.pods.values()}
    pods: list[Pod] = []
    objects: list[KubeObject] = []
    for key, pod in expected.items():
        if key in present or not should_run_on(pod, node_state.existing):
            continue
        if started := start_pod(pod_for_node(pod, node_name), context):
            pods.append(pod)
            objects += started
    return pods, objects


def start_pending_daemon_pods(context: Context, skipped: Collection[str]) -> None:
    """Bind each pending DaemonSet pod that fits its node, or can preempt there. `skipped` has pod keys."""
    state = context.state
    pending = [pod for pod in state.objects(Pod).values() if not pod.node and daemon_set_of(pod)]
    for pod in sorted(pending, key=lambda pod: (-(pod.priority or 0), pod.meta.key)):
        meta = pod.meta
        if pod.finished or meta.deleting or meta.key in skipped or is_placed(state, meta.key, meta.uid):
            continue
        node_state = state.nodes.find(_target_node(pod))
        if node_state and should_run_on(pod, node_state.existing):
            bound = with_node(pod, node_state.name)
            if not start_pod(bound, context) and _can_preempt(pod, node_state):
                put_all([bound], state)


def _target_node(pod: Pod) -> str:
    """The node that the DaemonSet controller named in the pod's node affinity."""
    required = pod.node_constraints.required
    fields = (field for term in (required.terms if required else ()) for field in term.fields)
    return next(
        (name for each in fields if (each.key, each.operator) == (NAME_FIELD, "In") for name in each.values), ""
    )


def _can_preempt(pod: Pod, node_state: NodeState) -> bool:
    """Whether the node lacks resources for the pod, and would have them without its pods of lower priority."""
    allocatable, staying = node_state.existing.allocatable, dict(node_state.requested)
    for pod_info in node_state.pods.values():
        if pod.preempts and (pod_info.pod.priority or 0) < (pod.priority or 0):
            for name, amount in ((PODS, 1), *pod_info.requests):
                staying[name] = staying.get(name, 0) - amount
    lacking = shortfalls(pod.requests, allocatable, node_state.requested)
    return bool(lacking) and not shortfalls(pod.requests, allocatable, staying)


def _with_requests_of(observed: Pod, daemon_set: DaemonSet) -> Pod:
    """The DaemonSet's pod template, with the requests that one of its pods was given."""
    if observed.requests == daemon_set.pod.requests:
        return daemon_set.pod
    generations = daemon_set.meta.annotations.get(_GENERATION_ANNOTATION), observed.meta.labels.get(_GENERATION_LABEL)
    # A pod of an older template shows only what admission adds. Without generations, a smaller pod is taken to be one.
    is_current = generations[0] == generations[1] if all(generations) else not requests_more(daemon_set.pod, observed)
    document, observed_spec = daemon_set.pod.document(), observed.document()["spec"]
    spec = document["spec"]
    for field in ("containers", "initContainers"):
        own = {container.get("name"): container for container in spec.get(field) or ()}
        for container in observed_spec.get(field) or ():
            injected = {name: container[name] for name in _CONTAINER_FIELDS if name in container}
            _take_resources(own.setdefault(container.get("name"), injected), container, is_current)
        if own:
            spec[field] = list(own.values())
    _take_resources(spec, observed_spec, is_current)
    if observed_spec.get("overhead"):
        spec["overhead"] = observed_spec["overhead"]
    try:
        pod = parse_manifest(document)
    except InvalidInput:
        # A bound pod is validated less strictly than a template.
        return daemon_set.pod
    assert isinstance(pod, Pod)
    return pod


def _take_resources(target: Json, observed: Json, overwrite: bool) -> None:
    """Copy the requests and limits of a container or a pod spec. Unless `overwrite`, the target's own stay."""
    own, given = target.get("resources") or {}, observed.get("resources") or {}
    kept = set() if overwrite else {*(own.get("requests") or ()), *(own.get("limits") or ())}
    for field in ("requests", "limits"):
        if taken := {name: amount for name, amount in (given.get(field) or {}).items() if name not in kept}:
            own = target["resources"] = {**own, field: {**(own.get(field) or {}), **taken}}
