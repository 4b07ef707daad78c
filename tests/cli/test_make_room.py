import json

import pytest

from moorage_server.planning.make_room import search
from tests.support.objects import a_node, a_pod
from tests.support.plans import running


@pytest.fixture
def fragmented(two_nodes):
    two_nodes("apply -f -", objects=[running("a", "n0"), running("b", "n1", owner=None), a_pod("big", "8")])
    return two_nodes


def test_a_pending_pod_is_taken_by_name_or_from_a_file(fragmented):
    named = json.loads(fragmented("make-room default/big -o json").stdout)
    assert [(each["fromNode"], each["decision"]["node"]) for each in named["moves"]] == [("n0", "n1")]
    assert json.loads(fragmented("make-room -f - -o json", objects=a_pod("big", "8")).stdout) == named
    assert "No plan disturbs less." in fragmented("make-room big -n default").stdout


def test_without_a_plan_it_exits_with_1_and_says_what_stays_and_how_to_overlook_it(fragmented):
    text = " ".join(fragmented("make-room default/big --node n1", code=1).stdout.split())
    assert "n1 default/b no-controller no controller would create it again" in text
    assert "add --waive no-controller." in text
    fragmented("make-room default/big --node n1 --waive no-controller")


def test_a_search_that_gives_up_exits_with_3(fragmented, monkeypatch):
    monkeypatch.setattr(search, "_MAX_EFFORT", -1)
    assert "undecided" in fragmented("make-room default/big", code=3).stdout


def test_whole_nodes_are_named(fragmented):
    assert "Empty nodes: n0" in fragmented("make-room --whole-nodes 1").stdout
    fragmented("make-room --whole-nodes 2", code=1)


@pytest.mark.parametrize(
    "words",
    ["", "default/big --whole-nodes 1", "default/big -l a=b", "--whole-nodes 0", "--whole-nodes 1 --what-if pods=1"],
)
def test_it_needs_one_kind_of_question(fragmented, words):
    assert "whole" in fragmented(f"make-room {words}", code=2).stderr


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("--whole-nodes 1 --topology-key rack", 2, "no node has the label 'rack'; did you mean example.com/rack?"),
        ("--whole-nodes 1 -l pool=gpu", 2, "no node matches the selector"),
        ("--whole-nodes 1 --node racked-2", 2, "there is no node 'racked-2'; did you mean racked-1?"),
        ("default/big --node n0,n7", 2, "there is no node 'n7'"),
        ("--whole-nodes 2 --topology-key example.com/rack", 1, "no example.com/rack has more than 1 of the 2 ready"),
        ("--whole-nodes 4", 1, "there are only 3 of the 4 ready"),
    ],
)
def test_a_misspelt_name_is_an_error_and_too_few_nodes_are_a_proof(fragmented, words, code, said):
    fragmented("apply -f -", objects=a_node("racked-1", labels={"example.com/rack": "r1"}))
    assert said in fragmented(f"make-room {words}", code=code).output
