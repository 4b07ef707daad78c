"""Gangs with levels and subgroups. A node is named for its block, its rack and its number, such as "xa0"."""

import itertools
from collections import Counter

import pytest

from moorage_server.plugins.gangs.groups import Group
from tests.server.scheduler.gang.builders import (
    BLOCK,
    LEVELS,
    RACK,
    GangRequest,
    exclusive_jobs,
    from_template,
    members,
    racks,
    state_of,
)
from tests.support.objects import a_class, a_node, a_pod, a_slice, a_template, gpus
from tests.support.volumes import a_storage_class, a_volume, a_volume_claim, using


def group(request, pods, required=None, preferred=None, subgroups=(), name="job", **fields):
    """Needs all its pods and subgroups."""
    levels = request.levels()
    by_name = {level.name: level for level in levels}
    made = Group(name, list(pods), list(subgroups), min_subgroups=len(subgroups), ranked=True, **fields)
    made.min_pods = len(made.all_pods) + made.already_counted
    made.required, made.preferred = by_name.get(required), by_name.get(preferred)
    made.topology = levels if required or preferred else ()
    return made


def slices(request, sizes, pods=None, **levels):
    pods = iter(pods or request.pods)
    return [group(request, itertools.islice(pods, size), name=f"slice {at}", **levels) for at, size in enumerate(sizes)]


def racks_used(request, result):
    return [result.decisions[each.meta.key].node[:2] for each in request.pods]


def runs(values):
    return [(value, len(list(same))) for value, same in itertools.groupby(values)]


@pytest.mark.parametrize(
    ("sizes", "count", "expected"),
    [
        pytest.param({"xa": 2, "xb": 2, "xc": 2, "xd": 2, "ya": 5, "yb": 5}, 8, {"ya", "yb"}, id="fewest racks"),
        pytest.param({"xa": 2, "xb": 2, "xc": 2, "ya": 3, "za": 3}, 6, {"xa", "xb", "xc"}, id="blocks before racks"),
        pytest.param({"xa": 6, "xb": 4, "ya": 5}, 4, {"xb"}, id="the tightest rack"),
        pytest.param({"xa": 3, "xb": 3, "xc": 2, "xd": 1}, 7, {"xa", "xb", "xd"}, id="the tightest for the rest"),
    ],
)
def test_the_domains_are_the_fewest_and_then_the_tightest_and_ranks_fill_them_in_turn(sizes, count, expected):
    request = GangRequest(state_of(racks(**sizes)), members(count))
    result = request.place(group(request, request.pods, preferred=RACK))
    assert sorted(name for name, _ in runs(racks_used(request, result))) == sorted(expected)
    assert (dict(result.outcomes[0].domains_used)[RACK], result.outcomes[0].proven_best) == (len(expected), True)


def test_pod_sets_that_fit_in_only_one_way_are_placed():
    request = GangRequest(state_of(racks(xa=3, xb=4)), members(7))
    result = request.place(group(request, [], subgroups=slices(request, (2, 3, 2), required=RACK)))
    assert runs(racks_used(request, result)) == [("xb", 2), ("xa", 3), ("xb", 2)]


def test_a_leader_of_another_size_shares_a_rack_with_the_ranks_that_follow_it():
    cluster = [*racks("2", xa=3, xb=2), a_node("xb9", "1", labels={BLOCK: "x", RACK: "b"})]
    request = GangRequest(state_of(cluster), [a_pod("lead", "1"), *members(5, 2)])
    result = request.place(group(request, request.pods, BLOCK))
    assert runs(racks_used(request, result)) == [("xb", 3), ("xa", 3)]


def test_nested_slices_stay_whole():
    request = GangRequest(state_of(racks(xa=3, xb=3, ya=5, yb=1, za=1, zb=1, zc=1, zd=1)), members(8))
    halves = [slices(request, (2, 2), request.pods[start:], required=RACK) for start in (0, 4)]
    outer = [group(request, [], BLOCK, subgroups=half) for half in halves]
    result = request.place(group(request, [], preferred=BLOCK, subgroups=outer))
    assert sorted(runs(racks_used(request, result))) == [("xa", 2), ("xb", 2), ("ya", 4)]


def test_a_subgroups_wish_for_a_rack_is_not_given_up_to_save_the_gang_a_rack():
    request = GangRequest(state_of(racks(xa=3, xb=3, xc=2)), members(6))
    result = request.place(group(request, [], BLOCK, subgroups=slices(request, (2, 2, 2), preferred=RACK)))
    assert sorted(runs(racks_used(request, result))) == [("xa", 2), ("xb", 2), ("xc", 2)]


@pytest.mark.parametrize(("rank", "full", "expected"), [(1, "", "xa"), (4, "", "xb"), (4, "xb", "xa")])
def test_a_replacement_joins_the_rack_of_its_neighbours_or_else_another_of_its_gang(rank, full, expected):
    placed = {f"default/p{each}": f"x{'ab'[each // 3]}{each % 3}" for each in range(6) if each != rank}
    taken = {*placed.values(), *(f"{full}{index}" for index in range(5) if full)}
    others = [a_pod(f"on-{node}", nodeName=node) for node in taken]
    request = GangRequest(state_of([*racks(xa=4, xb=5, xc=1), *others]), [a_pod(f"p{rank}")])
    ranks = {f"default/p{each}": each for each in range(6)}
    result = request.place(group(request, request.pods, BLOCK, placed=placed, ranks=ranks))
    assert racks_used(request, result) == [expected]


def test_members_go_to_their_nominated_nodes_if_those_are_as_few_domains():
    pods = [{**each, "status": {"nominatedNodeName": f"xb{2 - at}"}} for at, each in enumerate(members(2))]
    request = GangRequest(state_of(racks(xa=2, xb=3)), pods)
    result = request.place(group(request, request.pods, RACK))
    assert [result.decisions[each.meta.key].node for each in request.pods] == ["xb2", "xb1"]


def test_a_refusal_names_the_closest_domains_and_what_they_lack():
    cluster = [a_class(), a_template("one"), *racks(xa=4, xb=4, ya=4, yb=1)]
    cluster += [a_slice(node, gpus(1)) for node in ("xa0", "xa1", "xb0", "xb1", "xb2", "ya0")]
    request = GangRequest(state_of(cluster), members(4, **from_template("one")))
    (outcome,) = request.place(group(request, request.pods, RACK)).outcomes
    assert outcome.message.startswith(f"3 of 4 members of job fit in {RACK}=x/b, and it needs 4. default/p3 does not")
    assert [(each.domain, each.fitted) for each in outcome.closest] == [("x/b", 3), ("x/a", 2), ("y/a", 1)]
    assert outcome.closest[0].lacking.endswith("1 has too few devices for request gpu")
    assert request.context.state.holds.by_id == {}


def test_a_refusal_counts_the_whole_slices_that_fit_beside_a_leader():
    request = GangRequest(state_of(racks(xa=3, xb=3, xc=1, ya=2)), [a_pod("lead", "500m"), *members(6)])
    workers = group(request, [], subgroups=slices(request, (2, 2, 2), request.pods[1:], required=RACK))
    (outcome,) = request.place(group(request, request.pods[:1], BLOCK, subgroups=[workers])).outcomes
    assert outcome.message.startswith(
        f"5 of 7 members of job fit in {BLOCK}=x, and it needs 7; there is no room for another subgroup of 2 members "
    )


def test_a_refusal_says_what_the_next_slice_lacks_where_it_came_closest():
    request = GangRequest(state_of([*racks(xa=3, xb=3, xc=1), a_pod("other", nodeName="xb2")]), members(6))
    (outcome,) = request.place(group(request, [], BLOCK, subgroups=slices(request, (3, 3), required=RACK))).outcomes
    assert outcome.closest[0].lacking == "x/b has room for 2 of the next 3; 3 nodes: 3 have too little cpu"
    assert "(x/b has room for 2 of the next 3). default/p5 does not fit: 3 nodes" in outcome.message
    assert "held by default/other" in outcome.message
    assert request.context.state.holds.by_id == {}


def test_the_refusal_of_a_replacement_counts_the_members_of_its_own_slice():
    running = [a_pod(node, nodeName=node) for node in ("xa0", "xa1", "xb0")]
    request = GangRequest(state_of([*racks(xa=3, xb=1), *running]), members(1))
    whole = group(request, [], RACK, name="slice 0", placed={"default/xa0": "xa0", "default/xa1": "xa1"})
    short = group(request, request.pods, RACK, name="slice 1", placed={"default/xb0": "xb0"})
    (outcome,) = request.place(group(request, [], BLOCK, subgroups=[whole, short])).outcomes
    assert outcome.message.startswith(f"1 of 2 members of slice 1 in job fit in {RACK}=x/b, and it needs 2.")


@pytest.mark.parametrize(("outer", "inner"), [(RACK, BLOCK), (BLOCK, RACK), (RACK, None), (None, RACK)])
def test_a_refusal_counts_single_members_of_a_group_that_another_only_wraps(outer, inner):
    request = GangRequest(state_of(racks(xa=1, xb=2, ya=1)), members(3))
    (outcome,) = request.place(group(request, [], outer, subgroups=[group(request, request.pods, inner)])).outcomes
    assert outcome.message.startswith(f"2 of 3 members of job fit in {RACK}=x/b, and it needs 3. default/p2 does not")


def test_a_refusal_describes_the_pod_set_that_fits_nowhere():
    request = GangRequest(state_of(racks(xa=1, xb=2, ya=1)), members(4))
    (outcome,) = request.place(group(request, [], subgroups=slices(request, (1, 3), required=RACK))).outcomes
    assert outcome.message.startswith(f"2 of 3 members of slice 1 in job fit in {RACK}=x/b, and it needs 3.")


@pytest.mark.parametrize("labels", [(RACK,), LEVELS])
def test_the_near_misses_are_nodes_that_other_pods_have(labels):
    request = GangRequest(state_of([*racks(xa=6), a_pod("other", nodeName="xa5")]), members(6))
    levels = request.levels(labels)
    gang = Group("job", request.pods, min_pods=6, topology=levels, required=levels[labels.index(RACK)])
    (miss,) = request.place(gang).decisions["default/p0"].near_misses
    assert (miss.node, miss.reasons[0].holders) == ("xa5", ("default/other",))


def test_running_out_of_time_is_undecided_and_holds_all_or_nothing():
    seen, state = set(), state_of(racks(xa=3, xb=4))
    for checks in range(0, 400, 11):
        request = GangRequest(state, members(7), checks)
        with state.fork():
            result = request.place(group(request, [], subgroups=slices(request, (2, 3, 2), required=RACK)))
            (verdict,) = {each.outcome.name for each in result.decisions.values()}
            assert len(state.holds.by_id) == 7 * (verdict == "PLACED")
        seen.add(verdict)
    assert seen == {"UNDECIDED", "PLACED"}


class TestCountingAloneIsEnough:
    """Each has too few checks for the backtracking search."""

    @pytest.mark.parametrize(("count", "verdict"), [(12, "PLACED"), (13, "UNSCHEDULABLE")])
    def test_local_volumes(self, count, verdict):
        nodes = racks("8", xa=6, xb=6, ya=9)
        volumes = [a_volume(f"on-{name}", on=name) for name in (node["metadata"]["name"] for node in nodes)]
        pods = [each for at in range(count) for each in (a_volume_claim(f"v{at}"), using(f"v{at}", name=f"p{at}"))]
        request = GangRequest(state_of([a_storage_class(), *nodes, *volumes]), pods, checks=600)
        result = request.place(group(request, request.pods, BLOCK))
        assert {each.outcome.name for each in result.decisions.values()} == {verdict}

    def test_jobs_that_each_want_a_rack_to_themselves(self):
        cluster = racks(**{f"x{name}": 4 for name in "abcde"})
        request = GangRequest(state_of(cluster), exclusive_jobs(4, 2), checks=800)
        result = request.place(group(request, request.pods, BLOCK))
        assert list(Counter(racks_used(request, result)).values()) == [2] * 4

    def test_more_such_jobs_than_racks_with_room(self):
        cluster = racks(xa=3, xb=3, xc=3, xd=3, xe=4, xf=5, xg=2, xh=2, xi=1)
        request = GangRequest(state_of(cluster), exclusive_jobs(7, 3), checks=3000)
        result = request.place(group(request, [], subgroups=slices(request, [3] * 7, required=RACK)))
        assert {each.outcome.name for each in result.decisions.values()} == {"UNSCHEDULABLE"}
