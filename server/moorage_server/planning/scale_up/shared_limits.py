"""The limits that nodes of several templates count against: a NodePool's, a size's, and the room in a new domain."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from moorage_server.model.node_pools import NODES, POOL_LABEL
from moorage_server.model.nodes import Node
from moorage_server.model.quantity import format_amount
from moorage_server.planning.scale_up.nodes.new_nodes import TemplateVariant
from moorage_server.planning.scale_up.solver.bin_packing import Floats
from moorage_server.state.cluster_state import ClusterState


@dataclass(frozen=True, slots=True)
class SharedLimit:
    field_name: str
    """The field that sets it."""
    text: str
    """What messages call it."""
    available: int
    """What the existing nodes leave of it."""
    use: dict[int, int] = field(default_factory=dict)
    """How much one node uses, by node type."""


def shared_limits(variants: Sequence[TemplateVariant], state: ClusterState) -> list[SharedLimit]:
    limits: dict[Hashable, SharedLimit] = {}

    def add(key: Hashable, limit: SharedLimit, node_type: int, use: int) -> None:
        limits.setdefault(key, limit).use[node_type] = use

    in_pools = defaultdict[str | None, Counter[str]](Counter)
    for node in state.objects(Node).values() if variants[0].template.spec.pool else ():
        if POOL_LABEL in node.meta.labels and not node.meta.deleting:
            in_pools[node.meta.labels[POOL_LABEL]].update(_capacity(node))
    for node_type, variant in enumerate(variants):
        spec = variant.template.spec
        for domain in spec.new_domains:
            text = f"the node limit of {domain.max_nodes:,} in a new {domain.key}"
            if variant.max_domains and domain is spec.new_domains[-1]:
                text += f", of which one plan can add only {variant.max_domains:,} with this many templates"
            add((domain, variant.labels[domain.key]), SharedLimit("new_domains", text, domain.max_nodes), node_type, 1)
        if (pool := spec.pool) is None:
            continue
        if spec.max_count is not None:
            text = f"the size's maxCount of {spec.max_count:,}"
            add(spec.size, SharedLimit("max_count", text, spec.max_count), node_type, 1)
        capacity = _capacity(variant.template.node)
        for resource, amount in pool.limits.items():
            used = in_pools[pool.name][resource]
            text = (
                f"NodePool {pool.name}'s limit of {format_amount(resource, amount)} {resource}, "
                f"counting the plan's nodes and {format_amount(resource, used)} on existing ones"
            )
            # Karpenter adds no node at all to a pool that is past any of its limits.
            use = capacity.get(resource, 0) if used <= amount else 1
            add((pool, resource), SharedLimit("limits", text, max(amount - used, 0)), node_type, use)
    return list(limits.values())


def as_arrays(limits: Sequence[SharedLimit], node_type_count: int) -> tuple[Floats, Floats]:
    """[node type, limit]: what one node uses. [limit]: what is available.

    Each limit is scaled so that uses are about 1, for the linear program. A power of two keeps the numbers exact.
    """
    use, available = np.zeros((node_type_count, len(limits))), np.zeros(len(limits))
    for index, limit in enumerate(limits):
        scale = 2 ** max(max(limit.use.values()).bit_length() - 1, 0)
        use[list(limit.use), index] = [amount / scale for amount in limit.use.values()]
        available[index] = limit.available / scale
    return use, available


def _capacity(node: Node) -> dict[str, int]:
    """A description may give only allocatable amounts, and a starting node's expected devices are only among those."""
    return {**node.allocatable, **{name: amount for name, amount in node.capacity.items() if amount}, NODES: 1}
