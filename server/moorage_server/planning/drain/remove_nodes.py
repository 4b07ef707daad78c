"""Take nodes out of a fork, and work out what must then be placed again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from moorage_server.model.base import object_key
from moorage_server.model.claims import ResourceClaim
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PodGroup
from moorage_server.model.reasons import CannotEvaluate
from moorage_server.planning.drain.eviction_rules import Block, Blocker, stays
from moorage_server.planning.replacement_pods import pending_manifest, pod_from
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra import consumers
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.volumes.columns import reach_mask
from moorage_server.plugins.volumes.index import VolumeIndex
from moorage_server.plugins.volumes.matching import is_owned_by, reach_of
from moorage_server.scheduler.demand import Demand, Gang
from moorage_server.scheduler.eviction import evict_all, observed_claims
from moorage_server.scheduler.placement import place_all
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.node_table import NodeState, PodInfo


@dataclass(slots=True)
class Vacated:
    pods: list[Pod] = field(default_factory=list)
    """The replacements."""
    origins: dict[str, PodInfo] = field(default_factory=dict)
    """What each replaces, by pod key."""
    blockers: list[tuple[str, Blocker]] = field(default_factory=list)
    """With the node. Their pods have no replacement."""


def vacate(nodes: Sequence[NodeState], waived: Collection[Block], context: Context) -> Vacated:
    state, leaving = context.state, {node.name: node.existing for node in nodes}
    residents = [resident for node in nodes for _, resident in sorted(node.pods.items())]
    claims = [observed_claims(state, resident.pod) for resident in residents]
    evict_all(state, [(resident.pod.meta.key, resident.pod.meta.uid) for resident in residents])
    for node in leaving.values():
        state.put(keys.key_of(node), None)
    for resident, used in zip(residents, claims, strict=True):
        _delete_owned(state, resident.pod, used)
    vacated = Vacated()
    for resident, used in zip(residents, claims, strict=True):
        # A pod may be held while an older one of its name is still bound, and only one of them comes back.
        if not stays(resident) and resident.pod.meta.key not in vacated.origins:
            vacated.origins[resident.pod.meta.key] = resident
            _replace(state, resident, used, waived, vacated)
    _keep_gangs_together(vacated, leaving, context)
    return vacated


def _delete_owned(state: ClusterState, pod: Pod, claims: Sequence[ResourceClaim]) -> None:
    """What was made from the pod's templates is made afresh for its replacement."""
    named = {entry.claim for entry in pod.claims}
    for claim in claims:
        if claim.meta.name not in named and (consumers.owned_by(claim, pod) or not claim.meta.owners):
            state.put(keys.key_of(claim), None)
    for volume in pod.volumes:
        made = (
            state.index(VolumeIndex).claims.get(object_key(pod.meta.namespace, volume.claim))
            if volume.template
            else None
        )
        if made is not None and is_owned_by(made, pod):
            state.put(keys.key_of(made), None)


def _replace(
    state: ClusterState, resident: PodInfo, used: Sequence[ResourceClaim], waived: Collection[Block], into: Vacated
) -> None:
    pod, blockers, lost = resident.pod, [], []
    for name, volume in _stranded_volumes(state, pod):
        lost.append(name)
        blockers.append(Blocker(Block.LOCAL_VOLUME, pod, volume, f"no node that remains can reach its volume {volume}"))
    for claim in _stranded_claims(state, used):
        if Block.SHARED_CLAIM in waived:
            state.put(keys.key_of(claim), consumers.deallocate(claim))
        users = ", ".join(each.name for each in claim.reserved_for[:3]) or "a pod on another node"
        message = f"claim {claim.meta.key} is tied to the node, and is also used by {users}"
        blockers.append(Blocker(Block.SHARED_CLAIM, pod, claim.meta.key, message))
    if not (blockers := [each for each in blockers if each.code not in waived]):
        try:
            manifest = pending_manifest(pod, placed=resident.hold is None, without_volumes=lost)
            into.pods.append(pod_from(manifest, pod.meta.name))
        except CannotEvaluate as error:
            blockers.append(Blocker(Block.NO_PLACE, pod, "", str(error)))
    into.blockers += [(resident.node, each) for each in blockers]


def _stranded_volumes(state: ClusterState, pod: Pod) -> Iterator[tuple[str, str]]:
    """The pod's name for each, and the PersistentVolume's."""
    for each in pod.volumes:
        claim = state.index(VolumeIndex).claim(object_key(pod.meta.namespace, each.claim)) if each.claim else None
        volume = state.index(VolumeIndex).volumes.get(claim.spec.volume) if claim is not None else None
        if volume is not None and volume.affinity is not None:
            reaching = reach_mask(reach_of(volume.affinity), state.nodes, state.masks) & state.nodes.alive
            if not reaching.any():
                yield each.name, volume.meta.name


def _stranded_claims(state: ClusterState, used: Sequence[ResourceClaim]) -> Iterator[ResourceClaim]:
    for claim in filter(None, (state.index(ClaimIndex).observed.get(each.meta.key) for each in used)):
        selector = claim.allocation.node_selector if claim.allocation else None
        if selector is not None and not (state.masks.selector(selector) & state.nodes.alive).any():
            yield claim


def _keep_gangs_together(vacated: Vacated, nodes: Mapping[str, Node], context: Context) -> None:
    """The members of a gang with a topology key stay in its domain, unless the whole gang moves."""
    state, gangs = context.state, defaultdict(list)
    for index, pod in enumerate(vacated.pods):
        origin = vacated.origins[pod.meta.key]
        group = state.objects(PodGroup).get(object_key(pod.meta.namespace, pod.group)) if pod.group else None
        if group is not None and group.topology_key:
            gangs[group.meta.key, "", group.topology_key].append(index)
        elif origin.hold is not None and (reservation := state.holds.reservations.get(origin.hold.reservation)):
            for gang in reservation.gangs:
                if gang.topology_key and gang.pod_group in ("", object_key(pod.meta.namespace, pod.group)):
                    gangs["", reservation.id, gang.topology_key].append(index)
    for (group_key, reservation_id, label), indexes in gangs.items():
        members = [vacated.pods[index] for index in indexes]
        domain = nodes[vacated.origins[members[0].meta.key].node].meta.labels.get(label)
        if not (_has_placed_members(state, group_key) if group_key else state.holds.count_in(reservation_id)):
            with state.fork():
                outcomes = place_all(Demand(members, gang=None if group_key else Gang(label)), context).gangs
            domain = next((each.domain for each in outcomes if each.fitted == len(members)), domain)
        for index, pod in zip(indexes, members, strict=True):
            vacated.pods[index] = pod if domain is None else _pinned(pod, label, domain)


def _has_placed_members(state: ClusterState, group_key: str) -> bool:
    pods = (resident.pod for node in state.nodes.by_name.values() for resident in node.pods.values())
    return any(pod.group and object_key(pod.meta.namespace, pod.group) == group_key for pod in pods)


def _pinned(pod: Pod, label: str, value: str) -> Pod:
    manifest = pod.document()
    manifest["spec"]["nodeSelector"] = {label: value, **dict(pod.choice.selector)}
    return pod_from(manifest, pod.meta.name)
