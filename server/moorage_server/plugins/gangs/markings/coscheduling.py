"""The PodGroup of the coscheduling plugin in kubernetes-sigs/scheduler-plugins."""

from __future__ import annotations

from moorage_server.model.custom_resources import CoschedulingPodGroup
from moorage_server.model.pods import Pod
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.markings.base import MarkedGang, Marking
from moorage_server.plugins.gangs.members import group_of_pods

_LABEL = "scheduling.x-k8s.io/pod-group"


class Coscheduling(Marking):
    noun, key_prefix = "coscheduling PodGroup", "coscheduling/"
    labels = (_LABEL,)

    def gang_name(self, pod: Pod) -> str:
        return pod.meta.labels[_LABEL]

    def read(self, gang: MarkedGang) -> Group:
        spec = gang.spec(CoschedulingPodGroup)
        spec.allow_only({"minMember", "minResources", "scheduleTimeoutSeconds"})
        return gang.declared(group_of_pods("", gang.members, spec.integer("minMember", default=0)))
