"""docs/reference/manifests.md says how each field of a pod is treated. These tests keep that true."""

import re

import pytest

from moorage_server.manifests import POD_SPEC_FIELDS
from tests.support.answers import outcome
from tests.support.objects import HOSTNAME, a_node, a_pod
from tests.support.paths import ROOT

PAGE = ROOT / "docs/reference/manifests.md"
ROWS = re.findall(r"^\| (`.+?`) \| (evaluated|scored|refused|irrelevant) \|", PAGE.read_text(), re.MULTILINE)
DOCUMENTED = {field: treatment for fields, treatment in ROWS for field in re.findall(r"`(.+?)`", fields)}

NOWHERE = {"matchExpressions": [{"key": "absent", "operator": "Exists"}]}
EVERYONE = {"topologyKey": HOSTNAME, "labelSelector": {}}
GREEDY = [{"name": "greedy", "image": "app", "resources": {"requests": {"cpu": "99"}}}]
LISTENING = [{"name": "main", "image": "app", "ports": [{"containerPort": 80}]}]
OCI_PROFILE = {"seccompProfile": {"type": "OCI"}}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# For each evaluated field, a value that keeps a pod off the node, and what else that takes.
BLOCKING = {
    "containers": {"containers": GREEDY},
    "initContainers": {"initContainers": GREEDY},
    "resources": {"resources": {"requests": {"cpu": "99"}}},
    "overhead": {"overhead": {"cpu": "99"}},
    "runtimeClassName": {"runtimeClassName": "absent"},
    "nodeName": {"nodeName": "absent"},
    "nodeSelector": {"nodeSelector": {"absent": "x"}},
    "affinity": {"affinity": {"podAntiAffinity": {REQUIRED: [EVERYONE]}}},
    "tolerations": {"tolerations": []},
    "topologySpreadConstraints": {
        "topologySpreadConstraints": [{"topologyKey": "absent", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]
    },
    "hostNetwork": {"hostNetwork": True, "containers": LISTENING},
    "hostUsers": {"hostUsers": False, "hostNetwork": True},
    "podNetwork": {"podNetwork": "Isolated"},
    "securityContext": {"securityContext": OCI_PROFILE},
    "ephemeralContainers": {"ephemeralContainers": [{"name": "debug", "securityContext": OCI_PROFILE}]},
    "volumes": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "absent"}}]},
    "resourceClaims": {"resourceClaims": [{"name": "c", "resourceClaimName": "absent"}]},
    "schedulingGates": {"schedulingGates": [{"name": "wait"}]},
    "schedulingGroup": {"schedulingGroup": {"podGroupName": "absent"}},
    "workloadRef": {"workloadRef": {"name": "absent", "podGroup": "g"}},
    "priorityClassName": {"priorityClassName": "absent"},
}
ELSEWHERE = {"priority", "preemptionPolicy", "schedulerName"}
"""Evaluated by preemption and Snapshot, whose own tests cover them."""


def fields_treated_as(treatment):
    return sorted(field for field, documented in DOCUMENTED.items() if documented == treatment)


@pytest.fixture
def decide(api):
    api.apply([a_node("n", taints=[{"key": "t", "effect": "NoSchedule"}]), a_pod("x", nodeName="n", ports=[80])])

    def decide(spec):
        pod = a_pod("a", tolerations=[{"key": "t", "operator": "Exists"}])
        pod["spec"] |= spec
        return api.allocate(pod, candidates=1).decisions[0]

    assert outcome(decide({})) == "PLACED"
    return decide


def test_the_page_lists_exactly_the_fields_that_the_reader_knows():
    assert {field: treatment for field, treatment in DOCUMENTED.items() if "." not in field} == dict(POD_SPEC_FIELDS)


def test_each_evaluated_field_can_keep_a_pod_off_a_node(decide):
    assert fields_treated_as("evaluated") == sorted(BLOCKING.keys() | ELSEWHERE)
    assert [field for field, spec in BLOCKING.items() if outcome(decide(spec)) == "PLACED"] == []


@pytest.mark.parametrize("field", fields_treated_as("scored"))
def test_a_scored_field_adds_a_part_and_rules_nothing_out(api, decide, field):
    api.apply(a_node("empty"))
    _, side, preferred = field.split(".")
    term = {"preference": NOWHERE} if side == "nodeAffinity" else {"podAffinityTerm": EVERYONE}
    (candidate,) = decide({"affinity": {side: {preferred: [{"weight": 1, **term}]}}}).candidates
    assert set(candidate.parts) == {"spread", "node-affinity" if side == "nodeAffinity" else "pod-affinity"}


@pytest.mark.parametrize("field", [*fields_treated_as("refused"), "fieldOfALaterRelease"])
def test_a_refused_field_is_an_error_that_names_it(decide, field):
    decision = decide({field: {"name": "x"}})
    assert (outcome(decision), f"spec.{field}" in decision.message) == ("ERROR", True)
