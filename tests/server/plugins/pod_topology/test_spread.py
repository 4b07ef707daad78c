import pytest

from moorage_server.model.reasons import Cause, CauseCode, Reason
from tests.support.objects import HOSTNAME, ZONE, a_node
from tests.support.topology import TopologyCluster, constraint, having, pod

WEB = {"app": "web"}
ZONED = "a1 a2 b1 c1"
TOLERANT = [{"key": "special", "operator": "Exists"}]


def a_cluster(*manifests):
    """Zone c differs from the others: it is tainted, and it has no pool."""
    pooled = (a_node(name, labels={ZONE: name[0], "pool": "p"}) for name in ("a1", "a2", "b1"))
    odd = a_node("c1", labels={ZONE: "c"}, taints=[{"key": "special", "effect": "NoSchedule"}])
    return TopologyCluster(*pooled, odd, a_node("bare"), *manifests)


def web_on(nodes, **fields):
    return [pod(f"x{index}", node, WEB, **fields) for index, node in enumerate(nodes.split())]


def over(key=ZONE, **fields):
    return constraint(having(**WEB), key, **fields)


def web(*spreads, **spec):
    return pod(labels=WEB, spreads=spreads, **spec)


CASES = {
    "a node without the key is out": ([], web(over()), ZONED),
    "the fullest domain is out": (web_on("a1"), web(over()), "b1 c1"),
    "skew is measured from the emptiest domain": (web_on("a1 a2 b1 c1"), web(over()), "b1 c1"),
    "a larger maxSkew allows more": (web_on("a1 b1 b1"), web(over(skew=2)), "a1 a2 c1"),
    "a pod that its selector misses adds nothing": (web_on("a1 b1 b1"), pod(spreads=[over()]), "a1 a2 c1"),
    "terminating pods do not count": (web_on("a1", deleting=True), web(over()), ZONED),
    "other namespaces do not count": (web_on("a1", namespace="blue"), web(over()), ZONED),
    "pods without a node do not count": (web_on("gone"), web(over()), ZONED),
    "an empty selector counts no pod": (web_on("a1 a1"), web(constraint({})), ZONED),
    "a missing selector counts no pod": (web_on("a1 a1"), web(constraint(None)), ZONED),
    "minDomains is met": (web_on("a1 b1 c1"), web(over(minDomains=3)), ZONED),
    "below minDomains the least is zero": (web_on("a1 b1 c1"), web(over(minDomains=4)), ""),
    "the node selector hides a domain": (web_on("a1 b1"), web(over(), nodeSelector={"pool": "p"}), ZONED),
    "unless it is ignored": (web_on("a1 b1"), web(over(nodeAffinityPolicy="Ignore"), nodeSelector={"pool": "p"}), "c1"),
    "a hidden domain does not help to meet minDomains": (
        web_on("a1 b1"),
        web(over(minDomains=3), nodeSelector={"pool": "p"}),
        "c1",
    ),
    "taints hide no domain": (web_on("a1 b1"), web(over()), "c1"),
    "unless they are honoured": (web_on("a1 b1"), web(over(nodeTaintsPolicy="Honor")), ZONED),
    "a tolerated taint hides nothing": (
        web_on("a1 b1"),
        web(over(nodeTaintsPolicy="Honor"), tolerations=TOLERANT),
        "c1",
    ),
    "all constraints must hold": (web_on("a1 b1 c1"), web(over(), over(HOSTNAME)), "a2"),
    "a node counts only with every hard key": (web_on("a1 b1"), web(over(), over("pool", skew=9)), "a1 a2 b1"),
    "a soft constraint's key is not needed": (web_on("a1 b1"), web(over(), over("pool", when="ScheduleAnyway")), "c1"),
    "a hard and a soft constraint on one key count apart": (
        [*web_on("a1"), pod("y", "b1", {"app": "db"})],
        web(over(), constraint(having(app="db"), when="ScheduleAnyway")),
        "b1 c1",
    ),
    "ScheduleAnyway rules nothing out": (web_on("a1 a1"), web(over(when="ScheduleAnyway")), f"{ZONED} bare"),
    "matchLabelKeys count one revision": (
        [pod("x", "a1", {**WEB, "rev": "1"}), pod("y", "b1", {**WEB, "rev": "2"})],
        pod(labels={**WEB, "rev": "2"}, spreads=[over(matchLabelKeys=["rev"])]),
        "a1 a2 c1",
    ),
}


@pytest.mark.parametrize(("placed", "new", "want"), CASES.values(), ids=CASES.keys())
def test_feasible_nodes(placed, new, want):
    assert a_cluster(*placed).feasible(new) == set(want.split())


SCORES = {
    "with no peers every labelled node scores in full": ("", {}, [200, 200, 200, 200, 0]),
    "emptier domains score higher": ("a1 a1 b1", {}, [0, 0, 66, 200, 0]),
    "a larger maxSkew flattens the score": ("a1 a1 b1", {"skew": 4}, [100, 100, 132, 200, 0]),
    "by host name each node stands alone": ("a1 a1 b1", {"key": HOSTNAME}, [0, 200, 100, 200, 200]),
}


@pytest.mark.parametrize(("placed", "fields", "want"), SCORES.values(), ids=SCORES.keys())
def test_scores(placed, fields, want):
    new = web(over(when="ScheduleAnyway", **fields))
    assert list(a_cluster(*web_on(placed)).scores(new, [*ZONED.split(), "bare"], "topology-spread").values()) == want


def test_a_refusal_gives_the_skew_and_the_pods_that_make_it():
    assert a_cluster(*web_on("a1 a2 b1")).reasons(web(over()), "a1") == [
        Reason(
            Cause(CauseCode.TOPOLOGY_SPREAD, ZONE, f"would skew the pods with app=web by more than 1 over {ZONE}"),
            "topology spread: skew would be 3, over maxSkew 1: "
            f"of the pods with app=web, {ZONE}=a has 2 and {ZONE}=c has 0",
            wanted=3,
            available=1,
            holders=("default/x0", "default/x1"),
        )
    ]


def test_a_refusal_says_when_min_domains_is_the_cause():
    (reason,) = a_cluster(*web_on("a1 b1 c1")).reasons(web(over(minDomains=4)), "a1")
    assert reason.detail.endswith("the least counts as 0 while there are 3 of minDomains 4")
