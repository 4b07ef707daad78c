import math
import random
from fractions import Fraction

import pytest

from moorage_server.model.quantity import NANO, format_amount, format_comparable, parse_quantity

CANONICAL = {
    "0": "0", "0Gi": "0", "+1": "1", "1.": "1", ".5": "500m", ".": "0", "1000": "1k", "1500m": "1500m", "2000m": "2",
    "1.5Gi": "1536Mi", "1024Mi": "1Gi", "1000Ki": "1000Ki", "0.5Ki": "512", "1.1Ki": "1126400m", "1E": "1E",
    "1E3": "1e3", "12e5": "1200e3", "1e-3": "1e-3", "1e0": "1", "0.1n": "1n", "-0.1n": "-1n", "1e-100": "1e-9",
    "1001u": "1001u", "-1.5Gi": "-1536Mi", "9Ei": str(2**63 - 1), "-9Ei": str(1 - 2**63), "1000E": "1e21",
    30: "30", 0.25: "250m", 1e9: "1G",
}  # fmt: skip
MALFORMED = [
    "",
    " 1",
    "1 Gi",
    "1GB",
    "1K",
    "1ki",
    "1e",
    "1e1.5",
    "1e3Mi",
    "1.2.3",
    "--1",
    "0x10",
    "1_000",
    "\u0661",
    "1\n",
]


@pytest.mark.parametrize(("given", "written"), CANONICAL.items())
def test_canonical_form(given, written):
    assert str(parse_quantity(given)) == written


@pytest.mark.parametrize("value", [*MALFORMED, True, None, [1], math.inf, math.nan])
def test_malformed_values_are_refused(value):
    with pytest.raises(ValueError, match="not a quantity"):
        parse_quantity(value)


@pytest.mark.parametrize("value", ["1e999999999", "1e-999999999", "9" * 300, 10**300], ids=lambda each: str(each)[:12])
def test_huge_values_are_refused_before_any_arithmetic(value):
    with pytest.raises(ValueError, match=r"exponent|longer|too large"):
        parse_quantity(value)


def test_amounts_agree_with_fractions_and_survive_writing():
    rng = random.Random(1)
    units = {
        "n": Fraction(1, NANO),
        "m": Fraction(1, 1000),
        "": 1,
        "G": 10**9,
        "Ki": 2**10,
        "Ti": 2**40,
        "e-4": Fraction(1, 10**4),
    }
    for _ in range(2000):
        number, unit = (
            f"{rng.randrange(10**5)}.{rng.randrange(10**12):012}"[: rng.randint(1, 18)],
            rng.choice(list(units)),
        )
        quantity = parse_quantity(number + unit)
        exact = Fraction(number) * units[unit]
        assert (quantity.nanos, quantity.millis, quantity.whole) == tuple(
            math.ceil(exact * by) for by in (NANO, 1000, 1)
        )
        assert parse_quantity(str(quantity)).nanos == quantity.nanos


@pytest.mark.parametrize(
    ("resource", "amount", "written"),
    [
        ("cpu", 1500, "1500m"),
        ("cpu", 2000, "2"),
        ("memory", 2**30, "1Gi"),
        ("memory", 10**9, "1G"),
        ("memory", 1025, "1025"),
        ("hugepages-2Mi", -(2**21), "-2Mi"),
        ("pods", 1000, "1000"),
    ],
)
def test_format_amount(resource, amount, written):
    assert format_amount(resource, amount) == written


@pytest.mark.parametrize(
    ("resource", "amounts", "written"),
    [
        ("memory", (2500 << 30, 2063897624 << 10), ["2500Gi", "1968.29Gi"]),
        ("memory", (2063897624 << 10, 1 << 40), ["1968.29Gi", "1024Gi"]),
        ("memory", (500 * 10**9, 1 << 30), ["500G", "1.07G"]),
        ("memory", (100 << 20, 0, 512 << 30), ["100Mi", "0", "512Gi"]),
        ("memory", (64 << 30, (64 << 30) - (1 << 20)), ["64Gi", "63.999Gi"]),
        ("memory", (64 << 30, 5, -1 << 30), ["64Gi", "5", "-1Gi"]),
        ("cpu", (90_000, 71_500), ["90", "71.5"]),
        ("cpu", (500, 100, 4000), ["500m", "100m", "4000m"]),
        ("nvidia.com/gpu", (2048, 1), ["2048", "1"]),
    ],
)
def test_format_comparable(resource, amounts, written):
    assert format_comparable(resource, *amounts) == written
