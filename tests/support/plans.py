"""Running pods, budgets and small random clusters for the plans."""

import copy

from moorage.v1.drain_pb2 import BlockerCode
from moorage.v1.verdict_pb2 import Verdict
from tests.support.answers import allocation
from tests.support.objects import (
    HOSTNAME,
    ZONE,
    a_claim,
    a_class,
    a_device,
    a_node,
    a_request,
    a_slice,
    a_template,
    gpus,
    manifest,
)
from tests.support.topology import constraint, having, pod, term

SHARED = {"allowMultipleAllocations": True}
TEMPLATES = {
    "one": a_request(),
    "two": a_request(count=2),
    "share": a_request(capacity={"requests": {"memory": "30Gi"}}),
}
DEVICE_SETUP = [a_class(), *(a_template(name, request) for name, request in TEMPLATES.items())]


def verdict(message):
    return Verdict.Name(message.verdict).removeprefix("VERDICT_")


def victims(plan):
    return sorted(victim.pod.name for victim in plan.victims)


def blockers(plan):
    found = (blocker for node in plan.nodes for blocker in node.blockers)
    return [(BlockerCode.Name(each.code).removeprefix("BLOCKER_CODE_"), each.pod.name) for each in found]


def moves(plan):
    return {move.decision.pod.name: move.decision.node for move in plan.moves}


def from_template(name):
    return {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": name}]}


def running(name, node, cpu="1", *, owner="ReplicaSet", **more):
    """A pod with a controller, bound unless `node` is None."""
    document = pod(name, node, cpu=cpu, uid=f"uid-{name}", **more)
    if owner:
        document["metadata"]["ownerReferences"] = [
            {"apiVersion": "apps/v1", "kind": owner, "name": "owner", "controller": True}
        ]
    return document


def used_by(status, *names):
    return {**status, "reservedFor": [{"resource": "pods", "name": name, "uid": f"uid-{name}"} for name in names]}


def made_for(name, status, request=TEMPLATES["one"]):
    """The claim that Kubernetes made from a pod's template."""
    claim = a_claim(f"{name}-gpu", request, status=used_by(status, name))
    owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": f"uid-{name}", "controller": True}
    claim["metadata"] |= {"ownerReferences": [owner], "annotations": {"resource.kubernetes.io/pod-claim-name": "gpu"}}
    return claim


def a_budget(app, *, name=None, status=None, **spec):
    body = {"spec": {"selector": having(app=app), **spec}, **({"status": status} if status else {})}
    return manifest("policy/v1", "PodDisruptionBudget", name or app, "default", **body)


def random_nodes(rng, count):
    objects = list(DEVICE_SETUP)
    for index in range(count):
        name = f"n{index}"
        objects.append(a_node(name, cpu=str(rng.choice([4, 6, 8])), labels={ZONE: f"z{index % 2}"}))
        shares = [a_device(f"gpu-{each}", {"memory": "80Gi"}, SHARED) for each in range(rng.randint(1, 2))]
        if rng.random() < 0.7:
            objects.append(a_slice(name, rng.choice([gpus(2), gpus(3), shares])))
    if rng.random() < 0.25:
        objects.append(a_slice(None, gpus(2)))
    return objects


def random_pod(rng, name, **more):
    """Pending. Half have nothing but requests."""
    app, other = rng.choice("abc"), rng.choice("abc")
    feature = rng.choice(
        [
            *[{}] * 6,
            *(from_template(each) for each in ("one", "one", "two", "share")),
            {"ports": [80]},
            {"apart": [term(having(app=other), rng.choice([ZONE, HOSTNAME]))]},
            {"spreads": [constraint(having(app=app))]},
            {"near": [term(having(app=other))]},
        ]
    )
    return running(name, None, **{"cpu": str(rng.randint(1, 3)), "labels": {"app": app}, **feature, **more})


def bind(client, document, **options):
    """Reserve, and apply what a scheduler would write. Gives the node, or None if the pod does not fit."""
    decision = client.reserve(document, **options).decisions[0]
    if not decision.node:
        return None
    bound = copy.deepcopy(document)
    bound["spec"]["nodeName"] = decision.node
    name, entries = document["metadata"]["name"], document["spec"].get("resourceClaims", ())
    claims = [
        made_for(name, {"allocation": allocation(claim)}, TEMPLATES[entry["resourceClaimTemplateName"]])
        for claim, entry in zip(decision.claims, entries, strict=True)
    ]
    client.apply([bound, *claims])
    return decision.node


def remove(client, names):
    """The pods, with the claims that were made for them."""
    client.delete([ref for name in names for ref in (f"Pod/default/{name}", f"ResourceClaim/default/{name}-gpu")])
