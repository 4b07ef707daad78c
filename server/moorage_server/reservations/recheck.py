"""Recheck: tells a scheduler whether it is worth trying a refused pod again, like kube-scheduler's queueing hints.

It looks at the commits in the store's log since the refusal. A hold is the room that Reserve keeps for one pod, and a
reservation is the set of holds that one Reserve call made. A displaced hold is one that no longer fits.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from moorage_server.model.policies import DaemonSet, PodDisruptionBudget
from moorage_server.model.reasons import CauseCode
from moorage_server.state import codec, keys
from moorage_server.state.records import Hold, Phase
from moorage_store import LogEntry

MAX_COMMITS, MAX_BYTES = 1000, 1 << 20
"""Beyond these, Recheck says that the pod may fit. Trying it again then costs less than reading the log."""
_IRRELEVANT_KINDS = frozenset(
    {
        keys.RESERVATION,
        keys.TOMBSTONE,
        keys.VERSION,
        keys.split_key(keys.MIRROR_STATUS)[0],
        DaemonSet.kind,
        PodDisruptionBudget.kind,
    }
)
_RESOLVED_BY_OTHER_PODS = frozenset(
    {
        CauseCode.POD_AFFINITY,
        CauseCode.TOPOLOGY_SPREAD,
        CauseCode.MISSING_OBJECT,
        CauseCode.VOLUME_BINDING,
        CauseCode.VOLUME_LIMIT,
        CauseCode.GANG,
    }
)
"""Reasons for a refusal that can go away when another pod is placed."""


def may_help(entries: Iterable[LogEntry], codes: Collection[CauseCode], nominated: Collection[str] = ()) -> bool:
    """Whether any of these commits could resolve a refusal that had these reason codes.

    New holds, renewals and confirmations usually only take room, and on a busy cluster they are most of what happens.
    `nominated` has the keys of the pods with a nominated node. A hold for one of them frees what it kept there.
    """
    for entry in entries:
        # Replacing a reservation writes a pod's new hold over its old one, which frees the old hold's room.
        replaces_a_reservation = sum(keys.split_key(key)[0] == keys.RESERVATION for key in entry.writes) > 1
        for key, value in entry.writes.items():
            kind = keys.split_key(key)[0]
            if kind in _IRRELEVANT_KINDS:
                continue
            hold = codec.decode(key, value) if kind == keys.HOLD and value is not None else None
            if replaces_a_reservation or not isinstance(hold, Hold) or not _only_takes_room(hold, codes):
                return True
            if hold.pod.meta.key in nominated:
                return True
    return False


def _only_takes_room(hold: Hold, codes: Collection[CauseCode]) -> bool:
    """Whether writing this hold is sure not to help a pod that was refused with these codes."""
    if hold.phase is Phase.BOUND or hold.displaced or not codes or _RESOLVED_BY_OTHER_PODS.intersection(codes):
        return False
    # If the hold allocated a claim that the refused pod shares, that pod no longer needs devices of its own.
    return not (hold.claims and CauseCode.DEVICES in codes and not all(c.generated for c in hold.claims))
