"""Helpers that build templates and pods, read a scale-up plan, and carry it out."""

import json
from collections import Counter

from google.protobuf.json_format import MessageToDict

from moorage.v1.decision_pb2 import OUTCOME_PLACED, ChosenDevice, DeviceChoice, ReasonCode
from tests.support.objects import a_claim, a_node, a_pod, a_request, a_slice, gpus, manifest


def node_template(name, cpu="8", memory="32Gi", *, devices=(), price=None, max_count=None, open=(), **node):
    """A template that describes its node. `devices` may be a number of GPUs, and `open` has label requirements."""
    devices = gpus(devices) if isinstance(devices, int) else devices
    manifests = [a_node(name, cpu, memory, **node), *([a_slice(name, devices)] if devices else [])]
    return {"manifests": manifests, "price": price, "max_count": max_count, "requirements": list(open)}


def one_of(key, *values, min_values=0):
    return {"key": key, "operator": "In", "values": list(values), "min_values": min_values}


def a_daemon_set(name, cpu="1", memory="1Gi", **pod):
    template = {"metadata": {"labels": {"app": name}}, "spec": a_pod(name, cpu, memory, **pod)["spec"]}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    return manifest("apps/v1", "DaemonSet", name, "default", spec=spec)


def owned_by_daemon_set(pod, name):
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": name, "uid": f"uid-{name}", "controller": True}
    pod["metadata"]["ownerReferences"] = [owner]
    return pod


def gpu_pod(name, count=1, cpu="1", memory="1Gi", *, request=None, **pod):
    """The pod and its claim."""
    return [a_claim(name, request or a_request(count=count)), a_pod(name, cpu, memory, claims=[name], **pod)]


def some_pods(count, cpu="1", prefix="p", **pod):
    return [a_pod(f"{prefix}{index}", cpu, **pod) for index in range(count)]


def affinity(*terms):
    """Each term is a list of (key, operator, values...)."""
    listed = [{"matchExpressions": [{"key": k, "operator": o, "values": v} for k, o, *v in term]} for term in terms]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": listed}}}


def pod_affinity(kind, app, key):
    term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key}
    return {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def spread(app, key):
    selector = {"matchLabels": {"app": app}}
    return [{"maxSkew": 1, "topologyKey": key, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": selector}]


def node_counts(plan):
    """How many nodes of each template the plan adds."""
    return dict(Counter(node.template for node in plan.nodes))


def placements(plan):
    """The node of each placed pod, by pod name."""
    return {each.pod.name: each.node for each in plan.decisions if each.outcome == OUTCOME_PLACED}


def objects_of(node, kind=None):
    return [each for each in (json.loads(part.text) for part in node.manifests) if kind in (None, each["kind"])]


def requirements_of(node):
    return {(each.key, each.operator, *each.values) for each in node.requirements}


def reasons(plan):
    """The code and message of each failure in the plan's only refusal, by template."""
    (refusal,) = plan.refusals
    return {
        miss.template: [(ReasonCode.Name(f.code).removeprefix("REASON_CODE_"), f.message) for f in miss.failures]
        for miss in refusal.templates
    }


def devices_of(decision):
    return [MessageToDict(claim.allocation)["devices"]["results"] for claim in decision.claims]


def add_nodes(client, plan):
    if plan.nodes:
        client.apply([part for node in plan.nodes for part in node.manifests])


def reserve_as_planned(client, plan, demand, **gang):
    """Reserves each pod on its node with its devices, and each gang on its nodes. Fails if anything differs."""
    pods = {each["metadata"]["name"]: each for each in demand if each["kind"] == "Pod"}
    others = [each for each in demand if each["kind"] != "Pod"]
    steps = {}
    for decision in (each for each in plan.decisions if each.outcome == OUTCOME_PLACED):
        group = pods[decision.pod.name]["spec"].get("schedulingGroup", {}).get("podGroupName")
        steps.setdefault(bool(gang) or group or decision.pod.name, []).append(decision)
    for decisions in steps.values():
        names = [each.pod.name for each in decisions]
        alone = len(names) == 1
        needed = [each for each in others if each["kind"] != "ResourceClaim" or _is_used(each, names, pods)]
        answer = client.reserve(
            [*needed, *(pod for name, pod in pods.items() if name in names)],
            nodes={each.node for each in decisions},
            policy="pack",
            devices=_choices(decisions[0]) if alone else (),
            **gang,
        )
        assert placements(answer) == {each.pod.name: each.node for each in decisions}, answer


def _is_used(claim, names, pods):
    entries = (entry for name in names for entry in pods[name]["spec"].get("resourceClaims", ()))
    return any(entry.get("resourceClaimName") == claim["metadata"]["name"] for entry in entries)


def _choices(decision):
    return [
        DeviceChoice(
            pod=decision.pod,
            claim=claim.pod_claim_name,
            devices=[ChosenDevice(**{k: each[k] for k in ("request", "driver", "pool", "device")}) for each in results],
        )
        for claim, results in zip(decision.claims, devices_of(decision), strict=True)
        if claim.pod_claim_name
    ]


def carry_out(client, plan, demand, **gang):
    add_nodes(client, plan)
    reserve_as_planned(client, plan, demand, **gang)
