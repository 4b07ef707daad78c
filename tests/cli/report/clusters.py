"""Loads the clusters that the tests of `moorage report` and `moorage top` draw."""

import json

from examples import fleet
from tests.support.objects import a_claim, a_class, a_device, a_node, a_pod, a_request, a_slice

RACK = "example.com/rack"
MARKUP = "</script><script>document.title='run'</script><!--<img src=x onerror=alert(1)>$data[red]&lt;"
HOSTILE = MARKUP + "\x1b]0;title\x07\x9b2J\u202eevil\u2028\nforged"
MODEL = "</script><b>\x1b[2J\u202eH100"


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
