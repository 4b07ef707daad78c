"""A JobSet with exclusive topology, whose Jobs get their other pods only after their first one, the leader, is bound.

The JobSet's own labels set no minimum. If its pods are in a gang by another marking, that could never become complete,
so the members that it lacks are taken to be copies of the leaders.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.markings.base import MarkedGang, Marking
from moorage_server.plugins.gangs.markings.controllers import COMPLETION_INDEX, JOB_SET, index_of, role_of
from moorage_server.plugins.gangs.markings.placeholders import check_placeholder_count, placeholder
from moorage_server.plugins.gangs.markings.pod_values import level, whole_number
from moorage_server.plugins.gangs.members import group_of_groups, group_of_pods, split

_EXCLUSIVE, _BY_SELECTOR = f"alpha.{JOB_SET}exclusive-topology", f"alpha.{JOB_SET}node-selector"


class ExclusiveJobSet(Marking):
    noun, key_prefix = "JobSet", "jobset/"
    annotations = (_EXCLUSIVE,)

    def gang_name(self, pod: Pod) -> str:
        return "" if _BY_SELECTOR in pod.meta.annotations else pod.meta.labels.get(JOB_SET + "jobset-name", "")

    def read(self, gang: MarkedGang) -> Group | None:
        """Each Job keeps to one domain. The pods' affinity says the same, but the search is faster with a level."""
        jobs = []
        for (role, index), members in split(gang.members if gang.pending else (), _job).items():
            # A lone leader would get the tightest domain, which leaves no room for its followers.
            if sum(member.is_pending for member in members) > 1:
                levels = gang.label_levels(level(members[0].pod, _EXCLUSIVE))
                jobs.append(group_of_pods(f"Job {role}-{index}", members, 0, levels))
        return gang.declared(group_of_groups("", jobs, min_subgroups=0)) if jobs else None

    def placeholders(self, gang: MarkedGang, groups: Sequence[Group]) -> list[Pod]:
        jobs = split(gang.members, _job)
        alone = {pod.meta.key for pod in gang.pending if index_of(pod) == 0 and len(jobs[_job(pod)]) == 1}
        # Until every Job has a pod, it is not known how many of the missing members belong to each.
        roles = {role_of(member.pod): member.pod for member in gang.members}
        replicas = (whole_number(pod.meta.labels.get(JOB_SET + "replicatedjob-replicas")) for pod in roles.values())
        if not alone or len(jobs) < sum(filter(None, replicas)):
            return []
        placeholders: dict[str, Pod] = {}
        for group in groups:
            pods = group.all_pods
            leaders = [pod for pod in pods if pod.meta.key in alone]
            missing = group.min_pods - group.already_counted - len(pods)
            if leaders and missing > 0:
                placeholders |= {pod.meta.key: pod for pod in _followers(leaders, missing, group.name)}
        return list(placeholders.values())

    def slot(self, pod: Pod) -> Hashable:
        return _job(pod), index_of(pod)


def _job(pod: Pod) -> tuple[str, str | None]:
    return role_of(pod), pod.meta.labels.get(JOB_SET + "job-index")


def _followers(leaders: Sequence[Pod], missing: int, gang: str) -> Iterator[Pod]:
    check_placeholder_count(missing, gang)
    if len(set(map(role_of, leaders))) > 1 or missing % len(leaders):
        raise CannotEvaluate(
            f"{gang} lacks {missing} members that {_EXCLUSIVE} delays until their leaders are bound, and it is not "
            "known which Jobs they belong to; give each replicated Job a gang of its own, which needs all its pods"
        )
    for leader in leaders:
        for index in range(1, missing // len(leaders) + 1):
            template = leader.document()
            for part in ("labels", "annotations"):
                template["metadata"][part][COMPLETION_INDEX] = str(index)
            yield placeholder(f"{leader.meta.name[:200].rstrip('.')}-{index}", template, leader)
