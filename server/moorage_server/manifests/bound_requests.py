"""Works out what a bound pod takes from its node, from its status as well as its spec.

The two differ during an in-place resize, and when the pod's DRA devices use some of the node's CPU or memory. The
status has two amounts for a container, and for the whole pod: what the kubelet has allocated, and what is actually in
force. Kubernetes 1.37 and 1.38 each changed how they are combined with the spec.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from moorage_server.manifests.fields import Fields, interned, memoised
from moorage_server.manifests.resources import (
    ContainerRequests,
    Millis,
    PodResources,
    add_to,
    amounts,
    is_pod_level,
    peak_requests,
    raise_to,
)
from moorage_server.model.base import Value
from moorage_server.model.pods import Amounts

OlderRequests = tuple[tuple[int, Amounts], ...]

_CONTAINER_LISTS = ("initContainerStatuses", "containerStatuses")
_POD_FIELDS = (
    "resources",
    "allocatedResources",
    "extraNodeAllocatableResources",
    "nodeAllocatableResourceClaimStatuses",
)
STATUS_FIELDS = (*_CONTAINER_LISTS, *_POD_FIELDS, "conditions")
"""A pod whose status has none of these takes what its spec requests."""


class _Reported(Value, frozen=True):
    """What the status says about one container, or about the whole pod."""

    allocated: Millis = ()
    actual: Millis = ()
    has_resources: bool = False
    """Whether the `resources` field is set, even if it has no requests."""


_NOTHING = _Reported()


class _Status(Value, frozen=True):
    pod: _Reported
    containers: Mapping[str, _Reported]
    removed: tuple[ContainerRequests, ...]
    """The containers that are still running but are not in the spec. They request nothing."""
    for_devices: Millis
    """What the pod's DRA devices take from the node's allocatable."""
    infeasible: bool
    """Whether the kubelet will never grant the resize that the spec asks for, so that the spec does not count."""


def requests_of_bound_pod(status: Fields, resources: PodResources) -> tuple[Amounts, OlderRequests]:
    """The values for `Pod.requests` and `Pod.older_requests`."""
    # Keep only the fields that matter, so that pods with the same amounts share one cached result.
    values = status.values
    relevant = {key: values[key] for key in _POD_FIELDS if key in values}
    for key in _CONTAINER_LISTS:
        relevant[key] = [_relevant_part(container_status) for container_status in status.raw_list(key)]
    return _requests_by_release(status.with_values(relevant), resources, _resize_is_infeasible(status))


def _relevant_part(container_status: object) -> object:
    """The parts of a container's status that affect its requests. A malformed status is passed on to be refused."""
    if type(container_status) is not dict:
        return container_status
    get, state = container_status.get, container_status.get("state")
    return {
        "name": get("name"),
        "resources": get("resources"),
        "allocatedResources": get("allocatedResources"),
        "running": type(state) is dict and state.get("running") is not None,
    }


def _resize_is_infeasible(status: Fields) -> bool:
    for condition in status.raw_list("conditions"):
        if type(condition) is dict and condition.get("type") == "PodResizePending":
            return bool(condition.get("reason") == "Infeasible")
    return False


@memoised
def _requests_by_release(fields: Fields, resources: PodResources, infeasible: bool) -> tuple[Amounts, OlderRequests]:
    status = _read_status(fields, resources, infeasible)
    newest = _largest_total(status, resources, 38)
    older = ((36, _total_of_largest(status, resources)), (37, _largest_total(status, resources, 37)))
    return newest, older if any(requests != newest for _, requests in older) else ()


def _total_of_largest(status: _Status, resources: PodResources) -> Amounts:
    """Up to 1.36: take the largest of each container's three amounts, and add those up."""

    def largest(wanted: Millis, reported: _Reported) -> Millis:
        if not reported.has_resources:
            return wanted
        return tuple(_largest(() if status.infeasible else wanted, reported.allocated, reported.actual).items())

    containers = tuple(
        container
        if container.init and not container.sidecar
        else replace(container, requests=largest(container.requests, status.containers.get(container.name, _NOTHING)))
        for container in resources.containers
    )
    # The status may report other resources too, but only those in spec.resources are pod-level requests.
    whole_pod = dict(largest(resources.pod_level, status.pod))
    pod_level = tuple((name, whole_pod.get(name, 0)) for name, _ in resources.pod_level)
    return PodResources(containers, pod_level, resources.overhead).total(status.for_devices)


def _largest_total(status: _Status, resources: PodResources, minor: int) -> Amounts:
    """Since 1.37: add up the requested, the allocated and the actual amounts separately, and take the largest total."""
    pod, containers = status.pod, resources.containers
    pod_allocated, pod_actual = pod.allocated, pod.actual
    if minor >= 38:
        # The kubelet's totals include the overhead, which is added below. 1.37 counts it twice.
        overhead = dict(resources.overhead)
        pod_allocated, pod_actual = _minus(pod_allocated, overhead), _minus(pod_actual, overhead)
        containers = tuple(sorted((*containers, *status.removed), key=lambda container: not container.init))

    requested = peak_requests(containers)
    add_to(requested, status.for_devices)
    if pod_allocated and pod_actual:
        allocated, actual = dict(pod_allocated), dict(pod_actual)
    else:
        allocated, actual = _totals_of_containers(status, containers)
    total = _largest(() if status.infeasible else requested.items(), allocated.items(), actual.items())

    pod_level = dict(resources.pod_level)
    if pod_level and (pod.has_resources or (minor >= 38 and pod_allocated)):
        pod_level = _largest(() if status.infeasible else resources.pod_level, pod_allocated, pod_actual)
    total.update((name, amount) for name, amount in pod_level.items() if is_pod_level(name))
    add_to(total, resources.overhead)
    return interned(amounts(total.items()))


def _totals_of_containers(
    status: _Status, containers: Iterable[ContainerRequests]
) -> tuple[dict[str, int], dict[str, int]]:
    """The allocated and the actual total, for a pod whose status has them only for each container."""
    allocated, actual = [], []
    for container in containers:
        reported = status.containers.get(container.name, _NOTHING)
        granted = reported.allocated or (() if status.infeasible else container.requests)
        allocated.append(replace(container, requests=granted))
        actual.append(replace(container, requests=reported.actual or granted))
    allocated_total = peak_requests(allocated)
    # A container's actual amount already includes what its devices take.
    add_to(allocated_total, status.for_devices)
    return allocated_total, peak_requests(actual)


def _read_status(fields: Fields, resources: PodResources, infeasible: bool) -> _Status:
    in_spec = {container.name for container in resources.containers}
    containers, removed = {}, []
    for key in _CONTAINER_LISTS:
        for each in fields.children(key):
            name = each.text("name")
            containers[name] = _read_reported(each)
            if name not in in_spec and each.values.get("running"):
                removed.append(ContainerRequests(name, (), init=key == "initContainerStatuses"))
    return _Status(_read_reported(fields), containers, tuple(removed), _taken_for_devices(fields), infeasible)


def _read_reported(fields: Fields) -> _Reported:
    actual = _read_amounts(fields.child("resources").child("requests"))
    return _Reported(_read_amounts(fields.child("allocatedResources")), actual, fields.has("resources"))


def _taken_for_devices(status: Fields) -> Millis:
    """Each release records this in its own form. All of them count, since the kubelet has given the room away."""
    for entry in status.children("extraNodeAllocatableResources"):  # 1.38
        # The entry without a container has the total for the pod.
        if not entry.text("containerName"):
            return _read_amounts(entry.child("requests"))
    taken: list[tuple[str, int]] = []
    for claim in status.children("nodeAllocatableResourceClaimStatuses"):
        taken += _read_amounts(claim.child("resources"))  # 1.36
        taken += [(each.text("name"), _millis(each, "quantity")) for each in claim.children("mapping")]  # 1.37
        for each in claim.children("overhead"):  # 1.37
            for_containers = _millis(each, "perContainer") * len(claim.raw_list("containers"))
            taken.append((each.text("name"), _millis(each, "perPod") + for_containers))
    return tuple(taken)


def _read_amounts(fields: Fields) -> Millis:
    return tuple((str(name), _millis(fields, name)) for name in fields.values)


def _millis(fields: Fields, key: str) -> int:
    """The API server does not validate the amounts in a status, so a negative one counts as zero."""
    return max(fields.quantity(key, signed=True).millis, 0)


def _largest(*lists: Iterable[tuple[str, int]]) -> dict[str, int]:
    largest: dict[str, int] = {}
    for each in lists:
        raise_to(largest, each)
    return largest


def _minus(millis: Millis, less: Mapping[str, int]) -> Millis:
    return tuple((name, max(amount - less.get(name, 0), 0)) for name, amount in millis)
