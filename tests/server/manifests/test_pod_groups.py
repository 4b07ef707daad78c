"""A PodGroup is read in every version, and what Moorage cannot honour stops only that group's pods."""

import pytest

from tests.support.answers import fits, outcome, outcomes
from tests.support.objects import a_node, a_pod, manifest

NEWER = {"workloadRef": {"workloadName": "w", "templateName": "t"}, "disruptionMode": {"single": {}}}
FIELDS = {"v1alpha2": {"disruptionMode": "Pod"}, "v1alpha3": NEWER, "v1beta1": NEWER}


def a_group(version="v1beta1", **spec):
    spec = {"schedulingPolicy": {"gang": {"minCount": 2}}, **FIELDS[version], **spec}
    return manifest(f"scheduling.k8s.io/{version}", "PodGroup", "train", "default", spec=spec)


def members(cpu):
    return [a_pod(name, cpu, schedulingGroup={"podGroupName": "train"}) for name in "ab"]


@pytest.mark.parametrize("version", FIELDS)
def test_each_version_makes_a_gang(api, version):
    api.apply([a_node("n", cpu="8"), a_group(version)])
    assert fits(api, *members("4"))
    assert outcomes(api.allocate(members("5"))) == ["UNSCHEDULABLE"] * 2


@pytest.mark.parametrize(
    ("path", "spec"),
    [
        ("spec.disruptionMode.later", {"disruptionMode": {"later": {}}}),
        ("spec.schedulingPolicy.later", {"schedulingPolicy": {"later": {}}}),
    ],
)
def test_what_cannot_be_honoured_is_named_for_the_groups_pods_only(api, path, spec):
    api.apply([a_node("n"), a_group(**spec)])
    member, other = api.allocate([members("1")[0], a_pod("other")]).decisions
    assert (outcome(member), path in member.message, outcome(other)) == ("ERROR", True, "PLACED")
