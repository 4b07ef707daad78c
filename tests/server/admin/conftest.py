"""These tests work on copies of the stored format fixture, so they share the fixtures of tests/format."""

from tests.format.conftest import new_url, redis, run, store, url

__all__ = ["new_url", "redis", "run", "store", "url"]
