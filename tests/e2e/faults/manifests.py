"""The model's cluster and pods, as Kubernetes objects."""

from tests.e2e.faults.model import DEVICES, ROOM, SHAPES, ZONES, shape_name, shape_of
from tests.support.objects import (
    DRIVER,
    ZONE,
    a_claim,
    a_class,
    a_device,
    a_node,
    a_pod,
    a_request,
    a_slice,
    a_template,
)


def node(name, cordoned=False):
    return a_node(name, str(ROOM["cpu"]), labels={ZONE: ZONES[name]}, unschedulable=cordoned)


def pod(name, **spec):
    shape, label = shape_of(name), shape_name(name)
    if shape.repels:
        term = {"topologyKey": ZONE, "labelSelector": {"matchLabels": {"shape": shape.repels}}}
        spec["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    if shape.devices != ("",):
        spec["resourceClaims"] = [
            {"name": "it", "resourceClaimName" if shape.shared else "resourceClaimTemplateName": label}
        ]
    ports = [8080] if "port" in shape.takes else None
    return a_pod(name, str(shape.takes["cpu"]), "1Mi", ports=ports, labels={"shape": label}, **spec)


def configuration():
    """Everything but the nodes."""
    objects = [a_class()]
    for name in ZONES:
        counters = [{"name": "card", "counters": {"cores": {"value": str(ROOM["cores"])}}}]
        objects.append(a_slice(name, [_device(device) for device in DEVICES], slices=2))
        objects.append(a_slice(name, [], name=f"{name}-counters", slices=2, sharedCounters=counters))
    for name, shape in SHAPES.items():
        if kind := shape.devices[0].partition("-")[0]:
            share = {"capacity": {"requests": {"lanes": str(DEVICES["nic"]["nic"])}}} if kind == "nic" else {}
            request = a_request("it", 1, f'device.attributes["{DRIVER}"].kind == "{kind}"', **share)
            objects.append((a_claim if shape.shared else a_template)(name, request))
    return objects


def _device(name):
    if name == "nic":
        return a_device(name, {"lanes": str(ROOM["nic"])}, {"allowMultipleAllocations": True}, kind="nic")
    cores = DEVICES[name].get("cores")
    draws = {"consumesCounters": [{"counterSet": "card", "counters": {"cores": {"value": str(cores)}}}]}
    return a_device(name, None, draws if cores else None, kind=name.partition("-")[0])
