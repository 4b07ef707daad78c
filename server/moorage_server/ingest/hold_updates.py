"""What an observed change does to holds: it takes over from them, ends them, or displaces them."""

from __future__ import annotations

from msgspec.structs import replace

from moorage_server.model.base import KubeObject, same_uid
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.plugins.registry import PLUGINS
from moorage_server.reservations.displacement import flag_displaced
from moorage_server.reservations.leases import end_holds
from moorage_server.state import keys
from moorage_server.state.node_table import footprint, pod_info_of
from moorage_server.state.records import Hold, Phase
from moorage_server.state.transaction import Transaction

POD_DELETED = "its pod was deleted"
POD_FINISHED = "its pod finished"


class Reconciler:
    """Objects may come in any order, so whatever depends on several of them waits for `finish`."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._state = transaction.state
        self._nodes: set[str] = set()
        self._trackers = [tracker for plugin in PLUGINS if (tracker := plugin.hold_tracker(transaction))]

    def observe(self, old: KubeObject | None, new: KubeObject | None, *, spare_holds: bool = False) -> None:
        """Write a change. `spare_holds` keeps a deleted pod's hold unless the pod had taken over from it."""
        changed = new or old
        assert changed is not None
        for tracker in self._trackers:
            tracker.before_change(old, new)
        self._state.put(keys.key_of(changed), new)
        if isinstance(changed, Pod):
            self._pod(old if isinstance(old, Pod) else None, new if isinstance(new, Pod) else None, spare_holds)
        elif isinstance(changed, Node):
            self._node(changed, deleted=new is None)
        for tracker in self._trackers:
            tracker.after_change(old, new)

    def finish(self) -> None:
        """Mark as displaced the holds that no longer fit after all the changes."""
        state = self._state
        if not state.holds.by_id:
            return
        suspects = {hold_id for tracker in self._trackers for hold_id in tracker.finish()}
        for name in self._nodes & state.nodes.by_name.keys():
            suspects.update(pod.hold.id for pod in state.nodes.by_name[name].pods.values() if pod.hold)
        flag_displaced(state, suspects)

    def _pod(self, old: Pod | None, new: Pod | None, spare_holds: bool) -> None:
        either = new or old
        assert either is not None
        before = pod_info_of(old)
        for hold in self._state.holds.named(either.meta.key):
            if not same_uid(hold.pod.meta.uid, either.meta.uid):
                # The pod that took over had no UID, and has turned out to be another.
                if hold.phase is Phase.BOUND:
                    end_holds(self._transaction, [hold], POD_DELETED)
            elif new is not None and new.finished:
                end_holds(self._transaction, [hold], POD_FINISHED)
            elif new is not None and new.node:
                self._follow_pod(hold, new)
            elif hold.phase is Phase.BOUND or (new is None and not spare_holds):
                end_holds(self._transaction, [hold], POD_DELETED)
            elif new is not None:
                self._follow_pod(hold, new)
        after = pod_info_of(new)
        if after and not (before and footprint(before) == footprint(after)):
            self._nodes.add(after.node)

    def _follow_pod(self, hold: Hold, pod: Pod) -> None:
        """Once the pod is bound, it counts on its node instead of its hold."""
        just_bound = bool(pod.node) and hold.phase is not Phase.BOUND
        if just_bound:
            hold = replace(hold, phase=Phase.BOUND, displaced="", victims=())
            self._state.put(keys.hold_key(hold), hold)
        for tracker in self._trackers:
            # An earlier tracker may have rewritten the hold.
            tracker.pod_observed(self._state.holds.by_id[hold.id], pod, just_bound)

    def _node(self, node: Node, deleted: bool) -> None:
        name = node.meta.name
        self._nodes.add(name)
        # Flagged at once, because a node of the same name may come in the same commit.
        if deleted and (row := self._state.nodes.by_name.get(name)):
            for hold in [pod.hold for pod in row.pods.values() if pod.hold and not pod.hold.displaced]:
                self._state.put(keys.hold_key(hold), replace(hold, displaced=f"node {name} was deleted"))
