"""Finds the holds whose volumes an observed change may have taken."""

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


class VolumeTracker(HoldTracker):
    def __init__(self, transaction: Transaction) -> None:
        self._state = transaction.state
        self._suspects: set[str] = set()

    def after_change(self, old: KubeObject | None, new: KubeObject | None) -> None:
        changed, state = new or old, self._state
        if isinstance(new, PersistentVolumeClaim):
            self._drop_copies(new.meta.key)
        if isinstance(changed, (Node, *STORAGE_KINDS)) or (isinstance(changed, Pod) and changed.volumes):
            for key in state.index(VolumeIndex).holds_affected_by(old, new):
                self._suspects.update(hold.id for hold in state.holds.named(key))

    def finish(self) -> set[str]:
        return self._suspects

    def _drop_copies(self, key: str) -> None:
        """Once a volume claim is observed, a hold's copy must not stand in for it again after it is deleted."""
        state = self._state
        for hold in [hold for pod in state.index(VolumeIndex).users(key) for hold in state.holds.named(pod)]:
            copies = tuple(copy for copy in hold.volume_claims if copy.meta.key != key)
            if len(copies) < len(hold.volume_claims):
                state.put(keys.hold_key(hold), replace(hold, volume_claims=copies))
