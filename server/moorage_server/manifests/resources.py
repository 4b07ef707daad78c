"""Reads a pod's resource requests and adds them up as Kubernetes does.

The total covers containers, init containers, sidecars, pod-level resources and overhead.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from moorage_server.manifests.fields import Fields, interned, memoised
from moorage_server.manifests.names import LABEL_KEY
from moorage_server.model.base import Value
from moorage_server.model.errors import quote
from moorage_server.model.label_names import INT64_MAX
from moorage_server.model.pods import Amounts
from moorage_server.model.quantity import Quantity

Millis = tuple[tuple[str, int], ...]
"""(resource, amount) pairs, with every amount in thousandths, which is the precision that the API server keeps.

Zeros are kept, because an explicit zero overrides a default.
"""

_STANDARD_RESOURCES = frozenset({"cpu", "memory", "ephemeral-storage"})
_CONTAINER_LIMITS_ONLY = ("swap",)
_POD_LIMITS_ONLY = ("swap", "pids")
"""These resources can have a limit but no request, so they take nothing from the node."""
_RESOURCES_FIELDS = frozenset({"requests", "limits", "claims"})
_DEVICE_CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"


class ContainerRequests(Value, frozen=True):
    name: str
    requests: Millis
    init: bool = False
    sidecar: bool = False


class PodResources(Value, frozen=True):
    """A pod's requests before they are added up."""

    containers: tuple[ContainerRequests, ...]
    """Init containers come first."""
    pod_level: Millis
    """The requests in spec.resources. For the resources that they name, they replace the containers' total."""
    overhead: Millis

    def total(self, from_claims: Millis = ()) -> Amounts:
        """What the pod takes from its node. `from_claims` is what its DRA claims take of the node's allocatable."""
        total = peak_requests(self.containers)
        add_to(total, from_claims)
        total.update(self.pod_level)
        add_to(total, self.overhead)
        return interned(amounts(total.items()))

    def extended(self) -> tuple[tuple[str, Amounts], ...]:
        """The value for `Pod.extended`: each container's requests for extended resources."""
        found = []
        for container in self.containers:
            wanted = [(name, amount) for name, amount in container.requests if amount and _may_be_devices(name)]
            if wanted:
                found.append((container.name, amounts(wanted)))
        return tuple(found)


def in_units(resource: str, millis: int) -> int:
    """Convert thousandths to the scheduler's units: millicores for CPU, and otherwise whole units, rounded up.

    Kubernetes counts in 64 bits, so larger amounts are capped.
    """
    return min(millis if resource == "cpu" else -(-millis // 1000), INT64_MAX)


def amounts(millis: Iterable[tuple[str, int]]) -> Amounts:
    """Convert pairs in thousandths to the scheduler's units, sorted and without zeros."""
    return tuple(sorted([(name, in_units(name, amount)) for name, amount in millis if amount]))


def peak_requests(containers: Iterable[ContainerRequests]) -> dict[str, int]:
    """The most of each resource that the containers need at any one time. Init containers must come first.

    That is the larger of two amounts: the sum of the sidecars and main containers, and the most that any one init
    container needs together with the sidecars that started before it.
    """
    long_running: dict[str, int] = {}  # The sum of the sidecars and main containers so far.
    init_peak: dict[str, int] = {}
    for container in containers:
        if container.init and not container.sidecar:
            raise_to(init_peak, [(name, amount + long_running.get(name, 0)) for name, amount in container.requests])
        else:
            add_to(long_running, container.requests)
    raise_to(long_running, init_peak.items())
    return long_running


def read_resource_list(fields: Fields, left_out: tuple[str, ...] = ()) -> dict[str, int]:
    """Read a ResourceList such as a container's requests or limits. Amounts are in thousandths."""
    found = {}
    for name in fields.values:
        millis = fields.quantity(name).millis
        if name in left_out:
            continue
        found[name] = millis
        if name in _STANDARD_RESOURCES:
            continue
        fields.check_format(name, name, LABEL_KEY)
        if "/" not in name and not name.startswith("hugepages-"):
            fix = "use cpu, memory, ephemeral-storage, hugepages-<size> or a name such as example.com/gpu"
            fields.refuse(name, f"{quote(name)} is not a resource that a container can ask for", fix)
        if millis % 1000 and is_extended(name):
            fields.refuse(name, f"{quote(fields.values[name])} is not a whole number", "ask for whole devices")
    return found


@memoised
def container_resources(fields: Fields) -> tuple[Millis, tuple[str, ...]]:
    """The requests, which default to the limits, and the names of the pod's claims that the container uses."""
    requests, limits = _requests_and_limits(fields, _CONTAINER_LIMITS_ONLY)
    claims = []
    for claim in fields.children("claims"):
        claim.allow_only({"name", "request"})
        claims.append(claim.required_text("name"))
    return tuple((limits | requests).items()), tuple(claims)


def pod_level_requests(fields: Fields, containers: Iterable[ContainerRequests], *, compare: bool) -> Millis:
    """Read spec.resources and apply the API server's defaults. With `compare`, it must cover the containers."""
    requests, limits = _requests_and_limits(fields, _POD_LIMITS_ONLY)
    needed = peak_requests(containers)
    for key, listed in (("requests", requests), ("limits", limits)):
        for name, amount in listed.items():
            if not is_pod_level(name):
                fields.child(key).refuse(name, "cannot be set for a whole pod", "ask for it in a container")
            if compare and amount < needed.get(name, 0):
                given, least = _format_millis(amount), _format_millis(needed[name])
                problem = f"{given} is less than the {least} that the containers request"
                fields.child(key).refuse(name, problem, "raise it, or lower their requests")
    if limits:
        # The API server fills in pod-level requests only if some pod-level limit is set. A missing CPU or memory
        # request becomes the containers' total, if they request any. Any other missing request becomes its limit.
        from_containers = {name: needed[name] for name in ("cpu", "memory") if name in needed}
        requests = limits | from_containers | requests  # Later operands take precedence.
    return tuple(requests.items())


def is_pod_level(name: str) -> bool:
    """Whether spec.resources can request this resource for the whole pod."""
    return name in ("cpu", "memory") or name.startswith("hugepages-")


def is_extended(name: str) -> bool:
    """Whether this is an extended resource, such as nvidia.com/gpu."""
    return "/" in name and "kubernetes.io/" not in name


def _requests_and_limits(fields: Fields, limits_only: tuple[str, ...]) -> tuple[dict[str, int], dict[str, int]]:
    fields.allow_only(_RESOURCES_FIELDS)
    request_fields = fields.child("requests")
    requests = read_resource_list(request_fields)
    limits = read_resource_list(fields.child("limits"), limits_only) if "limits" in fields.values else {}
    _check_against_limits(request_fields, requests, limits)
    return requests, limits


def _check_against_limits(request_fields: Fields, requests: Mapping[str, int], limits: Mapping[str, int]) -> None:
    for name, limit in limits.items():
        request = requests.get(name, limit)
        if request > limit:
            problem = f"{quote(request_fields.values[name])} is above its limit of {_format_millis(limit)}"
            request_fields.refuse(name, problem, "lower the request, or raise the limit")
        elif request < limit and (is_extended(name) or name.startswith("hugepages-")):
            problem = f"{quote(request_fields.values[name])} differs from its limit of {_format_millis(limit)}"
            request_fields.refuse(name, problem, "make them equal, because this resource cannot be overcommitted")


def _may_be_devices(name: str) -> bool:
    """Whether DRA devices could provide this resource, through a DeviceClass."""
    return is_extended(name) or name.startswith(_DEVICE_CLASS_PREFIX)


def _format_millis(millis: int) -> str:
    # A Quantity is in billionths. A whole number of mebibytes gets a binary suffix, as in 512Mi.
    return str(Quantity(millis * 10**6, "BinarySI" if millis % (1024 * 1024 * 1000) == 0 else "DecimalSI"))


def add_to(total: dict[str, int], more: Millis) -> None:
    for name, amount in more:
        total[name] = total.get(name, 0) + amount


def raise_to(total: dict[str, int], other: Iterable[tuple[str, int]]) -> None:
    """Raise each amount in `total` to the one in `other`, if that is larger."""
    for name, amount in other:
        total[name] = max(total.get(name, 0), amount)
