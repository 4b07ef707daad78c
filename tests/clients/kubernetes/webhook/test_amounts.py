import pytest

from moorage_kube.webhook.amounts import takes_the_same


def allocation(**fields):
    return {"devices": {"results": [{"request": "gpu", "driver": "d", "pool": "a", "device": "gpu-0", **fields}]}}


SHARE = {"shareID": "1", "consumedCapacity": {"memory": "1Gi"}}
CASES = {
    "the same share under another id": (SHARE, {"shareID": "2", "consumedCapacity": {"memory": "1024Mi"}}, True),
    "a larger share": (SHARE, {"shareID": "1", "consumedCapacity": {"memory": "2Gi"}}, False),
    "the whole of a shared device": ({"shareID": "1"}, {}, False),
    "without admin access": ({"adminAccess": True}, {}, False),
    "admin access that is off": ({"adminAccess": False}, {}, True),
    "another device": ({}, {"device": "gpu-1"}, False),
}


@pytest.mark.parametrize(("held", "written", "same"), CASES.values(), ids=CASES.keys())
def test_takes_the_same(held, written, same):
    assert takes_the_same(allocation(**held), allocation(**written)) == same
