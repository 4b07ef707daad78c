"""Tracks held room: what is kept for the first workload in a queue's line. Its pods count as nominated to its nodes."""

from __future__ import annotations

from collections.abc import Iterable

from moorage_server.model.base import same_uid
from moorage_server.model.pods import Pod
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import HeldRoom, Phase, WaitingPod


class HeldRooms:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self.records: dict[str, HeldRoom] = {}
        """By name, even those that hold nothing any more."""
        self._by_pod: dict[str, dict[str, str]] = {}
        """For a pod's key, the name of each record that lists it, with the pod's UID there."""
        self._held: dict[str, HeldRoom] | None = None

    def put(self, old: HeldRoom | None, new: HeldRoom | None) -> None:
        self._held = None
        if old is not None:
            del self.records[old.name]
            for pod in old.pods:
                del self._by_pod[pod.key][old.name]
                if not self._by_pod[pod.key]:
                    del self._by_pod[pod.key]
        if new is not None:
            self.records[new.name] = new
            for pod in new.pods:
                self._by_pod.setdefault(pod.key, {})[new.name] = pod.uid

    def note_change(self, pod_key: str | None) -> bool:
        """This pod or its hold has changed. None stands for any other change. Returns whether a room may differ."""
        if is_listed := pod_key is None or pod_key in self._by_pod:
            self._held = None
        return is_listed

    def held(self) -> dict[str, HeldRoom]:
        """By name, the records that keep room now."""
        if self._held is None:
            enforced = self._state.settings.enforces_queues
            rooms = (room for _, room in sorted(self.records.items()) if enforced and room.deadline)
            self._held = {room.name: room for room in rooms if self._all_pods_wait(room)}
        return self._held

    def listing(self, key: str) -> list[HeldRoom]:
        """The records that list a pod of this namespace/name, whatever its UID."""
        return [self.records[name] for name in sorted(self._by_pod.get(key, ()))]

    def of_pods(self, pods: Iterable[Pod]) -> HeldRoom | None:
        """The record that lists one of these pods."""
        for pod in pods:
            if listed := self._by_pod.get(pod.meta.key):
                for name, uid in sorted(listed.items()):
                    if same_uid(uid, pod.meta.uid):
                        return self.records[name]
        return None

    def _all_pods_wait(self, room: HeldRoom) -> bool:
        """False as soon as any of its pods is placed, nominated or gone."""
        return all(self._is_waiting(pod) for pod in room.pods if pod.copy is None)

    def _is_waiting(self, listed: WaitingPod) -> bool:
        pod, hold = self._state.observed_pod(listed.key, listed.uid), self._state.holds.of_pod(listed.key, listed.uid)
        if pod is None or pod.node or pod.nominated_node or pod.finished or pod.meta.deleting:
            return False
        return hold is None or hold.phase is Phase.BOUND


def first_in_line(room: HeldRoom) -> str:
    """For messages: whom the room is held for."""
    return f"{room.workload}, which is first in line in ClusterQueue {room.queue}"
