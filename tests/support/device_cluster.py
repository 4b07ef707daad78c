"""A DeviceIndex with its own node table, which tests fill from manifests."""

import json

from moorage_server.manifests import read_object
from moorage_server.model.features import NEWEST_MINOR, Features
from moorage_server.model.placement_policy import Policy
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.dra.index.devices import DeviceIndex, DevicesFound
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable


def typed(manifest):
    return read_object(manifest) if isinstance(manifest, dict) else manifest


def device_names(allocations):
    return [result.device for allocation in allocations for result in allocation.results]


def allocation_json(allocation):
    return json.loads(allocation.text)


class DeviceCluster:
    """Stands in for ClusterState: it keeps the objects, and tells the device index of each change."""

    def __init__(self, *manifests, off=(), minor=NEWEST_MINOR):
        self.table = NodeTable()
        self.index = DeviceIndex(self.table, NodeMasks(self.table))
        self.index.set_features(Features(frozenset(off), minor))
        self.objects = {}
        self.apply(*manifests)

    def apply(self, *manifests):
        for new in map(typed, manifests):
            self._change(self.objects.get((new.kind, new.meta.key)), new)
            self.objects[new.kind, new.meta.key] = new

    def delete(self, *manifests):
        for each in map(typed, manifests):
            self._change(self.objects.pop((each.kind, each.meta.key)), None)

    def row(self, node):
        return self.table.find(node).row

    def demand(self, *claims):
        return self.index.demand(tuple(typed(claim).spec for claim in claims))

    def search(self, *claims, node="n1", policy=Policy.SPREAD, **options):
        return self.index.search(self.demand(*claims), self.row(node), policy, SearchBudget(), **options)

    def allocate(self, *claims, node="n1", **options):
        """The claims' allocations, or None if they do not fit."""
        found = self.search(*claims, node=node, **options)
        if not isinstance(found, DevicesFound):
            return None
        seed = ",".join(typed(claim).meta.key for claim in claims)
        return self.index.allocations(self.demand(*claims), self.row(node), found, seed)

    def take(self, *claims, **options):
        """Allocate the claims and count their devices as in use. Returns the devices' names, or None."""
        allocations = self.allocate(*claims, **options)
        if allocations is None:
            return None
        for claim, allocation in zip(claims, allocations, strict=True):
            self.index.add_allocation(typed(claim).meta.key, allocation)
        return device_names(allocations)

    def filtered_nodes(self, *claims):
        """The names of the nodes that the index cannot rule out without a search."""
        mask = self.table.alive.copy()
        self.index.filter_nodes(self.demand(*claims), mask)
        return sorted(self.table.at(row).name for row in mask.nonzero()[0])

    def explain(self, *claims, node="n1", budget=None):
        keys = [typed(claim).meta.name for claim in claims]
        return self.index.explain(self.demand(*claims), self.row(node), keys, budget or SearchBudget())

    def _change(self, old, new):
        match (new or old).kind:
            case "Node":
                node_state = self.table.open_row((new or old).meta.name)
                self.table.set_node(node_state, new)
                self.table.close_row_if_unused(node_state)
            case "DeviceClass" | "ResourceSlice" | "DeviceTaintRule":
                self.index.put(old, new)
            case "ResourceClaim":
                self.index.remove_allocation((new or old).meta.key)
                if new is not None and new.allocation is not None:
                    self.index.add_allocation(new.meta.key, new.allocation)
