from itertools import count

import pytest

from moorage import Client
from tests.support.objects import a_class
from tests.support.workers import running_worker

_CLUSTERS = count()


@pytest.fixture(scope="package")
def shared_client():
    with running_worker() as worker, Client(worker.address) as client:
        yield client


@pytest.fixture
def client(shared_client):
    """A client for a new cluster that has only the DeviceClass."""
    own = shared_client.using(cluster=f"c{next(_CLUSTERS)}")
    own.apply(a_class())
    return own
