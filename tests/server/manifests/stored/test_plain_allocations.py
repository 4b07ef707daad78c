"""The shortcut for the usual kind of stored allocation gives what the full reader gives."""

import json

import pytest
from msgspec.structs import replace

from moorage_server.manifests import read_allocation
from moorage_server.manifests.stored.plain_allocations import unpack_allocation
from tests.support.objects import allocated

BY_ZONE = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}]}
CASES = {
    "whole devices": ({}, {}),
    "a share": ({"shareID": "s", "consumedCapacity": {"memory": "1Gi", "cores": "500m"}}, {}),
    "admin access": ({"adminAccess": True}, {}),
    "an unknown field": ({"unknownField": 1}, {}),
    "nodes by label": ({}, {"nodeSelector": BY_ZONE}),
    "all nodes": ({}, {"nodeSelector": None}),
}


@pytest.mark.parametrize(("in_result", "in_allocation"), CASES.values(), ids=CASES.keys())
def test_both_readers_agree(in_result, in_allocation):
    document = allocated("n", "gpu-0", "gpu-1")["allocation"] | in_allocation
    document["devices"]["results"][0] |= in_result
    text, counters = json.dumps(document).encode(), [(("set", "memory", 5),), None]
    full = read_allocation(document)
    results = (replace(full.results[0], counters=counters[0]), full.results[1])
    assert unpack_allocation(text, counters) == replace(full, results=results, text=text)
