import uuid

import pytest

from moorage import Client
from tests.support.workers import running_worker


@pytest.fixture(scope="session")
def addresses(redis_url):
    with running_worker(redis_url) as first, running_worker(redis_url) as second:
        yield [first.address, second.address]


@pytest.fixture
def cluster_name():
    return f"test-{uuid.uuid4().hex}"


@pytest.fixture
def api(addresses, cluster_name):
    """A new cluster on Redis. Calls take turns between two workers, so no test can lean on one worker's memory."""
    with Client(addresses, cluster=cluster_name) as client:
        client.apply([])
        yield client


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
