"""A stored Node that is loaded through the cache of similar nodes equals the same node read in full."""

import random

from msgspec.structs import fields

from moorage_server.manifests import read_object, unpack_object
from moorage_server.manifests.stored.node_cache import unpack_node
from moorage_server.model.nodes import Node
from tests.support.objects import a_node

TIME = "2026-01-01T00:00:00Z"
CHANGES = [
    ("metadata", "uid", "u"),
    ("metadata", "namespace", "stray"),
    ("metadata", "resourceVersion", "7"),
    ("metadata", "resourceVersion", 8),
    ("metadata", "creationTimestamp", TIME),
    ("metadata", "creationTimestamp", None),
    ("metadata", "deletionTimestamp", TIME),
    ("metadata", "labels", None),
    ("metadata", "labels", {"a": None}),
    ("metadata", "annotations", {"a": "b"}),
    ("metadata", "ownerReferences", [{"apiVersion": "a/v1", "kind": "K", "name": "o", "uid": "u", "controller": True}]),
    ("spec", "taints", [{"key": "t", "effect": "NoSchedule"}]),
    ("spec", "unschedulable", True),
    ("status", "capacity", {"cpu": "9"}),
    ("status", "allocatable", {"cpu": "7"}),
    ("status", "allocatable", {}),
    ("status", "allocatable", None),
    ("status", "conditions", [{"type": "Ready", "status": "True"}]),
    ("status", "conditions", [{"type": "Ready", "status": "False"}]),
    ("status", "conditions", [{"type": "DiskPressure", "status": "True"}]),
    ("status", "nodeInfo", {"kubeletVersion": "v1.36.2"}),
    ("status", "nodeInfo", "text"),
    ("status", "declaredFeatures", ["Feature"]),
]


def test_nodes_that_differ_in_any_part_are_not_confused():
    rng, nodes = random.Random(1), []
    for number in range(2000):
        document = {"spec": {}, **a_node(f"n{number}")}
        for part, field, value in rng.sample(CHANGES, rng.randrange(4)):
            document[part][field] = value
        nodes.append(node := read_object(document))
        assert unpack_object(node.packed) == node
    # A new field of Node needs a change above that varies it.
    assert all(len({repr(getattr(node, field.name)) for node in nodes}) > 1 for field in fields(Node))


def test_the_nodes_of_a_pool_are_read_in_full_only_once():
    read_in_full = []
    for number in range(5):
        document = a_node(f"n{number}", "77", providerID=f"cloud://{number}")
        document["status"]["conditions"] = [{"type": "Ready", "status": "True", "lastTransitionTime": f"{number}"}]
        node = read_object(document)
        assert unpack_node(node.packed, lambda _, node=node: read_in_full.append(node) or node) == node
    assert len(read_in_full) == 1
