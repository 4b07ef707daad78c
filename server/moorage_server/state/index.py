"""The interface through which a plugin keeps its own data about a cluster.

A record is a stored Kubernetes object, or one of Moorage's own such as a hold, the room that Reserve keeps for a pod. A
row is a node's index in the NumPy arrays. Conflict keys name what a commit read and wrote, so that the store can reject
one that was decided on outdated data.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from moorage_server.model.features import Features
from moorage_server.model.pods import Pod
from moorage_server.state.conflict_keys import WriteSet
from moorage_server.state.node_table import PodInfo
from moorage_server.state.outlines import OutlinedPod


class Index:
    """Data that is derived from a cluster's records, so that a plugin need not scan them for every pod.

    ClusterState reports every change to the index, including the reverse changes that undo a trial placement. What an
    index answers must depend only on the current records, never on the order in which they arrived.
    """

    record_types: ClassVar[tuple[type, ...]] = ()
    """The types of record for which `put` and `conflict_keys` are called."""
    tracks_pods: ClassVar[bool] = False
    """Whether `add_pod`, `remove_pod` and `pod_conflict_keys` are called."""

    def put(self, old: Any, new: Any) -> None:
        """A record was created (`old` is None), replaced, or deleted (`new` is None)."""

    def set_features(self, features: Features) -> None:
        """The cluster's feature gates or its Kubernetes release changed. They start as `Features()`."""

    def add_pod(self, pod_info: PodInfo, row: int) -> None:
        """A pod started to take room on the node in this row, because it is bound or held there."""

    def remove_pod(self, pod_info: PodInfo, row: int) -> None:
        """The reverse of `add_pod`, with the same arguments."""

    def accepts_outline(self, outline: Pod) -> bool:
        """Whether `count_outlines` is enough for bound pods and holds with this outline, which spares decoding them.

        It is asked only of an index that follows pods or holds, and must depend on the outline alone.
        manifests/stored/pod_outlines.py says which fields of a pod an outline has.
        """
        return False

    def count_outlines(self, pods: Sequence[OutlinedPod], rows: Sequence[int], step: int) -> None:
        """Stands in for `put` and `add_pod` if `step` is 1, and for `put` and `remove_pod` if it is -1.

        `rows` has the row of each pod's node. The effect must be the same as that of those methods, because a pod that
        arrived in this way may leave in the other.
        """

    def conflict_keys(self, old: Any, new: Any, write_set: WriteSet) -> None:
        """Add the keys that a commit writes when it changes this record, besides the record's own key."""

    def pod_conflict_keys(self, pod_info: PodInfo, arriving: bool, write_set: WriteSet) -> None:
        """Add the keys that a commit writes when this pod arrives on its node or leaves it, besides the node's key."""
