"""The replicas of a LeaderWorkerSet, each of which is a gang of one leader and its followers."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import msgspec

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.workloads.leader_worker_set import follower_objects
from moorage_server.manifests.workloads.pod_parts import claim_volume
from moorage_server.model.base import Json, object_key
from moorage_server.model.custom_resources import LeaderWorkerSet
from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import Unschedulable, missing_object
from moorage_server.model.storage import PersistentVolumeClaim, StorageClass, default_class
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.lookup import find_object
from moorage_server.plugins.gangs.markings.base import MarkedGang, Marking
from moorage_server.plugins.gangs.markings.controllers import LWS, in_order
from moorage_server.plugins.gangs.markings.placeholders import check_placeholder_count, placeholder
from moorage_server.plugins.gangs.markings.pod_values import agreeing, count, level, malformed
from moorage_server.plugins.gangs.members import group_of_groups, group_of_pods, split

_NAME, _GROUP_INDEX, _GROUP_KEY, _WORKER_INDEX = (
    LWS + each for each in ("name", "group-index", "group-key", "worker-index")
)
_SIZE, _EXCLUSIVE, _SUBGROUP_EXCLUSIVE = LWS + "size", LWS + "exclusive-topology", LWS + "subgroup-exclusive-topology"


class LeaderWorkerSets(Marking):
    noun, key_prefix = "LeaderWorkerSet replica", "lws/"
    labels = (_GROUP_INDEX, _GROUP_KEY)
    annotations = (_SIZE,)

    def gang_name(self, pod: Pod) -> str:
        """A pod with a size whose labels name no replica is a gang by itself, which `read` refuses."""
        return _replica_name(pod) or (f"Pod/{pod.meta.name}" if _SIZE in pod.meta.annotations else "")

    def read(self, gang: MarkedGang) -> Group:
        """Exclusive topology is a required level here. The pods' own anti-affinity keeps other replicas out."""
        if not _replica_name(gang.sample):
            fix = f"add the label {_GROUP_KEY}, or both {_NAME} and {_GROUP_INDEX}"
            raise malformed(gang.sample, _SIZE, "belongs to no replica", fix)
        size = count(agreeing(gang.declaring, _SIZE), _SIZE)
        members = in_order(gang.members)
        levels, sublevels = (
            gang.label_levels(next(filter(None, (level(member.pod, key) for member in members)), ""))
            for key in (_EXCLUSIVE, _SUBGROUP_EXCLUSIVE)
        )
        if sublevels.required is None:
            return gang.declared(group_of_pods("", members, size, levels))
        subgroups = [
            group_of_pods(f"subgroup {index}", part, None, sublevels) if index else group_of_pods("the leader", part)
            for index, part in split(members, lambda pod: pod.meta.labels.get(LWS + "subgroup-index")).items()
        ]
        return gang.declared(group_of_groups("", subgroups, size, levels))

    def placeholders(self, gang: MarkedGang, groups: Sequence[Group]) -> list[Pod]:
        leader = next((pod for pod in gang.pending if pod.meta.labels.get(_WORKER_INDEX) == "0"), None)
        if leader is None or _NAME not in leader.meta.labels:
            return []
        if (missing := count(leader, _SIZE) - len(gang.members)) <= 0:
            return []
        key = object_key(leader.meta.namespace, leader.meta.labels[_NAME])
        owner, is_exclusive = find_object(gang.context, LeaderWorkerSet, key), _EXCLUSIVE in leader.meta.annotations
        if owner is None:
            if is_exclusive:
                raise Unschedulable(missing_object(LeaderWorkerSet.kind, key))
            return []
        try:
            startup = Fields(owner.document()).child("spec").text("startupPolicy")
            # Otherwise the followers are created at once, and the leader waits for them.
            if not (is_exclusive or _EXCLUSIVE in owner.meta.annotations or startup == "LeaderReady"):
                return []
            check_placeholder_count(missing, gang.title)
            objects = follower_objects(owner, leader)
        except InvalidInput as error:
            raise error.about(f"LeaderWorkerSet {key}") from None
        present = {self.slot(member.pod) for member in gang.members}
        absent = [pod for pod in objects if isinstance(pod, Pod) and self.slot(pod) not in present][:missing]
        claims = {each.meta.name: each for each in objects if isinstance(each, PersistentVolumeClaim)}
        return [placeholder(pod.meta.name, _template(pod, leader, claims, gang.context), leader) for pod in absent]

    def slot(self, pod: Pod) -> Hashable:
        return pod.meta.labels.get(_WORKER_INDEX)


def _replica_name(pod: Pod) -> str:
    labels = pod.meta.labels
    if _NAME in labels and _GROUP_INDEX in labels:
        return f"{labels[_NAME]}-{labels[_GROUP_INDEX]}"
    return labels.get(_GROUP_KEY, "")


def _template(follower: Pod, leader: Pod, claims: Mapping[str, PersistentVolumeClaim], context: Context) -> Json:
    """The follower with its leader's group key, also in its affinity. `claims` are those of volumeClaimTemplates."""
    own_key = follower.meta.labels[_GROUP_KEY]
    text = msgspec.json.encode(follower.document()).decode()
    template: Json = msgspec.json.decode(text.replace(own_key, leader.meta.labels.get(_GROUP_KEY, own_key)))
    template["metadata"]["annotations"][_SIZE] = leader.meta.annotations[_SIZE]
    for volume in follower.volumes:
        if claim := claims.get(volume.claim):
            others = [each for each in template["spec"]["volumes"] if each["name"] != volume.name]
            template["spec"]["volumes"] = [*others, *_placeholder_volumes(volume.name, claim, context)]
    return template


def _placeholder_volumes(name: str, claim: PersistentVolumeClaim, context: Context) -> list[Json]:
    """The volume, if any, that limits a placeholder's nodes as this claim from a template will limit the follower's."""
    if claim.meta.key in context.state.objects(PersistentVolumeClaim):
        return [claim_volume(name, claim.meta.name)]
    classes, class_name = context.state.objects(StorageClass), claim.spec.storage_class
    storage_class = default_class(classes.values()) if class_name is None else classes.get(class_name)
    # A class that is named but missing keeps the volume, so that the refusal names it.
    if not (storage_class.waits_for_consumer if storage_class else class_name):
        # Its volume is chosen without regard to the pod's node, and only once the claim exists.
        return []
    return [{"name": name, "ephemeral": {"volumeClaimTemplate": {"spec": claim.document()["spec"]}}}]
