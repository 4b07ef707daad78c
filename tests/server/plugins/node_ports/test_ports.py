import pytest

from moorage_server.model.pods import HostPort
from moorage_server.plugins.node_ports.ports import describe, ports_conflict

CASES = {
    "the same port": (HostPort(80), HostPort(80), True),
    "another port": (HostPort(80), HostPort(81), False),
    "another protocol": (HostPort(80), HostPort(80, "UDP"), False),
    "empty fields are TCP on every address": (HostPort(80, "", ""), HostPort(80, "TCP", "10.0.0.1"), True),
    "the same address": (HostPort(80, address="10.0.0.1"), HostPort(80, address="10.0.0.1"), True),
    "another address": (HostPort(80, address="10.0.0.1"), HostPort(80, address="10.0.0.2"), False),
    "the wildcard covers IPv6": (HostPort(80), HostPort(80, address="::1"), True),
    "two colons are no wildcard": (HostPort(80, address="::"), HostPort(80, address="::1"), False),
    "addresses are compared as text": (HostPort(80, address="::1"), HostPort(80, address="0::1"), False),
    "port zero is no host port": (HostPort(0), HostPort(0), False),
}


@pytest.mark.parametrize(("one", "other", "want"), CASES.values(), ids=CASES.keys())
def test_clash(one, other, want):
    assert ports_conflict(one, other) == ports_conflict(other, one) == want


@pytest.mark.parametrize(
    ("port", "want"),
    [
        (HostPort(8080), "8080"),
        (HostPort(80, address="10.0.0.1"), "10.0.0.1:80"),
        (HostPort(53, "UDP", "::1"), "[::1]:53/UDP"),
    ],
)
def test_describe(port, want):
    assert describe(port) == want
