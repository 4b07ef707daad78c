import pytest

from tests.support.servers import RedisServer


@pytest.fixture(scope="session")
def redis_url():
    """One Redis for the whole run. Tests keep apart by naming their own clusters, and must not flush or stop it."""
    with RedisServer() as server:
        yield server.url
