import random

import pytest

from moorage_server.model.errors import InvalidInput
from moorage_server.model.label_names import WELL_KNOWN_LABELS, suggest_label
from moorage_server.model.requirements import MismatchKind, Requirement, Requirements
from moorage_server.model.selectors import Expression

ZONE = "topology.kubernetes.io/zone"
LISTED = ["", "a", "b", "0", "1", "2", "3", "02"]
# Values that no expression lists stand for the endless rest, so a set is empty here only if it really is.
UNIVERSE = {None, "other", *LISTED, *(f"{number:+04}" for number in range(-2, 6))}


def expression(text):
    key, operator, *values = text.split()
    return Expression(key, operator, tuple(values))


def requirements(*texts):
    return Requirements.of(map(expression, texts))


def requirement(*texts):
    return requirements(*texts).items[0]


def random_expression(rng):
    operator = rng.choice(["In", "In", "NotIn", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"])
    if operator in ("Gt", "Lt"):
        return Expression("k", operator, (str(rng.randint(-1, 4)),))
    return Expression("k", operator, tuple(rng.sample(LISTED, rng.randint(0, 6))) if "In" in operator else ())


def plain_set(expression):
    values = set(expression.values)
    if expression.operator in ("Gt", "Lt"):
        sign, bound = 1 if expression.operator == "Gt" else -1, int(expression.values[0])
        return {value for value in UNIVERSE - {None, "", "a", "b", "other"} if (int(value) - bound) * sign > 0}
    sets = {"In": values, "NotIn": UNIVERSE - values, "Exists": UNIVERSE - {None}, "DoesNotExist": {None}}
    return sets[expression.operator]


def test_the_algebra_agrees_with_plain_sets():
    rng = random.Random(1)
    for _ in range(4000):
        parts = [random_expression(rng) for _ in range(rng.randint(1, 4))]
        want, got = set.intersection(*map(plain_set, parts)), Requirements.of(parts).get("k")
        assert set(filter(got.admits, UNIVERSE)) == want, parts
        assert got.is_empty == (not want)
        assert got.finite_values == (want - {None} if want <= {None, *LISTED} else None)
        assert Requirements.of(reversed(parts)).get("k") == got
        assert (Requirements.of(got.expressions()).get("k") or Requirement("k")) == got
        assert (got.any_value() is None) == (want <= {None})
        assert got.any_value() is None or got.admits(got.any_value())
        assert Requirements.of(parts).admits(Requirements.of(parts).labels()) == bool(want)


@pytest.mark.parametrize("value", ["5", "+5", "0" * 5000 + "5", str(2**63 - 1)], ids=["plain", "plus", "zeros", "most"])
def test_gt_and_lt_accept_the_integers_that_go_parses(value):
    assert requirement("k Gt 4").admits(value)


@pytest.mark.parametrize("value", [" 5", "5\n", "1_0", "5.0", "0x10", "\N{ARABIC-INDIC DIGIT FIVE}", str(2**63), ""])
def test_gt_and_lt_refuse_the_integers_that_go_does_not_parse(value):
    assert not requirement("k Gt 4").admits(value)


@pytest.mark.parametrize("texts", [["k Gt 4", "k Lt 5"], [f"k Gt {2**63 - 1}"], [f"k Lt {-(2**63)}"]])
def test_a_range_without_an_integer_is_empty(texts):
    assert requirements(*texts).is_empty


@pytest.mark.parametrize("text", ["k Near 1", "k Gt", "k Gt 1 2", "k Lt many"])
def test_an_invalid_expression_is_refused(text):
    with pytest.raises(InvalidInput, match="requirement on 'k'"):
        requirement(text)


PHRASES = {
    "pool=gpu": ["pool In gpu"],
    "pool!=gpu": ["pool NotIn gpu"],
    "zone in (a, b)": ["zone In b a"],
    "zone not in (a, b)": ["zone NotIn a b"],
    "gpu, !spot": ["gpu Exists", "spot DoesNotExist"],
    "n>1 and n<5 and n!=3": ["n Gt 1", "n Lt 5", "n NotIn 3 9"],
    "n in (0, 1, 2, 3, 4, 5, 6, 7 and 2 more)": ["n In 0 1 2 3 4 5 6 7 8 9"],
    "pool (no value can match)": ["pool In a", "pool In b"],
}


@pytest.mark.parametrize(("want", "texts"), PHRASES.items(), ids=PHRASES.keys())
def test_phrases(want, texts):
    assert str(requirements(*texts)) == want


def test_unmet_lists_each_failing_requirement():
    assert requirements("a In 1", "b In 1", "c Exists").unmet({"a": "1", "b": "2"}) == [
        requirement("b In 1"),
        requirement("c Exists"),
    ]


TEMPLATE = Requirements.all_of([requirement("pool In gpu"), Requirement.of(expression("size In s m l"), min_values=2)])
MISMATCHES = {
    "values in common": ("size In m l xl", []),
    "a well-known label is open": (f"{ZONE} In a", []),
    "an undefined label may be excluded": ("team NotIn a", []),
    "an undefined label may be forbidden": ("team DoesNotExist", []),
    "no value in common": ("pool In cpu", [(MismatchKind.CONFLICT, "wants pool=cpu, but the template has pool=gpu")]),
    "a defined label is forbidden": (
        "pool DoesNotExist",
        [(MismatchKind.CONFLICT, "wants !pool, but the template has pool=gpu")],
    ),
    "a misspelt label": (
        "pools In gpu",
        [(MismatchKind.UNDEFINED, "wants pools=gpu, but the template has no such label (did you mean pool?)")],
    ),
    "too few values left": (
        "size In m",
        [(MismatchKind.TOO_FEW_VALUES, "wants size=m, which leaves fewer than the 2 values that must stay open")],
    ),
}


@pytest.mark.parametrize(("wanted", "want"), MISMATCHES.values(), ids=MISMATCHES.keys())
def test_compatibility_with_a_template(wanted, want):
    assert [(found.kind, str(found)) for found in TEMPLATE.mismatches(requirements(wanted))] == want


def test_a_well_known_label_is_undefined_unless_it_is_an_open_key():
    assert [found.kind for found in TEMPLATE.mismatches(requirements(f"{ZONE} In a"), ())] == [MismatchKind.UNDEFINED]


def test_narrowing_keeps_the_minimum_and_never_opens_an_undefined_label():
    narrowed = TEMPLATE.narrowed(requirements("size NotIn l", "team NotIn a", f"{ZONE} In b"))
    assert narrowed.labels() == {"pool": "gpu", "size": "m", ZONE: "b"}
    kinds = [found.kind for found in narrowed.mismatches(requirements("size NotIn s", "team In b"))]
    assert kinds == [MismatchKind.TOO_FEW_VALUES, MismatchKind.UNDEFINED]


@pytest.mark.parametrize(("least", "want"), [(2, True), (3, False)])
def test_a_range_counts_its_integers_against_the_minimum(least, want):
    both = requirement("n Gt 1", "n Lt 5").intersection(Requirement.of(expression("n NotIn 3 04"), least))
    assert both.has_enough_values == want


def test_labels_are_normalised_only_on_request():
    both = requirements("failure-domain.beta.kubernetes.io/zone In a b", f"{ZONE} In b c")
    assert not both.admits({ZONE: "b"})
    assert both.normalised() == Requirements.of_labels([(ZONE, "b")])


@pytest.mark.parametrize(
    ("key", "want"),
    [
        ("zone", ZONE),
        ("topology.kubernetes.io/zones", ZONE),
        ("topology.kubernetesio/zone", ZONE),
        ("beta.kubernetes.io/arch", "kubernetes.io/arch"),
        ("Pool", "pool"),
        (ZONE, None),
        ("topology.kubernetes.io/rack", None),
        ("team", None),
    ],
)
def test_suggest_label(key, want):
    assert suggest_label(key, [*WELL_KNOWN_LABELS, "pool"]) == want
