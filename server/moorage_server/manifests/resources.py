"""What a pod takes from its node, added up as Kubernetes adds it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from moorage_server.manifests.fields import INT64, Fields, interned, memoised
from moorage_server.manifests.names import KEY
from moorage_server.model.base import Value
from moorage_server.model.errors import quote
from moorage_server.model.pods import Amounts
from moorage_server.model.quantity import Quantity

Millis = tuple[tuple[str, int], ...]
"""Every resource in thousandths, to which the API server rounds. Zeros are kept, since they override defaults."""

_STANDARD = frozenset({"cpu", "memory", "ephemeral-storage"})
_RESOURCES_FIELDS = frozenset({"requests", "limits", "claims"})
_CLASS_RESOURCE = "deviceclass.resource.kubernetes.io/"


class Container(Value, frozen=True):
    name: str
    requests: Millis
    init: bool = False
    sidecar: bool = False


class PodResources(Value, frozen=True):
    containers: tuple[Container, ...]
    """Init containers come first."""
    pod_level: Millis
    overhead: Millis

    def total(self, from_claims: Millis = ()) -> Amounts:
        total = aggregate(self.containers)
        _add(total, from_claims)
        total.update(self.pod_level)
        _add(total, self.overhead)
        return interned(amounts(total.items()))

    def extended(self) -> tuple[tuple[str, Amounts], ...]:
        found = []
        for container in self.containers:
            wanted = [pair for pair in container.requests if pair[1] and _may_be_devices(pair[0])]
            if wanted:
                found.append((container.name, amounts(wanted)))
        return tuple(found)


def in_units(resource: str, millis: int) -> int:
    """Kubernetes counts in 64 bits, so larger amounts stop there."""
    return min(millis if resource == "cpu" else -(-millis // 1000), INT64)


def amounts(millis: Iterable[tuple[str, int]]) -> Amounts:
    return tuple(sorted([(name, in_units(name, amount)) for name, amount in millis if amount]))


def aggregate(containers: Iterable[Container]) -> dict[str, int]:
    """The most that is needed at one time: an init container runs beside the sidecars that started before it."""
    running: dict[str, int] = {}
    peak: dict[str, int] = {}
    for container in containers:
        if container.init and not container.sidecar:
            _raise_to(peak, [(name, amount + running.get(name, 0)) for name, amount in container.requests])
        else:
            _add(running, container.requests)
    _raise_to(running, peak.items())
    return running


def resource_list(fields: Fields) -> dict[str, int]:
    """A container's kind of list, in thousandths."""
    found = {}
    for name in fields.values:
        found[name] = millis = fields.quantity(name).millis
        if name in _STANDARD:
            continue
        fields.check(name, name, KEY)
        if "/" not in name and not name.startswith("hugepages-"):
            fix = "use cpu, memory, ephemeral-storage, hugepages-<size> or a name such as example.com/gpu"
            fields.refuse(name, f"{quote(name)} is not a resource that a container can ask for", fix)
        if millis % 1000 and is_extended(name):
            fields.refuse(name, f"{quote(fields.values[name])} is not a whole number", "ask for whole devices")
    return found


@memoised
def container_resources(fields: Fields) -> tuple[Millis, tuple[str, ...]]:
    """The requests, which default to the limits, and the names of the pod's claims that the container uses."""
    requests, limits = _requests_and_limits(fields)
    claims = tuple([claim.required_text("name") for claim in fields.children("claims")])
    return tuple((limits | requests).items()), claims


def pod_level_requests(fields: Fields, containers: Iterable[Container]) -> Millis:
    requests, limits = _requests_and_limits(fields)
    needed = aggregate(containers)
    for key, listed in (("requests", requests), ("limits", limits)):
        for name, amount in listed.items():
            if name not in ("cpu", "memory") and not name.startswith("hugepages-"):
                fields.child(key).refuse(name, "cannot be set for a whole pod", "ask for it in a container")
            if amount < needed.get(name, 0):
                problem = f"{_show(amount)} is less than the {_show(needed[name])} that the containers request"
                fields.child(key).refuse(name, problem, "raise it, or lower their requests")
    if limits:
        requests = limits | {name: needed[name] for name in ("cpu", "memory") if name in needed} | requests
    return tuple(requests.items())


def bound_requests(status: Fields, resources: PodResources) -> Amounts:
    """While a resize is under way, a pod takes the most of what it asks for, was granted and really has."""
    relevant = {
        key: status.values.get(key)
        for key in ("resources", "allocatedResources", "nodeAllocatableResourceClaimStatuses")
    }
    for key in ("containerStatuses", "initContainerStatuses"):
        relevant[key] = [
            {
                "name": each.get("name"),
                "resources": each.get("resources"),
                "allocatedResources": each.get("allocatedResources"),
            }
            if type(each) is dict
            else each
            for each in status.items(key)
        ]
    return _resized(status.having(relevant), resources, _resize_is_infeasible(status))


def is_extended(name: str) -> bool:
    return "/" in name and "kubernetes.io/" not in name


def _resize_is_infeasible(status: Fields) -> bool:
    for condition in status.items("conditions"):
        if type(condition) is dict and condition.get("type") == "PodResizePending":
            return bool(condition.get("reason") == "Infeasible")
    return False


@memoised
def _resized(status: Fields, resources: PodResources, infeasible: bool) -> Amounts:
    def effective(wanted: Millis, reported: Fields | None) -> Millis:
        if reported is None or not reported.has("resources"):
            return wanted
        most = {} if infeasible else dict(wanted)
        _raise_to(most, _reported(reported.child("resources").child("requests")))
        _raise_to(most, _reported(reported.child("allocatedResources")))
        return tuple(most.items())

    statuses = status.children("containerStatuses") + status.children("initContainerStatuses")
    by_name = {each.text("name"): each for each in statuses}
    containers = tuple(
        each
        if each.init and not each.sidecar
        else Container(each.name, effective(each.requests, by_name.get(each.name)))
        for each in resources.containers
    )
    whole_pod = dict(effective(resources.pod_level, status))
    pod_level = tuple((name, whole_pod.get(name, 0)) for name, _ in resources.pod_level)
    claims = status.children("nodeAllocatableResourceClaimStatuses")
    from_claims = tuple(pair for claim in claims for pair in _reported(claim.child("resources")))
    return PodResources(containers, pod_level, resources.overhead).total(from_claims)


def _reported(fields: Fields) -> Millis:
    return tuple((name, fields.quantity(name).millis) for name in fields.names(KEY))


def _requests_and_limits(fields: Fields) -> tuple[dict[str, int], dict[str, int]]:
    fields.only(_RESOURCES_FIELDS)
    asked = fields.child("requests")
    requests = resource_list(asked)
    limits = resource_list(fields.child("limits")) if "limits" in fields.values else {}
    _check_against_limits(asked, requests, limits)
    return requests, limits


def _check_against_limits(asked: Fields, requests: Mapping[str, int], limits: Mapping[str, int]) -> None:
    for name, limit in limits.items():
        request = requests.get(name, limit)
        if request > limit:
            problem = f"{quote(asked.values[name])} is above its limit of {_show(limit)}"
            asked.refuse(name, problem, "lower the request, or raise the limit")
        elif request < limit and (is_extended(name) or name.startswith("hugepages-")):
            problem = f"{quote(asked.values[name])} differs from its limit of {_show(limit)}"
            asked.refuse(name, problem, "make them equal, because this resource cannot be overcommitted")


def _may_be_devices(name: str) -> bool:
    return is_extended(name) or name.startswith(_CLASS_RESOURCE)


def _show(millis: int) -> str:
    return str(Quantity(millis * 10**6, "BinarySI" if millis % (1024 * 1024 * 1000) == 0 else "DecimalSI"))


def _add(total: dict[str, int], more: Millis) -> None:
    for name, amount in more:
        total[name] = total.get(name, 0) + amount


def _raise_to(total: dict[str, int], other: Iterable[tuple[str, int]]) -> None:
    for name, amount in other:
        total[name] = max(total.get(name, 0), amount)
