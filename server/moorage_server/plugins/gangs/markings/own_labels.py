"""Moorage's own label and annotations, for pods that no other scheduler has marked."""

from __future__ import annotations

from moorage_server.model.pods import Pod
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.markings.base import MarkedGang, Marking
from moorage_server.plugins.gangs.markings.pod_values import agreeing, count, level
from moorage_server.plugins.gangs.members import group_of_pods

_LABEL, _SIZE, _TOPOLOGY = "moorage/gang", "moorage/gang-size", "moorage/gang-topology"


class OwnLabels(Marking):
    noun, key_prefix = "gang", "moorage/"
    labels = (_LABEL,)

    def gang_name(self, pod: Pod) -> str:
        """A PodGroup takes precedence."""
        return "" if pod.group else pod.meta.labels[_LABEL]

    def read(self, gang: MarkedGang) -> Group:
        pod = agreeing(gang.declaring, _SIZE, _TOPOLOGY)
        levels = gang.label_levels(level(pod, _TOPOLOGY) if pod.meta.annotations.get(_TOPOLOGY) else "")
        return gang.declared(group_of_pods("", gang.members, count(pod, _SIZE), levels))
