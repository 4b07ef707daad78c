"""Finds the objects that declare gangs and topologies, in the cluster or else among those that came with the request.

An object may exist in Kubernetes and still be unknown here: it cannot be read, or the mirror (`moorage sync`) does not
list its kind. The pods that need it are then refused with that cause, since placing them could break a constraint.
"""

from __future__ import annotations

from typing import TypeVar

from moorage_server.model.base import KubeObject
from moorage_server.model.custom_resources import OPTIONAL_KINDS
from moorage_server.model.reasons import Cause, CauseCode, Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Unreadable
from moorage_server.state.unreadable import explain

K = TypeVar("K", bound=KubeObject)


def find_object(context: Context, kind: type[K], key: str) -> K | None:
    """None if the object does not exist. Raises Unschedulable if it cannot be read, or its kind is not mirrored."""
    record_key = keys.observed_key(kind.kind, key)
    context.reads.add(record_key)
    if record := context.state.unreadable.get(record_key):
        raise unreadable(record)
    found = context.state.objects(kind).get(key) or context.supplied.get((kind.kind, key))
    if isinstance(found, kind):
        return found
    require_mirrored(context.state, kind)
    return None


def all_objects(context: Context, kind: type[K]) -> dict[str, K]:
    """Like `find_object`, for every object of an untyped kind, by namespace/name."""
    found = known_objects(context, kind)
    if not found:
        require_mirrored(context.state, kind)
    return found


def known_objects(context: Context, kind: type[K]) -> dict[str, K]:
    """Like `all_objects`, but a kind that is not mirrored is no error."""
    depend_on_kind(context, kind)
    return {**supplied_objects(context, kind), **context.state.objects(kind)}


def supplied_objects(context: Context, kind: type[K]) -> dict[str, K]:
    return {obj.meta.key: obj for obj in context.supplied.values() if type(obj) is kind}


def depend_on_kind(context: Context, kind: type[KubeObject]) -> None:
    """Record that the decision relies on all objects of the kind. Raises Unschedulable if one cannot be read."""
    context.reads.add(kind_key(kind.kind))
    if records := [record for record in context.state.unreadable.values() if record.kind == kind.kind]:
        raise unreadable(min(records, key=lambda record: record.key))


def require_mirrored(state: ClusterState, kind: type[KubeObject]) -> None:
    """Raise Unschedulable if the cluster has a mirror that does not list this kind."""
    settings = state.settings
    if settings.mirrored and kind.kind in OPTIONAL_KINDS and kind.kind not in settings.mirrored_kinds:
        fix = "`moorage sync` must be up to date, and it or `--live` needs permission to list that kind"
        raise Unschedulable(Cause(CauseCode.MISSING_OBJECT, kind.kind, f"{kind.kind} is not mirrored; {fix}"))


def kind_key(kind: str) -> str:
    """The conflict key that is written when an object of an untyped kind comes, goes or changes its spec."""
    return f"specs/{kind}"


def unreadable(record: Unreadable, preface: str = "") -> Unschedulable:
    return Unschedulable(Cause(CauseCode.UNREADABLE_OBJECT, f"{record.kind} {record.key}", preface + explain(record)))
