import math
from contextlib import closing

import pytest

from moorage_server.commit import follower
from moorage_store import open_store


@pytest.fixture
def store(monkeypatch):
    # However slow the machine is, a worker does not forget that another one writes.
    monkeypatch.setattr(follower, "_QUIET_SECONDS", math.inf)
    with closing(open_store("memory")) as opened:
        yield opened
