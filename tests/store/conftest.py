import secrets
from contextlib import ExitStack, closing

import pytest

from moorage_store import StoreOptions, open_store
from tests.support.servers import RedisCluster, RedisServer, SentinelSet

SET_UPS = {
    "redis": RedisServer,
    "valkey": lambda: RedisServer("valkey-server"),
    "sentinel": SentinelSet,
    "cluster": RedisCluster,
}


@pytest.fixture(scope="module", params=["sqlite", *SET_UPS])
def url(request, tmp_path_factory):
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path_factory.mktemp('store')}/moorage.db"
    else:
        with SET_UPS[request.param]() as servers:
            yield servers.url


@pytest.fixture
def connect():
    """Opens stores, with keywords as options, and closes them after the test."""
    with ExitStack() as stack:
        yield lambda url, **options: stack.enter_context(closing(open_store(url, options=StoreOptions(**options))))


@pytest.fixture
def store(url, connect):
    return connect(url)


@pytest.fixture
def cluster():
    return secrets.token_hex(6)
