"""Lists, for `moorage check`, every pod that takes room on a node.

Those are the bound pods that Moorage has observed in the cluster, and the pods for which it has a *hold*: a record of
the node and devices that it has reserved for the pod.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from moorage_server.admin.cluster_records import ClusterRecords
from moorage_server.admin.usage import ResourceUser, UserStatus
from moorage_server.model.base import same_uid
from moorage_server.model.pods import Pod
from moorage_server.state.records import Hold, Phase


class PodOnNode(NamedTuple):
    user: ResourceUser
    """The name and status under which the pod's usage is counted."""
    pod: Pod
    node: str
    hold: Hold | None
    """A bound pod may still have a hold, for devices or volumes whose allocation has not been observed yet."""

    @property
    def is_bound(self) -> bool:
        return self.hold is None or self.hold.phase is Phase.BOUND


def pods_on_nodes(records: ClusterRecords) -> Iterator[PodOnNode]:
    victim_uids: defaultdict[str, list[str]] = defaultdict(list)
    for hold in records.holds:
        if not hold.displaced:
            for victim in hold.victims:
                victim_uids[victim.key].append(victim.uid)

    def user(name: str, pod: Pod, status: UserStatus) -> ResourceUser:
        is_victim = any(same_uid(uid, pod.meta.uid) for uid in victim_uids.get(pod.meta.key, ()))
        return ResourceUser(name, UserStatus.VICTIM if is_victim else status)

    holds_of_bound_pods = {hold.pod.meta.key: hold for hold in records.holds if hold.phase is Phase.BOUND}
    for key, pod in records.objects(Pod).items():
        if pod.node and not pod.finished:
            yield PodOnNode(user(f"pod {key}", pod, UserStatus.OBSERVED), pod, pod.node, holds_of_bound_pods.get(key))
    for hold in records.holds:
        if hold.phase is not Phase.BOUND:
            meta = hold.pod.meta
            name = f"the hold of {meta.key} ({meta.uid})" if meta.uid else f"the hold of {meta.key}"
            status = UserStatus.DISPLACED if hold.displaced else UserStatus.RESERVED
            yield PodOnNode(user(name, hold.pod, status), hold.pod, hold.node, hold)
