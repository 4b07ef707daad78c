"""The PodGroup of the coscheduling plugin in kubernetes-sigs/scheduler-plugins."""

from __future__ import annotations

from collections.abc import Mapping

from moorage_server.manifests.resources import in_units, read_resource_list
from moorage_server.model.custom_resources import CoschedulingPodGroup
from moorage_server.model.pods import Pod
from moorage_server.model.quantity import format_comparable
from moorage_server.model.resources import PODS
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
        group = gang.declared(group_of_pods("", gang.members, spec.integer("minMember", default=0)))
        min_resources = read_resource_list(spec.child("minResources"), left_out=(PODS,))
        if gang.pending and len(gang.members) >= group.min_pods:
            group.impossible_because = _resource_shortage(gang, min_resources, max(group.min_pods, 1))
        return group


def _resource_shortage(gang: MarkedGang, min_resources: Mapping[str, int], min_members: int) -> str:
    """Why the cluster as a whole has less free than minResources. Empty if it has enough.

    As in coscheduling, what the gang's own members take counts as free.
    """
    state = gang.context.state
    for resource, millis in min_resources.items():
        wanted = in_units(resource, millis)
        requests = [(dict(member.pod.requests).get(resource, 0), member) for member in gang.members]
        # If any placement takes this much anyway, the search says better what is missing, and plans can provide it.
        if sum(sorted(amount for amount, _ in requests)[:min_members]) >= wanted:
            continue
        free = sum(state.resources.free(resource)[state.nodes.alive].tolist())
        free += sum(amount for amount, member in requests if member.node and not member.succeeded)
        if free < wanted:
            needs, has = format_comparable(resource, wanted, free)
            return f"{gang.title} needs {needs} of {resource} by its minResources, and the cluster has {has} free"
    return ""
