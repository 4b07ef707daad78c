"""Random clusters in which pods are stuck, and remedies made to their manifests as a user would make them."""

import copy
import json
import random
from dataclasses import dataclass

from moorage.v1.change_pb2 import ChangeKind
from tests.support.answers import allocation
from tests.support.objects import DRIVER, HOSTNAME, ZONE, a_class, a_device, a_node, a_request, a_slice, a_template
from tests.support.plans import a_budget, from_template, made_for, running
from tests.support.queues import KUEUE, a_flavor, a_queue, group, kueue
from tests.support.topology import REQUIRED, constraint, having, term
from tests.support.volumes import bound_pair, node_affinity

RACK = "example.com/rack"
LEVEL, TOTAL = KUEUE + "podset-required-topology", KUEUE + "pod-group-total-count"
_HALF, _WHOLE = (f'device.attributes["{DRIVER}"].size == {size}' for size in (1, 2))
_TEMPLATES = {
    "half": (a_request("gpu", 1, _HALF), {}),
    "whole": (a_request("gpu", 1, _WHOLE), {}),
    "halves": (a_request("gpu", 3, _HALF), {}),
    "pair": (a_request("gpu", 2, _HALF), {"constraints": [{"matchAttribute": f"{DRIVER}/parent"}]}),
}


@dataclass
class Case:
    objects: list
    """The cluster."""
    demand: list

    def copy(self):
        return Case(*json.loads(json.dumps([self.objects, self.demand])))

    def named(self, kind, name):
        (found,) = (each for each in self.objects if (each["kind"], each["metadata"]["name"]) == (kind, name))
        return found

    def bind(self, pod, decision):
        """Adds what a scheduler would write, and returns it."""
        name, entries = pod["metadata"]["name"], pod["spec"].get("resourceClaims", ())
        written = [{**pod, "spec": {**pod["spec"], "nodeName": decision.node}, "status": {"phase": "Running"}}]
        for claim, entry in zip(decision.claims, entries, strict=True):
            request, _ = _TEMPLATES[entry["resourceClaimTemplateName"]]
            written.append(made_for(name, {"allocation": allocation(claim)}, request))
        self.objects += written
        return written

    def evict(self, name):
        """Returns the pod that its controller would create in its place."""
        pod = self.named("Pod", name)
        self.objects = [each for each in self.objects if each["metadata"]["name"] not in (name, f"{name}-gpu")]
        del pod["spec"]["nodeName"], pod["status"]
        pod["metadata"] |= {"name": f"{name}-again", "uid": f"uid-{name}-again"}
        return pod

    def add_copy(self, original, name):
        """A new machine of the same type, in the same rack."""
        parts = [each for each in self.objects if original in (each["metadata"]["name"], each["spec"].get("nodeName"))]
        text = json.dumps([each for each in parts if each["kind"] in ("Node", "ResourceSlice")])
        self.objects += json.loads(text.replace(f'"{original}', f'"{name}'))

    def change(self, change, value=None):
        kind = ChangeKind.Name(change.kind).removeprefix("CHANGE_KIND_").lower()
        value = change.value if value is None else value
        if kind == "pods":
            del self.demand[int(value) :]
        if kind == "quota":
            queue, flavor, resource = change.subject.split("/", 2)
            for each in self.named("ClusterQueue", queue)["spec"]["resourceGroups"]:
                for quotas in each["flavors"] if resource in each["coveredResources"] else ():
                    quotas["resources"][0] |= {"nominalQuota": value} if quotas["name"] == flavor else {}
        for pod in self.demand:
            _edit_pod(pod, kind, change.subject, value)
            for entry in pod["spec"].get("resourceClaims", ()):
                template = self.named("ResourceClaimTemplate", entry["resourceClaimTemplateName"])
                _edit_claim(template["spec"]["spec"]["devices"], kind, value)


def _edit_pod(pod, kind, subject, value):
    spec, annotations = pod["spec"], pod["metadata"].get("annotations", {})
    match kind:
        case "pods" if TOTAL in annotations:
            annotations[TOTAL] = value
        case "level" if value:
            annotations[LEVEL] = value
        case "level":
            del annotations[LEVEL]
        case "request":
            spec["containers"][0]["resources"]["requests"][subject] = value
        case "toleration":
            spec["tolerations"] = [{"key": subject.partition("=")[0], "operator": "Exists"}]
        case "no_selector":
            del spec["nodeSelector"][subject]
        case "no_pod_affinity":
            spec["affinity"]["podAffinity"][REQUIRED] = []
        case "no_pod_anti_affinity":
            spec["affinity"]["podAntiAffinity"][REQUIRED] = []
        case "no_spread":
            del spec["topologySpreadConstraints"]


def _edit_claim(devices, kind, value):
    match kind:
        case "devices":
            devices["requests"][0]["exactly"]["count"] = int(value)
        case "no_device_selector":
            devices["requests"][0]["exactly"].pop("selectors", None)
        case "no_device_constraint":
            devices.pop("constraints", None)


def _partitioned_gpus(node, count):
    """Each GPU is used whole, or as two halves."""

    def counters(halves):
        return {half: {"value": "1"} for half in halves}

    def part(gpu, halves):
        consumes = {"consumesCounters": [{"counterSet": gpu, "counters": counters(halves)}]}
        return a_device(f"{gpu}-{halves}", fields=consumes, parent=gpu, size=len(halves))

    gpus = [f"gpu{index}" for index in range(count)]
    sets = [{"name": gpu, "counters": counters("ab")} for gpu in gpus]
    parts = [part(gpu, halves) for gpu in gpus for halves in ("ab", "a", "b")]
    return [a_slice(node, parts, slices=2), a_slice(node, [], name=f"{node}-sets", slices=2, sharedCounters=sets)]


def _nodes(rng):
    for index in range(rng.randint(3, 5)):
        labels = {ZONE: f"z{index // 4}", RACK: f"r{index // 2}", "pool": rng.choice("ab")}
        taints = [{"key": "team", "value": "x", "effect": "NoSchedule"}] if rng.random() < 0.15 else []
        yield a_node(f"n{index}", str(rng.choice([6, 8])), "16Gi", labels=labels, taints=taints)
        yield from _partitioned_gpus(f"n{index}", rng.randint(1, 2))


def _rules(rng, app, templates):
    rules = from_template(rng.choice(templates)) if rng.random() < 0.6 else {}
    return rules | rng.choice(
        [
            *[{}] * 4,
            {"apart": [term(having(app=rng.choice("abc")), rng.choice([RACK, HOSTNAME]))]},
            {"near": [term(having(app=rng.choice("abc")), RACK)]},
            {"spreads": [constraint(having(app=app), RACK)]},
            {"nodeSelector": {"pool": rng.choice("ab")}},
        ]
    )


def _disk(rng, name, objects):
    """Sometimes, the fields of a pod with a volume that only one rack can reach."""
    if rng.random() > 0.25:
        return {}
    objects += bound_pair(f"disk-{name}", "ReadWriteOnce", nodeAffinity=node_affinity(RACK, f"r{rng.randint(0, 1)}"))
    return {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": f"disk-{name}"}}]}


def _queue(rng):
    by_flavor = {"a": rng.randint(2, 10), "b": rng.randint(2, 10)}
    preemption = {"withinClusterQueue": rng.choice(["Never", "LowerPriority", "LowerPriority"])}
    groups = [group(**by_flavor), group("memory", any="1Ti"), group("deviceclass.resource.kubernetes.io/gpu", gpus=3)]
    flavors = [a_flavor("a"), a_flavor("b"), kueue("ResourceFlavor", "any"), kueue("ResourceFlavor", "gpus")]
    return [*flavors, *a_queue("default", *groups, preemption=preemption)]


def random_case(cluster, seed):
    """One in three has a queue. The budget of the pods with app=a allows one disruption."""
    rng = random.Random(seed)
    templates = [a_template(name, request, **more) for name, (request, more) in _TEMPLATES.items()]
    levels = kueue("Topology", "racks", levels=[{"nodeLabel": ZONE}, {"nodeLabel": RACK}])
    budget = a_budget("a", status={"disruptionsAllowed": 1})
    objects = [a_class(), *templates, levels, budget, *_nodes(rng), *(_queue(rng) if seed % 3 == 0 else ())]
    pods = []
    for name, app in ((f"p{index}", rng.choice("abc")) for index in range(rng.randint(2 if seed % 3 == 0 else 6, 9))):
        fields = {**_rules(rng, app, ["half", "half", "whole"]), **_disk(rng, name, objects)}
        sizes = {"cpu": str(rng.randint(1, 3)), "memory": f"{rng.randint(1, 6)}Gi"}
        pods.append(running(name, None, labels={"app": app}, priority=rng.choice([0, 0, 0, 200]), **sizes, **fields))

    size, fields = rng.choice([1, 1, 2, 3]), _rules(rng, "new", list(_TEMPLATES))
    fields |= {"cpu": str(rng.randint(3, 6)), "memory": f"{rng.randint(4, 13)}Gi", "labels": {"app": "new"}}
    if size == 1:
        fields |= _disk(rng, "new", objects)
    else:
        fields["labels"][KUEUE + "pod-group-name"] = "job"
        fields["annotations"] = {TOTAL: str(size), **({LEVEL: RACK} if rng.random() < 0.7 else {})}
    demand = [running(f"new-{index}", None, priority=100, **copy.deepcopy(fields)) for index in range(size)]

    case, client = Case(objects, demand), cluster(*objects)
    for pod in pods:
        if (decision := client.allocate(pod).decisions[0]).node:
            client.apply(case.bind(pod, decision))
    return case
