"""Moorage accepts every DRA object that a real API server accepts. Each differs from a valid one in a single value."""

import pytest

from moorage_kube.api.client import KubernetesError
from moorage_server.manifests import InvalidInput, read_object
from tests.support.control_plane import ControlPlane, path_of
from tests.support.objects import DRIVER, a_claim, a_class, a_request, a_slice, allocated

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("api_server_accepts_devices")]

TEXTS = ["", "A_b", "a/b/c", "a.b/c", "x" * 64, "0", "-1", "100m", "1Ei", "All", "Exists", "None", "1.0.0-0a+0"]
NODES = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}]}
OPAQUE = {"opaque": {"driver": DRIVER, "parameters": {"a": 1}}}
TOLERATIONS = [{"key": "k", "operator": "Equal", "value": "v", "effect": "NoExecute", "tolerationSeconds": 1}]
DEVICE = {
    "name": "gpu-0",
    "nodeSelector": NODES,
    "attributes": {"a": {"int": 1}, "b": {"version": "1.0.0"}, "c": {"string": "s"}},
    "allowMultipleAllocations": True,
    "capacity": {
        "ranged": {
            "value": "8",
            "requestPolicy": {"default": "2", "validRange": {"min": "2", "max": "6", "step": "2"}},
        },
        "listed": {"value": "8", "requestPolicy": {"default": "2", "validValues": ["1", "2", "4"]}},
        "plain": {"value": "8"},
    },
    "consumesCounters": [{"counterSet": "s", "counters": {"c": {"value": "1"}}}],
    "taints": [{"key": "k", "value": "v", "effect": "NoSchedule"}],
    "bindingConditions": ["up"],
    "bindingFailureConditions": ["down"],
}
COUNTERS = [{"name": "s", "counters": {"c": {"value": "1"}}}]
CLAIM = a_claim(
    "c",
    a_request("a", 2, capacity={"requests": {"plain": "1"}}, tolerations=TOLERATIONS, allocationMode="ExactCount"),
    {"name": "b", "firstAvailable": [{"name": "x", "deviceClassName": "gpu", "allocationMode": "All"}]},
    constraints=[{"matchAttribute": "a.b/c", "requests": ["b/x"]}, {"distinctAttribute": "a.b/d"}],
    config=[{"requests": ["a"], **OPAQUE}],
)


def variants(value):
    """Copies of a value with one thing changed, at any depth."""
    if isinstance(value, dict):
        yield {}
        for key, inner in value.items():
            rest = {other: each for other, each in value.items() if other != key}
            yield rest
            yield from (rest | {key: changed} for changed in variants(inner))
            if key in ("plain", "c"):
                yield from (rest | {name: inner} for name in TEXTS)
    elif isinstance(value, list):
        yield from ([], value + value[:1], [*value, None], value[::-1])
        for index, inner in enumerate(value):
            yield from ([*value[:index], changed, *value[index + 1 :]] for changed in variants(inner))
    else:
        yield from [not value] if isinstance(value, bool) else [0, -1, 2**40] if isinstance(value, int) else TEXTS


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane"), controllers=False) as running:
        yield running


def check(document, part, send):
    send(document)
    refused = set()
    for changed in variants(document[part]):
        # The API server's validation divides by the step, so it cannot answer for a step of zero.
        if "'step': '0'" in repr(changed):
            continue
        try:
            returned = send(document | {part: changed})
        except KubernetesError as error:
            if error.code in (400, 422):
                continue
            raise
        try:
            read_object(returned)
        except InvalidInput as error:
            refused.add(str(error))
    assert not refused, "\n".join(sorted(refused))


@pytest.mark.parametrize(
    "document",
    [
        a_slice(None, [DEVICE], perDeviceNodeSelection=True, sharedCounters=COUNTERS),
        a_slice(None, [{"name": "plain"}], nodeSelector=NODES),
        a_class(config=[OPAQUE], extendedResourceName="example.com/gpu"),
        CLAIM,
    ],
    ids=lambda document: document["kind"],
)
def test_a_spec(plane, document):
    check(document, "spec", lambda each: plane.admin.send("POST", path_of(each, named=False), each, dryRun="All"))


def test_the_status_of_a_claim(plane):
    claim, status = plane.create(CLAIM), allocated("n1", "gpu-0", request="a")
    share = {"shareID": "0f8fad5b-d9cb-469f-a165-70867728950e"}
    status["allocation"]["devices"]["results"][0] |= {"consumedCapacity": {"plain": "1"}, **share}
    status["allocation"]["devices"]["config"] = [{"source": "FromClaim", **OPAQUE}]
    status["reservedFor"] = [{"resource": "pods", "name": "p", "uid": "u"}]
    status["devices"] = [{"driver": DRIVER, "pool": "n1", "device": "gpu-0", **share}]
    path = f"{path_of(claim)}/status"
    check(claim | {"status": status}, "status", lambda each: plane.admin.send("PUT", path, each, dryRun="All"))
