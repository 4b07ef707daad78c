"""Builds the requests of Drain, Preempt and Headroom, once for both clients."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Unpack

from moorage import _arguments as arguments
from moorage._arguments import DemandOptions
from moorage._calls import Call
from moorage._manifests import Manifests, sources
from moorage.v1.decision_pb2 import Policy
from moorage.v1.drain_pb2 import BlockerCode, DrainRequest, DrainResponse
from moorage.v1.headroom_pb2 import HeadroomRequest, HeadroomResponse
from moorage.v1.preempt_pb2 import PreemptRequest, PreemptResponse


def drain(
    nodes: str | Iterable[str] | None = None,
    *,
    node_selector: str = "",
    limit: int = 0,
    policy: str | Policy.ValueType | None = None,
    waive: str | Iterable[str | BlockerCode.ValueType] = (),
    allocation_as_json: bool = False,
) -> Call[DrainResponse]:
    """Says whether the nodes can go together or, with None, which can. `waive` takes names such as "local-storage"."""
    waived: list[str | BlockerCode.ValueType] = arguments.listed(waive)
    request = DrainRequest(
        nodes=arguments.some("nodes", nodes),
        node_selector=node_selector,
        limit=arguments.count("limit", limit),
        policy=Policy.ValueType(arguments.enum_value(Policy.DESCRIPTOR, "policy", policy or 0)),
        waive=[BlockerCode.ValueType(arguments.enum_value(BlockerCode.DESCRIPTOR, "waive", each)) for each in waived],
        allocation_as_json=allocation_as_json,
    )
    return Call(request, DrainResponse)


def preempt(
    manifests: Manifests, *, keep_budgets: bool = False, **options: Unpack[DemandOptions]
) -> Call[PreemptResponse]:
    """Finds the least harmful victims for a pod or a gang. Nothing is evicted, and nothing is held."""
    texts = sources(manifests)
    request = PreemptRequest(demand=arguments.demand(texts, **options), keep_budgets=keep_budgets)
    return Call(request, PreemptResponse, texts)


def headroom(
    manifests: Manifests | None = None,
    *,
    nodes: str | Iterable[str] | None = None,
    policy: str | Policy.ValueType | None = None,
    limit: int = 0,
) -> Call[HeadroomResponse]:
    """Counts how many more of a pod fit, and the GPUs that are stranded. With None: for the cluster's own pods."""
    texts = [] if manifests is None else sources(manifests)
    demand = arguments.demand(texts, nodes=nodes, policy=policy)
    return Call(HeadroomRequest(demand=demand, limit=arguments.count("limit", limit)), HeadroomResponse, texts)
