"""Recheck: tells a scheduler whether it is worth trying a refused pod again, like kube-scheduler's queueing hints."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from moorage_server.model.policies import DaemonSet, PodDisruptionBudget
from moorage_server.model.reasons import Code
from moorage_server.state import codec, keys
from moorage_server.state.records import Hold, Phase
from moorage_store import Entry

_IRRELEVANT_KINDS = frozenset(
    {keys.RESERVATION, keys.TOMBSTONE, keys.split_key(keys.MIRROR_STATUS)[0], DaemonSet.kind, PodDisruptionBudget.kind}
)
_RESOLVED_BY_OTHER_PODS = frozenset(
    {Code.POD_AFFINITY, Code.TOPOLOGY_SPREAD, Code.MISSING_OBJECT, Code.VOLUME_BINDING, Code.VOLUME_LIMIT, Code.GANG}
)
"""Reasons for a refusal that can go away when another pod is placed."""


def may_help(entries: Iterable[Entry], codes: Collection[Code]) -> bool:
    """Whether any of these commits could resolve a refusal that had these reason codes.

    New holds and lease changes usually only take room, and on a busy cluster they are most of what happens.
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
    return False


def _only_takes_room(hold: Hold, codes: Collection[Code]) -> bool:
    if hold.phase is Phase.BOUND or hold.displaced or not codes or _RESOLVED_BY_OTHER_PODS.intersection(codes):
        return False
    # If the hold allocated a claim that the refused pod shares, that pod no longer needs devices of its own.
    return not (hold.claims and Code.DEVICES in codes and not all(c.generated for c in hold.claims))
