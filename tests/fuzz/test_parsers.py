from collections import Counter

import pytest

from tests.fuzz.run import inputs
from tests.fuzz.targets import TARGETS

RUNS = {"cel": 1000, "records": 1000}


@pytest.mark.parametrize("name", TARGETS)
def test_changed_inputs_are_accepted_or_cleanly_refused(name):
    target, verdicts, accepted = TARGETS[name], Counter(), None
    assert [seed for seed in target.seeds if not target.accepts(seed)] == []
    series = inputs(target, seed=0)
    for _ in range(RUNS.get(name, 3000)):
        accepted = target.accepts(series.send(accepted))
        verdicts[accepted] += 1
    assert min(verdicts[True], verdicts[False]) > 10
