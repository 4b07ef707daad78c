import pytest

from moorage_server.model.reasons import Cause, CauseCode, Reason
from tests.support.objects import HOSTNAME, ZONE, a_node
from tests.support.topology import TopologyCluster, a_namespace, expression, having, pod, term

WEB, DB = {"app": "web"}, {"app": "db"}
TO_WEB, TO_DB = term(having(**WEB)), term(having(**DB))
ALL = "a1 a2 b1 bare"


def a_cluster(*manifests):
    zoned = (a_node(name, labels={ZONE: name[0]}) for name in ("a1", "a2", "b1"))
    return TopologyCluster(*zoned, a_node("bare"), *manifests)


def apart_from_web(**fields):
    return pod(apart=[term(having(**WEB), **fields)])


WEB_IN_TWO_NAMESPACES = [pod("x", "a1", WEB), pod("y", "b1", WEB, namespace="blue"), a_namespace("blue", env="prod")]
CASES = {
    "affinity needs a peer in the domain": ([pod("x", "a1", DB)], pod(near=[TO_DB]), "a1 a2"),
    "affinity with no peer fits nowhere": ([], pod(near=[TO_DB]), ""),
    "the first of its kind goes on any labelled node": ([], pod(labels=DB, near=[TO_DB]), "a1 a2 b1"),
    "the second of its kind follows the first": ([pod("x", "b1", DB)], pod(labels=DB, near=[TO_DB]), "b1"),
    "a peer outside every domain leaves the pod first": (
        [pod("x", "bare", DB)],
        pod(labels=DB, near=[TO_DB]),
        "a1 a2 b1",
    ),
    "a peer with no node leaves the pod first": ([pod("x", "gone", DB)], pod(labels=DB, near=[TO_DB]), "a1 a2 b1"),
    "the first must match all its terms": ([], pod(labels=DB, near=[TO_DB, TO_WEB]), ""),
    "the first must be in the term's namespaces": ([], pod(labels=DB, near=[{**TO_DB, "namespaces": ["blue"]}]), ""),
    "two pods do not share the affinity terms between them": (
        [pod("x", "a1", DB), pod("y", "a1", WEB)],
        pod(near=[TO_DB, TO_WEB]),
        "",
    ),
    "every affinity key must hold": ([pod("x", "a1", DB)], pod(near=[TO_DB, term(having(**DB), HOSTNAME)]), "a1"),
    "affinity without a selector fits nowhere": ([pod("x", "a1", DB)], pod(near=[term(None)]), ""),
    "a terminating pod attracts": ([pod("x", "b1", DB, deleting=True)], pod(near=[TO_DB]), "b1"),
    "a placed pod's affinity binds nobody else": ([pod("x", "a1", near=[TO_WEB])], pod(labels=WEB), ALL),
    "anti-affinity clears the domain and spares unlabelled nodes": ([pod("x", "a1", WEB)], apart_from_web(), "b1 bare"),
    "unlabelled nodes are not a domain": ([pod("x", "bare", WEB)], apart_from_web(), ALL),
    "each anti-affinity term stands alone": (
        [pod("x", "a1", DB), pod("y", "b1", WEB)],
        pod(apart=[TO_DB, TO_WEB]),
        "bare",
    ),
    "a terminating pod repels": ([pod("x", "a1", WEB, deleting=True)], apart_from_web(), "b1 bare"),
    "an empty selector matches every pod": ([pod("x", "a1")], pod(apart=[term({})]), "b1 bare"),
    "a missing selector matches no pod": ([pod("x", "a1")], pod(apart=[term(None)]), ALL),
    "NotIn matches a pod without the label": (
        [pod("x", "a1"), pod("y", "b1", WEB)],
        pod(apart=[term(expression("app", "NotIn", "web"))]),
        "b1 bare",
    ),
    "a placed pod's anti-affinity repels a plain pod": ([pod("x", "a1", apart=[TO_WEB])], pod(labels=WEB), "b1 bare"),
    "a placed pod's term means its own namespace": (
        [pod("x", "a1", apart=[TO_WEB], namespace="blue")],
        pod(labels=WEB),
        ALL,
    ),
    "a placed pod's namespace selector reads the new pod's namespace": (
        [pod("x", "a1", apart=[{**TO_WEB, "namespaceSelector": having(env="prod")}]), a_namespace("blue", env="prod")],
        pod(labels=WEB, namespace="blue"),
        "b1 bare",
    ),
    "a term means the pod's own namespace": (WEB_IN_TWO_NAMESPACES, apart_from_web(), "b1 bare"),
    "a list of namespaces replaces it": (WEB_IN_TWO_NAMESPACES, apart_from_web(namespaces=["blue"]), "a1 a2 bare"),
    "so does a namespace selector": (
        WEB_IN_TWO_NAMESPACES,
        apart_from_web(namespaceSelector=having(env="prod")),
        "a1 a2 bare",
    ),
    "list and selector add up": (
        WEB_IN_TWO_NAMESPACES,
        apart_from_web(namespaces=["default"], namespaceSelector=having(env="prod")),
        "bare",
    ),
    "an empty namespace selector means all": (WEB_IN_TWO_NAMESPACES, apart_from_web(namespaceSelector={}), "bare"),
    "the new pod's namespace selector means all if it only excludes": (
        WEB_IN_TWO_NAMESPACES,
        apart_from_web(namespaceSelector=expression("env", "DoesNotExist")),
        "bare",
    ),
    "a placed pod's namespace selector does exclude": (
        [
            pod("x", "a1", apart=[{**TO_WEB, "namespaceSelector": expression("env", "DoesNotExist")}]),
            a_namespace("blue", env="prod"),
        ],
        pod(labels=WEB, namespace="blue"),
        ALL,
    ),
    "a long list of namespaces": (
        [pod("x", "a1", apart=[{**TO_WEB, "namespaces": [f"team-{index}" for index in range(20)]}])],
        pod(labels=WEB, namespace="team-19"),
        "b1 bare",
    ),
    "a namespace that was never applied has its name label": (
        WEB_IN_TWO_NAMESPACES,
        apart_from_web(namespaceSelector=having(**{"kubernetes.io/metadata.name": "default"})),
        "b1 bare",
    ),
    "matchLabelKeys narrow the term": (
        [pod("x", "a1", {**WEB, "rev": "1"}), pod("y", "b1", {**WEB, "rev": "2"})],
        pod(labels={"rev": "2"}, apart=[{**TO_WEB, "matchLabelKeys": ["rev"]}]),
        "a1 a2 bare",
    ),
    "mismatchLabelKeys narrow the term": (
        [pod("x", "a1", {**WEB, "rev": "1"}), pod("y", "b1", {**WEB, "rev": "2"})],
        pod(labels={"rev": "2"}, apart=[{**TO_WEB, "mismatchLabelKeys": ["rev"]}]),
        "b1 bare",
    ),
}


@pytest.mark.parametrize(("placed", "new", "want"), CASES.values(), ids=CASES.keys())
def test_feasible_nodes(placed, new, want):
    assert a_cluster(*placed).feasible(new) == set(want.split())


SCORES = {
    "preferred affinity attracts": ([pod("x", "a1", DB)], pod(likes=[(5, TO_DB)]), [200, 200, 0, 0]),
    "preferred anti-affinity repels": ([pod("x", "a1", DB)], pod(likes=[(-5, TO_DB)]), [0, 0, 200, 200]),
    "weights add up": (
        [pod("x", "a1", DB), pod("y", "b1", WEB)],
        pod(likes=[(30, TO_DB), (-10, TO_WEB)]),
        [200, 200, 0, 50],
    ),
    "a placed pod's preference counts": ([pod("x", "b1", likes=[(-5, TO_WEB)])], pod(labels=WEB), [200, 200, 0, 200]),
    "a placed pod's required affinity weighs one": (
        [pod("x", "a1", near=[TO_WEB]), pod("y", "b1", likes=[(4, TO_WEB)])],
        pod(labels=WEB),
        [50, 50, 200, 0],
    ),
}


@pytest.mark.parametrize(("placed", "new", "want"), SCORES.values(), ids=SCORES.keys())
def test_scores(placed, new, want):
    assert list(a_cluster(*placed).scores(new, ALL.split(), "pod-affinity").values()) == want


def test_a_pod_that_no_term_concerns_needs_no_plugin():
    assert a_cluster(pod("x", "a1", apart=[TO_WEB])).plugins(pod(labels=DB)) == []


def test_a_term_leaves_with_the_last_pod_that_has_it():
    cluster = a_cluster(pod("x", "a1", apart=[TO_WEB]), pod("y", "b1", apart=[TO_WEB]))
    cluster.delete("Pod", "default/x")
    assert cluster.feasible(pod(labels=WEB)) == {"a1", "a2", "bare"}
    cluster.delete("Pod", "default/y")
    assert cluster.plugins(pod(labels=WEB)) == []


def test_every_failing_term_is_explained_with_the_pods_in_the_way():
    cluster = a_cluster(pod("x", "a2", WEB), pod("y", "a2", apart=[TO_DB]), pod("bystander", "a2"))
    cache = term(having(app="cache"))
    assert cluster.reasons(pod(labels=DB, near=[cache], apart=[TO_WEB]), "a1") == [
        Reason(
            Cause(CauseCode.POD_AFFINITY, ZONE, f"are in a {ZONE} that has no pods with app=cache"),
            f"pod affinity: {ZONE}=a has no pods with app=cache",
        ),
        Reason(
            Cause(CauseCode.POD_ANTI_AFFINITY, ZONE, f"are in a {ZONE} that already has pods with app=web"),
            f"pod anti-affinity: {ZONE}=a already has pods with app=web, such as default/x",
            holders=("default/x",),
        ),
        Reason(
            Cause(
                CauseCode.EXISTING_ANTI_AFFINITY,
                ZONE,
                f"are in a {ZONE} with a pod whose anti-affinity repels this one",
            ),
            f"the anti-affinity of default/y keeps this pod out of {ZONE}=a",
            holders=("default/y",),
        ),
    ]


def test_at_most_ten_pods_are_named():
    cluster = a_cluster(*(pod(f"x{index:02}", "a2", WEB) for index in reversed(range(15))))
    (reason,) = cluster.reasons(apart_from_web(), "a1")
    assert reason.holders == tuple(f"default/x{index:02}" for index in range(10))
