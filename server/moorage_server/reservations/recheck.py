"""Whether anything has happened since a refusal that could lift it."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from moorage_server.model.policies import DaemonSet, PodDisruptionBudget
from moorage_server.model.reasons import Code
from moorage_server.state import codec, keys
from moorage_server.state.records import Hold, Phase
from moorage_store import Entry

_NEVER_HELPS = frozenset(
    {keys.RESERVATION, keys.TOMBSTONE, keys.split_key(keys.MIRROR_STATUS)[0], DaemonSet.kind, PodDisruptionBudget.kind}
)
_LIFTED_BY_A_PLACEMENT = frozenset(
    {Code.POD_AFFINITY, Code.TOPOLOGY_SPREAD, Code.MISSING_OBJECT, Code.VOLUME_BINDING, Code.VOLUME_LIMIT, Code.GANG}
)


def may_help(entries: Iterable[Entry], codes: Collection[Code]) -> bool:
    """New holds and changes of leases only take room, and on a busy cluster they are most of what happens."""
    for entry in entries:
        # A swap writes a pod's new hold over its old one.
        swapped = sum(keys.split_key(key)[0] == keys.RESERVATION for key in entry.writes) > 1
        for key, value in entry.writes.items():
            kind = keys.split_key(key)[0]
            if kind in _NEVER_HELPS:
                continue
            hold = codec.decode(key, value) if kind == keys.HOLD and value is not None else None
            if swapped or not isinstance(hold, Hold) or not _only_takes(hold, codes):
                return True
    return False


def _only_takes(hold: Hold, codes: Collection[Code]) -> bool:
    if hold.phase is Phase.BOUND or hold.displaced or not codes or _LIFTED_BY_A_PLACEMENT.intersection(codes):
        return False
    # A shared claim that gets devices needs no more.
    return not (hold.claims and Code.DEVICES in codes and not all(c.generated for c in hold.claims))
