"""Long YAML is parsed in pieces. The result, or the error, must be that of parsing it whole."""

import random

import pytest

from moorage_server.manifests import parse_text, yaml_pieces
from moorage_server.model.errors import InvalidInput

ITEMS = [
    "kind: A\nat: 2020-01-01",
    "kind: B\nscript: |\n  - not an item\n  ---\n  [\nlist:\n- a\n- items: [{b: 1}, {c: 2}]",
    "{kind: C, text: '}, {'}",
    "# comment\nkind: D\nitems:\n- x: 1\n- x: 2",
]
FLOW_ITEMS = ["{kind: A}", '{kind: "B", text: "], [{", items: [{a: 1}, {b: 2}]}', "{\n  kind: C, # ]\n}", "[{kind: D}]"]


def block_items(rng, indent):
    items = rng.choices(ITEMS, k=rng.randint(1, 12))
    return "".join(f"{indent}- " + item.replace("\n", f"\n{indent}  ") + "\n" for item in items)


def a_document(rng):
    flow = rng.choice([", ", ",\n  ", ", # c\n  "]).join(rng.choices(FLOW_ITEMS, k=rng.randint(1, 12)))
    kind = rng.choice(["List", "PodList", "Other"])
    return rng.choice(
        [
            rng.choice(ITEMS) + "\n",
            block_items(rng, ""),
            f"apiVersion: v1\nitems:\n{block_items(rng, rng.choice(['', '  ']))}kind: {kind}\n",
            f"kind: {kind}\nitems: [{flow}]\n",
            f"{{\n  kind: {kind},\n  metadata: {{items: [{flow}]}},\n  items: [{flow},],\n}}\n",
            f"# c\n[{flow}]\n",
        ]
    )


def outcome(text):
    try:
        return parse_text(text)
    except InvalidInput:
        return "refused"


@pytest.fixture
def parsed(monkeypatch):
    """The texts that reach the parser."""
    texts, parse = [], yaml_pieces.parse_yaml
    monkeypatch.setattr(yaml_pieces, "parse_yaml", lambda text: texts.append(text) or parse(text))
    return texts


def test_pieces_give_the_same_objects_as_the_whole(monkeypatch):
    rng, texts = random.Random(1), []
    for _ in range(300):
        separator = rng.choice(["---\n", "--- # c\n", "...\n%YAML 1.1\n# c\n---\n"])
        text = separator.join(a_document(rng) for _ in range(rng.randint(1, 3)))
        texts.append(text.replace("\n", rng.choice(["\n", "\r\n"]))[: rng.choice([None, None, -1, -9])])
    whole = list(map(outcome, texts))
    monkeypatch.setattr(yaml_pieces, "_PIECE_CHARACTERS", 60)
    assert [text for text, want in zip(texts, whole, strict=True) if outcome(text) != want] == []
    assert whole.count("refused") < 100


LONG = {
    "documents": lambda items: "".join(f"---\n{item}\n" for item in items),
    "a List": lambda items: "items:\n" + "".join(f"- {item}\n" for item in items) + "kind: List\n",
    "an array": lambda items: "".join(f"- {item}\n" for item in items),
    "a List in flow style": lambda items: "---\n{\n kind: List,\n items: [\n" + ",\n".join(items) + "],\n}\n",
}
ITEM = f"{{kind: A, text: {'x' * 200}}}"


@pytest.mark.parametrize("form", LONG.values(), ids=LONG)
def test_long_text_never_reaches_the_parser_whole(form, parsed):
    assert len(parse_text(form([ITEM] * 2000))) == 2000
    assert max(map(len, parsed)) < 70_000


@pytest.mark.parametrize("form", LONG.values(), ids=LONG)
def test_an_error_in_a_later_piece_names_its_line(form):
    text = form([ITEM] * 1000 + ["{kind: @B}", ITEM])
    with pytest.raises(InvalidInput, match=rf"line {text[: text.index('@')].count(chr(10)) + 1}\b"):
        parse_text(text)


OVERSIZED = {
    "block": "kind: Pod\nextra:\n" + "- a: b\n" * 200_000,
    "flow": "kind: Pod\nextra: [" + "a," * 500_000 + "]",
    "items of a kind that is no List": "kind: Pod\nitems:\n" + "- a: b\n" * 200_000,
    "in a List": "kind: List\nitems:\n- kind: A\n- kind: Pod\n  extra:\n" + "  - a: b\n" * 200_000,
    "with an alias": "kind: &a Pod\nother: *a\nextra:\n" + "- a: b\n" * 200_000,
    "with other line breaks": "kind: Pod\rextra:\r" + "-\r" * 500_000,
}


@pytest.mark.parametrize("text", OVERSIZED.values(), ids=OVERSIZED)
def test_an_oversized_object_is_refused_unparsed(text, parsed):
    with pytest.raises(InvalidInput, match=r"object at line \d has more than 500,000 lines"):
        parse_text(text)
    assert sum(map(len, parsed)) < 100
