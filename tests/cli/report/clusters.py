"""Loads the clusters that the tests of `moorage report` and `moorage top` draw."""

import json

from examples import fleet
from moorage_cli.report.facts import ReportOptions, gather_facts
from tests.support.objects import HOSTNAME, a_claim, a_class, a_device, a_node, a_pod, a_request, a_slice, manifest
from tests.support.queues import a_flavor, a_queue, group, kueue

BLOCK, RACK, GPU = "example.com/block", "example.com/rack", "nvidia.com/gpu"
MARKUP = "</script><script>document.title='run'</script><!--<img src=x onerror=alert(1)>$data[red]&lt;"
HOSTILE = MARKUP + "\x1b]0;title\x07\x9b2J\u202eevil\u2028\nforged"
MODEL = "</script><b>\x1b[2J\u202eH100"


def facts_of(client, **options):
    return gather_facts(client, ReportOptions("test", **options))


def a_topology(name, *labels):
    levels = [{"nodeLabel": label} for label in labels]
    return manifest("kueue.x-k8s.io/v1beta2", "Topology", name, spec={"levels": levels})


def gpu_pod(name, gpus, job=None, **fields):
    pod = a_pod(name, resources={GPU: str(gpus)}, **fields)
    if job:
        pod["metadata"]["ownerReferences"] = [
            {"apiVersion": "batch/v1", "kind": "Job", "name": job, "controller": True}
        ]
    return pod


def gang(name, size, gpus, **labels):
    """Pending pods that must all be in one rack."""
    labels = {"kueue.x-k8s.io/pod-group-name": name, **labels}
    annotations = {"kueue.x-k8s.io/pod-group-total-count": str(size), "kueue.x-k8s.io/podset-required-topology": RACK}
    return [gpu_pod(f"{name}-{at}", gpus, namespace="ml", labels=labels, annotations=annotations) for at in range(size)]


def load_teams(client):
    """Two blocks that each have a rack `r1`. Three nodes of four GPUs are wholly free, but no two in one rack."""

    def node(name, model="H100", **spec):
        labels = {BLOCK: name[:2], RACK: name[3:5], f"{GPU}.product": model}
        return a_node(name, resources={GPU: "4"}, labels=labels, **spec)

    in_queue = {"kueue.x-k8s.io/queue-name": "team"}
    client.apply(
        [
            a_topology("network", BLOCK, RACK, HOSTNAME),
            *(a_flavor(name, nodeLabels={}) for name in ("gpu", "cpu", "memory")),
            a_queue("research", group(GPU, gpu="24"), group(cpu="99"), group("memory", memory="1Ti")),
            kueue("LocalQueue", "team", "ml", clusterQueue="research"),
            *map(node, ("b1-r1-a", "b1-r1-b", "b1-r2-a", "b1-r2-b")),
            node("b2-r1-a", "L4"),
            node("b2-r1-b", "L4", unschedulable=True),
            gpu_pod("train-0", 2, "train", namespace="ml", labels=in_queue, nodeName="b1-r1-a"),
            gpu_pod("train-1", 2, "train", namespace="ml", labels=in_queue, nodeName="b1-r2-a"),
            gpu_pod("chat", 1, namespace="web", nodeName="b1-r1-a"),
            gpu_pod("done", 4, namespace="web", nodeName="b1-r1-b", phase="Succeeded"),
            a_pod("logs", namespace="system", nodeName="b1-r1-b"),
            *gang("llm", 2, 4, **in_queue),
        ]
    )


def load_every_gpu_state(client):
    """One GPU or more in each state. `default/held` has a lease, and two pods `default/big-*` cannot fit."""
    broken = fleet.device("gpu-10", "train", 80, taints=[{"key": "xid", "effect": "NoSchedule"}])
    whole = [*(fleet.device(f"gpu-{index}", "train", 80) for index in range(3)), broken]
    halves = [
        fleet.device(f"gpu-0-{name}", "mig", 20 * size, consumesCounters=[{"counterSet": "gpu-0", "counters": drawn}])
        for name, first, size in fleet.PARTITIONS[:3]
        for drawn in [fleet.quarters(first, size)]
    ]
    client.apply(
        [
            *map(fleet.device_class, fleet.MODELS),
            a_class(),
            a_node("whole", labels={RACK: "rack-2"}),
            a_slice("whole", whole),
            *fleet.running("ml/trainer-1", "whole", "train", ["gpu-0"], 2, 16),
            a_node("shared", labels={RACK: "rack-2"}),
            a_slice("shared", [fleet.device("gpu-0", "share", 48, allowMultipleAllocations=True)]),
            *fleet.running("ml/chat-1", "shared", "share", ["gpu-0"], 1, 1, share="18Gi"),
            *fleet.running("ml/chat-2", "shared", "share", ["gpu-0"], 1, 1, share="18Gi"),
            a_node("split", labels={RACK: "rack-10"}),
            fleet.resource_slice(
                "sets",
                "split",
                2,
                nodeName="split",
                sharedCounters=[{"name": "gpu-0", "counters": fleet.quarters(0, 4)}],
            ),
            a_slice("split", halves, slices=2),
            *fleet.running("ml/lab-1", "split", "mig", ["gpu-0-half-0"], 6, 1, size="40Gi"),
            a_node("plugin", resources={"nvidia.com/gpu": "3", "example.com/gpu-memory": "48"}),
            a_pod("speech", resources={"nvidia.com/gpu": "2"}, nodeName="plugin"),
            a_node("plain", labels={RACK: "rack-2"}),
            a_slice(None, [a_device("link-0"), a_device("link-1")], driver="link.example.com"),
            *(a_pod(f"big-{index}", cpu="100") for index in range(2)),
        ]
    )
    claim = a_claim("held-gpu", a_request(device_class="train"))
    return client.reserve([a_pod("held", claims=["held-gpu"]), claim], owner="queue", nodes="whole", ttl=600)


def load_hostile_text(client):
    """Hostile text in the fields where a worker takes it: an attribute, an owner and a selector's error."""
    failing = a_request("gpu", 1, f"device.attributes['gpu.example.com'][{json.dumps(MARKUP)}] == 1")
    devices = [a_device(f"gpu-{index}", model=MODEL) for index in range(2)]
    client.apply([a_class(), a_node("node"), a_slice("node", devices), a_pod("picky", claims=["odd"])])
    client.apply([a_claim("odd", failing)])
    client.reserve([a_pod("held", claims=["gpu"]), a_claim("gpu")], owner=MARKUP)
