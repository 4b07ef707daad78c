"""The selector cases of Kubernetes 1.36."""

import pytest

from moorage_server.model.features import Feature, Features
from moorage_server.model.quantity import parse_quantity
from moorage_server.model.slices import Attribute, Capacity, Device
from moorage_server.plugins.dra.cel import SelectorFailed, SelectorInvalid, compile_selector
from tests.support.shared import shared_cases

GATES = {Feature.CONSUMABLE_CAPACITY, Feature.LIST_ATTRIBUTES}


def attribute(fields):
    ((kind, value),) = fields.items()
    return Attribute(kind[:-1], tuple(value), True) if kind.endswith("s") else Attribute(kind, (value,))


def outcome(case, minor):
    device = Device(
        "dev",
        tuple((name, attribute(fields)) for name, fields in case["attributes"].items()),
        tuple((name, Capacity(parse_quantity(fields["value"]))) for name, fields in case["capacity"].items()),
        shareable=case["allowMultipleAllocations"],
    )
    try:
        selector = compile_selector(case["expression"], Features(frozenset(GATES - set(case["features"])), minor))
        return selector.matches(case["driver"], device)
    except SelectorInvalid as error:
        # The case bypasses the API server, which would have refused it before it could exhaust its budget.
        return "runtime-error" if case.get("over_cost_limit") and "cost" in str(error) else "compile-error"
    except SelectorFailed:
        return "runtime-error"


@pytest.mark.shared
def test_every_case_has_the_outcome_that_kubernetes_gives():
    cases = shared_cases("upstream", "selectors.jsonl.gz")
    assert len(cases) >= 306
    assert [(case["expression"], got) for case in cases if (got := outcome(case, 36)) != case["expect"]] == []
