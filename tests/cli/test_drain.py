from tests.support.objects import a_node
from tests.support.plans import a_budget, running


def test_drain_says_that_it_saw_no_budgets_only_if_there_are_none(run):
    commands = ("drain", "drain gpu-b1")
    assert all("No PodDisruptionBudget was found" in run(command).stdout for command in commands)
    run("apply -f -", objects=a_budget("web", minAvailable=1))
    assert not any("PodDisruptionBudget" in run(command).stdout for command in commands)


def test_only_nodes_that_must_go_may_fill_empty_ones(two_nodes):
    run = two_nodes
    run("apply -f -", objects=[a_node("old", labels={"pool": "old"}), running("a", "old")])
    assert "add --empty-nodes if-needed" in run("drain -l pool=old", code=1).stdout
    for words in ("old", "-l pool=old --together", "-l pool=old --empty-nodes if-needed"):
        assert "The moves fill 1 empty node" in run(f"drain {words}").stdout
    assert "--together needs --selector" in run("drain --together", code=2).stderr


def test_many_blocked_nodes_are_counted_by_blocker(two_nodes):
    pods = [running(f"p{index}", f"m{index}", labels={"app": "web"} if index < 9 else {}) for index in range(12)]
    for pod in pods[9:]:
        del pod["metadata"]["ownerReferences"]
    nodes = [a_node(f"m{index}") for index in range(12)]
    two_nodes("apply -f -", objects=[*nodes, *pods, a_budget("web", maxUnavailable=0)])
    text = " ".join(two_nodes("drain").stdout.split())
    assert "Of those, 2 are empty already." in text
    assert "BLOCKER NODES AT FAULT budget 9 default/web no-controller 3" in text
    assert "add --waive budget --waive no-controller." in text


def test_only_a_dump_is_suspected_of_lacking_its_budgets(run):
    assert "A dump must" not in run("drain gpu-b1").stdout
    assert "A dump must" in run("drain n --cluster-file -", objects=a_node("n")).stdout


def test_a_node_may_be_named_as_kubectl_prints_it(run):
    assert run("drain node/gpu-b1").stdout.startswith("gpu-b1 can go.")
