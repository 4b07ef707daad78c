"""Writes chosen devices as Kubernetes' AllocationResult."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b

import msgspec

from moorage_server.model.base import Json
from moorage_server.model.claims import Allocation, ClaimSpec, DeviceResult
from moorage_server.model.selectors import Expression, NodeSelector, NodeSelectorTerm, Toleration
from moorage_server.plugins.dra.allocator.build_problem import DeviceRef
from moorage_server.plugins.dra.allocator.capacity import consumption
from moorage_server.plugins.dra.allocator.choice import Chosen
from moorage_server.plugins.dra.allocator.demand import DeviceDemand, ResolvedRequest, SubRequest
from moorage_server.plugins.dra.allocator.pools import Section

_Met = list[tuple[ResolvedRequest, SubRequest, tuple[DeviceRef, ...]]]
_encode = msgspec.json.Encoder().encode


def write_allocations(
    demand: DeviceDemand,
    chosen: Chosen,
    sections: Sequence[Section],
    node: str,
    seed: str,
    share_ids: Mapping[tuple[int, DeviceRef], str] | None = None,
) -> tuple[Allocation, ...]:
    """One for each claim. Share IDs come from the seed, except those given by want and device."""
    by_claim: list[_Met] = [[] for _ in demand.specs]
    for ask, rank, spots in zip(demand.requests, chosen.ranks, chosen.spots, strict=True):
        by_claim[ask.claim].append((ask, ask.subrequests[rank], spots))
    return tuple(
        [
            _allocation(spec, met, sections, node, seed, share_ids or {})
            for spec, met in zip(demand.specs, by_claim, strict=True)
        ]
    )


def _allocation(
    spec: ClaimSpec,
    met: _Met,
    sections: Sequence[Section],
    node: str,
    seed: str,
    share_ids: Mapping[tuple[int, DeviceRef], str],
) -> Allocation:
    results, entries = [], []
    for _, want, spots in met:
        for spot in spots:
            section, index = sections[spot[0]], spot[1]
            share_id = ""
            if section.frame.forms[index].shareable:
                share_id = share_ids.get((want.index, spot)) or _uuid(f"{seed}/{want.index}/{section.label(index)}")
            result, entry = _result(want, section, index, share_id)
            results.append(result)
            entries.append(entry)
    devices: Json = {"results": entries} if entries else {}
    if config := _config(spec, met):
        devices["config"] = config
    document: Json = {"devices": devices}
    selector = _node_selector(met, sections, node)
    if selector is not None:
        document["nodeSelector"] = _selector_json(selector)
    return Allocation(tuple(results), selector, _encode(document))


def _result(want: SubRequest, section: Section, index: int, share_id: str) -> tuple[DeviceResult, Json]:
    alternative, device, pool = want.alternative, section.devices[index], section.pool
    entry: Json = {"request": alternative.name, "driver": pool.driver, "pool": pool.name, "device": device.name}
    if alternative.admin:
        entry["adminAccess"] = True
    if alternative.tolerations:
        entry["tolerations"] = [_toleration_json(each) for each in alternative.tolerations]
    if device.binding_conditions:
        entry["bindingConditions"] = device.binding_conditions
    if device.binding_failure_conditions:
        entry["bindingFailureConditions"] = device.binding_failure_conditions
    consumed: tuple[tuple[str, int], ...] = ()
    if share_id:
        entry["shareID"] = share_id
        if amounts := consumption(device.capacity, want.capacity):
            named = [(name, amount) for (name, _), amount in zip(device.capacity, amounts, strict=True)]
            entry["consumedCapacity"] = {name: str(amount) for name, amount in named}
            consumed = tuple([(name, amount.nanos) for name, amount in named])
    drawn: tuple[tuple[str, str, int], ...] = ()
    if device.consumes and not alternative.admin:
        drawn = tuple([(owner, name, amount) for owner, counters in device.consumes for name, amount in counters])
    result = DeviceResult(
        alternative.name,
        pool.driver,
        pool.name,
        device.name,
        alternative.admin,
        share_id,
        consumed,
        device.binding_conditions,
        device.binding_failure_conditions,
        drawn,
    )
    return result, entry


def _uuid(text: str) -> str:
    """Shaped as version 4, like the ones that Kubernetes draws."""
    digits = blake2b(text.encode(), digest_size=16).hexdigest()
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


def _config(spec: ClaimSpec, met: _Met) -> list[Json]:
    entries: list[Json] = []
    users: dict[str, list[str]] = {}
    for _, want, _ in met:
        if not want.device_class.config:
            continue
        requests = users.setdefault(want.device_class.meta.name, [])
        if not requests:
            # The entries share this list, which later requests of the class join.
            entries += [_config_json("FromClass", requests, opaque) for opaque in want.device_class.config]
        requests.append(want.alternative.name)
    for config in spec.config:
        entry = _config_json("FromClaim", config.requests, config.opaque)
        # Kubernetes 1.36 repeats an entry for each request that it applies to.
        uses = sum(ask.name in config.requests or want.alternative.name in config.requests for ask, want, _ in met)
        entries += [entry] * (uses if config.requests else 1)
    return entries


def _config_json(source: str, requests: list[str] | tuple[str, ...], opaque: bytes) -> Json:
    named = {} if requests == () else {"requests": requests}
    return {"source": source, **named, "opaque": msgspec.Raw(opaque)}


def _node_selector(met: _Met, sections: Sequence[Section], node: str) -> NodeSelector | None:
    terms: list[NodeSelectorTerm] = []
    for _, _, spots in met:
        for section, index in spots:
            reach = sections[section].reaches[index]
            own = reach.selector.terms if reach.selector is not None else ()
            # Alternative terms cannot be merged into one, and the API server does not accept them in a slice.
            if reach.node or sections[section].devices[index].binds_to_node or len(own) > 1:
                return _only(node)
            terms += own
    expressions = _merge([each for term in terms for each in term.expressions])
    fields = _merge([each for term in terms for each in term.fields])
    return NodeSelector((NodeSelectorTerm(expressions, fields),)) if expressions or fields else None


def _only(node: str) -> NodeSelector:
    return NodeSelector((NodeSelectorTerm((), (Expression("metadata.name", "In", (node,)),)),))


def _merge(expressions: list[Expression]) -> tuple[Expression, ...]:
    merged: dict[tuple[str, str, frozenset[str]], Expression] = {}
    for each in expressions:
        merged.setdefault((each.key, each.operator, frozenset(each.values)), each)
    return tuple(merged.values())


@lru_cache(maxsize=8192)
def _selector_json(selector: NodeSelector) -> msgspec.Raw:
    (term,) = selector.terms
    parts = {"matchExpressions": term.expressions, "matchFields": term.fields}
    written = {name: [_expression_json(each) for each in part] for name, part in parts.items() if part}
    return msgspec.Raw(_encode({"nodeSelectorTerms": [written]}))


def _expression_json(expression: Expression) -> Json:
    values = {"values": expression.values} if expression.values else {}
    return {"key": expression.key, "operator": expression.operator, **values}
