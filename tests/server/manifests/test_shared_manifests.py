"""Every real file and every recorded object is read, and reads the same from its stored form."""

import random
import runpy

import pytest

from moorage_server.manifests import Skipped, parse_text, read_demand, read_object, unpack_object
from moorage_server.model.errors import InvalidInput
from tests.support.objects import DRA, a_claim, a_request, a_slice
from tests.support.shared import shared_cases, shared_path

pytestmark = pytest.mark.shared

FAMILIES = ("resources", "selectors", "ports", "volumes", "affinity", "spread", "devices", "devices-advanced", "mixed")


def manifests_in(value):
    if isinstance(value, dict) and "kind" in value and "metadata" in value:
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from manifests_in(member)


def assert_all_read(documents):
    refusals, count = set(), 0
    for document in documents:
        try:
            for found in read_demand([document]):
                if not isinstance(found, Skipped):
                    count += 1
                    assert unpack_object(found.packed) == found
                    assert not getattr(found, "unsupported", ())
                    assert not getattr(getattr(found, "spec", None), "unsupported", ())
                    assert not any(device.unsupported for device in getattr(found, "devices", ()))
        except InvalidInput as error:
            refusals.add(str(error))
    assert sorted(refusals)[:10] == []
    assert count


def test_real_files():
    paths = sorted(shared_path("real-files").rglob("*.yaml"))
    assert len(paths) == 50
    assert_all_read(document for path in paths for document in parse_text(path.read_text("utf-8")))


@pytest.mark.parametrize(
    "name", [*(f"scheduler/{each}.jsonl.gz" for each in FAMILIES), "hard.jsonl.gz", "reports.jsonl"]
)
def test_recorded_objects(name):
    assert_all_read(manifests_in(shared_cases(name)))


def test_allocator_cases_that_an_api_server_accepts():
    assert_all_read(manifests_in([case for case in shared_cases("upstream/allocator.jsonl.gz") if case["api_valid"]]))


def test_devices_and_expressions_of_the_selector_cases():
    documents = []
    for case in shared_cases("upstream/selectors.jsonl.gz"):
        device = {key: case[key] for key in ("attributes", "capacity", "allowMultipleAllocations") if case[key]}
        documents.append(a_slice("node", [{"name": "device", **device}]))
        if case["expect"] != "compile-error":
            documents.append(a_claim("claim", a_request("r", 1, case["expression"])))
    assert_all_read(documents)


def test_benchmark_workloads():
    tool = runpy.run_path(str(shared_path("tools", "workloads.py")))
    workloads = [make(random.Random(1), 0.02) for make in tool["WORKLOADS"].values()]
    workloads.append(tool["trace"](random.Random(1), "default")[0])
    assert_all_read(manifests_in([[work.cluster, work.jobs] for work in workloads]))


def test_a_class_from_an_old_chart_keeps_its_selector():
    (document,) = parse_text(shared_path("real-files/nvidia/deviceclasses/deviceclass-gpu.yaml").read_text())
    assert document["apiVersion"] != DRA
    assert "gpu.nvidia.com" in read_object(document).selectors[0]
