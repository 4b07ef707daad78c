"""Long node names stay recognisable."""

import random

import pytest

from moorage_cli.output.short_names import short_names

CASES = {
    "short names stay": {"gpu-1": "gpu-1", "gpu-2": "gpu-2"},
    "EKS": {
        "ip-10-0-1-17.eu-west-1.compute.internal": "ip-10-0-1-17.eu…",
        "ip-10-0-2-17.eu-west-1.compute.internal": "ip-10-0-2-17.eu…",
    },
    "AKS": {
        "aks-gpupool-31415926-vmss00000a": "…31415926-vmss00000a",
        "aks-gpupool-31415926-vmss00000b": "…31415926-vmss00000b",
    },
    "a name that shares nothing keeps its ends": {"gke-production-europe-west4-a3-x7k2": "gke-produ…t4-a3-x7k2"},
    "names that differ only in the middle stay longer": {
        "gpurackalpha1westcoastzone": "gpurackalpha1westcoastzone",
        "gpurackalpha2westcoastzone": "gpurackalpha2westcoastzone",
    },
}


@pytest.mark.parametrize("expected", CASES.values(), ids=CASES)
def test_the_parts_that_names_share_go_first(expected):
    assert short_names(list(expected), 20) == expected


@pytest.mark.parametrize("seed", range(5))
def test_no_two_names_get_the_same_short_form(seed):
    rng = random.Random(seed)
    parts = ["a", "b", "pool", "production", "10", "europe"]
    names = {rng.choice("-.").join(rng.choices(parts, k=rng.randint(1, 7))) for _ in range(200)}
    short = short_names(names, rng.choice([8, 20]))
    assert (short.keys(), len(set(short.values()))) == (names, len(names))
    assert all(len(short[name]) <= len(name) for name in names)
