import datetime
import json
import random
import textwrap
from types import MappingProxyType

import pytest
import yaml

import moorage
from moorage import _batches
from moorage._manifests import ManifestText
from moorage.v1.common_pb2 import Manifest
from moorage_server.manifests import parse_text
from tests.support.objects import a_node, a_pod, manifest

NODE = a_node("new", annotations={"note": "grüß 😀"})
TEXT = yaml.safe_dump(NODE, allow_unicode=True)
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
FORMS = {
    "dict": NODE,
    "mapping": MappingProxyType(NODE),
    "with a timestamp": {**NODE, "metadata": {**NODE["metadata"], "creationTimestamp": datetime.datetime(2025, 1, 1)}},
    "text with a mark": "\ufeff" + TEXT,
    "message": Manifest(text=TEXT),
    "struct": Manifest(object=NODE),
    "loaded documents": [None, NODE],
    **{encoding: TEXT.encode(encoding) for encoding in ENCODINGS},
}


@pytest.mark.parametrize("given", FORMS.values(), ids=FORMS.keys())
def test_every_form_gives_the_same_object(direct, given):
    direct.apply(given)
    (stored,) = direct.list_objects("Node", name="new")
    assert json.loads(stored.text)["metadata"]["annotations"] == {"note": "grüß 😀"}


def test_a_folder_gives_its_manifests_but_not_hidden_or_other_files(direct, tmp_path):
    for name in ("a.yaml", "deep/b.JSON", ".git/c.yaml", "d.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(a_pod(name.rpartition("/")[2][0])))
    (tmp_path / "loop").symlink_to(tmp_path)
    assert direct.apply(tmp_path).written == 2


BAD_FILES = {
    "syntax": (b"a: [", "the text is neither JSON nor YAML"),
    "field": (json.dumps(a_pod("web", memory="1GB")).encode(), "Pod default/web: spec"),
    "name": (json.dumps(a_pod("Not valid")).encode(), "Pod default/'Not valid'"),
    "encoding": (b"a: 1\nb: \xe9", "line 2 is not valid UTF-8"),
}


@pytest.mark.parametrize(("content", "message"), BAD_FILES.values(), ids=BAD_FILES.keys())
def test_an_error_names_the_file(direct, tmp_path, content, message):
    (tmp_path / "a.yaml").write_text(yaml.safe_dump_all([a_pod("web-1"), a_node("n")]))
    (tmp_path / "bad.yaml").write_bytes(content)
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(a_node("web")))
    for call in (direct.apply, direct.allocate):
        with pytest.raises(moorage.InvalidArgument) as caught:
            call(tmp_path)
        assert str(caught.value).startswith(f"{tmp_path}/bad.yaml: {message}")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("pods.yaml", "pass a pathlib.Path"),
        (7, "cannot send a int"),
        ({"a": {1}}, "holds a set"),
        ({"a": float("nan")}, "not plain data"),
        ("a: \ud800", "not valid Unicode"),
    ],
)
def test_what_is_not_a_manifest_is_refused(direct, given, message):
    with pytest.raises(moorage.InvalidArgument, match=message):
        direct.apply(given)


@pytest.fixture
def small_limits(monkeypatch):
    limits = {"MAX_ATOMIC_BYTES": 4000, "BATCH_BYTES": 2000, "MAX_ATOMIC_OBJECTS": 20, "BATCH_OBJECTS": 10}
    for name, value in limits.items():
        monkeypatch.setattr(_batches, name, value)


def a_list(items, kind="List"):
    return {"apiVersion": "v1", "items": items, "kind": kind, "metadata": {"resourceVersion": ""}}


def bare(item):
    return {key: value for key, value in item.items() if key not in ("apiVersion", "kind")}


LAYOUTS = {
    "JSON List": lambda items: json.dumps(a_list(items), indent=1),
    "JSON typed List": lambda items: json.dumps(a_list([bare(each) for each in items], "PodList")),
    "JSON array": json.dumps,
    "JSON lines": lambda items: "\n".join(map(json.dumps, items)),
    "two JSON Lists": lambda items: json.dumps(a_list(items[:20])) + json.dumps(a_list(items[20:])),
    "JSON List as a document": lambda items: f"---\n{json.dumps(a_list(items))}\n---\n",
    "documents": yaml.safe_dump_all,
    "documents with directives": lambda items: yaml.safe_dump_all(items, version=(1, 1), explicit_end=True),
    "YAML List": lambda items: yaml.safe_dump(a_list(items)),
    "YAML List with CRLF": lambda items: yaml.safe_dump(a_list(items)).replace("\n", "\r\n"),
    "YAML List with a directive": lambda items: yaml.safe_dump(a_list(items), version=(1, 1)),
    "YAML typed List": lambda items: yaml.safe_dump(a_list([bare(each) for each in items], "PodList")),
    "two YAML Lists": lambda items: yaml.safe_dump_all([a_list(items[:20]), a_list(items[20:])]),
    "indented items and comments": lambda items: (
        "kind: List\nitems: # all\n\n"
        + "# next\n".join(textwrap.indent(yaml.safe_dump([each]), "  ") for each in items)
        + "apiVersion: v1\n"
    ),
    "anchors between neighbours": lambda items: yaml.safe_dump(
        a_list([{**each, "spec": items[index // 2 * 2]["spec"]} for index, each in enumerate(items)])
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS.keys())
@pytest.mark.usefixtures("small_limits")
def test_splitting_changes_no_object(layout):
    rng = random.Random(1)
    traps = ["a\n---\nb", "x\n- y\nitems:\n- z", "'", '"', "é" * 30, "yes", "0644", "a && b", "*", "kind: List", "# no"]
    for _ in range(2):
        items = [a_pod(f"p{index}", annotations={"note": rng.choice(traps)}) for index in range(40)]
        text = layout(items)
        batches = _batches.split_into_batches([ManifestText(text, "big")])
        assert max(sum(len(piece.encode()) for piece in batch) for batch in batches) < 2300
        assert [each for batch in batches for piece in batch for each in parse_text(piece)] == parse_text(text)


@pytest.mark.usefixtures("small_limits")
def test_an_alias_bomb_is_not_expanded_and_the_worker_refuses_it(direct):
    levels = "".join(f"- &a{level + 1} [{', '.join([f'*a{level}'] * 9)}]\n" for level in range(80))
    text = f"kind: List\nitems:\n- &a0 []\n{levels}"
    assert _batches.split_into_batches([ManifestText(text)]) == [[text]]
    with pytest.raises(moorage.InvalidArgument, match="aliases expand"):
        direct.apply(text)


@pytest.mark.usefixtures("small_limits")
def test_what_cannot_be_split_is_refused_before_anything_is_sent(direct, monkeypatch):
    monkeypatch.setattr(_batches, "MAX_REQUEST_BYTES", 5000)
    text = yaml.safe_dump(a_list([a_pod(f"p{index}") for index in range(40)]), default_flow_style=True)
    with pytest.raises(moorage.InvalidArgument, match="cannot be cut"):
        direct.apply([a_pod("first"), text])
    assert list(direct.list_objects("Pod")) == []


@pytest.mark.usefixtures("small_limits")
def test_a_large_apply_is_summed_up_and_reports_progress(client, proxy, direct):
    seen = []
    objects = [*(a_pod(f"p{index}") for index in range(40)), manifest("v1", "Secret", "s")]
    answer = client.apply(a_list(objects), progress=lambda done, total: seen.append(done / total))
    assert (answer.written, len(answer.skipped), answer.revision) == (40, 1, direct.describe().revision)
    assert len(proxy.calls) > 2
    assert (seen[0], seen[-1], sorted(seen)) == (0, 1, seen)


@pytest.mark.usefixtures("small_limits")
def test_a_large_apply_that_fails_says_how_far_it_got(client):
    with pytest.raises(moorage.InvalidArgument, match=r"the first \d of \d requests were applied"):
        client.apply([*(a_pod(f"p{index}") for index in range(40)), a_pod("bad", cpu="x")])


def test_megabytes_are_still_one_atomic_request(direct):
    pods = [a_pod(f"p{index}", annotations={"note": "x" * 100_000}) for index in range(60)]
    with pytest.raises(moorage.InvalidArgument):
        direct.apply([*pods, a_pod("bad", cpu="x")])
    assert list(direct.list_objects("Pod")) == []


@pytest.mark.parametrize(
    "text",
    [
        ("items:\n" + "- {metadata: {name: a}}\n" * 30 + "kind: List\n") * 2,
        "items: []\nkind: List\nitems:\n" + "- {metadata: {name: a}}\n" * 30 + "kind: List\n",
        '{"kind": "List", "items": [' + '{"metadata": {}},' * 30 + '{}], "items": []}',
    ],
    ids=["appended YAML", "after an empty list", "JSON"],
)
def test_a_large_list_with_a_repeated_key_is_refused(text, monkeypatch):
    monkeypatch.setattr(_batches, "MAX_ATOMIC_OBJECTS", 20)
    monkeypatch.setattr(_batches, "BATCH_OBJECTS", 10)
    with pytest.raises(moorage.InvalidArgument, match=r"big: .* 'items' more than once"):
        _batches.split_into_batches([ManifestText(text, "big")])


def test_many_tiny_objects_are_split_by_count():
    text = "\n".join(['{"apiVersion":"v1","kind":"Namespace","metadata":{"name":"n"}}'] * 100_001)
    counts = [
        sum(piece.count("Namespace") for piece in batch) for batch in _batches.split_into_batches([ManifestText(text)])
    ]
    assert (sum(counts), max(counts)) == (100_001, 20_000)
