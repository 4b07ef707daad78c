"""A built-in workload enters a request's digest as it did when the request was stored."""

import hashlib

import pytest

from moorage_server.manifests import read_demand
from moorage_server.manifests.workloads.markings.digests import digested_bytes
from tests.server.manifests.samples import WORKLOADS, changed
from tests.server.manifests.workloads.builders import QUEUED

MARKED = {
    "Kueue": ("labels", QUEUED),
    "Volcano": ("annotations", {"scheduling.volcano.sh/group-min-member": "1"}),
    "KAI": ("annotations", {"kai.scheduler/topology-required-placement": "rack"}),
}


def digest(documents):
    return hashlib.sha256(b"".join(map(digested_bytes, read_demand(documents)))).hexdigest()[:16]


def test_the_bytes_of_unmarked_pods_never_change():
    assert digest(WORKLOADS.values()) == "06b77ddab386547e"


@pytest.mark.parametrize(("field", "values"), MARKED.values(), ids=MARKED)
def test_the_markings_that_moorage_adds_are_left_out(field, values):
    marked = [changed(each, f"metadata.{field}", values) for each in WORKLOADS.values()]
    assert read_demand(marked) != read_demand(WORKLOADS.values())
    assert digest(marked) == digest(WORKLOADS.values())
