"""Opens the SQLite or Redis store that a URL names."""

from moorage_store.contract import BadStoreUrl, Store
from moorage_store.options import StoreOptions
from moorage_store.sqlite import SqliteStore
from moorage_store.urls import SqliteUrl, parse_url

_DEFAULTS = StoreOptions()


def open_store(url: str, *, options: StoreOptions = _DEFAULTS) -> Store:
    """Raises BadStoreUrl. A SQLite file is opened, or created, at once. Redis is not contacted until the first call."""
    parsed = parse_url(url)
    if isinstance(parsed, SqliteUrl):
        if options.wait_replicas:
            raise BadStoreUrl("SQLite has no replicas to wait for; use a Redis URL, or do not wait for replicas")
        return SqliteStore(parsed.path, options)

    # Importing redis-py is slow, and offline commands never need it.
    from moorage_store.redis.store import RedisStore

    return RedisStore(parsed, options)
