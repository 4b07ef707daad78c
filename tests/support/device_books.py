"""A device book with a node table of its own, fed with manifests."""

import json

from moorage_server.manifests import read_object
from moorage_server.model.budget import Budget
from moorage_server.model.features import Features
from moorage_server.model.policy import Policy
from moorage_server.plugins.dra.index.devices import DeviceIndex, Found
from moorage_server.state.node_masks import NodeMasks
from moorage_server.state.node_table import NodeTable


def typed(manifest):
    return read_object(manifest) if isinstance(manifest, dict) else manifest


def device_names(allocations):
    return [result.device for allocation in allocations for result in allocation.results]


def written(allocation):
    return json.loads(allocation.text)


class Shelf:
    """Plays the replica's part: it keeps the objects, and tells the book of each change."""

    def __init__(self, *manifests, off=()):
        self.table = NodeTable()
        self.book = DeviceIndex(self.table, NodeMasks(self.table))
        self.book.set_features(Features(frozenset(off)))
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
        return self.book.demand(tuple(typed(claim).spec for claim in claims))

    def search(self, *claims, node="n1", policy=Policy.SPREAD, **options):
        return self.book.search(self.demand(*claims), self.row(node), policy, Budget(), **options)

    def allocate(self, *claims, node="n1", **options):
        """The claims' allocations, or None if they do not fit."""
        found = self.search(*claims, node=node, **options)
        if not isinstance(found, Found):
            return None
        seed = ",".join(typed(claim).meta.key for claim in claims)
        return self.book.allocations(self.demand(*claims), self.row(node), found, seed)

    def take(self, *claims, **options):
        """Allocate and charge. Returns the devices' names, or None."""
        allocations = self.allocate(*claims, **options)
        if allocations is None:
            return None
        for claim, allocation in zip(claims, allocations, strict=True):
            self.book.charge(typed(claim).meta.key, allocation)
        return device_names(allocations)

    def narrowed(self, *claims):
        """The names of the nodes that `narrow` leaves."""
        mask = self.table.alive.copy()
        self.book.narrow(self.demand(*claims), mask)
        return sorted(self.table.at(row).name for row in mask.nonzero()[0])

    def explain(self, *claims, node="n1", budget=None):
        keys = [typed(claim).meta.name for claim in claims]
        return self.book.explain(self.demand(*claims), self.row(node), keys, budget or Budget())

    def _change(self, old, new):
        match (new or old).kind:
            case "Node":
                state = self.table.open_row((new or old).meta.name)
                self.table.set_node(state, new)
                self.table.close_row_if_unused(state)
            case "DeviceClass":
                self.book.put(old, new)
            case "ResourceSlice":
                self.book.put(old, new)
            case "DeviceTaintRule":
                self.book.put(old, new)
            case "ResourceClaim":
                self.book.refund((new or old).meta.key)
                if new is not None and new.allocation is not None:
                    self.book.charge(new.meta.key, new.allocation)
