"""Updates holds when Kubernetes objects change. A hold is the room that Reserve keeps for a pod until it is bound.

To observe an object is to store it as Apply, Delete or Sync reported it, which this module also does. A hold ends when
its pod is deleted or finishes. When the pod is observed as bound, the pod takes the node's room in place of the hold.
When anything else takes the hold's room, the hold is marked as displaced. Plugins follow their own objects, such as
claims and volumes, through their HoldTrackers.
"""

from __future__ import annotations

from msgspec.structs import replace

from moorage_server.model.base import KubeObject, same_uid
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.plugins.registry import PLUGINS
from moorage_server.reservations.displacement import flag_displaced
from moorage_server.reservations.leases import end_holds
from moorage_server.state import keys
from moorage_server.state.node_table import footprint, pod_info_of
from moorage_server.state.records import Hold, Phase, Unreadable
from moorage_server.state.transaction import Transaction

POD_DELETED = "its pod was deleted"
POD_FINISHED = "its pod finished"


class HoldUpdater:
    """Writes the objects of one request. They may come in any order, so holds are checked only in `finish`."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._state = transaction.state
        self._changed_nodes: set[str] = set()
        self._check_all = False
        self._minor_before = transaction.state.features.minor
        self._trackers = [tracker for plugin in PLUGINS if (tracker := plugin.hold_tracker(transaction))]

    def observe(self, old: KubeObject | None, new: KubeObject | None, *, keep_holds: bool = False) -> None:
        """Write a change. With `keep_holds`, deleting a pod ends its hold only if the pod had been bound."""
        changed = new or old
        assert changed is not None
        for tracker in self._trackers:
            tracker.before_change(old, new)
        self._state.put(keys.key_of(changed), new)
        if isinstance(changed, Pod):
            self._pod_changed(old if isinstance(old, Pod) else None, new if isinstance(new, Pod) else None, keep_holds)
        elif isinstance(changed, Node):
            self._node_changed(changed, deleted=new is None)
        for tracker in self._trackers:
            tracker.after_change(old, new)

    def observe_unreadable(self, key: str, record: Unreadable | None) -> None:
        """Write that the object with this record key cannot be read, or with None that this is over."""
        self._state.put(keys.unreadable_key(key), record)
        if record is not None and (record.node or record.pools):
            # It may affect any hold, also one that another server is just making. This is too rare to narrow down.
            self._check_all = self._transaction.exclusive = True

    def finish(self) -> None:
        """Mark as displaced the holds that no longer fit after all the changes."""
        state = self._state
        if state.features.minor != self._minor_before:
            # The newest kubelet sets the release, which decides how bound pods count on every node.
            self._check_all = self._transaction.exclusive = True
        if not state.holds.by_id:
            return
        affected = {hold_id for tracker in self._trackers for hold_id in tracker.finish()}
        for name in self._changed_nodes & state.nodes.by_name.keys():
            affected.update(hold.id for hold in state.nodes.by_name[name].holds())
        flag_displaced(state, list(state.holds.by_id) if self._check_all else affected)

    def _pod_changed(self, old: Pod | None, new: Pod | None, keep_holds: bool) -> None:
        pod = new or old
        assert pod is not None
        before = pod_info_of(old, self._state.features.minor)
        for hold in self._state.holds.named(pod.meta.key):
            if not same_uid(hold.pod.meta.uid, pod.meta.uid):
                # The bound pod that replaced this hold had no UID, and has turned out to be a different pod.
                if hold.phase is Phase.BOUND:
                    end_holds(self._transaction, [hold], POD_DELETED)
            elif new is not None and new.finished:
                self.pod_gone(hold, POD_FINISHED)
            elif new is not None and new.node:
                self._follow_pod(hold, new)
            elif hold.phase is Phase.BOUND or (new is None and not keep_holds):
                self.pod_gone(hold, POD_DELETED)
            elif new is not None:
                self._follow_pod(hold, new)
        after = pod_info_of(new, self._state.features.minor)
        if after and not (before and footprint(before) == footprint(after)):
            self._changed_nodes.add(after.node)

    def pod_gone(self, hold: Hold, cause: str) -> None:
        """Ends the hold, unless its owner may have written an allocation that the mirror has not reported yet.

        Pods and claims come on different watches. Such a hold is displaced instead, so that it keeps its devices until
        it is released or expires.
        """
        state = self._state
        observed = (state.objects(ResourceClaim).get(held.key) for held in hold.claims if held.reserves_devices)
        may_be_written = hold.phase is Phase.LEASED and state.settings.mirrored
        if not may_be_written or all(claim and claim.allocation for claim in observed):
            end_holds(self._transaction, [hold], cause)
        elif not hold.displaced:
            state.put(keys.hold_key(hold), replace(hold, displaced=cause))

    def _follow_pod(self, hold: Hold, pod: Pod) -> None:
        """Once the pod is bound, it counts on its node instead of its hold."""
        just_bound = bool(pod.node) and hold.phase is not Phase.BOUND
        if just_bound:
            hold = replace(hold, phase=Phase.BOUND, displaced="", victims=())
            self._state.put(keys.hold_key(hold), hold)
        for tracker in self._trackers:
            # An earlier tracker may have rewritten the hold.
            tracker.pod_observed(self._state.holds.by_id[hold.id], pod, just_bound)

    def _node_changed(self, node: Node, deleted: bool) -> None:
        name = node.meta.name
        self._changed_nodes.add(name)
        # Marked at once, because a node of the same name may come in the same commit.
        if deleted and (node_state := self._state.nodes.by_name.get(name)):
            for hold in [hold for hold in node_state.holds() if not hold.displaced]:
                self._state.put(keys.hold_key(hold), replace(hold, displaced=f"node {name} was deleted"))
