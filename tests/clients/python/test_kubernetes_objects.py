"""The objects of the official Kubernetes client, as its list calls give them."""

import json

import pytest
from kubernetes import client as official
from kubernetes.dynamic.resource import ResourceInstance

import moorage
from moorage._manifests import read_manifests
from moorage_server.manifests.objects import API_VERSIONS, KINDS
from tests.support.objects import a_claim, a_class, a_node, a_pod, a_slice, gpus, manifest

POD = a_pod("p", ports=[80], claims=["c"], nodeSelector={"a_b": "c"})
POD["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00+00:00"


def listed(*objects, kind="Pod", version="v1"):
    items = [{key: each[key] for key in each.keys() - {"apiVersion", "kind"}} for each in objects]
    return {"apiVersion": version, "kind": f"{kind}List", "metadata": {}, "items": items}


def model(obj):
    document = listed(obj, kind=obj["kind"], version=obj["apiVersion"])
    return getattr(official, f"V1{document['kind']}").from_dict(document)


def sent(given):
    return [json.loads(text) for text in read_manifests(given)]


@pytest.mark.parametrize(
    "obj",
    [
        POD,
        a_node("n"),
        a_class(),
        a_slice("n", gpus(1, numa=1)),
        a_claim("c"),
        manifest("scheduling.k8s.io/v1", "PriorityClass", "high", value=1),
    ],
    ids=lambda obj: obj["kind"],
)
def test_every_form_gives_the_manifest(obj):
    models = model(obj)
    dynamic = ResourceInstance(None, listed(obj, kind=obj["kind"], version=obj["apiVersion"]))
    assert models.items[0].kind is None
    for form in (models, models.items, models.items[0], dynamic, dynamic.items, dynamic.items[0]):
        assert sent(form) == [obj]


def test_the_api_group_of_every_stored_kind_is_known():
    names = [name for name in dir(official) if name.startswith(("V1", "ResourceV1"))]
    found = {name: name.rpartition("V1")[2] for name in names if name.rpartition("V1")[2] in KINDS}
    assert len(found) > 15
    for name, kind in found.items():
        model_class = getattr(official, name)
        (document,) = sent(model_class.model_construct(**dict.fromkeys(model_class.attribute_map)))
        assert document["apiVersion"] in API_VERSIONS[kind], name


def test_no_pods_get_an_empty_answer(client):
    for nothing in ([], official.V1PodList.from_dict(listed()), ResourceInstance(None, listed())):
        assert not client.allocate(nothing).decisions
        with client.lease(nothing) as lease:
            assert (lease.reservation_id, list(lease.decisions)) == ("", [])
    with pytest.raises(moorage.InvalidArgument, match="no pod to place"):
        client.reserve([], replace="abc")
