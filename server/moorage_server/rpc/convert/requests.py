"""From protobuf requests to the values that the layers below take. Bad input raises InvalidInput."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import msgspec
from google.protobuf import json_format
from google.protobuf.duration_pb2 import Duration

from moorage.v1 import cluster_pb2, common_pb2, decision_pb2, placement_pb2
from moorage_server.ingest.apply import Ref
from moorage_server.manifests import (
    KINDS,
    MOST_OBJECTS,
    NAMESPACED,
    Skipped,
    flatten,
    parse_text,
    read_demand,
    read_label_selector,
    read_object,
)
from moorage_server.model.base import Json, KubeObject, object_key
from moorage_server.model.claims import DeviceResult
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.features import Feature
from moorage_server.model.pods import Pod
from moorage_server.model.policy import Policy
from moorage_server.model.selectors import LabelSelector
from moorage_server.reservations import leases
from moorage_server.reservations.reserve import ReserveOptions
from moorage_server.reservations.settings import DEFAULT_SILENCE_LIMIT, Mirror
from moorage_server.rpc.convert import request_limits as totals
from moorage_server.scheduler.demand import PLAIN_TEXT, Demand, Gang, demand_of, is_plain, validate
from moorage_store import Position

_POLICIES = {
    decision_pb2.POLICY_UNSPECIFIED: Policy.SPREAD,
    decision_pb2.POLICY_SPREAD: Policy.SPREAD,
    decision_pb2.POLICY_PACK: Policy.PACK,
    decision_pb2.POLICY_LEAST_FRAGMENTATION: Policy.LEAST_FRAGMENTATION,
}


def documents(manifests: Iterable[common_pb2.Manifest], field: str = "manifests") -> list[Json]:
    found: list[Json] = []
    given, aliases = list(islice(manifests, MOST_OBJECTS + 1)), totals.Aliases()
    for index, text in enumerate(totals.checked_texts(given, field)):
        try:
            parsed = parse_text(text) if text else _from_struct(given[index])
            aliases.count(text, parsed)
            found += parsed
        except InvalidInput as error:
            raise error.about(f"{field}[{index}]") from None
        if len(found) > MOST_OBJECTS:
            raise InvalidInput(field, f"there are more than {MOST_OBJECTS:,} objects", "send them in several requests")
    return found


def observed_objects(manifests: Iterable[common_pb2.Manifest]) -> tuple[list[KubeObject], list[Skipped]]:
    objects: list[KubeObject] = []
    skipped: list[Skipped] = []
    for obj in map(read_object, documents(manifests)):
        if isinstance(obj, Skipped):
            skipped.append(obj)
        else:
            validate(obj)
            objects.append(obj)
    return objects, skipped


def demand(message: decision_pb2.Demand) -> Demand:
    wanted = demand_of(read_demand(documents(message.manifests, "demand.manifests")))
    if not wanted.pods:
        fix = "give at least one Pod, or a Deployment, StatefulSet or Job with replicas"
        raise InvalidInput("demand.manifests", "there is no pod to place", fix)
    if message.policy:
        wanted.policy = policy(message.policy, "demand.policy")
    if message.HasField("nodes"):
        wanted.nodes = frozenset(message.nodes.names)
    if message.HasField("gang"):
        wanted.gang = _gang(message.gang, len(wanted.pods))
    if message.devices:
        wanted.chosen = _chosen(message.devices, wanted.pods)
    return wanted


def policy(number: decision_pb2.Policy.ValueType, field: str) -> Policy:
    if number not in _POLICIES:
        raise InvalidInput(field, f"{number} is not a policy", f"use one of {', '.join(decision_pb2.Policy.keys())}")
    return _POLICIES[number]


def terms(request: placement_pb2.ReserveRequest) -> ReserveOptions:
    found = ReserveOptions(
        ttl(request.ttl) if request.HasField("ttl") else leases.DEFAULT_TTL,
        plain(request.owner, "owner"),
        plain(request.request_id, "request_id"),
        position(request.if_position) if request.HasField("if_position") else None,
        request.replace_reservation_id,
    )
    if request.victims:
        found.victims = pod_refs(request.victims, "victims")
    return found


def ttl(duration: Duration, field: str = "ttl") -> int:
    microseconds = duration.seconds * leases.SECOND - -duration.nanos // 1000
    if not 0 < microseconds <= leases.MAX_TTL:
        problem = f"{duration.seconds + duration.nanos / 1e9:g}s is out of range"
        raise InvalidInput(field, problem, f"use more than 0s and at most {leases.MAX_TTL // leases.SECOND}s")
    return microseconds


def position(message: common_pb2.Position) -> Position:
    identity, _, lineage = plain(message.history, "history").partition(".")
    if bool(message.revision) != bool(identity):
        problem = f"revision {message.revision} does not go with history {quote(message.history)}"
        raise InvalidInput("history", problem, "give both, from one response")
    return Position(message.revision, identity, lineage)


def plain(text: str, field: str) -> str:
    if text and not is_plain(text):
        raise InvalidInput(field, f"{quote(text)} cannot be used", PLAIN_TEXT)
    return text


def kind(name: str, field: str) -> str:
    if name not in KINDS:
        raise InvalidInput(field, f"{quote(name)} is not a kind that Moorage stores", _kind_hint(name) or _ANY_KIND)
    return name


def object_refs(messages: Sequence[common_pb2.ObjectRef]) -> list[Ref]:
    """A kind that is never stored is absent, so it is left out. One that looks misspelt is refused."""
    if len(messages) > MOST_OBJECTS:
        raise InvalidInput("objects", f"there are more than {MOST_OBJECTS:,}", "send them in several requests")
    return [
        _ref(message, kind(message.kind, f"objects[{index}].kind"), f"objects[{index}]")
        for index, message in enumerate(messages)
        if message.kind in KINDS or not message.kind or _kind_hint(message.kind)
    ]


def pod_refs(messages: Iterable[common_pb2.ObjectRef], field: str) -> list[leases.PodRef]:
    return [pod_ref(message, f"{field}[{index}]") for index, message in enumerate(messages)]


def pod_ref(message: common_pb2.ObjectRef, field: str) -> leases.PodRef:
    if message.kind not in ("", Pod.kind):
        raise InvalidInput(f"{field}.kind", f"{quote(message.kind)} is not Pod", "name a pod")
    ref = _ref(message, Pod.kind, field)
    return ref.key, ref.uid


def label_selector(text: str, field: str) -> LabelSelector | None:
    try:
        return read_label_selector(text) if text else None
    except InvalidInput as error:
        raise InvalidInput(field, error.problem, error.fix) from None


def feature_gates(gates: Mapping[str, bool]) -> dict[Feature, bool]:
    known = {feature.value: feature for feature in Feature}
    if unknown := sorted(gates.keys() - known.keys()):
        raise InvalidInput("feature_gates", f"{quote(unknown[0])} is not a gate", f"use one of {', '.join(known)}")
    return {known[name]: on for name, on in gates.items()}


def mirror(message: cluster_pb2.MirrorSettings) -> Mirror:
    limit = DEFAULT_SILENCE_LIMIT
    if message.HasField("silence_limit"):
        limit = ttl(message.silence_limit, "mirror.silence_limit")
    return Mirror(message.enabled, tuple(kind(name, "mirror.kinds") for name in message.kinds), limit)


def page_size(size: int, default: int, most: int) -> int:
    if size > most:
        raise InvalidInput("page_size", f"{size} is too large", f"use at most {most}")
    return size or default


_ANY_KIND = f"use one of {', '.join(sorted(KINDS))}"
_KINDS_FOLDED = {name.lower(): name for name in KINDS}


def _kind_hint(name: str) -> str:
    close = difflib.get_close_matches(name.lower()[:64], _KINDS_FOLDED, 1, 0.85)
    return f"did you mean {_KINDS_FOLDED[close[0]]}?" if close else ""


def _ref(message: common_pb2.ObjectRef, kind: str, field: str) -> Ref:
    for part, text in (("name", message.name), ("namespace", message.namespace)):
        if "/" in plain(text, f"{field}.{part}") or "#" in text or (part == "name" and not text):
            raise InvalidInput(f"{field}.{part}", f"{quote(text)} is not a {part}", f"give the object's {part} alone")
    namespace = (message.namespace or "default") if kind in NAMESPACED else ""
    return Ref(kind, object_key(namespace, message.name), plain(message.uid, f"{field}.uid"))


def _from_struct(manifest: common_pb2.Manifest) -> list[Json]:
    if not manifest.HasField("object"):
        return []
    try:
        document = json_format.MessageToDict(manifest.object)
    except (ValueError, json_format.Error) as error:
        raise InvalidInput("object", f"it is not JSON: {error}", "use finite numbers") from None
    # A Struct's keys come in any order, and a retry must look the same.
    return flatten(msgspec.to_builtins(document, order="sorted"))


def _gang(message: decision_pb2.Gang, pods: int) -> Gang:
    if message.min_count > pods:
        problem = f"{message.min_count} is more than the demand's {pods} pods"
        raise InvalidInput("demand.gang.min_count", problem, "lower it, or leave it out to ask for all")
    return Gang(plain(message.topology_key, "demand.gang.topology_key"), message.min_count, message.join_reservation_id)


def _chosen(
    choices: Iterable[decision_pb2.DeviceChoice], pods: Sequence[Pod]
) -> dict[tuple[str, str], tuple[DeviceResult, ...]]:
    entries = {(pod.meta.key, entry.name) for pod in pods for entry in pod.claims}
    chosen = {}
    for index, choice in enumerate(choices):
        field = f"demand.devices[{index}]"
        target = (pod_ref(choice.pod, f"{field}.pod")[0], choice.claim)
        if target not in entries or target in chosen:
            problem = f"claim {quote(choice.claim)} of pod {target[0]} is not in the demand, or is chosen for twice"
            raise InvalidInput(field, problem, "name an entry of the pod's spec.resourceClaims, once")
        chosen[target] = tuple(DeviceResult(d.request, d.driver, d.pool, d.device) for d in choice.devices)
    return chosen
