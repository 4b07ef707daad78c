import json
import random

import pytest

from moorage_server.model.claims import DeviceResult
from moorage_server.model.reasons import CauseCode
from tests.server.plugins.group_resources.builders import asking, cards, named
from tests.server.scheduler.gang.builders import (
    RACK,
    a_group,
    decide,
    devices_of,
    exclusive_jobs,
    from_template,
    in_group,
    members,
    nodes_of,
    rack,
    state_of,
    verdicts,
)
from tests.support.objects import (
    DRIVER,
    HOSTNAME,
    ZONE,
    a_claim,
    a_class,
    a_device,
    a_node,
    a_pod,
    a_request,
    a_slice,
    a_template,
    gpus,
)
from tests.support.topology import constraint, having, pod, term
from tests.support.volumes import a_storage_class, a_volume, a_volume_claim, using

ALIGNED = [{"matchAttribute": f"{DRIVER}/numa"}]
TWO_OR_ONE = [{"name": name, "deviceClassName": "gpu", "count": count} for name, count in (("two", 2), ("one", 1))]
JOB = {"app": "job"}


def where(expression):
    return f'device.attributes["{DRIVER}"].{expression}'


def claiming(*requests, **devices):
    claims = [a_claim(f"c{index}", request, **devices) for index, request in enumerate(requests)]
    return [*claims, *(a_pod(f"p{index}", "1m", "1Mi", claims=[f"c{index}"]) for index in range(len(requests)))]


def test_members_that_share_a_claim_get_one_allocation():
    cluster = [a_class(), a_node("n1"), a_slice("n1", gpus(2)), a_node("n2"), a_slice("n2", gpus(2))]
    decided = decide(cluster, [a_claim("ours", a_request(count=2)), *members(3, claims=["ours"])])
    assert len({(each.node, each.hold.claims[0].allocation) for each in decided.decisions}) == 1


def test_a_gang_is_placed_when_its_first_members_first_choice_of_devices_would_block_a_later_one():
    cluster = [a_class(), a_node("n1"), a_slice("n1", [a_device("large", size=2), a_device("small", size=1)])]
    decided = decide(cluster, claiming(a_request(), a_request("gpu", 1, where("size == 2"))))
    assert list(map(devices_of, decided.decisions)) == [["small"], ["large"]]


def test_devices_that_several_nodes_reach_are_revisited_across_nodes():
    fabric = a_slice(
        None, [a_device("a", size=1, fast=True), a_device("b", size=1, fast=False), a_device("c", size=2, fast=True)]
    )
    selectors = ("size == 1", "fast", "size == 2")
    cluster = [a_class(), fabric, *(a_node(f"n{index}", "1m") for index in range(3))]
    decided = decide(cluster, claiming(*(a_request("gpu", 1, where(each)) for each in selectors)))
    assert list(map(devices_of, decided.decisions)) == [["b"], ["a"], ["c"]]
    assert len(set(nodes_of(decided))) == 3


def test_a_shared_claim_takes_the_device_that_all_its_users_reach():
    own = [each for name in ("n1", "n2") for each in (a_node(name, "1"), a_slice(name, gpus(1)))]
    cluster = [a_class(), *own, a_slice(None, [a_device("far")], pool="z")]
    decided = decide(cluster, [a_claim("ours"), *members(2, claims=["ours"])])
    assert list(map(devices_of, decided.decisions)) == [["far"], ["far"]]


@pytest.mark.parametrize(
    "claim",
    [
        pytest.param(a_claim("odd", a_request(count=None, adminAccess=True)), id="admin access"),
        pytest.param(a_claim("odd", a_request("gpu", None, where("size == 3"))), id="mode All"),
        pytest.param(a_claim("odd", {"name": "gpu", "firstAvailable": TWO_OR_ONE}), id="a prioritised list"),
        pytest.param({**a_claim("odd"), "spec": {}}, id="no request"),
    ],
)
def test_any_kind_of_claim_can_take_part_in_the_search(claim):
    devices = [a_device(f"size-{size}", size=size) for size in (2, 1, 4, 3)]
    pods = claiming(*(a_request("gpu", 1, where(f"size in {sizes}")) for sizes in ([2, 1], [2, 4], [4, 2])))
    decided = decide([a_class(), a_node("n1"), a_slice("n1", devices), claim], [a_pod("odd", claims=["odd"]), *pods])
    assert verdicts(decided) == ["PLACED"] * 4
    assert devices_of(decided.decisions[1]) == ["size-1"]


def test_devices_that_the_caller_chose_are_kept_and_the_others_make_way():
    chosen = {("default/p1", "c1"): (DeviceResult("gpu", DRIVER, "n1", "gpu-0"),)}
    decided = decide(
        [a_class(), a_node("n1"), a_slice("n1", gpus(2))], claiming(a_request(), a_request()), chosen=chosen
    )
    assert list(map(devices_of, decided.decisions)) == [["gpu-1"], ["gpu-0"]]


def test_extended_resources_are_counted_whether_a_plugin_or_a_class_provides_them():
    one = {"example.com/gpu": "1"}
    cluster = [a_class(extendedResourceName="example.com/gpu"), *rack("a", 8, resources=one)]
    cluster += [a_node("dra", labels={RACK: "a"}), a_slice("dra", gpus(2))]
    assert sorted(nodes_of(decide(cluster, members(3, resources=one), RACK))) == ["a0", "dra", "dra"]
    assert set(verdicts(decide(cluster, members(4, resources=one), RACK))) == {"UNSCHEDULABLE"}


def test_an_earlier_members_node_is_revisited():
    sizes = (3, 3, 2, 2, 2)
    decided = decide(rack("a", 6, 6), [a_pod(f"p{index}", str(cpu)) for index, cpu in enumerate(sizes)])
    first, second, *rest = nodes_of(decided)
    assert first == second
    assert set(rest) == {"a0", "a1"} - {first}


def test_a_member_may_be_listed_before_the_one_that_it_has_affinity_for():
    followers = [pod(f"p{index}", near=[term(having(role="lead"), HOSTNAME)]) for index in range(3)]
    cluster = [a_node("roomy", "3", "1Ti"), a_node("tight", "4", "4Gi")]
    assert nodes_of(decide(cluster, [*followers, pod("lead", labels={"role": "lead"})])) == ["tight"] * 4


@pytest.mark.parametrize(
    ("cluster", "domain"),
    [
        pytest.param([*rack("a", 9, 9), *rack("b", 2, 2), *rack("c", 3, 3)], "b", id="least to spare"),
        pytest.param([*rack("a", 9, 9), *rack("b", 1, 1, 1, 1, 1)], "a", id="room in crumbs is no room"),
        pytest.param([*rack("b", 4), *rack("a", 4)], "a", id="ties go by name"),
        pytest.param([*rack("a", 9), a_node("unlabelled", "4")], "a", id="a node without the label is out"),
    ],
)
def test_the_domain(cluster, domain):
    decided = decide(cluster, members(2, 2), RACK)
    assert (decided.gangs[0].domain, {node[0] for node in nodes_of(decided)}) == (domain, {domain})


def test_devices_count_toward_tightness():
    cluster = [
        a_class(),
        a_template("one"),
        *rack("a", 8),
        a_slice("a0", gpus(4)),
        *rack("b", 64),
        a_slice("b0", gpus(2)),
    ]
    assert nodes_of(decide(cluster, members(2, **from_template("one")), RACK)) == ["b0", "b0"]


def test_a_tighter_domain_that_needs_a_search_beats_an_easy_one():
    pods = [a_pod(f"p{index}", str(cpu)) for index, cpu in enumerate((3, 3, 2, 2, 2))]
    assert decide([*rack("a", 20), *rack("b", 6, 6)], pods, RACK).gangs[0].domain == "b"


def test_with_a_minimum_the_domain_that_takes_the_most_wins():
    decided = decide([*rack("a", 2), *rack("b", 3)], members(4), RACK, 2)
    assert nodes_of(decided) == ["b0", "b0", "b0", ""]
    assert decided.decisions[3].message.startswith(f"3 of 4 members of the gang fit in {RACK}=b. default/p3 does not")


def test_a_refusal_says_how_many_fit_where_and_why_and_holds_nothing():
    state = state_of([*rack("a", 1), *rack("b", 1, 1)])
    decided = decide(state, members(3), RACK)
    gang = decided.gangs[0]
    assert (gang.placed, gang.needed, gang.fitted, gang.domain, state.holds.by_id) == (False, 3, 2, "b", {})
    for decision in decided.decisions:
        assert decision.message.startswith(
            f"2 of 3 members of the gang fit in {RACK}=b, and it needs 3. default/p2 does not fit: "
            "2 nodes: 2 have too little cpu."
        )
        codes = [cause.code for cause, _ in decision.funnel]
        assert codes == [CauseCode.GANG, CauseCode.NOT_CONSIDERED, CauseCode.INSUFFICIENT_RESOURCE]


@pytest.mark.parametrize(
    ("cluster", "key", "words"),
    [
        ([], "", "the cluster has no nodes"),
        ([], RACK, "the cluster has no nodes"),
        (rack("a", 4), "racks", "no node to consider has label racks"),
        (rack("a", 0.5), RACK, f"0 of 2 members of the gang fit in any {RACK}"),
    ],
)
def test_a_gang_with_nowhere_to_go(cluster, key, words):
    decided = decide(cluster, members(2), key)
    assert verdicts(decided) == ["UNSCHEDULABLE"] * 2
    assert words in decided.decisions[0].message


@pytest.mark.parametrize(
    ("odd", "verdict"),
    [
        pytest.param(claiming(a_request("gpu", 1, where("absent == 1"))), "ERROR", id="a selector fails"),
        pytest.param([a_pod("p0", claims=["absent"])], "UNSCHEDULABLE", id="a claim is missing"),
    ],
)
def test_a_member_that_can_never_be_placed_fails_the_gang_unless_the_minimum_allows(odd, verdict):
    cluster, pods = [a_class(), a_node("n1"), a_slice("n1", gpus(1))], [*members(2, prefix="fine"), *odd]
    decided = decide(cluster, pods)
    assert verdicts(decided) == ["UNSCHEDULABLE", "UNSCHEDULABLE", verdict]
    assert "default/p0" in decided.decisions[0].message
    assert verdicts(decide(cluster, pods, min_count=2)) == ["PLACED", "PLACED", verdict]


def test_running_out_of_time_is_undecided_and_never_a_refusal():
    pods, seen = [a_pod(f"p{index}", str(cpu)) for index, cpu in enumerate((3, 3, 2, 2, 2))], set()
    for checks in range(0, 300, 3):
        state = state_of(rack("a", 6, 6))
        (verdict,) = set(verdicts(decide(state, pods, RACK, checks=checks)))
        assert len(state.holds.by_id) == 5 * (verdict == "PLACED")
        seen.add(verdict)
    assert seen == {"UNDECIDED", "PLACED"}


def test_a_gang_that_other_volumes_might_have_saved_is_undecided():
    volumes = [a_volume("small", 10, on="n1", labels={"fast": "yes"}), a_volume("large", 20, on="n1")]
    volumes.append(a_volume("larger", 30, on="n1"))
    claims = [a_volume_claim("any"), a_volume_claim("fast", selector=having(fast="yes"))]
    pods = [using("any", name="p0"), using("fast", name="p1"), using("fast2", name="p2")]
    claims.append(a_volume_claim("fast2", selector=having(fast="yes")))
    assert set(verdicts(decide([a_node("n1"), a_storage_class(), *volumes, *claims], pods))) == {"UNDECIDED"}


def test_group_resources_are_counted():
    def annotated(info):
        return {"annotations": {"KubeDevice/DeviceInfo": json.dumps(info)}}

    cluster = [*rack("a", 64, **annotated({"allocatable": named(cards(4))}))]
    cluster += rack("b", 64, **annotated({"allocatable": named(cards(2))}))
    assert nodes_of(decide(cluster, members(2, **annotated(asking(main=cards(1)))), RACK)) == ["b0"] * 2
    assert set(verdicts(decide(cluster, members(5, **annotated(asking(main=cards(1)))), RACK))) == {"UNSCHEDULABLE"}


@pytest.fixture(scope="module")
def uneven():
    """No two nodes are twins, so only a bound can end a search in time."""
    rng = random.Random(1)
    cluster = [a_class(), a_class("nic", "nic.example.com"), a_slice(None, gpus(12), driver="nic.example.com")]
    cluster += [
        a_template("nic", a_request(device_class="nic")),
        a_template("three", a_request(count=3), constraints=ALIGNED),
    ]
    for index in range(120):
        labels = {RACK: f"r{index // 10}", ZONE: f"z{index % 3}" if index else "tiny"}
        cluster.append(a_node(f"n{index}", f"{rng.randint(8000, 12000)}m", labels=labels))
        cluster.append(a_slice(f"n{index}", [a_device(f"gpu-{each}", numa=each // 5) for each in range(10)]))
    return state_of(cluster)


def job(count, **fields):
    return [pod(f"p{index}", labels=JOB, **fields) for index in range(count)]


@pytest.mark.parametrize(
    ("pods", "key"),
    [
        pytest.param(members(21, **from_template("three")), RACK, id="devices under a constraint"),
        pytest.param(members(13, **from_template("nic")), "", id="devices that all nodes reach"),
        pytest.param([a_claim("ours"), *members(13, claims=["ours"])], "", id="one claim on one node"),
        pytest.param(
            [a_claim("ours", a_request(device_class="nic")), *members(257, "1m", claims=["ours"])], "", id="consumers"
        ),
        pytest.param(members(11, ports=[80]), RACK, id="a port"),
        pytest.param([a_pod(f"p{index}", f"{6100 + index}m") for index in range(11)], RACK, id="all over half"),
        pytest.param(job(5, apart=[term(having(**JOB))]), "", id="anti-affinity"),
        pytest.param(exclusive_jobs(13, 4), "", id="a rack for each job"),
        pytest.param(job(13, near=[term(having(**JOB), HOSTNAME)]), "", id="affinity"),
        pytest.param(job(20, cpu="5", spreads=[constraint(having(**JOB))]), "", id="spread"),
        pytest.param(
            [*job(1), *members(21, 5, "w", affinity=job(1, near=[term(having(**JOB), RACK)])[0]["spec"]["affinity"])],
            "",
            id="a leader",
        ),
    ],
)
def test_counting_proves_a_refusal(uneven, pods, key):
    assert set(verdicts(decide(uneven, pods, key, checks=5000))) == {"UNSCHEDULABLE"}


@pytest.mark.parametrize(("groups", "size", "nodes"), [(6, 4, 1), (10, 3, 1), (4, 5, 3)])
@pytest.mark.parametrize(("extra", "verdict"), [(0, "PLACED"), (1, "UNSCHEDULABLE")])
def test_members_that_each_need_one_numa_node_and_the_last_the_first(groups, size, nodes, extra, verdict):
    devices = [a_device(f"gpu-{index}", numa=index // (2 * size - 1)) for index in range(groups * (2 * size - 1))]
    cluster = [a_class(), *(each for n in range(nodes) for each in (a_node(f"n{n}"), a_slice(f"n{n}", devices)))]
    requests = [a_request("gpu", size)] * (groups * nodes + extra - 1) + [a_request("gpu", size, where("numa == 0"))]
    assert set(verdicts(decide(cluster, claiming(*requests, constraints=ALIGNED)))) == {verdict}


class TestPodGroups:
    def test_each_group_stands_or_falls_by_itself(self):
        pods = [*members(2, prefix="a", **in_group("a")), *members(3, prefix="b", **in_group("b")), a_pod("lone")]
        decided = decide([a_node("n1", "4"), a_group("a", 2), a_group("b", 3)], pods, gang=False)
        assert verdicts(decided) == ["PLACED"] * 2 + ["UNSCHEDULABLE"] * 3 + ["PLACED"]
        assert [(each.pod_group, each.placed) for each in decided.gangs] == [("default/a", True), ("default/b", False)]

    def test_too_few_members_is_a_refusal_that_says_so(self):
        decided = decide([a_node("n1"), a_group(min_count=3)], members(2, **in_group()), gang=False)
        assert verdicts(decided) == ["UNSCHEDULABLE"] * 2
        assert "too few members: it needs 3, and has 2 pending" in decided.decisions[0].message

    def test_bound_and_held_members_count_and_pin_the_domain(self):
        bound = a_pod("bound", nodeName="a0", **in_group())
        state = state_of([*rack("a", 9), *rack("b", 1), a_group(min_count=2, key=RACK), bound])
        for name, fitted in (("second", 2), ("third", 3)):
            decided = decide(state, [a_pod(name, **in_group())], gang=False)
            assert (nodes_of(decided), decided.gangs[0].fitted) == (["a0"], fitted)

    @pytest.mark.parametrize("fields", [{"phase": "Failed"}, {"namespace": "other"}])
    def test_a_pod_that_is_no_member_does_not_count(self, fields):
        cluster = [a_node("n1"), a_group(min_count=2), a_pod("bound", nodeName="n1", **in_group(), **fields)]
        assert verdicts(decide(cluster, members(1, **in_group()), gang=False)) == ["UNSCHEDULABLE"]

    def test_a_group_that_is_split_already_gets_no_more(self):
        bound = [a_pod(node, nodeName=node, **in_group()) for node in ("a0", "b0")]
        cluster = [*rack("a", 9), *rack("b", 9), a_group(key=RACK), *bound]
        (decision,) = decide(cluster, members(1, **in_group()), gang=False).decisions
        assert decision.message == f"PodGroup default/job is in {RACK}=a, but member default/b0 is on b0, in b"

    @pytest.mark.parametrize(("key", "placed"), [(None, 3), (RACK, 2)])
    def test_the_basic_policy_places_as_many_as_fit(self, key, placed):
        decided = decide([*rack("a", 2), *rack("b", 1), a_group(key=key)], members(4, **in_group()), gang=False)
        assert verdicts(decided) == ["PLACED"] * placed + ["UNSCHEDULABLE"] * (4 - placed)

    def test_a_missing_group_is_named(self):
        (decision,) = decide([a_node("n1")], members(1, **in_group()), gang=False).decisions
        assert decision.message == "PodGroup default/job does not exist"

    def test_groups_keep_their_own_domains_within_the_demands_gang(self):
        cluster = [*rack("a", 2, 1), *rack("b", 2, memory="1Ti"), a_group("x", 2, RACK), a_group("y", 2, RACK)]
        decided = decide(cluster, [*members(3, prefix="x", **in_group("x")), *members(2, prefix="y", **in_group("y"))])
        assert [node[0] for node in nodes_of(decided)] == list("aaabb")
        assert [each.domain for each in decided.gangs] == ["", "a", "b"]

    def test_the_demands_minimum_does_not_lower_the_groups(self):
        decided = decide([a_node("n1", "2"), a_group(min_count=3)], members(3, **in_group()), min_count=1)
        assert verdicts(decided) == ["UNSCHEDULABLE"] * 3

    def test_a_minimum_across_a_group_and_other_pods_does_not_split_the_group(self):
        pods = [*members(2, **in_group()), a_pod("lone")]
        decided = decide([a_node("n1", "1"), a_group(min_count=2)], pods, min_count=1)
        assert verdicts(decided) == ["UNSCHEDULABLE", "UNSCHEDULABLE", "PLACED"]
