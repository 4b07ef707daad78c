"""Gangs and plans under a plugin that their shortcuts know nothing of, and that looks beyond the pod's own node."""

import numpy as np
import pytest

from moorage_server.model.reasons import Cause, CauseCode
from moorage_server.plugins.base import Plugin
from moorage_server.scheduler import cycle
from tests.support.answers import outcomes
from tests.support.objects import a_node
from tests.support.plans import moves, running, verdict, victims


class NeedsAndAvoids(Plugin):
    """A pod labelled needs=X fits only while a pod with app=X is placed, and one labelled avoids=X while none is."""

    def __init__(self, passes):
        self._passes = passes

    @classmethod
    def prepare(cls, pod, context):
        labels, nodes = pod.meta.labels, context.state.nodes
        if "needs" not in labels and "avoids" not in labels:
            return None
        apps = {each.pod.meta.labels.get("app", "") for node in nodes.by_name.values() for each in node.pods.values()}
        passes = labels["needs"] in apps if "needs" in labels else labels["avoids"] not in apps
        return cls(np.full(nodes.size, passes))

    def checks(self):
        # A built-in plugin's failure with this code is one that no eviction can fix.
        yield Cause(CauseCode.NODE_AFFINITY, "app", "had the wrong pods in the cluster"), self._passes

    def explain(self, node):
        return []


@pytest.fixture(autouse=True)
def plugin(monkeypatch):
    monkeypatch.setattr(cycle, "PLUGINS", (*cycle.PLUGINS, NeedsAndAvoids))


def test_a_gang_is_placed_in_the_only_order_that_works(cluster):
    members = [running("a", None, labels={"app": "db"}), running("b", None, labels={"avoids": "db"})]
    assert outcomes(cluster(a_node("n1")).allocate(members, gang=True)) == ["PLACED"] * 2


def test_a_drain_moves_pods_in_the_only_order_that_works(cluster):
    pods = [running("a", "n1", labels={"needs": "db"}), running("b", "n1", labels={"app": "db"})]
    assert verdict(cluster(a_node("n1"), a_node("n2"), *pods).drain("n1")) == "POSSIBLE"


def test_make_room_claims_no_proof_from_a_rule_that_it_does_not_know(cluster):
    pods = [running("a", "n1", labels={"app": "db"}), running("b", "n1", labels={"avoids": "db"})]
    plan = cluster(a_node("n1"), a_node("n2", "4"), *pods).make_room(whole_nodes=1, nodes="n1")
    assert (verdict(plan), moves(plan)) == ("UNDECIDED", {})


@pytest.mark.parametrize(("bystanders", "is_proven"), [(1, True), (12, False), (30, False)])
def test_a_victim_may_be_on_another_node(cluster, bystanders, is_proven):
    others = [running(f"other-{index}", "n1", "10m") for index in range(bystanders)]
    client = cluster(a_node("n1"), a_node("n2"), running("db", "n2", labels={"app": "db"}), *others)
    plan = client.preempt(running("new", None, labels={"avoids": "db"}, priority=10), nodes="n1")
    assert (victims(plan), plan.least_harm) == (["db"], is_proven)


def test_a_pod_that_the_preemptor_needs_is_not_a_victim(cluster):
    pods = [running("db", "n1", labels={"app": "db"}), running("other", "n1", priority=5)]
    plan = cluster(a_node("n1", "2"), *pods).preempt(running("new", None, labels={"needs": "db"}, priority=10))
    assert (victims(plan), plan.least_harm) == (["other"], True)
