import uuid

import pytest

from moorage import Client
from tests.support.workers import running_worker


@pytest.fixture(scope="module")
def planning_client():
    with running_worker() as worker, Client([worker.address]) as client:
        yield client


@pytest.fixture
def cluster(planning_client):
    """Makes a new cluster of these objects, and gives its client."""

    def make(*objects):
        client = planning_client.using(cluster=uuid.uuid4().hex)
        client.apply(list(objects))
        return client

    return make
