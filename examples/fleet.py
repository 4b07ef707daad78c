"""Prints an invented GPU cluster as a Kubernetes List, for trying Moorage out. The output is always the same.

python examples/fleet.py | moorage report --cluster-file -
python examples/fleet.py --racks 250 --nodes 20 > large.json
"""

import argparse
import json
import random
import sys

DRA = "resource.k8s.io/v1"
DRIVER = "gpu.example.com"
# Racks take these roles in rotation: whole GPUs (train), shared GPUs, MIG partitions, or a device plugin's GPUs.
ROLES = ["train", "train", "share", "train", "mig", "plugin"]
MODELS = {"train": "H100 80GB", "share": "L40S 48GB", "mig": "A100 80GB"}
QUEUES = {"research": "training", "vision": "training", "serving": "inference", "notebooks": "interactive"}
LEVELS = ["example.com/block", "example.com/rack"]
RACKS_PER_BLOCK = 3
# A partition's name, the first of the GPU's four quarters that it takes, and how many.
PARTITIONS = [
    ("whole", 0, 4),
    ("half-0", 0, 2),
    ("half-1", 2, 2),
    *((f"quarter-{index}", index, 1) for index in range(4)),
]
# The combinations of partitions that may be in use on one GPU.
LAYOUTS = [
    [],
    ["half-0"],
    ["half-0", "half-1"],
    ["half-0", "quarter-2"],
    ["quarter-0", "quarter-1", "quarter-2"],
    ["quarter-0", "quarter-1", "quarter-2", "quarter-3"],
]


def manifest(api_version, kind, name, namespace=None, labels=None, **body):
    metadata = {"name": name, "namespace": namespace, "labels": labels}
    metadata = {key: value for key, value in metadata.items() if value}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def device_class(role):
    expression = f'device.driver == "{DRIVER}" && device.attributes["{DRIVER}"].role == "{role}"'
    return manifest(DRA, "DeviceClass", role, spec={"selectors": [{"cel": {"expression": expression}}]})


def requests(role, count=1, memory=None):
    exactly = {"deviceClassName": role, "count": count}
    if memory:
        exactly["capacity"] = {"requests": {"memory": memory}}
    return {"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}}


def pod(key, cpu, memory, limits=None, **spec):
    """A pod of the workload whose name its own starts with."""
    namespace, name = key.split("/")
    resources = {"requests": {"cpu": str(cpu), "memory": f"{memory}Gi"}, "limits": limits or {}}
    containers = [{"name": "main", "image": "example.com/app:1.0", "resources": resources}]
    made = manifest("v1", "Pod", name, namespace, spec={"containers": containers, **spec})
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name.rpartition("-")[0], "controller": True}
    made["metadata"] |= {"ownerReferences": [owner], "labels": {"kai.scheduler/queue": QUEUES.get(namespace, "batch")}}
    return made


def running(key, node, role, devices, cpu, memory, share=None, size=None):
    """A bound pod and its allocated claim. `share` is its memory on a shared GPU, and `size` its partition's."""
    namespace, name = key.split("/")
    results = [{"request": "gpu", "driver": DRIVER, "pool": node, "device": device} for device in devices]
    if share:
        results[0] |= {"shareID": f"00000000-0000-4000-8000-{int(name.rpartition('-')[2]):012}"}
        results[0] |= {"consumedCapacity": {"memory": share}}
    on_node = {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]}
    status = {
        "allocation": {"devices": {"results": results}, "nodeSelector": on_node},
        "reservedFor": [{"resource": "pods", "name": name, "uid": name}],
    }
    spec = requests(role, len(devices), share or size)
    yield manifest(DRA, "ResourceClaim", f"{name}-gpu", namespace, spec=spec, status=status)
    claims = [{"name": "gpu", "resourceClaimName": f"{name}-gpu"}]
    bound = pod(key, cpu, memory, nodeName=node, resourceClaims=claims)
    bound["metadata"]["uid"] = name
    yield bound


def device(name, role, memory, **fields):
    attributes = {"role": {"string": role}, "model": {"string": MODELS[role]}}
    return {"name": name, "attributes": attributes, "capacity": {"memory": {"value": f"{memory}Gi"}}, **fields}


def resource_slice(name, pool, count=1, driver=DRIVER, **spec):
    spec |= {"driver": driver, "pool": {"name": pool, "generation": 1, "resourceSliceCount": count}}
    return manifest(DRA, "ResourceSlice", name, spec=spec)


def quarters(first, count):
    """The counters for some of a GPU's four quarters. Partitions that use the same quarter exclude each other."""
    return {f"quarter-{index}": {"value": "1"} for index in range(first, first + count)}


class Fleet:
    """Generates nodes with their devices and running pods. It has one method for each of the ROLES."""

    def __init__(self):
        self.random, self.pods = random.Random(11), 0

    def key(self, workload):
        """A new pod's "namespace/name"."""
        self.pods += 1
        return f"{workload}-{self.pods // 40 + 1}-{self.pods}"

    def node(self, name, rack, role, position):
        resources = {"cpu": "96", "memory": "1024Gi", "pods": "110"}
        if role == "plugin":
            resources["nvidia.com/gpu"] = "8"
        cordoned = role == "plugin" and position == 6
        spec = {"unschedulable": True} if cordoned else {}
        domains = f"block-{rack // RACKS_PER_BLOCK + 1}", f"rack-{rack + 1}"
        labels = {"kubernetes.io/hostname": name, "pool": role, **dict(zip(LEVELS, domains, strict=True))}
        if role == "plugin":
            labels["nvidia.com/gpu.product"] = "NVIDIA-L4"
        yield manifest(
            "v1", "Node", name, labels=labels, spec=spec, status={"capacity": resources, "allocatable": resources}
        )
        is_idle = role == "train" and (rack + position) % 9 == 7 and position < 9
        if is_idle:
            yield self.whole_gpus(name)
        elif not cordoned:
            yield from getattr(self, role)(name)

    def whole_gpus(self, node):
        return resource_slice(node, node, nodeName=node, devices=[device(f"gpu-{i}", "train", 80) for i in range(8)])

    def train(self, node):
        yield self.whole_gpus(node)
        first = 0
        for count in self.random.choice([[8], [8], [8], [4, 4], [4, 2], [4, 2], [4], [2]]):
            names = [f"gpu-{index}" for index in range(first, first + count)]
            key = self.key("research/pretrain" if count == 8 else "vision/finetune")
            yield from running(key, node, "train", names, 10 * count, 96 * count)
            first += count
        if first < 8 and self.random.random() < 0.4:
            yield pod(self.key("data/etl"), 92 - 10 * first, 64, nodeName=node)

    def share(self, node):
        devices = [device(f"gpu-{index}", "share", 48, allowMultipleAllocations=True) for index in range(8)]
        yield resource_slice(node, node, nodeName=node, devices=devices)
        for gpu in devices:
            for size in self.random.choice([[], [12], [12, 12], [12, 28], [28], [12, 12, 12]]):
                yield from running(self.key("serving/chat"), node, "share", [gpu["name"]], 2, 16, share=f"{size}Gi")

    def mig(self, node):
        counter_sets = [{"name": f"gpu-{index}", "counters": quarters(0, 4)} for index in range(8)]
        devices = [
            device(
                f"{counter_set['name']}-{name}",
                "mig",
                20 * count,
                consumesCounters=[{"counterSet": counter_set["name"], "counters": quarters(first, count)}],
            )
            for counter_set in counter_sets
            for name, first, count in PARTITIONS
        ]
        yield resource_slice(f"{node}-counters", node, 2, nodeName=node, sharedCounters=counter_sets)
        yield resource_slice(node, node, 2, nodeName=node, devices=devices)
        for counter_set in counter_sets:
            for name in self.random.choice(LAYOUTS):
                size, partition = "40Gi" if "half" in name else "20Gi", f"{counter_set['name']}-{name}"
                yield from running(self.key("notebooks/lab"), node, "mig", [partition], 2, 16, size=size)

    def plugin(self, node):
        for count in self.random.choice([[4, 4], [4, 2], [4, 2], [2, 2]]):
            yield pod(self.key("speech/batch"), 8 * count, 64 * count, {"nvidia.com/gpu": str(count)}, nodeName=node)


def pending(key, replicas, cpu, memory, role, count, one_rack=False):
    """Pending replicas that each claim `count` GPUs, and their ResourceClaimTemplate. `one_rack` makes them a gang."""
    namespace, name = key.split("/")
    yield manifest(DRA, "ResourceClaimTemplate", name, namespace, spec={"spec": requests(role, count)})
    claims = [{"name": "gpu", "resourceClaimTemplateName": name}]
    for index in range(replicas):
        made = pod(f"{key}-{index}", cpu, memory, resourceClaims=claims, nodeSelector={"pool": role})
        if one_rack:
            made["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"] = name
            made["metadata"]["annotations"] = {
                "kueue.x-k8s.io/pod-group-total-count": str(replicas),
                "kueue.x-k8s.io/podset-required-topology": LEVELS[-1],
            }
        yield made


def objects(racks, nodes):
    fleet = Fleet()
    yield from map(device_class, MODELS)
    levels = [{"nodeLabel": label} for label in LEVELS]
    yield manifest("kueue.x-k8s.io/v1beta2", "Topology", "datacenter", spec={"levels": levels})
    for index in range(racks):
        for position in range(1, nodes + 1):
            name, role = f"gpu-{index + 1}-{position:02}", ROLES[index % len(ROLES)]
            yield from fleet.node(name, index, role, position)
    links = [{"name": f"channel-{index}"} for index in range(12)]
    yield resource_slice("fabric", "fabric", driver="link.example.com", allNodes=True, devices=links)
    yield from pending("research/llm-70b", 4, 80, 768, "train", 8, one_rack=True)
    yield from pending("vision/sweep", 2, 20, 192, "train", 2)
    yield from pending("data/embed", 1, 8, 1100, "mig", 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--racks", type=int, default=6)
    parser.add_argument("--nodes", type=int, default=8, help="in each rack, with 8 GPUs each")
    arguments = parser.parse_args()
    sys.stdout.write(
        json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects(arguments.racks, arguments.nodes))})
    )
