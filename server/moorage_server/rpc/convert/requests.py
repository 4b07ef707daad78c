"""Parses and validates the fields of protobuf requests into the server's own types, for the servicers.

Each function is named for what it returns. Bad input raises InvalidInput, and the `field` argument is the path in the
request that the error names.
"""

from __future__ import annotations

import difflib
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

import msgspec
from google.protobuf import json_format
from google.protobuf.duration_pb2 import Duration

from moorage.v1 import change_pb2, cluster_pb2, common_pb2, decision_pb2, placement_pb2
from moorage_server.ingest.apply import ObjectIdentity, ReportedObject
from moorage_server.ingest.unreadable import read_or_fence, read_valid
from moorage_server.manifests import (
    KINDS,
    MAX_REQUEST_OBJECTS,
    NAMESPACED,
    Skipped,
    describe,
    flatten,
    parse_text,
    read_demand,
    read_label_selector,
)
from moorage_server.model.base import Json, KubeObject, object_key
from moorage_server.model.changes import MAX_CHANGES, Change, ChangeKind
from moorage_server.model.claims import DeviceResult
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.features import Feature, minor_of
from moorage_server.model.placement_policy import Policy
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodDisruptionBudget
from moorage_server.model.queues import FINAL_SHARE, INITIAL_SHARE
from moorage_server.model.selectors import LabelSelector
from moorage_server.reservations import leases
from moorage_server.reservations.reserve import ReservationOptions
from moorage_server.reservations.settings import DEFAULT_SILENCE_LIMIT, MirrorOptions
from moorage_server.rpc.convert import gang_requests, request_limits
from moorage_server.scheduler.demand import INVALID_ID_FIX, Demand, demand_of, is_valid_id
from moorage_store import Position

T = TypeVar("T")

CHANGE_KINDS = {each: change_pb2.ChangeKind.Value(f"CHANGE_KIND_{each.name}") for each in ChangeKind}
_MAX_MANIFESTS_NAMED = 16
_POLICIES = {
    decision_pb2.POLICY_UNSPECIFIED: Policy.SPREAD,
    decision_pb2.POLICY_SPREAD: Policy.SPREAD,
    decision_pb2.POLICY_PACK: Policy.PACK,
    decision_pb2.POLICY_LEAST_FRAGMENTATION: Policy.LEAST_FRAGMENTATION,
}


def documents(manifests: Iterable[common_pb2.Manifest], field: str = "manifests") -> list[Json]:
    """Parses manifests, given as YAML or JSON text or as Structs, into one plain document for each object."""
    found: list[Json] = []
    _parse_into(found, [], manifests, field)
    return found


@contextmanager
def _traced_documents(manifests: Iterable[common_pb2.Manifest], field: str) -> Iterator[list[Json]]:
    """Like `documents`, and notes in an error which manifests it is about, so that a client can name the file."""
    found: list[Json] = []
    ends: list[int] = []
    try:
        _parse_into(found, ends, manifests, field)
        yield found
    except InvalidInput as error:
        # A parse error is about the first manifest that was not finished. Any other error names an object, and is about
        # the manifests that contain it.
        if error.subject == f"{field}[{len(ends)}]":
            error.manifest_indexes = [len(ends)]
        else:
            named = (at for at, document in enumerate(found) if error.subject and describe(document) == error.subject)
            error.manifest_indexes = sorted({bisect_right(ends, at) for at in islice(named, _MAX_MANIFESTS_NAMED)})
        raise


def _parse_into(found: list[Json], ends: list[int], manifests: Iterable[common_pb2.Manifest], field: str) -> None:
    """Appends the documents to `found`, and to `ends` the length of `found` after each manifest."""
    given, aliases = list(islice(manifests, MAX_REQUEST_OBJECTS + 1)), request_limits.AliasCounter()
    for index, text in enumerate(request_limits.checked_texts(given, field)):
        try:
            parsed = parse_text(text) if text else _from_struct(given[index])
            aliases.count(text, parsed)
            found += parsed
        except InvalidInput as error:
            raise error.about(f"{field}[{index}]") from None
        if len(found) > MAX_REQUEST_OBJECTS:
            raise InvalidInput(
                field, f"there are more than {MAX_REQUEST_OBJECTS:,} objects", "send them in several requests"
            )
        ends.append(len(found))


def observed_objects(manifests: Iterable[common_pb2.Manifest]) -> tuple[list[KubeObject], list[Skipped]]:
    """Returns the validated objects to store, and those that are skipped because Moorage does not use their kind."""
    return _read_all(manifests, read_valid)


def reported_objects(
    manifests: Iterable[common_pb2.Manifest], fence_unreadable: bool
) -> tuple[list[ReportedObject], list[Skipped]]:
    """Like `observed_objects`. With `fence_unreadable`, an object that cannot be read is returned as fenced off."""
    return _read_all(manifests, read_or_fence if fence_unreadable else read_valid)


def _read_all(
    manifests: Iterable[common_pb2.Manifest], read: Callable[[Json], T | Skipped]
) -> tuple[list[T], list[Skipped]]:
    objects: list[T] = []
    skipped: list[Skipped] = []
    with _traced_documents(manifests, "manifests") as parsed:
        for obj in map(read, parsed):
            if isinstance(obj, Skipped):
                skipped.append(obj)
            else:
                objects.append(obj)
    return objects, skipped


def demand(message: decision_pb2.Demand) -> Demand:
    """Parses a demand: the pods to place, their claims, and the options for placing them."""
    with _traced_documents(message.manifests, "demand.manifests") as parsed:
        result = demand_of(read_demand(parsed))
        if not result.pods:
            fix = "give at least one Pod, or a workload with replicas"
            raise InvalidInput("demand.manifests", "there is no pod to place", fix)
    if message.policy:
        result.policy = policy(message.policy, "demand.policy")
    if message.HasField("nodes"):
        result.nodes = frozenset(message.nodes.names)
    if message.HasField("gang"):
        result.gang = gang_requests.gang(message.gang, result.pods)
    if message.devices:
        result.chosen = _chosen_devices(message.devices, result.pods)
    add_scheduler_options(message, result)
    result.ignore_gang_markings, result.add_pending_members = message.ignore_gang_markings, message.add_pending_members
    return result


def add_scheduler_options(message: decision_pb2.Demand, result: Demand) -> None:
    """Parses the options that also apply to a plan for the cluster's own pods."""
    if message.what_if:
        result.what_if = _changes(message.what_if)
    if message.excluded_nodes:
        result.excluded_nodes = frozenset(message.excluded_nodes)
    if message.avoided_devices:
        result.avoided_devices = _device_names(message.avoided_devices, "demand.avoided_devices")
    result.spread_replicas, result.defer_queued = message.spread_replicas, message.defer_queued


def policy(number: decision_pb2.Policy.ValueType, field: str) -> Policy:
    if number not in _POLICIES:
        raise InvalidInput(field, f"{number} is not a policy", f"use one of {', '.join(decision_pb2.Policy.keys())}")
    return _POLICIES[number]


def reserve_options(request: placement_pb2.ReserveRequest) -> ReservationOptions:
    lease_ttl = ttl(request.ttl) if request.HasField("ttl") else leases.DEFAULT_TTL
    owner, request_id = printable(request.owner, "owner"), printable(request.request_id, "request_id")
    if_position = position(request.if_position) if request.HasField("if_position") else None
    options = ReservationOptions(lease_ttl, owner, request_id, if_position, request.replace_reservation_id)
    if request.victims:
        options.victims = pod_refs(request.victims, "victims")
    return options


def ttl(duration: Duration, field: str = "ttl", most: int = leases.MAX_TTL) -> int:
    """Returns the duration in microseconds, rounded up."""
    microseconds = duration.seconds * leases.SECOND + math.ceil(duration.nanos / 1000)
    if not 0 < microseconds <= most:
        problem = f"{duration.seconds + duration.nanos / 1e9:g}s is out of range"
        raise InvalidInput(field, problem, f"use more than 0s and at most {most // leases.SECOND}s")
    return microseconds


def position(message: common_pb2.Position) -> Position:
    """Parses a position, which names a commit in the store's log, as an earlier response gave it.

    The revision is the commit's number. The history is its random id, optionally followed by "." and a lineage: a
    hash of the previous position, which tells commits apart if the store has rolled back.
    """
    identity, _, lineage = printable(message.history, "history").partition(".")
    if bool(message.revision) != bool(identity):
        problem = f"revision {message.revision} does not go with history {quote(message.history)}"
        raise InvalidInput("history", problem, "give both, from one response")
    return Position(message.revision, identity, lineage)


def kubernetes_minor(version: str) -> int:
    """Parses a Kubernetes version into its minor number. An empty one gives zero."""
    if version and not minor_of(version):
        raise InvalidInput(
            "kubernetes_version", f"{quote(version)} is not a Kubernetes version", 'write it like "1.36"'
        )
    return minor_of(version)


def printable(text: str, field: str) -> str:
    """Returns the text, after checking that it is short and has no control characters."""
    if text and not is_valid_id(text):
        raise InvalidInput(field, f"{quote(text)} cannot be used", INVALID_ID_FIX)
    return text


def kind(name: str, field: str) -> str:
    """Returns the kind's name in `KINDS`. A custom resource's API group may be left out if only one has that kind."""
    if name not in KINDS:
        if len(with_group := _kinds_with_group(name)) == 1:
            return with_group[0]
        raise InvalidInput(field, f"{quote(name)} is not a kind that Moorage stores", _kind_hint(name) or _ANY_KIND)
    return name


def object_refs(messages: Sequence[common_pb2.ObjectRef]) -> list[ObjectIdentity]:
    """Parses the objects to delete.

    A kind that Moorage never stores is left out, since there is nothing to delete. A kind that looks like a misspelling
    of a stored one is refused.
    """
    if len(messages) > MAX_REQUEST_OBJECTS:
        raise InvalidInput("objects", f"there are more than {MAX_REQUEST_OBJECTS:,}", "send them in several requests")
    return [
        _object_ref(message, kind(message.kind, f"objects[{index}].kind"), f"objects[{index}]")
        for index, message in enumerate(messages)
        if message.kind in KINDS or not message.kind or _kind_hint(message.kind)
    ]


def pod_refs(messages: Iterable[common_pb2.ObjectRef], field: str) -> list[leases.PodRef]:
    return [pod_ref(message, f"{field}[{index}]") for index, message in enumerate(messages)]


def pod_ref(message: common_pb2.ObjectRef, field: str) -> leases.PodRef:
    if message.kind not in ("", Pod.kind):
        raise InvalidInput(f"{field}.kind", f"{quote(message.kind)} is not Pod", "name a pod")
    ref = _object_ref(message, Pod.kind, field)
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


def mirror(message: cluster_pb2.MirrorSettings) -> MirrorOptions:
    """Parses the settings for a cluster that `moorage sync` copies from a live one."""
    limit = DEFAULT_SILENCE_LIMIT
    if message.HasField("silence_limit"):
        limit = ttl(message.silence_limit, "mirror.silence_limit")
    kinds = tuple(kind(name, "mirror.kinds") for name in message.kinds)
    return MirrorOptions(message.enabled, kinds, limit, message.enforce_queues)


def fair_sharing(message: cluster_pb2.FairSharing) -> tuple[str, ...]:
    """The preemption strategies, or none if fair sharing is off. Kueue accepts the same three lists."""
    both, given = (FINAL_SHARE, INITIAL_SHARE), tuple(message.preemption_strategies)
    field = "fair_sharing.preemption_strategies"
    if given not in ((), both, both[:1], both[1:]):
        fix = f"give {FINAL_SHARE}, {INITIAL_SHARE}, or both in that order"
        raise InvalidInput(field, f"{quote(list(given))} is not supported", fix)
    if given and not message.enabled:
        raise InvalidInput(field, "has no effect while fair sharing is off", "turn it on, or give no strategies")
    return (given or both) if message.enabled else ()


def page_size(size: int, default: int, maximum: int) -> int:
    if size > maximum:
        raise InvalidInput("page_size", f"{size} is too large", f"use at most {maximum}")
    return size or default


_ANY_KIND = f"use one of {', '.join(sorted(KINDS))}"
_KINDS_BY_LOWERCASE = {name.lower(): name for name in KINDS}


def _kinds_with_group(name: str) -> list[str]:
    return sorted(each for each in KINDS if each.startswith(f"{name}."))


def _kind_hint(name: str) -> str:
    if with_group := _kinds_with_group(name):
        return f"did you mean {' or '.join(with_group)}?"
    # The single closest kind, if it is at least 85% similar. Only the start is compared, to bound the work.
    close = difflib.get_close_matches(name.lower()[:64], _KINDS_BY_LOWERCASE, 1, 0.85)
    return f"did you mean {_KINDS_BY_LOWERCASE[close[0]]}?" if close else ""


def _object_ref(message: common_pb2.ObjectRef, kind: str, field: str) -> ObjectIdentity:
    for part, text in (("name", message.name), ("namespace", message.namespace)):
        # Stored keys use "/" and "#" as separators. Only the name of a PodDisruptionBudget can have a "#".
        if (
            "/" in printable(text, f"{field}.{part}")
            or ("#" in text and kind != PodDisruptionBudget.kind)
            or (part == "name" and not text)
        ):
            raise InvalidInput(f"{field}.{part}", f"{quote(text)} is not a {part}", f"give the object's {part} alone")
    namespace = (message.namespace or "default") if kind in NAMESPACED else ""
    return ObjectIdentity(kind, object_key(namespace, message.name), printable(message.uid, f"{field}.uid"))


def _from_struct(manifest: common_pb2.Manifest) -> list[Json]:
    if not manifest.HasField("object"):
        return []
    try:
        document = json_format.MessageToDict(manifest.object)
    except (ValueError, json_format.Error) as error:
        raise InvalidInput("object", f"it is not JSON: {error}", "use finite numbers") from None
    # A Struct's keys arrive in any order. Sort them, so that a retry is recognised as the same request.
    return flatten(msgspec.to_builtins(document, order="sorted"))


def _changes(messages: Sequence[change_pb2.Change]) -> list[Change]:
    if len(messages) > MAX_CHANGES:
        raise InvalidInput("demand.what_if", f"there are {len(messages):,} changes", f"give up to {MAX_CHANGES}")
    kinds = {number: kind for kind, number in CHANGE_KINDS.items()}
    for index, message in enumerate(messages):
        if message.kind not in kinds:
            fix = f"use one of {', '.join(map(change_pb2.ChangeKind.Name, kinds))}"
            raise InvalidInput(f"demand.what_if[{index}].kind", f"{message.kind} is not a kind of change", fix)
    return [Change(kinds[each.kind], each.subject, each.value) for each in messages]


def _device_names(messages: Iterable[decision_pb2.DeviceName], field: str) -> frozenset[tuple[str, str, str]]:
    names = [(message.driver, message.pool, message.device) for message in messages]
    for index, name in enumerate(names):
        if not all(name):
            problem = f"{quote('/'.join(name))} does not name one device"
            raise InvalidInput(f"{field}[{index}]", problem, "give its driver, pool and device")
    return frozenset(names)


def _chosen_devices(
    choices: Iterable[decision_pb2.DeviceChoice], pods: Sequence[Pod]
) -> dict[tuple[str, str], tuple[DeviceResult, ...]]:
    """Parses the devices that the caller chose itself, by pod key and the pod's name for the claim."""
    entries = {(pod.meta.key, entry.name) for pod in pods for entry in pod.claims}
    chosen = {}
    for index, choice in enumerate(choices):
        field = f"demand.devices[{index}]"
        pod_key, _ = pod_ref(choice.pod, f"{field}.pod")
        target = (pod_key, choice.claim)
        if target not in entries or target in chosen:
            problem = f"claim {quote(choice.claim)} of pod {pod_key} is not in the demand, or is chosen for twice"
            raise InvalidInput(field, problem, "name an entry of the pod's spec.resourceClaims, once")
        chosen[target] = tuple(DeviceResult(d.request, d.driver, d.pool, d.device) for d in choice.devices)
    return chosen
