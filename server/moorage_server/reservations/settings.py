"""A cluster's settings, and whether its mirror is current enough for Reserve to be served.

The mirror is the process (`moorage sync`) that copies a live Kubernetes cluster into Moorage. While it is behind, nodes
may look emptier than they are.

A heartbeat is the mirror's report that it is alive, and the silence limit is how old its last one may be.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from moorage_server.manifests import KINDS
from moorage_server.model.base import Value
from moorage_server.model.custom_resources import OPTIONAL_KINDS
from moorage_server.model.features import Feature, Features
from moorage_server.model.policies import DaemonSet, PodDisruptionBudget
from moorage_server.reservations.displacement import flag_displaced
from moorage_server.reservations.leases import SECOND
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import MirrorStatus
from moorage_server.state.transaction import Transaction

DEFAULT_SILENCE_LIMIT = 60 * SECOND
PLACEMENT_KINDS = tuple(sorted(KINDS.keys() - {DaemonSet.kind, PodDisruptionBudget.kind} - OPTIONAL_KINDS))
"""The kinds that can affect where any pod fits, which a mirror must sync unless it names others."""


class MirrorOptions(Value, frozen=True):
    """The mirror settings of a Configure call."""

    enabled: bool
    kinds: tuple[str, ...] = ()
    silence_limit: int = DEFAULT_SILENCE_LIMIT
    enforce_queues: bool = False


def configure(
    transaction: Transaction,
    gates: Mapping[Feature, bool],
    mirror: MirrorOptions | None,
    minor: int | None,
    fair_sharing: tuple[str, ...] | None = None,
) -> None:
    """Change the given feature gates, and each other setting that is given."""
    state = transaction.state
    old, minor_before = state.settings, state.features.minor
    transaction.reads.add(keys.SETTINGS)
    disabled = frozenset(feature for feature in Feature if not gates.get(feature, old.features.on(feature)))
    new = replace(old, features=Features(disabled))
    if minor is not None:
        new = replace(new, kubernetes_minor=minor)
    if fair_sharing is not None:
        new = replace(new, fair_sharing=fair_sharing)
    if mirror is not None:
        kinds = tuple(sorted(set(mirror.kinds))) or PLACEMENT_KINDS
        new = replace(new, mirrored=mirror.enabled, mirrored_kinds=kinds, silence_limit=mirror.silence_limit)
        new = replace(new, mirror_enforces_queues=mirror.enforce_queues)
        if mirror.enabled != old.mirrored:
            state.put(keys.MIRROR_STATUS, MirrorStatus())
    if new != old:
        state.put(keys.SETTINGS, new)
    if state.features.minor != minor_before:
        # The release decides how bound pods count, so any hold may lose its room, even one that is just being made.
        transaction.exclusive = True
        flag_displaced(state, list(state.holds.by_id))


def record_mirror_heartbeat(transaction: Transaction, synced: Collection[str] = (), lag: int | None = None) -> None:
    """Record that the mirror is alive now, and that it has completely synced these kinds."""
    old = transaction.state.mirror
    status = MirrorStatus(old.synced_kinds.union(synced), transaction.now, old.lag if lag is None else lag)
    transaction.state.put(keys.MIRROR_STATUS, status)


def why_not_ready(state: ClusterState, now: int) -> str:
    """Why the cluster may lack pods that exist, so that Reserve could give their room away. Empty if it is ready."""
    settings = state.settings
    if not settings.mirrored:
        return ""
    status = state.mirror
    if missing := [kind for kind in settings.mirrored_kinds if kind not in status.synced_kinds]:
        return f"its mirror has not synced {', '.join(missing)} yet"
    if now - status.heard_at > settings.silence_limit:
        silence, limit = (now - status.heard_at) / SECOND, settings.silence_limit / SECOND
        return f"its mirror has been silent for {silence:.1f} s, and the limit is {limit:g} s"
    if status.lag > settings.silence_limit:
        lag, limit = status.lag / SECOND, settings.silence_limit / SECOND
        return f"its mirror is catching up: it says it is {lag:.1f} s behind, and the limit is {limit:g} s"
    return ""
