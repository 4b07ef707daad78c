"""Finds the node labels whose values follow from another label, so that scale-up gives a new node consistent labels.

An *alias* is another key for a standard label, with the same value: a deprecated beta key, or a CSI driver's own key
for the zone or region. A label can also *follow the zone* with values of its own, as a zone's ID does. Apart from a few
known keys, both kinds are recognised from the cluster's nodes and from the node templates.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from moorage_server.model.base import KubeObject, Labels
from moorage_server.model.label_names import WELL_KNOWN_LABELS, normalise_label
from moorage_server.model.nodes import Node
from moorage_server.model.storage import CSINode, CSIStorageCapacity, PersistentVolume, StorageClass
from moorage_server.plugins.volumes.in_tree import IN_TREE_PLUGINS
from moorage_server.plugins.volumes.matching import BETA_REGION, BETA_ZONE, REGION, ZONE, zones_of
from moorage_server.state.cluster_state import ClusterState

HOSTNAME = "kubernetes.io/hostname"

_DRIVER_ZONE_KEYS = frozenset(
    {
        *(plugin.zone_label for plugin in IN_TREE_PLUGINS.values() if plugin.zone_label),
        "topology.disk.csi.azure.com/zone",
        "topology.diskplugin.csi.alibabacloud.com/zone",
    }
)
"""These are aliases of the zone unless some node shows otherwise, so they are known in a cluster without nodes."""
_BETA_KEYS = {ZONE: BETA_ZONE, REGION: BETA_REGION}


def topology_keys(csi_node: CSINode | None) -> set[str]:
    """The labels that the node's CSI drivers put on it."""
    drivers = (csi_node.document().get("spec") or {}).get("drivers") if csi_node else None
    return {str(key) for driver in drivers or () for key in driver.get("topologyKeys") or ()}


class LabelAliases:
    """A key is examined when it is first asked about. `described` are the objects in the templates' manifests."""

    def __init__(self, state: ClusterState, described: Sequence[KubeObject]) -> None:
        self._state = state
        self._nodes = [*state.objects(Node).values(), *(obj for obj in described if isinstance(obj, Node))]
        self._csi_nodes = [*state.objects(CSINode).values(), *(obj for obj in described if isinstance(obj, CSINode))]
        self._standard: dict[str, str] = {}
        self._by_zone: dict[str, dict[str, str]] = {}

    def standard(self, key: str) -> str:
        """The standard key of which this one is an alias, or else the key itself."""
        if key not in self._standard:
            self._standard[key] = self._find_standard(key)
        return self._standard[key]

    def follows_zone(self, key: str) -> bool:
        return bool(self._values_by_zone(key))

    def source(self, key: str) -> str:
        """The key of the label that decides this label's value, or else the key itself."""
        return ZONE if self.follows_zone(key) else self.standard(key)

    def derived(self, keys: Iterable[str], labels: Labels) -> dict[str, str]:
        """The values that these keys have on a node with these standard labels. Unknown values are left out."""
        values = {}
        for key in sorted(keys):
            if (source := self.source(key)) != key and source in labels:
                value = self._values_by_zone(key).get(labels[source]) if self.follows_zone(key) else labels[source]
                if value is not None:
                    values[key] = value
        return values

    def standardised(self, labels: Labels) -> dict[str, str]:
        """The labels, with the value of each alias also under its standard key."""
        return {self.standard(key): value for key, value in labels.items()} | dict(labels)

    @cached_property
    def storage_labels(self) -> Mapping[str, set[str]]:
        """The values that the cluster's volumes, storage classes and storage capacities ask for, by label key."""
        volumes, classes = self._state.objects(PersistentVolume).values(), self._state.objects(StorageClass).values()
        selectors = {volume.affinity for volume in volumes} | {each.allowed_topologies for each in classes}
        expressions = [part for each in selectors if each for term in each.terms for part in term.expressions]
        for capacity in self._state.objects(CSIStorageCapacity).values():
            expressions += capacity.topology.expressions if capacity.topology else ()
        values: dict[str, set[str]] = defaultdict(set)
        for expression in expressions:
            values[expression.key].update(expression.values if expression.operator == "In" else ())
        for volume in volumes:
            for key, zones in zones_of(volume) if volume.meta.labels else ():
                values[normalise_label(key)].update(zones)
        return values

    @cached_property
    def _topology_keys(self) -> set[str]:
        return {key for csi_node in self._csi_nodes for key in topology_keys(csi_node)}

    def _find_standard(self, key: str) -> str:
        if (current := normalise_label(key)) in WELL_KNOWN_LABELS or key == HOSTNAME:
            return current
        for standard, word in ((ZONE, "zone"), (REGION, "region")):
            values = (node.meta.labels for node in self._nodes if key in node.meta.labels)
            pairs = ((labels[key], _value_of(standard, labels)) for labels in values)
            agreements = (own == value for own, value in pairs if value is not None)
            always_equal = next(agreements, standard == ZONE and key in _DRIVER_ZONE_KEYS) and all(agreements)
            # Equal values may be a coincidence, so the key's name or a CSINode must also say that it is a topology.
            if always_equal and (word in key.lower() or key in self._topology_keys):
                return standard
        return key

    def _values_by_zone(self, key: str) -> dict[str, str]:
        """The label's value in each zone that has a node. Empty if the label does not follow the zone."""
        if key not in self._by_zone:
            name, pairs = key.rpartition("/")[2].lower(), set()
            is_other_zone_key = "zone" in name and self.standard(key) == key != ZONE
            if is_other_zone_key and (name == "zone-id" or key in self._topology_keys):
                labelled = (node.meta.labels for node in self._nodes if key in node.meta.labels)
                pairs = {(zone, labels[key]) for labels in labelled if (zone := _value_of(ZONE, labels))}
            by_zone = dict(pairs)
            self._by_zone[key] = by_zone if len(set(by_zone.values())) == len(pairs) else {}
        return self._by_zone[key]


def _value_of(standard: str, labels: Labels) -> str | None:
    return labels.get(standard, labels.get(_BETA_KEYS[standard]))
