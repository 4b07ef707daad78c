"""Gangs decided on a bare state, without a worker."""

from dataclasses import replace

from moorage_server.manifests import read_demand, read_object
from moorage_server.model.search_budget import OutOfTime, SearchBudget
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.topology.levels import levels_of_labels
from moorage_server.plugins.registry import empty_state
from moorage_server.scheduler.demand import Gang, demand_of
from moorage_server.scheduler.gang.placement import place_gang
from moorage_server.scheduler.placement import place_all
from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from tests.support.objects import HOSTNAME, a_node, a_pod, manifest
from tests.support.topology import having, pod, term

BLOCK, RACK = "example.com/block", "example.com/rack"
LEVELS = (BLOCK, RACK, HOSTNAME)


class Checks(SearchBudget):
    """Runs out after so many checks, which unlike seconds are the same on every machine."""

    def __init__(self, left):
        self.left = left

    def check(self):
        self.left -= 1
        if self.left < 0:
            raise OutOfTime


def state_of(manifests):
    state = empty_state()
    for obj in map(read_object, manifests):
        state.put(keys.key_of(obj), obj)
    return state


def decide(cluster, manifests, key="", min_count=0, *, gang=True, checks=200_000, **fields):
    """`cluster` is a state, which keeps the holds, or manifests."""
    state = cluster if isinstance(cluster, ClusterState) else state_of(cluster)
    demand = replace(demand_of(read_demand(manifests)), gang=Gang(key, min_count) if gang else None, **fields)
    return place_all(demand, Context(state, Checks(checks), demand.policy, demand.supplied, "r", demand.chosen))


class GangRequest:
    """For tests that build a tree of groups themselves, from `pods` and `levels`."""

    def __init__(self, state, manifests, checks=2_000_000):
        demand = demand_of(read_demand(manifests))
        self.pods = list(demand.pods)
        self.context = Context(state, Checks(checks), demand.policy, demand.supplied, "r", demand.chosen)

    def levels(self, labels=LEVELS):
        return levels_of_labels(self.context.state, labels)

    def place(self, gang):
        return place_gang(gang, self.context, None, 0)


def verdicts(decided):
    return [decision.outcome.name for decision in decided.decisions]


def nodes_of(decided):
    return [decision.node for decision in decided.decisions]


def devices_of(decision):
    return [result.device for claim in decision.hold.claims for result in claim.allocation.results]


def rack(name, *cpus, **fields):
    return [a_node(f"{name}{index}", str(cpu), labels={RACK: name}, **fields) for index, cpu in enumerate(cpus)]


def racks(cpu="1", **sizes):
    """Each node is named for its block, its rack and its number, such as "xa0"."""
    return [
        a_node(f"{name}{index}", cpu, labels={BLOCK: name[0], RACK: name[1]})
        for name, size in sizes.items()
        for index in range(size)
    ]


def members(count, cpu="1", prefix="p", **fields):
    return [a_pod(f"{prefix}{index}", str(cpu), "1Mi", **fields) for index in range(count)]


def exclusive_jobs(jobs, size):
    """Pods as a JobSet with exclusive-topology makes them: each Job has a rack to itself."""

    def member(name, job):
        others = {"matchExpressions": [{"key": "job", "operator": "NotIn", "values": [job]}]}
        return pod(name, labels={"job": job}, near=[term(having(job=job), RACK)], apart=[term(others, RACK)])

    return [member(f"p{index}", str(index // size)) for index in range(jobs * size)]


def from_template(name):
    return {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": name}]}


def a_group(name="job", min_count=None, key=None, **spec):
    spec["schedulingPolicy"] = {"gang": {"minCount": min_count}} if min_count else {"basic": {}}
    if key:
        spec["schedulingConstraints"] = {"topology": [{"key": key}]}
    return manifest("scheduling.k8s.io/v1alpha2", "PodGroup", name, "default", spec=spec)


def in_group(name="job"):
    return {"schedulingGroup": {"podGroupName": name}}
