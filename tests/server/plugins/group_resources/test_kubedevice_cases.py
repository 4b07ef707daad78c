"""Replays what KubeDevice's own code answered. Moorage differs in two ways, and each is asserted."""

import json
from collections import Counter
from functools import reduce

import pytest

from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins import group_resources
from tests.server.plugins.group_resources.builders import G, is_mask, is_sound, node_with, peak, pod_with, requests_of
from tests.support.shared import shared_cases


def annotation_of(pod):
    def section(containers):
        return {name: {key.lower(): value for key, value in fields.items()} for name, fields in containers.items()}

    return json.dumps({"runningcontainer": section(pod["running"]), "initcontainer": section(pod["init"])})


def by_container(allocate_from):
    return {name: found for name, found in (allocate_from["running"] | allocate_from["init"]).items() if found}


class Replay:
    def __init__(self, case, tally):
        self.info, self.tally = case["node"], tally
        self.node = group_resources.node_groups(node_with(self.info)) or group_resources.NodeGroups()
        self.annotations = {name: annotation_of(pod) for name, pod in case["pods"].items()}
        self.used = ()
        self.booked = {}
        """KubeDevice's charges, so that every step starts from the state in which it was recorded."""

    def amounts(self, resources):
        scorers = self.info["scorer"]
        return {name: amount for name, amount in resources.items() if amount and not is_mask(name, scorers)}

    def fit(self, step):
        expect, text = step["expect"], self.annotations[step["pod"]]
        pod, info = pod_with(text), json.loads(text)
        wanted = group_resources.pod_groups(pod)
        answer = (
            group_resources.fit(self.node, self.used, wanted, SearchBudget())
            if wanted
            else group_resources.GroupFit(0.0, ())
        )
        if isinstance(answer, group_resources.GroupRefusal):
            assert not expect["fits"], answer
            assert not step["assignment_exists"], answer
            assert answer.resource.startswith(G)
            self.tally["refused"] += 1
            return
        written = group_resources.annotation_with_assignment(pod, "n1", answer.assignment)
        assert dict(group_resources.pod_usage(self.node, written)) == peak(
            self.info, info, group_resources.assignments(written)
        )
        if not expect["fits"]:
            assert step["assignment_exists"]
            assert is_sound(self.info, self.used, info, group_resources.assignments(written))
            self.tally["found where KubeDevice missed"] += 1
            return
        assert answer.score == pytest.approx(expect["score"], abs=1e-9)
        self.tally["same fit"] += 1
        if step["allocating"]:
            assert group_resources.assignments(written) == by_container(expect["allocateFrom"])
            self.annotations[step["pod"]] = written

    def take(self, step):
        text = self.annotations[step["pod"]]
        theirs, ours = self.amounts(step["expect"]["podResources"]), dict(group_resources.pod_usage(self.node, text))
        if ours != theirs:
            assert all(ours[name] >= amount for name, amount in theirs.items())
            assert any(len(requests_of(init)) > 1 for init in json.loads(text)["initcontainer"].values())
        self.tally["same charge" if ours == theirs else "charged more"] += 1
        self.booked[step["pod"]] = tuple(sorted(theirs.items()))
        self.used = group_resources.add_usage(self.used, self.booked[step["pod"]])

    def give_back(self, step):
        del self.booked[step["pod"]]
        self.used = reduce(group_resources.add_usage, self.booked.values(), ())

    def clear(self, step):
        self.annotations[step["pod"]] = group_resources.without_assignment(self.annotations[step["pod"]])
        assert group_resources.assignments(self.annotations[step["pod"]]) == {}

    def run(self, step):
        {"fit": self.fit, "take": self.take, "return": self.give_back, "clear": self.clear}[step["op"]](step)
        if "expect" in step:
            total = Counter(self.amounts(self.info["used"])) + Counter(dict(self.used))
            assert total == self.amounts(step["expect"]["used"])


@pytest.mark.shared
def test_every_recorded_case_is_matched_or_corrected():
    cases, tally = shared_cases("upstream", "groups.jsonl.gz"), Counter()
    for case in cases:
        replay = Replay(case, tally)
        for number, step in enumerate(case["steps"]):
            try:
                replay.run(step)
            except Exception as error:
                error.add_note(f"in step {number} of {case['name']}")
                raise
    assert len(cases) == 645
    assert tally == {
        "same fit": 971,
        "refused": 1426,
        "found where KubeDevice missed": 90,
        "same charge": 701,
        "charged more": 8,
    }
