"""Tests that take `client` run twice: on the blocking client, and on the asyncio one, driven from a thread."""

import asyncio
import inspect
import threading
import uuid
from contextlib import ExitStack

import pytest

import moorage
from tests.clients.python.proxy import FaultyProxy
from tests.support.objects import a_node
from tests.support.workers import running_worker


class BlockingAdapter:
    """Wraps an asyncio object so that a test can call it like the blocking class."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def _wait(self, awaitable):
        async def wait():
            return await awaitable

        return self._wrap(asyncio.run_coroutine_threadsafe(wait(), self._loop).result(60))

    def _wrap(self, value):
        if inspect.isawaitable(value):
            return self._wait(value)
        async_classes = (moorage.AsyncLease, moorage.AsyncSyncSession)
        if isinstance(value, async_classes) or hasattr(value, "__aenter__") or hasattr(value, "__anext__"):
            return BlockingAdapter(value, self._loop)
        return value

    def __getattr__(self, name):
        value = getattr(self._target, name)
        return (lambda *args, **kwargs: self._wrap(value(*args, **kwargs))) if callable(value) else value

    def __enter__(self):
        return self._wait(self._target.__aenter__())

    def __exit__(self, *failure):
        return self._wait(self._target.__aexit__(*failure))

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self._wait(anext(self._target))
        except StopAsyncIteration:
            raise StopIteration from None


@pytest.fixture(scope="module")
def worker():
    with running_worker() as running:
        yield running


@pytest.fixture(scope="module")
def loop():
    running = asyncio.new_event_loop()
    thread = threading.Thread(target=running.run_forever, daemon=True)
    thread.start()
    yield running
    asyncio.run_coroutine_threadsafe(running.shutdown_asyncgens(), running).result()
    running.call_soon_threadsafe(running.stop)
    thread.join()
    running.close()


@pytest.fixture
def cluster():
    return uuid.uuid4().hex


@pytest.fixture
def direct(worker, cluster):
    """A client that bypasses the proxy. Its cluster has two nodes of eight CPUs."""
    with moorage.Client(worker.address, cluster=cluster) as client:
        client.apply([a_node("n1", labels={"rack": "a"}), a_node("n2", labels={"rack": "b"})])
        yield client


@pytest.fixture
def proxy(worker):
    with FaultyProxy(worker.address) as running:
        yield running


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request, loop, cluster, direct):
    def open_client(address, **settings):
        async def inside_the_loop():
            return moorage.AsyncClient(address, cluster=cluster, **settings)

        if request.param == "blocking":
            return stack.enter_context(moorage.Client(address, cluster=cluster, **settings))
        return stack.enter_context(
            BlockingAdapter(asyncio.run_coroutine_threadsafe(inside_the_loop(), loop).result(), loop)
        )

    with ExitStack() as stack:
        yield open_client


@pytest.fixture
def client(connect, proxy):
    return connect(proxy.address, retries=2)
