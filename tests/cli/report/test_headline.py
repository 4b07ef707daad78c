"""What the report's first sentence says that the pending pods can use."""

import pytest

from moorage_cli.gpus import Gpu
from moorage_cli.report.headline import Usable, headline
from moorage_cli.report.pending import PendingGroup
from tests.cli.report.clusters import GPU, RACK, facts_of, gang, gpu_pod
from tests.support.objects import a_node, a_pod

# Two racks each have one node with four free GPUs.
CASES = {
    "nothing waits": ([], "8 GPUs are free, and no pod is pending."),
    "no GPU is wanted": ([a_pod("web")], "8 GPUs are free, and no pending pod asks for one."),
    "a gang fits no rack": (gang("llm", 2, 4), "8 GPUs are free, but the pending pods can use none of them."),
    "all fit": (gang("llm", 2, 2), "The pending pods can use 4 of the 8 free GPUs."),
    "each fits, but not together": (
        [gpu_pod(name, 3) for name in "abc"],
        "The pending pods can use 6 of the 8 free GPUs, which leaves 1 pod waiting.",
    ),
    "a small pod beside the gang": (
        [*gang("llm", 2, 4), gpu_pod("small", 1)],
        "The pending pods can use 1 of the 8 free GPUs, which leaves 2 pods waiting.",
    ),
    "a gated pod": (
        [gpu_pod("gated", 1, schedulingGates=[{"name": "example.com/hold"}])],
        "8 GPUs are free, but the pending pods can use none of them.",
    ),
}


@pytest.mark.parametrize(("pods", "sentence"), CASES.values(), ids=CASES)
def test_the_headline_says_what_the_pending_pods_can_use_together(client, pods, sentence):
    client.apply([*(a_node(name, resources={GPU: "4"}, labels={RACK: name}) for name in "ab"), *pods])
    assert facts_of(client).headline == sentence


@pytest.mark.parametrize(
    ("usable", "sentence"),
    [
        (None, "2 GPUs are free, and 1 pod is pending."),
        (Usable(0, 0, exact=False), "2 GPUs are free, and 1 pod is pending."),
        (Usable(1, 0, exact=False), "The pending pods can use at least 1 of the 2 free GPUs."),
    ],
)
def test_a_count_that_stopped_early_is_never_given_as_none(usable, sentence):
    pending = [PendingGroup(["ml/a"], "undecided", wants_devices=True)]
    assert headline([Gpu("0", "free"), Gpu("1", "free")], pending, usable) == sentence
