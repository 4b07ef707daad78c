import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from moorage_server.model.features import Feature, Features
from moorage_server.model.quantity import parse_quantity
from moorage_server.model.slices import Attribute, Capacity, Device
from moorage_server.plugins.dra.cel import SelectorFailed, SelectorInvalid, compile_selector

DRIVER = "gpu.example.com"
GPU = Device(
    "gpu-0",
    (
        ("cc", Attribute("version", ("9.0.0-rc.1+build",))),
        ("index", Attribute("int", (3,))),
        ("links", Attribute("int", (3, 1, 2), True)),
        ("model", Attribute("string", ("H100 80GB",))),
        ("other.example.com/raw", Attribute("string", ("a\0b",))),
    ),
    (("memory", Capacity(parse_quantity("80Gi"))),),
)


def expand(short):
    """A and C stand for the driver's attributes and capacities."""
    fields = {"A": "attributes", "C": "capacity"}
    return re.sub(r"\b[AC]\b", lambda match: f"device.{fields[match[0]]}['{DRIVER}']", short)


def outcome(selector, device):
    try:
        return selector.matches(DRIVER, device)
    except SelectorFailed:
        return "fails"


TRUE = {
    "numbers of different types have an order": "1 < 1.5 && 2u >= 1 && A.index <= 3.0",
    "an unknown domain is empty": "size(device.attributes.none) == 0 && has(device.capacity.none)",
    "an unknown domain is not listed": "!('none' in device.attributes) && device.attributes[?'none'].hasValue()",
    "domains keep their default in a binding": "cel.bind(d, device, cel.bind(a, d.attributes, size(a.none) == 0))",
    "domains keep their default in a list": "[device.capacity].all(c, size(c['none']) == 0)",
    "the device's fields are present": "has(device.capacity) && C.memory == quantity('81920Mi')",
    "a string keeps a NUL": "device.attributes['other.example.com'].raw == 'a\\x00b'",
    "equality ignores notation": "quantity('1000m') == quantity('1') && quantity('1.5Ki') in [quantity('1536')]",
    "notation decides what is an integer": "!quantity('1000m').add(1).isInteger() && quantity('1.5k').isInteger()",
    "quantities add": "C.memory.sub(quantity('79Gi')).add(1).asInteger() == 1073741825 && sign(C.memory) == 1",
    "versions ignore the build": "A.cc == semver('9.0.0-rc.1') && A.cc.isLessThan(semver('v9', true))",
    "pre-releases order by number": "semver('1.0.0-rc.2').compareTo(semver('1.0.0-rc.10')) == -1",
    "a version is unequal to a string elsewhere": "A.cc != '9' && !('9' == A.cc) && !A.cc.includes('9')",
    "a substring may end with the text": "A.model.substring(5, 9) == '80GB'",
    "a search may start beyond the text": "A.model.indexOf('H', 50) == -1 && A.model.lastIndexOf('0') == 6",
    "find gives the whole match": "A.model.find('(H)(1)0') == 'H10' && A.model.find('z') == ''",
    "findAll takes a limit": "A.model.findAll('[0-9]+') == ['100', '80'] && 'aaa'.findAll('a', 2).size() == 2",
    "a pattern may be computed": "['^x', 'GB$'].exists(p, A.model.matches(p))",
    "lists are searched": "A.links.indexOf(1) == 1 && [1, 2, 1].lastIndexOf(1) == 2 && ['a'].indexOf('b') == -1",
    "lists are summarised": "A.links.min() == 1 && A.links.max() == 3 && A.links.sum() == 6 && !A.links.isSorted()",
    "sums keep their type": "[1u].sum() + 1u == 2u && [duration('1s'), duration('2s')].sum() == duration('3s')",
    "includes takes lists and scalars": "A.links.includes(2) && A.index.includes(3) && !A.links.includes(4)",
    "maps are built": "[5].transformMap(i, v, v + 1) == {0: 6} && [5].transformMapEntry(i, v, {v: i}) == {5: 0}",
    "optionals unwrap": "optional.unwrap([A.?index, A.?none]) == [3]",
    "format's values may mix types": "'%s-%d'.format(['a', 1]) == 'a-1'",
    "addresses": "cidr('10.1.2.3/8').containsIP('10.0.0.1') && string(cidr('10.1.2.3/8').masked()) == '10.0.0.0/8'",
    "addresses are strict": "!isIP('::ffff:1.2.3.4') && !isIP('010.0.0.1') && !ip.isCanonical('FF02::1')",
    "urls": "url('https://a:80/x y').getEscapedPath() == '/x%20y' && url('/?a=1&a=2').getQuery() == {'a': ['1', '2']}",
    "only IPv6 goes in brackets": "isURL('http://[::1]:80/') && !isURL('http://[10.0.0.1]/')",
    "milliseconds are a total": "duration('-61.5s').getMilliseconds() == -61500",
    "formats": "!format.dns1123Label().validate('a').hasValue()",
    "formats by name": "format.named('uuid').value().validate('a').hasValue()",
    "all capacities are affordable": "device.capacity.all(d, m, m.all(k, v, v.isGreaterThan(quantity('1'))))",
}
FAILING = {
    "a version against a string": ("A.cc == '9.0.0'", "use semver()"),
    "a version against a quantity": ("A.cc.isLessThan(quantity('1'))", "does not take a Semver and a Quantity"),
    "a bad quantity": ("quantity('1GB').isInteger()", "'1GB' is not a quantity"),
    "a result that is no bool": ("A.model", "must give a bool, but gave string"),
    "the least of nothing": ("A.links.filter(x, x > 5).min() == 1", "not empty"),
    "a huge computed pattern": ("A.model.matches('\\\\pL' + '{99}')", "too large"),
    "too many iterations": ("lists.range(200).all(a, lists.range(200).all(b, true))", "10,000 turns"),
    "a missing capacity": ("C.cores.isInteger()", f"no capacity 'cores' in device.capacity['{DRIVER}']"),
    "a missing computed key": ("A['x' + 'y'] == 1", "no key 'xy'"),
}
INVALID = {
    "syntax": ("true &&", "line 1, column 8"),
    "types": ("C.memory > quantity('1')", "no matching overload"),
    "a function that Kubernetes lacks": ("regex.extract('a', 'a').hasValue()", "undeclared reference"),
    "not a bool": ("device.driver", "must give a bool, but gives string"),
    "a bad constant": ("false && int(string('x')) == 1", "int() cannot convert"),
    "a bad duration": ("duration('1 day') > duration('1s')", "duration() cannot convert"),
    "a bad pattern": ("A.model.find('(?=a)') == ''", "the pattern '(?=a)'"),
    "a bad format": ("'%d'.format(['a']) == ''", "cannot write value 1"),
    "mixed types": ("A.index in [1, 'a']", "mixes types"),
    "length in bytes": (f"'{'é' * 5120}' == ''", "the limit is 10240"),
    "half a character": ("'\ud800' == ''", "not valid Unicode"),
    "depth": ("(" * 200 + "true" + ")" * 200 + " == " + "[" * 200, "nested too deeply"),
    "nested loops": ("[1, 2, 3, 4, 5, 6, 7, 8, 9, 10].all(x, " * 6 + "true" + ")" * 6, "cost"),
    "a long range": ("lists.range(100000000).size() > 0", "cost"),
    "a computed range": ("lists.range(A.index).size() > 0", "cost"),
    "a long list built by a loop": ("lists.range(9000).map(x, x).size() > 0", "cost"),
    "growing text": ("A.model" + ".replace('', A.model)" * 7 + " == ''", "cost"),
    "doubling text": ("cel.bind(s, A.model, " + "cel.bind(s, s + s, " * 25 + "s == ''" + ")" * 26, "cost"),
    "doubling lists": ("[1]" + ".map(x, [x, x])" * 25 + ".flatten(30).size() > 0", "cost"),
    "doubling types": ("[1]" + ".map(x, {x: x})" * 25 + ".size() > 0", "map literals"),
    "a pattern that is slow to compile": ("A.model.matches(r'\\pL{300}')", "cost"),
    "such a pattern in a loop that never runs": ("[].all(x, A.model.matches(r'(\\p{L}{20}){20}'))", "cost"),
}


@pytest.mark.parametrize("expression", TRUE.values(), ids=TRUE.keys())
def test_holds(expression):
    assert compile_selector(expand(expression)).matches(DRIVER, GPU) is True
    assert compile_selector(expand(f"!({expression})")).matches(DRIVER, GPU) is False


@pytest.mark.parametrize(("expression", "message"), FAILING.values(), ids=FAILING.keys())
def test_fails_on_the_device(expression, message):
    selector = compile_selector(expand(expression))
    with pytest.raises(SelectorFailed, match=re.escape(message)):
        selector.matches(DRIVER, GPU)


@pytest.mark.parametrize(("expression", "message"), INVALID.values(), ids=INVALID.keys())
def test_is_refused(expression, message):
    with pytest.raises(SelectorInvalid, match=re.escape(message)):
        compile_selector(expand(expression))


def test_a_missing_attribute_names_the_device_and_what_it_has_and_suggests_a_check_that_works():
    with pytest.raises(SelectorFailed) as failure:
        compile_selector(expand("cel.bind(gpu, A, gpu.modle == 'H100')")).matches(DRIVER, GPU)
    guard = expand("has(A.modle)")
    for part in ("'gpu-0'", "no attribute 'modle'", f"'{DRIVER}/model'", "'other.example.com/raw'", guard, ".?modle"):
        assert part in str(failure.value)
    assert not compile_selector(expand(f"{guard} && A.modle == 'H100'")).matches(DRIVER, GPU)


@pytest.mark.parametrize("expression", ["A['\\x1b[2J'] == 1", "{'a': true}['\\x1b']", "A.model.matches('(' + '\\x1b')"])
def test_a_failure_holds_no_control_characters(expression):
    with pytest.raises(SelectorFailed) as failure:
        compile_selector(expand(expression)).matches(DRIVER, GPU)
    assert str(failure.value).isprintable()


@pytest.mark.parametrize(
    ("expression", "feature"),
    [
        ("!device.allowMultipleAllocations", Feature.CONSUMABLE_CAPACITY),
        ("cel.bind(d, device, has(d.allowMultipleAllocations))", Feature.CONSUMABLE_CAPACITY),
        ("A.links.exists(x, x == 3)", Feature.LIST_ATTRIBUTES),
    ],
)
def test_a_feature_that_is_off_is_named(expression, feature):
    assert compile_selector(expand(expression)).matches(DRIVER, GPU)
    with pytest.raises(SelectorInvalid, match=feature):
        compile_selector(expand(expression), Features(frozenset({feature})))


def test_a_list_attribute_cannot_be_read_in_1_36_while_lists_are_off():
    features = Features(frozenset({Feature.LIST_ATTRIBUTES}), minor=36)
    assert compile_selector(expand("A.model.split(' ').exists(x, x == 'H100')"), features).matches(DRIVER, GPU)
    with pytest.raises(SelectorFailed, match=Feature.LIST_ATTRIBUTES):
        compile_selector(expand("size(A.links) == 3"), features).matches(DRIVER, GPU)


def test_a_list_too_long_for_the_cost_estimate_is_not_evaluated():
    device = Device("dev", (("links", Attribute("int", tuple(range(65)), True)),))
    with pytest.raises(SelectorFailed, match="'links' has more than 64 values"):
        compile_selector(expand("A.links.all(x, x >= 0)")).matches(DRIVER, device)


def test_selectors_are_cached_and_shared_between_threads():
    def run(index):
        limit = index // 4
        return compile_selector(expand(f"C.memory.isGreaterThan(quantity('{limit}Gi'))")).matches(DRIVER, GPU)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run, range(400))) == [True] * 320 + [False] * 80
    assert compile_selector("true") is compile_selector("true", features=Features())


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("device.driver == 'x' && device.allowMultipleAllocations", set()),
        ("A.a == 1 && A['b'] == 1 && has(A.c) && 'd' in A && A.?e.hasValue() && C[?'f'].hasValue()", set("abcdef")),
        ("cel.bind(gpu, A, gpu.a == gpu.b)", {"a", "b"}),
        ("device.attributes[device.driver].a.exists(x, x == 1)", {"a"}),
        ("size(A) == 1", None),
        ("'x' in device.attributes", None),
        ("A[device.driver] == 1", None),
        ("C.exists(k, k == 'a')", None),
        ("cel.bind(gpu, A, [gpu])[0].a == 1", None),
    ],
)
def test_reads(expression, expected):
    assert compile_selector(expand(expression)).reads == expected


GRAMMAR = {
    "TEST": "VALUE == VALUE;has(NAMES.a);KEY in NAMES;'e' in DOMAINS;size(NAMES) == 1;NAMES == NAMES;(TEST || TEST);"
    "(TEST && TEST);NAMES.exists(k, k == KEY);DOMAINS.exists(k, n, has(n.b));VALUE in [VALUE];NAMES.?b.hasValue();"
    "cel.bind(n, NAMES, n.a == 1);cel.bind(n, NAMES, size(n) == 2);cel.bind(device, {'a': NAMES}, has(device.a.c))",
    "VALUE": "NAMES.a;NAMES[KEY];NAMES[?KEY].orValue(1);dyn(1);dyn(NAMES);DOMAINS.?e.?c.orValue(0)",
    "KEY": "'a';'b';'c';'a';'b';device.driver.charAt(5)",
    "NAMES": "A;A;A;DOMAINS.e;DOMAINS[device.driver];(TEST ? NAMES : NAMES);[NAMES][0];DOMAINS.?e.value();"
    "cel.bind(n, NAMES, n);optional.of(NAMES).value();DOMAINS.?e.optMap(n, n).orValue({})",
    "DOMAINS": "device.attributes;device.attributes;dyn(device.capacity);cel.bind(d, device, d.attributes);"
    "dyn(device)['attri' + 'butes']",
}


def generate(rng, symbol, depth):
    choices = GRAMMAR[symbol].split(";")
    return re.sub(
        "|".join(GRAMMAR),
        lambda match: generate(rng, match[0], depth - 1),
        rng.choice(choices[: 3 if depth < 0 else None]),
    )


def random_device(rng):
    names = [f"{domain}{name}" for domain in ("", "e/") for name in "abcx"]
    attributes = tuple((name, Attribute("int", (rng.randrange(2),))) for name in names if rng.random() < 0.6)
    return Device("dev", attributes, tuple((name, Capacity(parse_quantity(1))) for name in names if rng.random() < 0.3))


def test_what_a_selector_does_not_read_never_changes_its_outcome():
    rng = random.Random(1)
    narrow = set()
    for _ in range(600):
        expression = expand(generate(rng, "TEST", 2))
        selector = compile_selector(expression)
        if selector.reads is None:
            continue
        # This one is shown the whole device.
        reference = compile_selector(f"size(device.attributes) >= 0 && ({expression})")
        assert reference.reads is None
        for device in (random_device(rng) for _ in range(10)):
            attributes, capacity = (
                tuple(entry for entry in entries if entry[0].rpartition("/")[2] in selector.reads)
                for entries in (device.attributes, device.capacity)
            )
            expected = outcome(reference, device)
            assert outcome(reference, Device("dev", attributes, capacity)) == expected, expression
            assert outcome(selector, device) == expected, expression
            narrow.add((expression, expected))
    assert len(narrow) > 60
    assert {expected for _, expected in narrow} == {True, False, "fails"}
