"""Builds the requests of the planning RPCs (Drain, Preempt, MakeRoom, Headroom and ScaleUp), which change nothing.

As with the builders in `_calls`, `Client` and `AsyncClient` turn these functions into methods.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from moorage import _arguments as arguments
from moorage._arguments import DemandKeywords, GangKeywords, Seconds
from moorage._calls import PreparedCall
from moorage._errors import InvalidArgument
from moorage._manifests import Manifests, read_manifests, to_message
from moorage._node_templates import is_karpenter_manifest, node_template
from moorage.v1.decision_pb2 import Policy
from moorage.v1.drain_pb2 import BlockerCode, DrainRequest, DrainResponse, EmptyNodes
from moorage.v1.headroom_pb2 import HeadroomRequest, HeadroomResponse
from moorage.v1.make_room_pb2 import MakeRoomRequest, MakeRoomResponse, WholeNodes
from moorage.v1.preempt_pb2 import PreemptRequest, PreemptResponse
from moorage.v1.remedies_pb2 import FindRemediesRequest, FindRemediesResponse
from moorage.v1.scale_up_pb2 import NodeTemplate, ScaleUpRequest, ScaleUpResponse

Template = NodeTemplate | Mapping[str, Any]
"""A type of node that could be added. A mapping has the message's fields, with `manifests` as `apply` takes them.

It may instead have an instance type's `name`, `capacity`, `allocatable` and `labels`, or be a Karpenter NodePool."""


def drain(
    nodes: str | Iterable[str] | None = None,
    *,
    node_selector: str = "",
    limit: int = 0,
    policy: str | Policy.ValueType | None = None,
    waive: str | Iterable[str | BlockerCode.ValueType] = (),
    allocation_as_json: bool = False,
    together: bool = False,
    empty_nodes: str | EmptyNodes.ValueType | None = None,
) -> PreparedCall[DrainResponse]:
    """Says whether all the given nodes can be drained together. With None, finds the nodes that can be drained.

    `waive` names blockers to ignore, such as "local-storage". `together` asks about all the nodes of `node_selector`,
    as if they were named. `empty_nodes` says when pods may move to one: "if-needed" (the default), "never" or "any".
    """
    request = DrainRequest(
        nodes=arguments.non_empty_list("nodes", nodes),
        node_selector=node_selector,
        limit=arguments.count("limit", limit),
        policy=Policy.ValueType(arguments.enum_value(Policy.DESCRIPTOR, "policy", policy or 0)),
        waive=_blocker_codes(waive),
        allocation_as_json=allocation_as_json,
        together=together,
        empty_nodes=EmptyNodes.ValueType(arguments.enum_value(EmptyNodes.DESCRIPTOR, "empty_nodes", empty_nodes or 0)),
    )
    return PreparedCall(request, DrainResponse)


def preempt(
    manifests: Manifests, *, keep_budgets: bool = False, **options: Unpack[DemandKeywords]
) -> PreparedCall[PreemptResponse]:
    """Finds the least disruptive victims whose eviction lets a pod or a gang fit. Nothing is evicted or reserved."""
    texts = read_manifests(manifests)
    request = PreemptRequest(demand=arguments.demand(texts, **options), keep_budgets=keep_budgets)
    return PreparedCall(request, PreemptResponse, texts)


def find_remedies(
    manifests: Manifests, *, time_limit: Seconds | None = None, **options: Unpack[DemandKeywords]
) -> PreparedCall[FindRemediesResponse]:
    """Finds what would make a pod or a gang fit. Pass a remedy's `changes` as `what_if` to see it in full."""
    texts = read_manifests(manifests)
    limit = arguments.duration("time_limit", time_limit)
    request = FindRemediesRequest(demand=arguments.demand(texts, **options), time_limit=limit)
    return PreparedCall(request, FindRemediesResponse, texts)


def make_room(
    manifests: Manifests | None = None,
    *,
    whole_nodes: int | None = None,
    node_selector: str = "",
    waive: str | Iterable[str | BlockerCode.ValueType] = (),
    **options: Unpack[DemandKeywords],
) -> PreparedCall[MakeRoomResponse]:
    """Finds the moves that let a pod or a gang fit, and disturb the fewest GPUs. Nothing is evicted or reserved.

    Instead of manifests, `whole_nodes` asks for that many empty nodes. They match `node_selector`, and share a value of
    the label `topology_key`. `waive` is as in `drain`.
    """
    texts = [] if manifests is None else read_manifests(manifests)
    if whole_nodes is None:
        if node_selector:
            raise InvalidArgument("node_selector is for whole_nodes; give the pods a nodeSelector, or use nodes")
        wanted = None
    else:
        count, key = arguments.count("whole_nodes", whole_nodes), options.pop("topology_key", "")
        wanted = WholeNodes(count=count, node_selector=node_selector, topology_key=key)
    request = MakeRoomRequest(
        demand=arguments.demand(texts, **options), whole_nodes=wanted, waive=_blocker_codes(waive)
    )
    return PreparedCall(request, MakeRoomResponse, texts)


def _blocker_codes(waive: str | Iterable[str | BlockerCode.ValueType]) -> list[BlockerCode.ValueType]:
    waived: list[str | BlockerCode.ValueType] = arguments.as_list(waive)
    return [BlockerCode.ValueType(arguments.enum_value(BlockerCode.DESCRIPTOR, "waive", code)) for code in waived]


def headroom(
    manifests: Manifests | None = None,
    *,
    nodes: str | Iterable[str] | None = None,
    excluded_nodes: str | Iterable[str] = (),
    policy: str | Policy.ValueType | None = None,
    limit: int = 0,
    **options: Unpack[GangKeywords],
) -> PreparedCall[HeadroomResponse]:
    """Counts how many more copies of a pod or gang fit, and how many free GPUs are stranded (no copy can use them).

    With None, it counts for the cluster's own pending pods and pods that use GPUs.
    """
    texts = [] if manifests is None else read_manifests(manifests)
    demand = arguments.demand(texts, nodes=nodes, excluded_nodes=excluded_nodes, policy=policy, **options)
    return PreparedCall(HeadroomRequest(demand=demand, limit=arguments.count("limit", limit)), HeadroomResponse, texts)


def scale_up(
    manifests: Manifests | None = None,
    *,
    templates: Template | Iterable[Template],
    startup_limit: Seconds | None = None,
    **options: Unpack[DemandKeywords],
) -> PreparedCall[ScaleUpResponse]:
    """Says which nodes to add so that the pods fit. With None, it plans for the cluster's pending pods."""
    texts = [] if manifests is None else read_manifests(manifests)
    if manifests is not None and not texts:
        raise InvalidArgument("manifests: is empty; give some pods, or pass None for the cluster's pending ones")
    given = [templates] if isinstance(templates, Mapping | NodeTemplate) else list(templates)
    pools = [each for each in given if isinstance(each, Mapping) and is_karpenter_manifest(each)]
    request = ScaleUpRequest(
        demand=arguments.demand(texts, **options),
        templates=[
            node_template(each, f"templates[{index}]")
            for index, each in enumerate(given)
            if not is_karpenter_manifest(each)
        ],
        node_pools=map(to_message, read_manifests(pools)),
        startup_limit=arguments.duration("startup_limit", startup_limit),
    )
    return PreparedCall(request, ScaleUpResponse, texts)
