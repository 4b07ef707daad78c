import json

import pytest

from moorage_server.planning.make_room import search
from tests.support.objects import a_pod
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
    assert "default/b no-controller no controller would create it again" in text
    assert "add --waive no-controller." in text
    fragmented("make-room default/big --node n1 --waive no-controller")


def test_a_search_that_gives_up_exits_with_3(fragmented, monkeypatch):
    monkeypatch.setattr(search, "_MAX_EFFORT", -1)
    assert "undecided" in fragmented("make-room default/big", code=3).stdout


def test_whole_nodes_are_named(fragmented):
    assert "Empty nodes: n0" in fragmented("make-room --whole-nodes 1").stdout
    fragmented("make-room --whole-nodes 2", code=1)


@pytest.mark.parametrize("words", ["", "default/big --whole-nodes 1", "default/big -l a=b", "--whole-nodes 0"])
def test_it_needs_one_kind_of_question(fragmented, words):
    assert "whole" in fragmented(f"make-room {words}", code=2).stderr
