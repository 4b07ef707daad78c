"""A cluster's state in process, and the manifests that the packing tests share."""

import itertools
import json

from moorage_server.manifests import read_object
from moorage_server.model.placement_policy import Policy
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.base import Context
from moorage_server.plugins.registry import empty_state
from moorage_server.scheduler.cycle import decide, place
from moorage_server.scheduler.demand import demand_of
from moorage_server.state import keys
from tests.support.objects import DRIVER, a_claim, a_class, a_device, a_node, a_pod, a_request, a_slice

PACK, LEAST_FRAGMENTATION = Policy.PACK, Policy.LEAST_FRAGMENTATION
EXTENDED_GPU = "nvidia.com/gpu"
PROFILES = {"1g": (1, range(7)), "2g": (2, (0, 2, 4)), "3g": (4, (0, 4)), "7g": (8, (0,))}

_numbers = itertools.count()


class PackingCluster:
    def __init__(self, *manifests):
        self.state = empty_state()
        self.put(a_class(), *manifests)

    def put(self, *manifests):
        for each in map(read_object, manifests):
            self.state.put(keys.key_of(each), each)

    def decide(self, job, policy, *, on=None, how=decide):
        demand = demand_of(map(read_object, job))
        considered = None if on is None else self.state.nodes.named([on])
        return how(demand.pods[0], Context(self.state, SearchBudget(), policy, demand.supplied, "r"), considered, 100)

    def place(self, job, policy=PACK, *, on=None):
        decision = self.decide(job, policy, on=on, how=place)
        assert decision.hold is not None, decision.message
        return decision

    def add_pending(self, *jobs):
        """Add pending pods, which count in the pod mix but take nothing."""
        self.put(*itertools.chain(*jobs))

    def reloaded(self, rng):
        """The same records added in another order, and so with other rows and ids."""
        other = PackingCluster()
        for key, record in rng.sample(sorted(self.state.records.items()), len(self.state.records)):
            other.state.put(key, record)
        return other


def devices_of(decision):
    return [result.device for claim in decision.hold.claims for result in claim.allocation.results]


def node_and_devices(decision):
    return decision.node, *devices_of(decision)


def parts_of(decision):
    return {each.node: dict(each.parts) for each in decision.candidates}


def gpu_node(name, count=2, cpu="32", memory="256Gi", *, shared=True, model="a"):
    fields = {"allowMultipleAllocations": True} if shared else None
    devices = [a_device(f"gpu-{n}", {"share": "1000"}, fields, model=model, uuid=f"{name}-{n}") for n in range(count)]
    return a_node(name, cpu, memory), a_slice(name, devices)


def mig_node(name, count=2, cpu="32"):
    devices, sets = [], []
    for gpu in range(count):
        sets.append({"name": f"gpu-{gpu}", "counters": _slices(range(8))})
        for profile, (size, starts) in PROFILES.items():
            for start in starts:
                draws = [{"counterSet": f"gpu-{gpu}", "counters": _slices(range(start, start + size))}]
                devices.append(
                    a_device(f"gpu-{gpu}-{profile}-{start}", None, {"consumesCounters": draws}, profile=profile)
                )
    return a_node(name, cpu, "256Gi"), a_slice(name, devices, sharedCounters=sets)


def plugin_node(name, count, cpu="32", **labels):
    return (a_node(name, cpu, "256Gi", resources={EXTENDED_GPU: str(count)}, labels=labels),)


def group_node(name, *cards, cpu="32"):
    """A node with group resources. Each of `cards` is the number of GPUs under one switch."""
    paths = [f"resource/group/switch/{s}/gpu/{n}/cards" for s, count in enumerate(cards) for n in range(count)]
    return (a_node(name, cpu, "256Gi", annotations=_info({"allocatable": dict.fromkeys(paths, 1)})),)


def plain_pod(cpu="1", memory="1Gi", **spec):
    return [a_pod(f"pod-{next(_numbers)}", cpu, memory, **spec)]


def claiming(*requests, cpu="1", memory="1Gi"):
    name = f"pod-{next(_numbers)}"
    return [a_claim(name, *requests), a_pod(name, cpu, memory, claims=[name])]


def whole_gpus(count=1, *selectors, **size):
    return claiming(a_request("gpu", count, *selectors), **size)


def gpu_share(amount, *selectors, **size):
    return claiming(a_request("gpu", 1, *selectors, capacity={"requests": {"share": str(amount)}}), **size)


def partition(profile, count=1, **size):
    return whole_gpus(count, having("profile", profile), **size)


def extended_pod(count=1, cpu="1", **spec):
    return plain_pod(cpu, resources={EXTENDED_GPU: str(count)}, **spec)


def group_cards(count, cpu="1"):
    """A pod that requests this many GPUs under one switch."""
    requests = {f"resource/group/switch/x/gpu/{n}/cards": 1 for n in range(count)}
    return plain_pod(cpu, annotations=_info({"runningcontainer": {"main": {"requests": requests}}}))


def having(attribute, value):
    return f'device.attributes["{DRIVER}"].{attribute} == "{value}"'


def _slices(numbers):
    return {f"slice-{number}": {"value": "1"} for number in numbers}


def _info(document):
    return {"KubeDevice/DeviceInfo": json.dumps(document)}
