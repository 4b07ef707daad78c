"""Writes the devices that the search chose as Kubernetes' AllocationResult, the value of a claim's status.allocation.

The search refers to a device by its section (the part of a pool that the node can reach) and its position there. This
module adds the names, share IDs, configuration and node selector that Kubernetes' allocator would write.

A demand is the set of claims to allocate together on one node. A request's rank is the position of its chosen
subrequest in `firstAvailable`, or 0 for `exactly`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b

import msgspec

from moorage_server.model.base import Json
from moorage_server.model.claims import Allocation, ClaimSpec, DeviceResult
from moorage_server.model.selectors import Expression, NodeSelector, NodeSelectorTerm, Toleration
from moorage_server.plugins.dra.allocator.build_problem import DeviceRef
from moorage_server.plugins.dra.allocator.choice import ChosenDevices
from moorage_server.plugins.dra.allocator.demand import DeviceDemand, ResolvedRequest, SubRequest
from moorage_server.plugins.dra.allocator.pools import PoolSection
from moorage_server.plugins.dra.search import AdminAccess

_MetRequests = list[tuple[ResolvedRequest, SubRequest, tuple[DeviceRef, ...]]]
"""For each request of one claim: the request, the subrequest that was chosen, and its devices."""
_encode = msgspec.json.Encoder().encode


def write_allocations(
    demand: DeviceDemand,
    chosen: ChosenDevices,
    sections: Sequence[PoolSection],
    node: str,
    seed: str,
    share_ids: Mapping[tuple[int, DeviceRef], str] | None = None,
) -> tuple[Allocation, ...]:
    """One allocation for each claim of the demand.

    `share_ids` has the IDs that the caller supplied, by subrequest index and device. The others are derived from
    `seed`, so that a retry gets the same ones.
    """
    by_claim: list[_MetRequests] = [[] for _ in demand.specs]
    for request, rank, refs in zip(demand.requests, chosen.ranks, chosen.devices, strict=True):
        by_claim[request.claim].append((request, request.subrequests[rank], refs))
    return tuple(
        [
            _allocation(spec, met, sections, node, seed, share_ids or {}, demand.minor)
            for spec, met in zip(demand.specs, by_claim, strict=True)
        ]
    )


def _allocation(
    spec: ClaimSpec,
    met: _MetRequests,
    sections: Sequence[PoolSection],
    node: str,
    seed: str,
    share_ids: Mapping[tuple[int, DeviceRef], str],
    minor: int,
) -> Allocation:
    results, entries = [], []
    for _, subrequest, refs in met:
        for ref in refs:
            section_index, index = ref
            section = sections[section_index]
            share_id = ""
            if section.layout.limits[index].shareable and subrequest.admin is not AdminAccess.INDEPENDENT:
                supplied = share_ids.get((subrequest.index, ref))
                share_id = supplied or _uuid(f"{seed}/{subrequest.index}/{section.label(index)}")
            result, entry = _result(subrequest, section, index, share_id)
            results.append(result)
            entries.append(entry)
    devices: Json = {"results": entries} if entries else {}
    if config := _config(spec, met, minor):
        devices["config"] = config
    document: Json = {"devices": devices}
    selector = _node_selector(met, sections, node)
    if selector is not None:
        document["nodeSelector"] = _selector_json(selector)
    return Allocation(tuple(results), selector, _encode(document))


def _result(subrequest: SubRequest, section: PoolSection, index: int, share_id: str) -> tuple[DeviceResult, Json]:
    """One entry of devices.results, both as a typed value and as JSON."""
    alternative, device, pool = subrequest.alternative, section.devices[index], section.pool
    entry: Json = {"request": alternative.name, "driver": pool.driver, "pool": pool.name, "device": device.name}
    if alternative.admin:
        entry["adminAccess"] = True
    if alternative.tolerations:
        entry["tolerations"] = [_toleration_json(toleration) for toleration in alternative.tolerations]
    if device.binding_conditions:
        entry["bindingConditions"] = device.binding_conditions
    if device.binding_failure_conditions:
        entry["bindingFailureConditions"] = device.binding_failure_conditions
    consumed: tuple[tuple[str, int], ...] = ()
    if share_id:
        entry["shareID"] = share_id
        limits = section.layout.limits[index]
        if amounts := limits.rules.consumption(limits.capacity, subrequest.capacity):
            named = [(name, amount) for (name, _), amount in zip(limits.capacity, amounts, strict=True)]
            entry["consumedCapacity"] = {name: str(amount) for name, amount in named}
            consumed = tuple([(name, amount.nanos) for name, amount in named])
    if device.skip_node_operations:
        entry["skipNodeOperations"] = device.skip_node_operations
    counters_consumed: tuple[tuple[str, str, int], ...] = ()
    if device.consumes and not alternative.admin:
        counters_consumed = tuple(
            [(counter_set, name, amount) for counter_set, counters in device.consumes for name, amount in counters]
        )
    result = DeviceResult(
        request=alternative.name,
        driver=pool.driver,
        pool=pool.name,
        device=device.name,
        admin=alternative.admin,
        share_id=share_id,
        consumed=consumed,
        binding_conditions=device.binding_conditions,
        binding_failure_conditions=device.binding_failure_conditions,
        counters=counters_consumed,
        skip_node_operations=device.skip_node_operations,
    )
    return result, entry


def _uuid(text: str) -> str:
    """A hash of the text in the form of a version 4 UUID, like the random share IDs that Kubernetes generates."""
    digits = blake2b(text.encode(), digest_size=16).hexdigest()
    # The UUID format fixes the version digit at 4, and limits the variant digit to these four.
    variant = "89ab"[int(digits[16], 16) % 4]
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-{variant}{digits[17:20]}-{digits[20:]}"


def _toleration_json(toleration: Toleration) -> Json:
    fields = {
        "key": toleration.key,
        "operator": toleration.operator,
        "value": toleration.value,
        "effect": toleration.effect,
        "tolerationSeconds": toleration.seconds,
    }
    return {name: value for name, value in fields.items() if value not in ("", None)}


def _config(spec: ClaimSpec, met: _MetRequests, minor: int) -> list[Json]:
    """The value of devices.config: the configuration of the DeviceClasses, followed by the claim's own."""
    entries: list[Json] = []
    requests_by_class: dict[str, list[str]] = {}
    for _, subrequest, _ in met:
        if not subrequest.device_class.config:
            continue
        requests = requests_by_class.setdefault(subrequest.device_class.meta.name, [])
        if not requests:
            # The entries keep a reference to `requests`, so they also list the later requests for this class.
            entries += [_config_json("FromClass", requests, opaque) for opaque in subrequest.device_class.config]
        requests.append(subrequest.alternative.name)
    for config in spec.config:
        entry = _config_json("FromClaim", config.requests, config.opaque)
        covered = _requests_covered(config.requests, met) if config.requests else 1
        # Up to Kubernetes 1.36, an entry is repeated for each request that it applies to.
        entries += [entry] * (covered if minor <= 36 else min(covered, 1))
    if minor >= 37:
        # An entry that applies to all requests does not list them.
        for entry in entries:
            if "requests" in entry and _requests_covered(entry["requests"], met) == len(met):
                del entry["requests"]
    return entries


def _requests_covered(names: Sequence[str], met: _MetRequests) -> int:
    return sum(request.name in names or subrequest.alternative.name in names for request, subrequest, _ in met)


def _config_json(source: str, requests: list[str] | tuple[str, ...], opaque: bytes) -> Json:
    named = {} if requests == () else {"requests": requests}
    return {"source": source, **named, "opaque": msgspec.Raw(opaque)}


def _node_selector(met: _MetRequests, sections: Sequence[PoolSection], node: str) -> NodeSelector | None:
    """Selects the nodes that can reach all of the claim's devices. None if every node can."""
    terms: list[NodeSelectorTerm] = []
    for _, _, refs in met:
        for section, index in refs:
            reach = sections[section].reaches[index]
            own_terms = reach.selector.terms if reach.selector is not None else ()
            # Several terms are alternatives, which cannot be merged into one term, so the claim is tied to this node.
            # That is rare, because the API server accepts only one term in a slice.
            if reach.node or sections[section].devices[index].binds_to_node or len(own_terms) > 1:
                return _select_node_by_name(node)
            terms += own_terms
    expressions = _without_duplicates([expression for term in terms for expression in term.expressions])
    fields = _without_duplicates([expression for term in terms for expression in term.fields])
    return NodeSelector((NodeSelectorTerm(expressions, fields),)) if expressions or fields else None


def _select_node_by_name(node: str) -> NodeSelector:
    return NodeSelector((NodeSelectorTerm((), (Expression("metadata.name", "In", (node,)),)),))


def _without_duplicates(expressions: list[Expression]) -> tuple[Expression, ...]:
    merged: dict[tuple[str, str, frozenset[str]], Expression] = {}
    for expression in expressions:
        merged.setdefault((expression.key, expression.operator, frozenset(expression.values)), expression)
    return tuple(merged.values())


@lru_cache(maxsize=8192)
def _selector_json(selector: NodeSelector) -> msgspec.Raw:
    (term,) = selector.terms
    parts = {"matchExpressions": term.expressions, "matchFields": term.fields}
    written = {name: [_expression_json(expression) for expression in part] for name, part in parts.items() if part}
    return msgspec.Raw(_encode({"nodeSelectorTerms": [written]}))


def _expression_json(expression: Expression) -> Json:
    values = {"values": expression.values} if expression.values else {}
    return {"key": expression.key, "operator": expression.operator, **values}
