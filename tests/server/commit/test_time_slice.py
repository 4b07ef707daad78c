"""When a long request must give up its place in the request queue to those that wait."""

import pytest

from moorage_server.commit import timer as timer_module
from moorage_server.commit.timer import Timer, TimeSliceExceeded


@pytest.mark.parametrize(
    ("gaps", "leaves"),
    [
        pytest.param([0.001] * 200, False, id="a short search stays"),
        pytest.param([0.001] * 300, True, id="a long search leaves"),
        pytest.param([0.3, *[0.001] * 200], False, id="building an index is not counted"),
        pytest.param([0.3] * 3, True, id="but only up to a limit"),
    ],
)
@pytest.mark.parametrize("others_wait", [True, False])
def test_a_request_leaves_the_queue_when_its_time_slice_ends_and_others_wait(gaps, leaves, others_wait, monkeypatch):
    now = 0.0
    monkeypatch.setattr(timer_module, "monotonic", lambda: now)
    timer, left = Timer(), False
    timer.start_time_slice(0.25, lambda: others_wait)
    for gap in gaps:
        now += gap
        try:
            timer.check()
        except TimeSliceExceeded:
            left = True
    assert left == (leaves and others_wait)
