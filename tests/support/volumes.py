"""Builders of storage manifests, and a cluster on which to run the volume plugin alone."""

from moorage_server.manifests import read_object
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.base import Assignment, Context
from moorage_server.plugins.registry import empty_state
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.plugins.volumes.plugin import Volumes
from moorage_server.state import keys
from moorage_server.state.records import Hold
from tests.support.objects import HOSTNAME, ZONE, a_node, a_pod, manifest

STORAGE = "storage.k8s.io/v1"
CSI_DRIVER = "disk.example.com"
BOUND = {"pv.kubernetes.io/bind-completed": "yes"}
SELECTED_NODE = "volume.kubernetes.io/selected-node"
READ_WRITE_ONCE_POD = "ReadWriteOncePod"


def three_nodes():
    return [a_node("n1", labels={ZONE: "a"}), a_node("n2", labels={ZONE: "a"}), a_node("n3", labels={ZONE: "b"})]


def node_affinity(key, *values):
    term = {"matchExpressions": [{"key": key, "operator": "In", "values": list(values)}]}
    return {"required": {"nodeSelectorTerms": [term]}}


def a_storage_class(name="local", provisioner="kubernetes.io/no-provisioner", *, default=False, zones=(), **fields):
    annotations = {"storageclass.kubernetes.io/is-default-class": "true"} if default else None
    if zones:
        fields["allowedTopologies"] = [{"matchLabelExpressions": [{"key": ZONE, "values": list(zones)}]}]
    fields = {"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer", **fields}
    return manifest(STORAGE, "StorageClass", name, annotations=annotations, **fields)


def a_volume(name, size=10, *, on=None, of="local", claim=None, phase="Available", source=None, labels=None, **spec):
    """Sizes are in bytes. `on` is a node, and makes it a local volume; otherwise it is a CSI volume."""
    if on:
        spec["nodeAffinity"] = node_affinity(HOSTNAME, on)
    if claim:
        spec["claimRef"] = {"namespace": "default", "name": claim}
    source = source or ({"local": {"path": "/mnt"}} if on else {"csi": {"driver": CSI_DRIVER, "volumeHandle": name}})
    spec = {"capacity": {"storage": str(size)}, "accessModes": ["ReadWriteOnce"], **source, **spec}
    body = {"spec": {"storageClassName": of, **spec}, "status": {"phase": phase}}
    return manifest("v1", "PersistentVolume", name, labels=labels, **body)


def claim_spec(size=10, of="local", access="ReadWriteOnce", **spec):
    named = {} if of is None else {"storageClassName": of}
    return {"accessModes": [access], "resources": {"requests": {"storage": str(size)}}, **named, **spec}


def a_volume_claim(name, size=10, *, volume=None, selected_node=None, phase=None, **spec):
    """With `volume` it is bound."""
    annotations = None
    if volume:
        annotations = BOUND
    elif selected_node:
        annotations = {SELECTED_NODE: selected_node}
    spec = claim_spec(size, **spec, **({"volumeName": volume} if volume else {}))
    status = {"phase": phase or ("Bound" if volume else "Pending")}
    return manifest("v1", "PersistentVolumeClaim", name, "default", annotations=annotations, spec=spec, status=status)


def bound_pair(name, access="ReadWriteOnce", **volume):
    """A claim and its volume, of one name."""
    return [a_volume(name, claim=name, phase="Bound", **volume), a_volume_claim(name, volume=name, access=access)]


def a_csi_node(node, limit, driver=CSI_DRIVER, migrated=None):
    entry = {"name": driver, "nodeID": node, **({} if limit is None else {"allocatable": {"count": limit}})}
    annotations = {"storage.alpha.kubernetes.io/migrated-plugins": migrated} if migrated else None
    return manifest(STORAGE, "CSINode", node, annotations=annotations, spec={"drivers": [entry]})


def a_driver(**spec):
    return manifest(STORAGE, "CSIDriver", CSI_DRIVER, spec=spec)


def a_capacity(name, size, labels, of="dynamic", **fields):
    topology = {} if labels is None else {"nodeTopology": {"matchLabels": labels}}
    fields = {"storageClassName": of, "capacity": str(size), **topology, **fields}
    return manifest(STORAGE, "CSIStorageCapacity", name, "default", **fields)


def an_attachment(volume, node, name=None):
    spec = {"attacher": CSI_DRIVER, "nodeName": node, "source": {"persistentVolumeName": volume}}
    return manifest(STORAGE, "VolumeAttachment", name or f"{volume}-{node}", spec=spec)


def ephemeral(**spec):
    return {"ephemeral": {"volumeClaimTemplate": {"spec": claim_spec(**spec)}}}


def using(*sources, name="pod", on=None, uid=None):
    """A pod with volumes v0, v1 and so on. A source is a claim's name, or the volume's fields."""
    fields = [{"persistentVolumeClaim": {"claimName": s}} if isinstance(s, str) else s for s in sources]
    entries = [{"name": f"v{number}", **source} for number, source in enumerate(fields)]
    return a_pod(name, uid=uid, volumes=entries, **({"nodeName": on} if on else {}))


def with_metadata(document, **fields):
    return {**document, "metadata": {**document["metadata"], **fields}}


def deleting(document):
    return with_metadata(document, deletionTimestamp="2025-01-01T00:00:00Z")


class StorageCluster:
    def __init__(self, *documents):
        self.state = empty_state()
        self.index = self.state.index(VolumeIndex)
        self.apply(*documents)

    def apply(self, *documents):
        for obj in map(read_object, documents):
            self.state.put(keys.key_of(obj), obj)

    def delete(self, kind, key):
        self.state.put(keys.observed_key(kind, key), None)

    def plugin(self, pod, supplied=()):
        claims = {(claim.kind, claim.meta.key): claim for claim in map(read_object, supplied)}
        return Volumes.prepare(read_object(pod), Context(self.state, SearchBudget(), supplied=claims))

    def feasible(self, pod, supplied=()):
        """The nodes that pass `filter` and `allocate`. Asserts that `explain` passes exactly the same nodes."""
        plugin, table = self.plugin(pod, supplied), self.state.nodes
        mask = table.alive.copy()
        plugin.filter(mask)
        nodes = [node for node in table.by_name.values() if node.node]
        passing = [
            node for node in nodes if mask[node.row] and not (plugin.searches and plugin.allocate(Assignment(node)))
        ]
        assert [node.name for node in passing] == [node.name for node in nodes if not plugin.explain(node)]
        return sorted(node.name for node in passing)

    def reasons(self, pod, node):
        return self.plugin(pod).explain(self.state.nodes.find(node))

    def decide(self, pod, node, supplied=()):
        """A hold that is not added yet, and the conflict keys that its placement read."""
        assert node in self.feasible(pod, supplied)
        plugin, assignment = self.plugin(pod, supplied), Assignment(self.state.nodes.find(node))
        if plugin.searches:
            plugin.allocate(assignment)
        hold = Hold(read_object(pod), node, "r", volume_claims=assignment.volume_claims, bindings=assignment.bindings)
        return hold, set(plugin.conflict_keys(assignment))

    def hold(self, pod, node, supplied=()):
        return self.add(self.decide(pod, node, supplied)[0])

    def add(self, hold):
        self.state.put(keys.hold_key(hold), hold)
        return hold

    def hold_problem(self, hold):
        return Volumes.check_hold(self.state, self.state.nodes.find(hold.node), hold)

    def release(self, hold):
        self.state.put(keys.hold_key(hold), None)
