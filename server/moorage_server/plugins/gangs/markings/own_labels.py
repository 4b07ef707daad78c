"""Moorage's own label and annotations, for pods that no other scheduler has marked."""

from __future__ import annotations

from moorage_server.model.pods import Pod
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.markings.base import MarkedGang, Marking
from moorage_server.plugins.gangs.markings.pod_values import agreeing, count, level, malformed
from moorage_server.plugins.gangs.members import group_of_pods

_LABEL, _SIZE, _TOPOLOGY = "moorage/gang", "moorage/gang-size", "moorage/gang-topology"


class OwnLabels(Marking):
    noun, key_prefix = "gang", "moorage/"
    labels = (_LABEL,)
    annotations = (_SIZE, _TOPOLOGY)

    def gang_name(self, pod: Pod) -> str:
        """A PodGroup takes precedence. A pod that lacks the label is a gang by itself, which `read` refuses."""
        return "" if pod.group else pod.meta.labels.get(_LABEL, f"Pod/{pod.meta.name}")

    def read(self, gang: MarkedGang) -> Group:
        if _LABEL not in gang.sample.meta.labels:
            key = _SIZE if _SIZE in gang.sample.meta.annotations else _TOPOLOGY
            raise malformed(gang.sample, key, f"is given without the label {_LABEL}", "add it, with the gang's name")
        pod = agreeing(gang.declaring, _SIZE, _TOPOLOGY)
        levels = gang.label_levels(level(pod, _TOPOLOGY) if pod.meta.annotations.get(_TOPOLOGY) else "")
        return gang.declared(group_of_pods("", gang.members, count(pod, _SIZE), levels))
