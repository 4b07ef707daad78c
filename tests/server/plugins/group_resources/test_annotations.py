import itertools
import json
from functools import reduce

import pytest

from moorage_server.model.errors import InvalidInput
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins import group_resources
from tests.server.plugins.group_resources.builders import G, asking, cards, fit, named, node_with, offering, pod_with

CARD, OTHER_CARD = G + "gpu/0/cards", G + "gpu/1/cards"


@pytest.mark.parametrize("info", ["", "null", {}, {"allocatable": None}, {"allocatable": {"cpu": "many"}}])
def test_a_node_without_group_resources_has_no_groups(info):
    assert group_resources.node_groups(node_with(info)) is None


@pytest.mark.parametrize("info", ["", {}, {"runningcontainer": {"a": None, "b": {"requests": {"cpu": 1}}}}])
def test_a_pod_without_group_requests_has_no_groups(info):
    assert group_resources.pod_groups(pod_with(info)) is None


def test_identical_nodes_are_equal_whatever_their_names_and_spelling():
    one = node_with({"name": "a", "allocatable": {CARD: 1, OTHER_CARD: 1}, "used": {CARD: 0}})
    other = node_with({"name": "b", "Allocatable": {OTHER_CARD: 1, CARD: 1}}, "node.alpha/DeviceInformation")
    assert {group_resources.node_groups(one), group_resources.node_groups(other)} == {offering(cards(2))}


def test_a_pod_is_read_under_the_old_key_and_with_fields_in_any_case():
    old = pod_with({"RunningContainer": {"main": {"Requests": {CARD: 1}}}}, "pod.alpha/DeviceInformation")
    assert (
        group_resources.pod_groups(old).running == group_resources.pod_groups(pod_with(asking(main=cards(1)))).running
    )


def test_a_pending_pod_is_evaluated_by_its_requests():
    pod = {"runningcontainer": {"main": {"requests": {CARD: 2}, "devrequests": {CARD: 1}}}}
    assert fit(offering(cards(1)), pod).wanted == 2


BAD_NODES = {
    "not JSON": ("{", "]: '{' cannot be read"),
    "nested without end": ("[" * 100_000, "cannot be read"),
    "too long": (" " * 300_000, "has 300,000 characters; keep it to 262,144"),
    "a list": ([1], "]: [1] is not an object"),
    "a quantity": ({"allocatable": {CARD: "1Gi"}}, f".allocatable['{CARD}']: '1Gi' is not an amount"),
    "a boolean": ({"allocatable": {CARD: True}}, "True is not an amount"),
    "past 64 bits": ({"allocatable": {CARD: 2**63}}, "is not an amount"),
    "negative use": ({"allocatable": {CARD: 1}, "used": {CARD: -1}}, f".used['{CARD}']: -1 is not an amount"),
    "an unknown scorer": ({"allocatable": {CARD: 1}, "scorer": {CARD: 3}}, "3 is not a scorer; use 0"),
    "too deep": ({"allocatable": {G + "a/0/" * 9 + "x": 1}}, "groups nest 9 deep"),
    "too long a name": ({"allocatable": {G + "x" * 300: 1}}, "the name has 315 characters"),
    "too many": ({"allocatable": named(cards(4097))}, "names 4,097 group resources"),
}


@pytest.mark.parametrize(("info", "message"), BAD_NODES.values(), ids=BAD_NODES.keys())
def test_a_malformed_node_is_refused(info, message):
    with pytest.raises(InvalidInput) as error:
        group_resources.node_groups(node_with(info))
    assert str(error.value).startswith("Node n1: metadata.annotations[KubeDevice/DeviceInfo]")
    assert message in str(error.value)


BAD_PODS = {
    "a negative amount": (asking(main=cards(1, amount=-1)), f".runningcontainer['main'].requests['{CARD}']: -1 is not"),
    "a container that is text": ({"initcontainer": {"a": "b"}}, ".initcontainer['a']: 'b' is not an object"),
    "a source that is a number": ({"runningcontainer": {"a": {"allocatefrom": {CARD: 1}}}}, "1 is not a name"),
    "a container listed twice": (asking(a=cards(1), init={"a": cards(1)}), "is a running container too"),
    "too many": (asking(a=cards(600), b=cards(600)), "names 1,200 group resources"),
}


@pytest.mark.parametrize(("info", "message"), BAD_PODS.values(), ids=BAD_PODS.keys())
def test_a_malformed_pod_is_refused_but_can_still_be_charged(info, message):
    pod = pod_with(info)
    with pytest.raises(InvalidInput) as error:
        group_resources.pod_groups(pod)
    assert str(error.value).startswith("Pod default/web: metadata.annotations[KubeDevice/DeviceInfo]")
    assert message in str(error.value)
    assert group_resources.pod_usage(offering(cards(1)), group_resources.pod_annotation(pod)) == ()


def test_the_written_annotation_adds_the_outcome_and_clearing_takes_it_away():
    requests = {CARD: 1, "nvidia.com/gpu": 1}
    info = {"podname": "web", "note": [1], "runningcontainer": {"main": {"requests": requests, "scorer": {}}}}
    written = group_resources.annotation_with_assignment(pod_with(info), "n1", fit(offering(cards(2)), info).assignment)
    main = {"requests": requests, "scorer": {}, "devrequests": requests, "allocatefrom": {CARD: OTHER_CARD}}
    assert json.loads(written) == {"podname": "web", "note": [1], "nodename": "n1", "runningcontainer": {"main": main}}
    assert group_resources.assignments(written) == {"main": {CARD: OTHER_CARD}}
    assert json.loads(group_resources.without_assignment(written)) == info
    assert group_resources.pod_groups(
        pod_with(written), group_resources.without_assignment(written)
    ) == group_resources.pod_groups(pod_with(info))


def bound(requests, allocate_from, section="runningcontainer", field="devrequests"):
    return json.dumps({section: {"c": {field: requests, "allocatefrom": allocate_from}}})


CHARGES = {
    "by devrequests": (bound({CARD: 1}, {CARD: OTHER_CARD}), ((OTHER_CARD, 1),)),
    "by requests if it has no others": (bound({CARD: 1}, {CARD: CARD}, field="requests"), ((CARD, 1),)),
    "an init container's requests add up": (
        bound({CARD: 1, OTHER_CARD: 2}, {CARD: CARD, OTHER_CARD: CARD}, "initcontainer"),
        ((CARD, 3),),
    ),
    "a mask is not used up": (bound({G + "bits": 1}, {G + "bits": G + "bits"}), ()),
    "a resource that the node lacks": (bound({CARD: 1}, {CARD: G + "gone"}), ((G + "gone", 1),)),
    "a bad entry spoils no other": (bound({CARD: 1, OTHER_CARD: "x"}, {CARD: CARD, OTHER_CARD: CARD}), ((CARD, 1),)),
    "a negative amount gives nothing back": (bound({CARD: -1}, {CARD: CARD}), ()),
    "not JSON": ("{", ()),
    "no annotation": ("", ()),
}


@pytest.mark.parametrize(("annotation", "want"), CHARGES.values(), ids=CHARGES.keys())
def test_charge(annotation, want):
    assert group_resources.pod_usage(offering(cards(2) | {"bits": 3}, scorer={"bits": 2}), annotation) == want


@pytest.mark.parametrize(
    ("order", "sidecar", "want"), [("ab", "", 1), ("ab", "b", 2), ("ab", "a", 3)], ids=["none", "last", "first"]
)
def test_a_sidecar_shares_with_nothing_that_runs_beside_it(order, sidecar, want):
    specs = [{"name": name, **({"restartPolicy": "Always"} if name == sidecar else {})} for name in order]
    pod = pod_with(asking(main=cards(1), init={"a": cards(1), "b": cards(1)}), initContainers=specs)
    node = offering(cards(3))
    answer = group_resources.fit(node, (), group_resources.pod_groups(pod), SearchBudget())
    charged = group_resources.pod_usage(node, group_resources.annotation_with_assignment(pod, "n1", answer.assignment))
    assert [amount for _, amount in charged] == [1] * want


def test_use_does_not_depend_on_order():
    charges = [((OTHER_CARD, 1),), ((CARD, 2), (OTHER_CARD, 1)), ((CARD, 1),)]
    for order in itertools.permutations(charges):
        used = reduce(group_resources.add_usage, order, ())
        assert used == ((CARD, 3), (OTHER_CARD, 2))


def test_overcommitted_counts_external_use_and_removed_resources():
    node = offering(cards(2), used={"gpu/1/cards": 1})
    assert group_resources.overcommitted(node, ((G + "gone", 1), (CARD, 1), (OTHER_CARD, 1))) == [
        G + "gone",
        OTHER_CARD,
    ]
