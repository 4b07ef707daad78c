"""The replicas of a LeaderWorkerSet, each of which is a gang of one leader and its followers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import msgspec

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.workloads.leader_worker_set import follower_pods
from moorage_server.model.base import Json, object_key
from moorage_server.model.custom_resources import LeaderWorkerSet
from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import Unschedulable, missing_object
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.lookup import find_object
from moorage_server.plugins.gangs.markings.base import MarkedGang, Marking
from moorage_server.plugins.gangs.markings.controllers import LWS, in_order
from moorage_server.plugins.gangs.markings.pod_values import agreeing, count, level
from moorage_server.plugins.gangs.markings.templates import check_count, placeholder
from moorage_server.plugins.gangs.members import group_of_groups, group_of_pods, split

_NAME, _GROUP_INDEX, _GROUP_KEY, _WORKER_INDEX = (
    LWS + each for each in ("name", "group-index", "group-key", "worker-index")
)
_SIZE, _EXCLUSIVE, _SUBGROUP_EXCLUSIVE = LWS + "size", LWS + "exclusive-topology", LWS + "subgroup-exclusive-topology"


class LeaderWorkerSets(Marking):
    noun, key_prefix = "LeaderWorkerSet replica", "lws/"
    labels = (_GROUP_INDEX,)

    def gang_name(self, pod: Pod) -> str:
        labels = pod.meta.labels
        return f"{labels[_NAME]}-{labels[_GROUP_INDEX]}" if _NAME in labels else ""

    def read(self, gang: MarkedGang) -> Group:
        """Exclusive topology is a required level here. The pods' own anti-affinity keeps other replicas out."""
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
        if leader is None or (missing := count(leader, _SIZE) - len(gang.members)) <= 0:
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
            check_count(missing, gang.title)
            followers = follower_pods(owner, leader)
        except InvalidInput as error:
            raise error.about(f"LeaderWorkerSet {key}") from None
        present = {self.slot(member.pod) for member in gang.members}
        absent = [pod for pod in followers if self.slot(pod) not in present][:missing]
        return [placeholder(pod.meta.name, _template(pod, leader), leader) for pod in absent]

    def slot(self, pod: Pod) -> Hashable:
        return pod.meta.labels.get(_WORKER_INDEX)


def _template(follower: Pod, leader: Pod) -> Json:
    """The follower with its leader's group key, also in its affinity, and without the volumes that are made for it."""
    own_key = follower.meta.labels[_GROUP_KEY]
    text = msgspec.json.encode(follower.document()).decode()
    template: Json = msgspec.json.decode(text.replace(own_key, leader.meta.labels.get(_GROUP_KEY, own_key)))
    template["metadata"]["annotations"][_SIZE] = leader.meta.annotations[_SIZE]
    made = {each.name for each in follower.volumes if each.claim == f"{each.name}-{follower.meta.name}"}
    if made:
        template["spec"]["volumes"] = [each for each in template["spec"]["volumes"] if each["name"] not in made]
    return template
