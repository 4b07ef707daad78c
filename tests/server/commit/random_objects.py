"""Seeded random objects for a small, crowded cluster, which between them use most rules."""

import json

from tests.support.objects import (
    HOSTNAME,
    ZONE,
    a_claim,
    a_device,
    a_node,
    a_pod,
    a_request,
    a_slice,
    allocated,
)

NODES = [f"n{index}" for index in range(5)]
CLAIMS = [f"c{index}" for index in range(4)]
CARDS = {f"resource/group/gpu/{index}/cards": 1 for index in range(2)}


def groups(**info):
    return {"KubeDevice/DeviceInfo": json.dumps(info)}


def random_node(rng):
    taints = [{"key": "t", "effect": rng.choice(["NoSchedule", "PreferNoSchedule"])}] * (rng.random() < 0.2)
    return a_node(
        rng.choice(NODES),
        str(rng.choice([2, 4, 8])),
        resources={"pods": "4", "example.com/x": str(rng.randrange(3))},
        labels={ZONE: rng.choice("ab")},
        annotations=groups(allocatable=CARDS) if rng.random() < 0.5 else None,
        taints=taints,
        unschedulable=rng.random() < 0.1,
    )


def random_slice(rng):
    shareable = {"allowMultipleAllocations": rng.random() < 0.3}
    devices = [a_device(f"gpu-{n}", {"memory": "4"}, shareable, numa=n % 2) for n in range(rng.randint(1, 3))]
    return a_slice(rng.choice([*NODES, None]), devices)


def random_claim(rng):
    name = rng.choice(CLAIMS)
    status = allocated(rng.choice(NODES), f"gpu-{rng.randrange(2)}") if rng.random() < 0.3 else None
    return a_claim(name, a_request(capacity={"requests": {"memory": "2"}}), status=status)


def random_pod(rng, name=None, **fixed):
    peers = {"topologyKey": rng.choice([ZONE, HOSTNAME]), "labelSelector": {"matchLabels": {"app": rng.choice("xy")}}}
    side = rng.choice(["podAffinity", "podAntiAffinity"])
    options = [
        {"ports": [80]},
        {"claims": [rng.choice(CLAIMS)]},
        {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "t"}]},
        {"resources": {"example.com/x": "1"}},
        {"nodeSelector": {ZONE: "a"}},
        {"tolerations": [{"operator": "Exists"}]},
        {"affinity": {side: {"requiredDuringSchedulingIgnoredDuringExecution": [peers]}}},
        {"topologySpreadConstraints": [{**peers, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]},
        {"annotations": groups(runningcontainer={"main": {"requests": {"resource/group/gpu/a/cards": 1}}})},
    ]
    chosen = {key: value for option in rng.sample(options, rng.randrange(3)) for key, value in option.items()}
    name = name or f"p{rng.randrange(14)}"
    return a_pod(name, str(rng.randrange(3)), labels={"app": rng.choice("xy")}, **chosen, **fixed)
