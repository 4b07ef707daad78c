"""Keeps a pod that a held plan moves from being charged twice. Its replacement pays only what it needs beyond that.

A hold is the room that Reserve keeps for one pod. That of a move's destination names the moved pod, its predecessor.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from moorage_server.model.pods import Pod
from moorage_server.plugins.quota.accounts import Entry, FlavorResource
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Hold


class Predecessor(NamedTuple):
    record_key: str
    shares_charge: bool
    """It exists, and the two will not both keep running: it is terminating, or the replacement is a placeholder."""


def predecessor_of(record_key: str, pod_key: str, state: ClusterState) -> Predecessor | None:
    """The pod that this hold or bound pod replaces, if any."""
    if pod_key not in state.holds.replacements:
        return None
    record = state.records.get(record_key)
    hold = state.holds.of_pod(pod_key, record.meta.uid) if isinstance(record, Pod) else record
    if not isinstance(hold, Hold) or hold.replaces is None:
        return None
    pod = state.observed_pod(*hold.replaces)
    shares_charge = pod is not None and pod is not record and (hold.placeholder or pod.meta.deleting)
    return Predecessor(keys.observed_key(Pod.kind, hold.replaces[0]), shares_charge)


def beyond(entries: Sequence[Entry], others: Sequence[Entry]) -> list[Entry]:
    """What a charge exceeds another by, in each flavor. A claim that both have is counted once anyway."""
    shared = {entry for entry in entries if entry[0] and entry in others}
    credit = Counter[FlavorResource]()
    for _, what, amount in (entry for entry in others if entry not in shared):
        credit[what] += amount
    left = []
    for entry in entries:
        claim, what, amount = entry
        covered = 0 if entry in shared else min(amount, credit[what])
        credit[what] -= covered
        if amount > covered:
            left.append((claim, what, amount - covered))
    return left
