from tests.support.plans import a_budget


def test_drain_says_that_it_saw_no_budgets_only_if_there_are_none(run):
    commands = ("drain", "drain gpu-b1")
    assert all("No PodDisruptionBudget was found" in run(command).stdout for command in commands)
    run("apply -f -", objects=a_budget("web", minAvailable=1))
    assert not any("PodDisruptionBudget" in run(command).stdout for command in commands)
