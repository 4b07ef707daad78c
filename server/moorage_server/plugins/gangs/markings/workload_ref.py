"""The Workload of Kubernetes 1.35, which lists the pod groups that pods name in spec.workloadRef."""

from __future__ import annotations

from moorage_server.manifests.policies import read_minimum
from moorage_server.model.custom_resources import Workload
from moorage_server.model.errors import quote
from moorage_server.model.pods import Pod
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.markings.base import MarkedGang, Marking
from moorage_server.plugins.gangs.members import group_of_pods


class WorkloadRef(Marking):
    noun, key_prefix, built_in = "pod group", "workload/", True

    def gang_name(self, pod: Pod) -> str:
        return "/".join(pod.workload_ref)

    def read(self, gang: MarkedGang) -> Group | None:
        workload, name, *_ = gang.sample.workload_ref
        spec = gang.spec(Workload, workload)
        spec.allow_only({"controllerRef", "podGroups"})
        entry = next((each for each in spec.children("podGroups") if each.text("name") == name), None)
        if entry is None:
            spec.refuse("podGroups", f"has no {quote(name)}", "correct the pod's spec.workloadRef.podGroup")
            return None
        entry.allow_only({"name", "policy"})
        minimum = read_minimum(entry.child("policy"), "minCount")
        return None if minimum is None else gang.declared(group_of_pods("", gang.members, minimum))
