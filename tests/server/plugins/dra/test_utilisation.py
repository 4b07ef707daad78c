import pytest

from moorage_server.manifests import read_object
from moorage_server.model.claims import DeviceResult
from moorage_server.model.quantity import NANO
from moorage_server.plugins.dra.utilisation import PoolUtilisation, most_utilised, node_utilisation, pool_utilisation
from tests.support.objects import DRIVER, a_device, a_slice, gpus

SHAREABLE = {"allowMultipleAllocations": True}


def counters(**amounts):
    return {name: {"value": str(amount)} for name, amount in amounts.items()}


def partition(name, card, fields=None, **amounts):
    consumes = [{"counterSet": card, "counters": counters(**amounts)}]
    return a_device(name, fields={"consumesCounters": consumes, **(fields or {})})


def pool(*devices):
    cards = [{"name": name, "counters": counters(memory=80, cores=8, spare=0)} for name in ("a", "b", "unused")]
    return [
        read_object(a_slice("n1", list(devices), slices=2)),
        read_object(a_slice("n1", [], name="counters", slices=2, sharedCounters=cards)),
    ]


def use(device, driver=DRIVER, **fields):
    return DeviceResult("gpu", driver, "n1", device, **fields)


def share(device, name="memory", amount=0):
    return use(device, share_id="id", consumed=((name, amount * NANO),) if amount else ())


CARD = [partition("whole", "a", memory=80, cores=8), partition("small", "a", SHAREABLE, memory=10, cores=2)]
SHARED = a_device("shared", {"memory": "100", "cores": "10"}, SHAREABLE)
CASES = {
    "an empty pool": ([], [], 0),
    "whole devices": (gpus(4), [use("gpu-0")], 1 / 4),
    "a device counts once": (gpus(4), [use("gpu-0"), use("gpu-0")], 1 / 4),
    "admin access is ignored": (gpus(4) + CARD, [use("gpu-0", admin=True), use("whole", admin=True)], 0),
    "unknown devices and other drivers are ignored": (gpus(4), [use("gpu-9"), use("gpu-0", "nic.example.com")], 0),
    "a partition counts by its fullest counter": (CARD, [use("small")], 2 / 8),
    "the whole card is all of it": (CARD, [use("whole")], 1),
    "a shared partition draws once": (CARD, [share("small"), share("small")], 2 / 8),
    "cards are averaged": ([*CARD, partition("other", "b", memory=40)], [use("other")], 1 / 4),
    "partitioned and whole devices mix": (CARD + gpus(3), [use("small"), use("gpu-1")], (2 / 8 + 1) / 4),
    "what was drawn outlasts a new slice": (CARD, [use("small", counters=(("a", "cores", 4 * NANO),))], 4 / 8),
    "overdrawn counters stop at one": (CARD, [use("whole"), use("small")], 1),
    "shares add up": ([SHARED], [share("shared", amount=20), share("shared", f"{DRIVER}/memory", 30)], 1 / 2),
    "the fullest capacity decides": ([SHARED], [share("shared", amount=20), share("shared", "cores", 9)], 9 / 10),
    "an exclusive use of a shareable device": ([SHARED], [use("shared")], 1),
    "a share of a device without capacity": ([a_device("nic", fields=SHAREABLE)], [share("nic")], 1),
}


@pytest.mark.parametrize(("devices", "results", "want"), CASES.values(), ids=CASES.keys())
def test_pool_utilisation(devices, results, want):
    assert pool_utilisation(pool(*devices), results) == pytest.approx(want)


def test_a_node_lists_each_pools_newest_generation_and_flags_the_incomplete():
    slices = [
        a_slice("n1", gpus(1), driver="nic.example.com", slices=2),
        a_slice("n1", gpus(8), name="old"),
        a_slice("n1", gpus(2), generation=2),
        a_slice("n1", gpus(8), name="older", generation=0),
    ]
    pools = node_utilisation(map(read_object, slices), iter([use("gpu-0"), use("gpu-0", "nic.example.com")]))
    assert pools == [PoolUtilisation(DRIVER, "n1", 0.5, True), PoolUtilisation("nic.example.com", "n1", 1.0, False)]
    assert most_utilised(pools).name == "nic.example.com/n1"


def test_a_node_without_pools_has_no_highest():
    assert most_utilised(node_utilisation([], [use("gpu-0")])) is None
