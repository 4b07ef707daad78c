"""The parsers that the project wrote. Each may accept an input or raise its own kind of refusal, and nothing else."""

import hashlib
import io
import json
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

import yaml

from moorage import InvalidArgument
from moorage._manifests import decode
from moorage_server.admin.audit import audit
from moorage_server.admin.export_file import read_export, write_export
from moorage_server.manifests import parse_text, read_demand, read_label_selector, read_object, unpack_object
from moorage_server.model.base import KubeObject
from moorage_server.model.errors import InvalidInput
from moorage_server.model.quantity import parse_quantity
from moorage_server.plugins import group_resources
from moorage_server.plugins.dra.cel import SelectorFailed, SelectorInvalid, compile_selector
from moorage_server.scheduler.demand import validate
from moorage_server.state import codec
from moorage_store import BadStoreUrl, UnknownFormat, open_store, redact
from moorage_store.urls import parse_url
from tests.format.fixture import EXPORT
from tests.server.manifests.samples import SAMPLES, WORKLOADS
from tests.support.commits import put
from tests.support.objects import DRIVER, a_device, a_node, a_pod, a_slice


class Target(NamedTuple):
    parse: Callable
    refusals: tuple
    seeds: list

    def accepts(self, data):
        try:
            self.parse(data)
        except self.refusals as refusal:
            message = str(refusal)
        else:
            return True
        assert message.encode(), "a refusal must say why, in text that can be sent"
        assert "\x1b" not in message, "a refusal must not pass control codes on to a terminal"
        return False


def _text(data):
    """Requests carry only valid UTF-8."""
    return data.decode(errors="replace")


def _objects(data):
    for document in parse_text(_text(data)):
        if isinstance(obj := read_object(document), KubeObject):
            validate(obj)
            assert unpack_object(obj.packed) == obj


def _quantity(data):
    quantity = parse_quantity(_text(data))
    assert str(quantity)


def _selector(data):
    selector = compile_selector(_text(data))
    with suppress(SelectorFailed):
        selector.matches(DRIVER, _DEVICE)


def _group_annotation(data):
    text = _text(data)
    annotations = {group_resources.ANNOTATION: text}
    # These read the annotations of pods that are already running, so they must accept anything.
    (
        group_resources.pod_usage(_OFFERED, text),
        group_resources.assignments(text),
        group_resources.without_assignment(text),
    )
    with suppress(InvalidInput):
        group_resources.node_groups(read_object(a_node("n1", annotations=annotations)))
    group_resources.pod_groups(read_object(a_pod("web", annotations=annotations)))


def _store_url(data):
    """It is only parsed: nothing connects."""
    url = data.decode(errors="surrogateescape")
    redact(url)
    parse_url(url)


def _record(data):
    key, _, value = data.partition(b"\n")
    key = _text(key).replace("\0", "")
    record = codec.decode(key, value)
    codec.decode(key, codec.encode(record))
    with closing(open_store("memory")) as store:
        put(store, "default", writes=_BACKGROUND_RECORDS | {key: value})
        audit(store, "default")


def _export(data):
    with suppress(InvalidInput, UnknownFormat):
        read_export(io.BytesIO(data))
    # Correct the checksum, so that the changed contents are parsed too.
    body = data.rpartition(b'{"type":"end"')[0]
    read_export(io.BytesIO(body + json.dumps({"type": "end", "sha256": hashlib.sha256(body).hexdigest()}).encode()))


def _exported(records):
    write_export(file := io.BytesIO(), [("default", records), ("empty", {})])
    return file.getvalue()


def _json(documents):
    return [json.dumps(document).encode() for document in documents]


_device = a_device("gpu-0", {"memory": "80Gi"}, model="a100", index=3, healthy=True)
_device["attributes"]["driverVersion"] = {"version": "1.2.3-rc.1"}
_DEVICE = read_object(a_slice("n1", [_device])).devices[0]
_CARD, _MASK = "resource/group/gpugrp0/a/gpu/0/cards", "resource/group/gpu/0/enumType"
_NODE_GROUPS = {"allocatable": {_CARD: 1, _MASK: 6}, "used": {_CARD: 1}, "scorer": {_MASK: 2}}
_CONTAINER = {"requests": {_CARD: 1, _MASK: 2}, "scorer": {_MASK: 2}, "allocatefrom": {_CARD: _CARD, _MASK: _MASK}}
_OFFERED = group_resources.node_groups(
    read_object(a_node("n1", annotations={group_resources.ANNOTATION: json.dumps(_NODE_GROUPS)}))
)
_CLUSTERS = read_export(io.BytesIO(EXPORT.read_bytes()))
_RECORDS = [item for records in _CLUSTERS.values() for item in records.items()]
_BACKGROUND_RECORDS = {
    key: value
    for key, value in _CLUSTERS["default"].items()
    if key.startswith(("Node/n1", "ResourceSlice/", "Hold/default/carded", "PersistentVolume"))
}
_YAML = b"""apiVersion: v1
kind: List
items:
- &pod
  apiVersion: v1
  kind: Pod
  metadata: {name: web, creationTimestamp: 2024-01-01T00:00:00Z, annotations: {n: !!str 0o17}}
  note: |
    text
- <<: *pod
  ? spec
  : [1.5e3, ~, 'yes', "\\u00e9"]
---
{"kind": "Node", "apiVersion": "v1"}
"""
_ATTRIBUTES = f'device.attributes["{DRIVER}"]'
_SELECTORS = f"""device.driver == "{DRIVER}" && {_ATTRIBUTES}.index + 1 > 2 || !device.allowMultipleAllocations
device.capacity["{DRIVER}"].memory.add(quantity("1Gi")).compareTo(quantity("40Gi")) >= 0
{_ATTRIBUTES}.driverVersion.isGreaterThan(semver("1.0.0")) ? semver("2.0.0").major() == 2 : isSemver("v1", true)
cel.bind(a, {_ATTRIBUTES}, has(a.model) && a.?rack.orValue("") in ["", "r1"] && a.model.matches("^a[0-9]+$"))
[1, 2, 3].map(x, x * 2).filter(y, y % 3 == 0).exists(z, z == {_ATTRIBUTES}.index) && {{"a": 1u}}.all(k, v, v > 0u)
{_ATTRIBUTES}.model.upperAscii().split("1").join("-").substring(1, 2).size() == [2, 1].max() - 1
cidr("10.0.0.0/8").containsIP(ip("10.1.2.3")) && url("https://example.com/a?b=c").getHost() != ""
sets.contains([1, 2], [1]) && "%s %d".format(["a", 1]) == "a 1" && duration("1h") > duration("5m")"""
_URLS = b"""memory
sqlite:////var/lib/moorage.db
redis://user:pass%40word@redis.example.com:6379/2
rediss://[::1]:6380
redis+sentinel://:secret@one.example:26379,two.example/service/1?sentinel_password=other&sentinel_username=u
rediss+cluster://one.example:7000,two.example:7001"""

TARGETS = {
    "text": Target(
        lambda data: parse_text(decode(data)),
        (InvalidArgument, InvalidInput),
        [
            _YAML,
            _YAML.decode().encode("utf-16"),
            yaml.safe_dump(SAMPLES["Pod"]).encode(),
            b"".join(_json([a_node("n")] * 2)),
        ],
    ),
    "objects": Target(_objects, (InvalidInput,), _json(SAMPLES.values())),
    "demands": Target(lambda data: read_demand(parse_text(_text(data))), (InvalidInput,), _json(WORKLOADS.values())),
    "quantities": Target(_quantity, (ValueError,), [b"1", b"100m", b"-1.5Gi", b"12e3", b"+.5E-9", b"8Ei", b"5n"]),
    "label-selectors": Target(
        lambda data: read_label_selector(_text(data)).matches({"app": "web", "rank": "7"}),
        (InvalidInput,),
        [b"app=web,tier!=db", b"example.com/app in (web, api),!canary", b"rank=,env notin (a),ready,a==b"],
    ),
    "cel": Target(_selector, (SelectorInvalid,), _SELECTORS.encode().splitlines()),
    "group-annotations": Target(
        _group_annotation,
        (InvalidInput,),
        _json([_NODE_GROUPS, {"runningcontainer": {"main": _CONTAINER}, "initcontainer": {"setup": _CONTAINER}}]),
    ),
    "store-urls": Target(_store_url, (BadStoreUrl,), _URLS.splitlines()),
    "records": Target(_record, (codec.UnreadableRecord,), [key.encode() + b"\n" + value for key, value in _RECORDS]),
    "exports": Target(
        _export, (InvalidInput, UnknownFormat), [_exported(dict(_RECORDS[at : at + 2])) for at in range(0, 40, 8)]
    ),
}
