import pytest

from moorage_server.model.selectors import Taint, Toleration
from moorage_server.model.taints import UNSCHEDULABLE, describe, tolerates, untolerated

HARD, SOFT, EVICTING = (Taint("sla", "950", effect) for effect in ("NoSchedule", "PreferNoSchedule", "NoExecute"))

TOLERATIONS = {
    "equal": (Toleration("sla", "Equal", "950", "NoSchedule"), True),
    "no operator means equal": (Toleration("sla", "", "950"), True),
    "another value": (Toleration("sla", "Equal", "1"), False),
    "another key": (Toleration("tier", "Exists"), False),
    "another effect": (Toleration("sla", "Exists", effect="NoExecute"), False),
    "no key tolerates everything": (Toleration(operator="Exists"), True),
    "the taint is greater": (Toleration("sla", "Gt", "-900"), True),
    "the taint is less": (Toleration("sla", "Lt", "1000"), True),
    "the taint is not less": (Toleration("sla", "Lt", "900"), False),
    "bounds are strict": (Toleration("sla", "Gt", "950"), False),
    "a leading zero is no number": (Toleration("sla", "Gt", "0900"), False),
    "past 64 bits is no number": (Toleration("sla", "Lt", str(2**63)), False),
    "an unknown operator": (Toleration("sla", "In", "950"), False),
}


@pytest.mark.parametrize(("toleration", "want"), TOLERATIONS.values(), ids=TOLERATIONS.keys())
def test_tolerates(toleration, want):
    assert tolerates(toleration, HARD) == want


def test_prefer_no_schedule_counts_only_on_request():
    taints, tolerations = [HARD, SOFT, EVICTING], [Toleration("sla", "Exists", effect="NoSchedule")]
    assert untolerated(taints, tolerations) == [EVICTING]
    assert untolerated(taints, tolerations, ("PreferNoSchedule",)) == [SOFT]


def test_describe():
    assert describe(HARD) == "sla=950:NoSchedule"
    assert describe(UNSCHEDULABLE) == "node.kubernetes.io/unschedulable:NoSchedule"
