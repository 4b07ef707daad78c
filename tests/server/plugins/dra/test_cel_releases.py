"""Selectors whose results differ between Kubernetes releases."""

import pytest

from moorage_server.model.features import Feature, Features
from moorage_server.model.quantity import parse_quantity
from moorage_server.model.slices import Attribute, Capacity, Device
from moorage_server.plugins.dra.cel import SelectorFailed, SelectorInvalid, compile_selector

DRIVER = "nic.example.com"
ATTRIBUTES = f"device.attributes['{DRIVER}']"
NIC = Device("nic-0", (("lanes", Attribute("int", (1, 2), True)), ("net", Attribute("string", ("10.1.0.0/16",)))), ())


def matches(expression, minor, *off, device=NIC):
    return compile_selector(expression, Features(frozenset(off), minor)).matches(DRIVER, device)


@pytest.mark.parametrize(
    ("cidr", "expected"),
    [
        ("10.1.0.0/16", True),
        ("10.1.0.0/15", False),
        ("10.1.0.1/16", False),
        ("10.1.0.1/32", True),
        ("0.0.0.0/0", True),
        ("2001:db8::/32", True),
        ("2001:db8::1/64", False),
    ],
)
def test_is_mask_says_whether_no_bit_is_set_after_the_prefix(cidr, expected):
    assert matches(f"cidr('{cidr}').isMask()", 38) is expected
    assert matches(f"cidr('{cidr}').masked().isMask()", 38)


def test_is_mask_needs_1_38():
    expression = f"cidr({ATTRIBUTES}.net).isMask()"
    assert matches(expression, 38)
    with pytest.raises(SelectorInvalid, match=r"isMask\(\) needs Kubernetes 1.38, and this cluster has 1.37"):
        matches(expression, 37)


def test_includes_needs_no_gate_from_1_37():
    expression = f"{ATTRIBUTES}.net.includes('10.1.0.0/16')"
    assert matches(expression, 36)
    assert matches(expression, 37, Feature.LIST_ATTRIBUTES)
    with pytest.raises(SelectorInvalid, match=Feature.LIST_ATTRIBUTES):
        matches(expression, 36, Feature.LIST_ATTRIBUTES)


def test_includes_searches_a_list_of_any_length_from_1_37():
    assert matches("lists.range(60).includes(59) && !lists.range(60).includes(60)", 37)
    assert matches("lists.range(60).includes(47)", 36)
    with pytest.raises(SelectorFailed, match="more than 48"):
        matches("lists.range(60).includes(48)", 36)


def test_a_list_attribute_is_read_without_its_gate_from_1_37():
    assert matches(f"2 in {ATTRIBUTES}.lanes", 37, Feature.LIST_ATTRIBUTES)


@pytest.mark.parametrize("search", ["indexOf", "lastIndexOf"])
def test_an_empty_string_is_found_only_within_the_text_from_1_38(search):
    assert matches(f"'abc'.{search}('', 5) == 5 && 'abc'.{search}('', -1) == -1", 36)
    assert matches(f"'abc'.{search}('', 5) == 3 && 'abc'.{search}('', 1) == 1", 38)
    with pytest.raises(SelectorFailed, match="negative"):
        matches(f"'abc'.{search}('', -1) == -1", 38)


@pytest.mark.parametrize("name", ["a", "z"], ids=["sorts before the domain", "sorts after the domain"])
def test_a_name_with_the_drivers_domain_hides_the_same_name_without_it(name):
    values = sorted({name: 1, f"{DRIVER}/{name}": 2}.items())
    device = Device(
        "nic-0",
        tuple((key, Attribute("int", (value,))) for key, value in values),
        tuple((key, Capacity(parse_quantity(str(value)))) for key, value in values),
    )
    expression = f"{ATTRIBUTES}.{name} == 2 && device.capacity['{DRIVER}'].{name} == quantity('2')"
    assert matches(expression, 38, device=device)
