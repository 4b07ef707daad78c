import traceback

import pytest

from moorage_store import BadStoreUrl, StoreOptions, open_store, redact
from moorage_store.urls import Login, SqliteUrl, parse_url

PATHS = {
    "memory": ":memory:",
    "sqlite://:memory:": ":memory:",
    "sqlite:///relative.db": "relative.db",
    "sqlite:////var/lib/a b?.db": "/var/lib/a b?.db",
}


@pytest.mark.parametrize(("text", "path"), PATHS.items())
def test_sqlite_urls(text, path):
    assert parse_url(text) == SqliteUrl(path)


REDIS_URLS = {
    "redis://db": {"mode": "single", "addresses": (("db", 6379),), "database": 0, "tls": None, "login": Login()},
    "redis://me:p%40ss%2F@[::1]:7000/3": {"addresses": (("::1", 7000),), "database": 3, "login": Login("me", "p@ss/")},
    "rediss://:a@b:c@db.example.com/": {"tls": {}, "login": Login(None, "a@b:c")},
    "redis+sentinel://a,b:1/main/2?sentinel_password=a+b": {
        "mode": "sentinel",
        "addresses": (("a", 26379), ("b", 1)),
        "service": "main",
        "database": 2,
        "sentinel_login": Login(None, "a+b"),
    },
    "rediss+cluster://a:1,b:2": {"mode": "cluster", "addresses": (("a", 1), ("b", 2)), "tls": {}},
}


@pytest.mark.parametrize(("text", "want"), REDIS_URLS.items())
def test_redis_urls(text, want):
    parsed = parse_url(text)
    assert {name: getattr(parsed, name) for name in want} == want


BAD_URLS = {
    "": "not understood",
    "postgres://me:hunter2@db": "not understood",
    "redis://:hunter2/x@db": "percent-encode",
    "redis://me:hunter2": "host",
    "redis://:hunter2@db:99999": "port",
    "redis://:hunter2@a..b": "host",
    "redis://": "host",
    "redis://a,b": "one host",
    "redis://db/hunter2": "database",
    "redis://db?password=hunter2": "parameter",
    "redis://db?ssl_ca_certs=ca.pem": "rediss",
    "rediss://db?ssl_ca_certs=missing.pem": "not a file",
    "redis+sentinel://a,b": "service",
    "redis+cluster://a/1": "database 0",
    "sqlite://file.db": "sqlite:///relative.db",
    "sqlite:///": "sqlite:///relative.db",
}


@pytest.mark.parametrize(("text", "advice"), BAD_URLS.items())
def test_a_bad_url_is_refused_without_its_password(text, advice):
    with pytest.raises(BadStoreUrl, match=advice) as caught:
        open_store(text)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


REDACTIONS = {
    "redis://db:6379/1": "redis://db:6379/1",
    "sqlite:///me@home.db": "sqlite:///me@home.db",
    "redis://me:secret@db": "redis://me:***@db",
    "redis://secret@db": "redis://***@db",
    "redis://:se/c?r#e@t@db": "redis://:***@db",
    "me:secret@db": "***@db",
    "redis+sentinel://:a@h/s?sentinel_password=b&c": "redis+sentinel://:***@h/s?sentinel_password=***",
    "redis://db?password=se@cret": "redis://***",
}


@pytest.mark.parametrize(("text", "want"), REDACTIONS.items())
def test_redact(text, want):
    assert redact(text) == want


def test_no_repr_holds_a_password():
    text = "redis+sentinel://me:hunter2@h/s?sentinel_password=hunter2"
    options = StoreOptions(password="hunter2", sentinel_password="hunter2")
    assert "hunter2" not in repr([parse_url(text), options, open_store(text, options=options)])


@pytest.mark.parametrize(
    ("name", "value"), [("wait_replicas", -1), ("wait_timeout", 0), ("log_bytes", 0), ("socket_timeout", float("nan"))]
)
def test_an_option_out_of_range_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name} is {value}"):
        StoreOptions(**{name: value})
