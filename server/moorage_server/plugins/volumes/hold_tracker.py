"""Keeps the volumes of holds (the places reserved for pods) up to date as the cluster changes.

The code that stores observed objects, which are those reported as existing in Kubernetes, passes each change to the
tracker. It does two things. When a claim is observed, it rewrites the holds that carry a copy of that claim, to remove
the copy. It also collects the ids of the holds that a change may affect. `finish` returns those, and each is then
checked by `Volumes.check_hold`.
"""

from __future__ import annotations

from msgspec.structs import replace

from moorage_server.model.base import KubeObject
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.storage import PersistentVolumeClaim
from moorage_server.plugins.base import HoldTracker
from moorage_server.plugins.volumes.index import STORAGE_KINDS, VolumeIndex
from moorage_server.state import keys
from moorage_server.state.transaction import Transaction


class VolumeHoldTracker(HoldTracker):
    def __init__(self, transaction: Transaction) -> None:
        self._state = transaction.state
        self._affected_holds: set[str] = set()

    def after_change(self, old: KubeObject | None, new: KubeObject | None) -> None:
        changed, state = new or old, self._state
        if isinstance(new, PersistentVolumeClaim):
            self._drop_copies(new.meta.key)
        if isinstance(changed, (Node, *STORAGE_KINDS)) or (isinstance(changed, Pod) and changed.volumes):
            for pod_key in state.index(VolumeIndex).holds_affected_by(old, new):
                self._affected_holds.update(hold.id for hold in state.holds.named(pod_key))

    def finish(self) -> set[str]:
        return self._affected_holds

    def _drop_copies(self, key: str) -> None:
        """Remove the holds' copies of a claim that has just been observed.

        A hold carries a copy of each claim that did not exist in the cluster when it was made. If the copy stayed, it
        would take the real claim's place again after that was deleted.
        """
        state = self._state
        pod_keys = state.index(VolumeIndex).users(key)
        holds = [hold for pod_key in pod_keys for hold in state.holds.named(pod_key)]
        for hold in holds:
            copies = tuple(copy for copy in hold.volume_claims if copy.meta.key != key)
            if len(copies) < len(hold.volume_claims):
                state.put(keys.hold_key(hold), replace(hold, volume_claims=copies))
