"""The short fault run, and evidence that its checker can fail."""

import re

import pytest
from msgspec.structs import replace

from tests.e2e.faults.checker import check
from tests.e2e.faults.history import Decision, History
from tests.e2e.faults.run import check_and_save, record


def first(history, condition):
    """Not from the very start, so that it has a past."""
    return next(call for call in history.calls[len(history.calls) // 4 :] if condition(call))


def forget_an_acknowledged_commit(history):
    term = history.terms[-1]
    del term.commits[-20:]


def answer_from_a_stale_replica(history):
    stale, call = first(history, lambda call: call.facts), history.calls[-1]
    call.position, call.facts, call.requested = stale.position, stale.facts, stale.requested


def refuse_a_pod_that_fits(history):
    for call in history.calls[:100]:
        if call.status == "OK" and call.kind == "reserve" and not call.gang:
            call.pods += ("small-extra",)
            call.decisions += (Decision("small-extra", "UNSCHEDULABLE", "", ""),)


def refuse_confirms_that_could_succeed(history):
    for call in history.calls:
        if (call.kind, call.status) == ("confirm", "OK"):
            call.status = "FAILED_PRECONDITION"


def confirm_a_lost_reservation(history):
    call = next(call for call in history.calls[::-1] if call.kind == "confirm" and "rollback" in call.details)
    call.status, call.position = "OK", history.calls[-1].position
    call.invoked, call.returned = history.calls[-1].invoked, history.calls[-1].returned


def tell_of_another_node(history):
    call = first(history, lambda call: call.reservation)
    call.decisions = tuple(replace(decision, node="elsewhere") for decision in call.decisions)


def hold_for_a_refused_call(history):
    owner = first(history, lambda call: call.reservation).subject
    for call in history.calls:
        if call.subject == owner:
            call.status, call.reservation = "ABORTED", ""


FORGERIES = {
    forget_an_acknowledged_commit: "no primary of its time had",
    answer_from_a_stale_replica: "answered from before",
    refuse_a_pod_that_fits: "small-extra.* is wrong at",
    refuse_confirms_that_could_succeed: "nothing stood in the way",
    confirm_a_lost_reservation: "is wrong there|has ended, or was lost",
    tell_of_another_node: "holds .* for Call",
    hold_for_a_refused_call: "were all refused",
}


@pytest.mark.slow
def test_a_history_under_every_fault_fits_the_model_and_no_forgery_of_it_does(tmp_path, subtests):
    history = record(seed=0, answers=2500)
    verdict = check_and_save(history)
    assert verdict.violations == []
    exercised = ["commits rolled back", "confirms refused after a rollback", "failed calls that took effect"]
    exercised += ["leases expired", "pods UNSCHEDULABLE", "gang members PLACED", "retries answered as the first time"]
    assert [name for name in exercised if not verdict.counts[name]] == []

    saved = history.save(tmp_path / "history.json")
    assert check(History.load(saved)) == verdict
    for forge, complaint in FORGERIES.items():
        with subtests.test(forge.__name__):
            forge(forged := History.load(saved))
            assert any(re.search(complaint, violation) for violation in check(forged).violations)


@pytest.mark.slow
def test_the_checker_fails_when_commits_are_not_checked_for_conflicts():
    violations = check(record(seed=0, answers=600, faults=(), flags=["--no-conflict-checks"])).violations
    assert any("is given twice" in violation for violation in violations)
