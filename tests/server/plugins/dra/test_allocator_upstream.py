"""Runs Kubernetes' own allocator test cases, and a set of hard searches, against the device index."""

import pytest

from moorage_server.manifests import read_allocation
from moorage_server.model.errors import InvalidInput
from moorage_server.model.features import Feature
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.plugins.dra.index.devices import DevicesNotFound
from tests.support.device_cluster import DeviceCluster, allocation_json, typed
from tests.support.shared import shared_cases

pytestmark = pytest.mark.shared

MENTIONS = {
    "all-breaks-constraint": "breaks matchAttribute",
    "feature-disabled": "switched off",
    "incomplete-pool": "is incomplete",
    "invalid-pool": "pool ",
    "selector-compile": "invalid selector",
    "selector-runtime": "failed",
    "too-many-devices": "at most 32",
    "unknown-class": "does not exist",
}


def made_valid(claim):
    """Fix the mistakes in Kubernetes' test table that its API server would reject but its allocator ignores."""
    requests = claim["spec"]["devices"].get("requests", [])
    for request in requests:
        if request.get("exactly", {}).get("allocationMode") == "All":
            request["exactly"].pop("count", None)
    for items in (requests, *[request.get("firstAvailable", []) for request in requests]):
        for index, item in enumerate(items):
            if item["name"] in [earlier["name"] for earlier in items[:index]]:
                item["name"] += "-again"
    return claim


def comparable(allocation):
    for result in allocation["devices"].get("results") or []:
        result["shareID"] = "shareID" in result
    return {key: value for key, value in allocation.items() if value is not None}


def answer(case, off):
    """The allocations, None if the claims do not fit, or the text of an error."""
    node, claims = case["node"]["metadata"]["name"], [typed(made_valid(claim)) for claim in case["claims"]]
    cluster = DeviceCluster(case["node"], *case["objects"], off=off, minor=36)
    try:
        demand = cluster.demand(*claims)
    except (CannotEvaluate, Unschedulable) as error:
        return str(error)
    kept, may_fail = cluster.filtered_nodes(*claims), cluster.index.may_abort(demand)
    try:
        found = cluster.search(*claims, node=node)
    except CannotEvaluate as error:
        assert (kept, may_fail) == ([node], True)
        return str(error)
    if isinstance(found, DevicesNotFound):
        assert cluster.explain(*claims, node=node)[0].startswith("claim ")
        return found.problem or None
    assert kept == [node]
    allocations = cluster.allocate(*claims, node=node)
    for allocation in allocations:
        assert read_allocation(allocation_json(allocation)).node_selector == allocation.node_selector
    return [comparable(allocation_json(allocation)) for allocation in allocations] or None


@pytest.mark.parametrize("features", ["its own", "all"])
def test_every_allocator_case_of_kubernetes(features):
    cases = shared_cases("upstream", "allocator.jsonl.gz")
    assert len(cases) == 219
    wrong = {}
    for case in cases:
        off = [feature for feature in Feature if feature not in case["features"]] if features == "its own" else []
        expected = case["expect"] if features == "its own" else case.get("expect_all_features", case["expect"])
        try:
            got = answer(case, off)
        except InvalidInput as error:
            if case["api_valid"] or "error" not in expected:
                wrong[case["name"]] = str(error)
            continue
        if "error" in expected:
            right = isinstance(got, str) and MENTIONS[case["error_kind"]] in got
        else:
            right = got == ([comparable(allocation) for allocation in expected["allocations"] or []] or None)
        if not right:
            wrong[case["name"]] = got
    assert wrong == {}


def test_every_hard_search_for_devices():
    cases = [case for case in shared_cases("hard.jsonl.gz") if case["topic"] == "devices"]
    assert len(cases) == 30
    for case in cases:
        ((step,), cluster) = case["steps"], DeviceCluster(*case["objects"])
        (expected,), (node,) = step["expect"], cluster.table.by_name
        claims = [typed(each) for each in step["reserve"] if each["kind"] == "ResourceClaim"]
        fits = cluster.allocate(*claims, node=node) is not None
        assert fits == (expected["outcome"] == "PLACED"), case["name"]
        if not fits:
            assert cluster.explain(*claims, node=node)[0].startswith("claim pod-0-claim-"), case["name"]
