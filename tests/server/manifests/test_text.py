import json
import random

import pytest

from moorage_server.manifests import MAX_REQUEST_OBJECTS, MAX_TEXT_BYTES, flatten, parse_text
from moorage_server.model.errors import InvalidInput

A, B = {"kind": "A"}, {"kind": "B"}
FORMS = {
    "one JSON object": ('{"kind": "A"}', [A]),
    "JSON array": ('[{"kind": "A"}, {"kind": "B"}]', [A, B]),
    "JSON objects in a row": ('{"kind": "A"}\n{"kind": "B"}{"kind": "A"} ', [A, B, A]),
    "JSON objects as YAML documents": ('{"kind": "A"}\n---\n{"kind": "B"}', [A, B]),
    "nested lists": ("kind: List\nitems: [{kind: A}, {kind: List, items: [{kind: B}]}]", [A, B]),
    "list without items": ("kind: List\nitems: null", []),
    "typed list": ("apiVersion: v1\nkind: PodList\nitems: [{a: 1}]", [{"apiVersion": "v1", "kind": "Pod", "a": 1}]),
    "a kind that merely ends in List": ("kind: AllowList", [{"kind": "AllowList"}]),
    "empty documents and comments": ("# c\n---\n---\nkind: A # c\n...\n---\n", [A]),
    "nothing": (" \n", []),
    "byte order mark and CRLF": ("\ufeffkind: A\r\n---\r\nkind: B\r\n", [A, B]),
    "YAML 1.1 scalars": ("a: yes\nb: 0644\nc: 1e3\nd: ~", [{"a": True, "b": 420, "c": "1e3", "d": None}]),
    "timestamps stay text": (
        "a: 2020-01-01 10:00:00.50\nb: 2020-13-45\nc: [1, 0644, 0.5, no, ~, =]\nd:",
        [{"a": "2020-01-01 10:00:00.50", "b": "2020-13-45", "c": [1, 420, 0.5, False, None, "="], "d": None}],
    ),
    "numbers that kubectl keeps as text": (
        f"a: 12:30\nb: [-1:30:45, 1:30.5]\n22:22: x\nc: 0x{'f' * 40}\nd: 0x1f",
        [{"a": "12:30", "b": ["-1:30:45", "1:30.5"], "22:22": "x", "c": "0x" + "f" * 40, "d": 31}],
    ),
    "a time at the very end": ("a: 12:30", [{"a": "12:30"}]),
    "a key repeated with the same value": ("kind: A\nkind: A", [A]),
    "a JSON key repeated with the same value": ('{"kind": "A", "kind": "A"}', [A]),
    "a colon in a JSON key": ('{"a:b": ":"}', [{"a:b": ":"}]),
    "a nested key repeated, as kubectl reads it": ("a:\n  b: 1\n  b: 2", [{"a": {"b": 2}}]),
    "text that looks like a repeated key": ('a: "x\na: y"\nb: {\na: 1}', [{"a": "x a: y", "b": {"a": 1}}]),
    "two merge keys": ("a: &a {x: 1}\nb: {<<: *a, <<: {y: 2}}", [{"a": {"x": 1}, "b": {"x": 1, "y": 2}}]),
    "text that looks special": (
        'a: 2020-01-01\nb: cat <<EOF = 2020-01-01 \ue000\n"<<": "\\ue0011\\ue001"',
        [{"a": "2020-01-01", "b": "cat <<EOF = 2020-01-01 \ue000", "<<": "\ue0011\ue001"}],
    ),
    "keys become text": ("2: a\ntrue: b", [{"2": "a", "true": "b"}]),
    "aliases and merges": (
        "a: &a {x: 1, y: 1}\nb: &b {x: 2, z: 2}\nc: {y: 3, <<: [*a, *b]}",
        [{"a": {"x": 1, "y": 1}, "b": {"x": 2, "z": 2}, "c": {"x": 1, "y": 3, "z": 2}}],
    ),
    "unbalanced brackets in scripts": (
        "kind: A\nscript: |\n  echo '\\e[0m' [\nflow: {a: ['[', \"]\"]}\n---\n" * 600,
        [{"kind": "A", "script": "echo '\\e[0m' [\n", "flow": {"a": ["[", "]"]}}] * 600,
    ),
}


def doubling_aliases(step):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {step.replace('@', f'*a{n}')}\n" for n in range(40))


REFUSED = {
    "bad YAML": (lambda: "a: [", "line 2"),
    "appended lists": (
        lambda: "items: [{a: 1}]\nkind: List\nitems: []\nkind: List\n",
        "'items' more than once.* line 3",
    ),
    "appended objects": (lambda: "kind: A\r\nspec: 1\r\n'kind': A\r\nspec:", "'spec' more than once.* line 3"),
    "a repeated JSON key": (lambda: '{"kind": "List", "items": [{"a": 1}], "items": []}', "'items' more than once"),
    "a repeated key in a JSON stream": (lambda: '{"a": 1} {"a": 1, "a": 2}', "'a' more than once"),
    "cut JSON": (lambda: '{"kind": "A", "b": [', "ends before"),
    "a file name": (lambda: "pods.yaml", "bare str"),
    "a scalar in a list": (lambda: "kind: List\nitems: [1]", "bare int"),
    "items that are no list": (lambda: "kind: List\nitems: {a: 1}", "items: a mapping"),
    "misspelt items": (lambda: "kind: List\nitem: []", "did you mean items"),
    "custom tag": (lambda: "a: !vault x", "the tag '!vault"),
    "set": (lambda: "a: !!set {x}", "tagged as set"),
    "merge bomb by tag": (lambda: doubling_aliases("{!!merge a: [@, @]}"), "write << instead"),
    "wrong tag": (lambda: "a: !!int x", "neither JSON nor YAML"),
    "list as a key": (lambda: "? [a]\n: b", "unhashable key"),
    "lone surrogate": (lambda: "a: \ud800", "neither JSON nor YAML"),
    "JSON just too deep": (lambda: '{"a":' * 101 + "1" + "}" * 101, "100 levels"),
    "JSON far too deep": (lambda: "[" * 100_000, "100 levels"),
    "flow YAML too deep": (lambda: "a: " + "[" * 100_000, "100 levels"),
    "flow YAML with closers in strings": (lambda: "a: " + '["]", ' * 50_000, "100 levels"),
    "flow YAML behind an open quote": (lambda: '# ["\na: ' + "{a: " * 50_000 + '"]', "100 levels"),
    "block YAML too deep": (lambda: "- " * 5000 + "x", "100 levels"),
    "explicit keys too deep": (lambda: "? " * 5000 + "x", "100 levels"),
    "indented YAML too deep": (lambda: "".join(" " * n + "a:\n" for n in range(101)), "100 levels"),
    "alias of itself": (lambda: "a: &a [*a]", "100 levels"),
    "alias bomb": (lambda: doubling_aliases("[@, @]"), "aliases expand"),
    "merge bomb": (lambda: doubling_aliases("{<<: [@, @]}"), "aliases expand"),
    "aliases of a long string": (lambda: f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]", "aliases expand"),
    "too many objects": (lambda: json.dumps([A] * (MAX_REQUEST_OBJECTS + 1)), "250,000 objects"),
    "too many values": (lambda: "[" + "0," * 4_000_001 + "0]", "4,000,000 commas"),
    "too long": (lambda: " " * (MAX_TEXT_BYTES + 1), "64 MiB"),
}


@pytest.mark.parametrize(("text", "objects"), FORMS.values(), ids=FORMS)
def test_forms_of_text(text, objects):
    assert parse_text(text) == objects


@pytest.mark.parametrize(("make", "message"), REFUSED.values(), ids=REFUSED)
def test_refused_text(make, message):
    with pytest.raises(InvalidInput, match=message):
        parse_text(make())


def test_the_deepest_allowed_nesting_is_read():
    assert len(parse_text('{"a":' * 100 + "1" + "}" * 100)) == 1


def test_mutated_text_gives_objects_or_a_clean_refusal():
    rng = random.Random(2)
    seeds = [text for text, _ in FORMS.values() if len(text) < 200]
    pieces = [
        *"[]{}:,-?&*!|>'\"#%\n\t \0",
        "<<: ",
        "*a",
        "&a ",
        "!!float ",
        "!!set ",
        "!!bool ",
        "!!timestamp ",
        "---",
        ".nan",
    ]
    outcomes = set()
    for _ in range(5000):
        text = rng.choice(seeds)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(pieces) + text[at + rng.randrange(3) :]
        try:
            json.dumps(parse_text(text))
            outcomes.add("read")
        except InvalidInput:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_flatten_restores_integers():
    objects = flatten({"kind": "List", "items": [{"a": [2.0, 0.5, True, {"b": -3.0}]}]})
    assert json.dumps(objects) == '[{"a": [2, 0.5, true, {"b": -3}]}]'


def test_flatten_refuses_an_integer_that_may_have_been_rounded():
    with pytest.raises(InvalidInput, match=r"Node n: a\[1\]\.b: .* too large .* as JSON or YAML text"):
        flatten({"kind": "Node", "metadata": {"name": "n"}, "a": [0.0, {"b": float(2**53 + 1)}]})
