import random

import pytest

from moorage_server.manifests import POD_SPEC_FIELDS, InvalidInput, Treatment, read_object, unpack_object
from moorage_server.model.pods import HostPort, PodClaim, PodVolume
from moorage_server.model.selectors import Expression
from tests.support.objects import a_pod, manifest

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def read(status=None, metadata=None, **spec):
    document = a_pod("web", **spec)
    document["metadata"] |= metadata or {}
    pod = read_object({**document, "status": status})
    assert unpack_object(pod.packed) == pod
    return pod


def container(name, cpu=None, limit=None, **fields):
    resources = {"requests": {"cpu": cpu} if cpu else None, "limits": {"cpu": limit} if limit else None}
    return {"name": name, "resources": resources, **fields}


def sidecar(name, cpu, **fields):
    return container(name, cpu, restartPolicy="Always", **fields)


def resized(actual, allocated, reason="Deferred", key="containerStatuses"):
    status = {"name": "a", "resources": {"requests": {"cpu": actual}}, "allocatedResources": {"cpu": allocated}}
    return {"nodeName": "n", "status": {key: [status], "conditions": [{"type": "PodResizePending", "reason": reason}]}}


CPU = {
    "containers add up": ({"containers": [container("a", 1), container("b", "500m")]}, 1500),
    "a request defaults to its limit": ({"containers": [container("a", limit=2)]}, 2000),
    "a request of zero is not defaulted": ({"containers": [container("a", "0", limit=2)]}, 0),
    "each amount rounds up to a thousandth": ({"containers": [container("a", "1u"), container("b", "1u")]}, 2),
    "the largest init container counts": ({"initContainers": [container("i", 3), container("j", 2)]}, 3000),
    "a sidecar adds to the main containers": ({"initContainers": [sidecar("s", 2)]}, 3000),
    "a sidecar adds to later init containers": ({"initContainers": [sidecar("s", 2), container("i", 3)]}, 5000),
    "a sidecar spares earlier init containers": ({"initContainers": [container("i", 4), sidecar("s", 2)]}, 4000),
    "overhead is added": ({"overhead": {"cpu": "250m"}}, 1250),
    "a resize counts the most": ({"containers": [container("a", 1)], **resized(2, 3)}, 3000),
    "a deferred resize counts its wish": ({"containers": [container("a", 8)], **resized(2, 3)}, 8000),
    "an infeasible resize does not": ({"containers": [container("a", 8)], **resized(2, 3, "Infeasible")}, 3000),
    "a sidecar can be resized": (
        {"initContainers": [sidecar("a", 1)], **resized(2, 2, key="initContainerStatuses")},
        3000,
    ),
    "an unbound pod's status is not counted": (
        {"containers": [container("a", 1)], **resized(2, 3), "nodeName": ""},
        1000,
    ),
}
POD_LEVEL = {
    "requests replace the containers'": ({"requests": {"cpu": 4}}, 1, 4100),
    "a limit leaves the containers' requests": ({"limits": {"cpu": 4}}, 1, 1100),
    "a limit stands in where they have none": ({"limits": {"cpu": 4}}, None, 4100),
}


@pytest.mark.parametrize(("spec", "millis"), CPU.values(), ids=CPU)
def test_requested_cpu(spec, millis):
    assert dict(read(**spec).requests).get("cpu", 0) == millis


@pytest.mark.parametrize(("resources", "cpu", "millis"), POD_LEVEL.values(), ids=POD_LEVEL)
def test_pod_level_resources(resources, cpu, millis):
    document = a_pod("web", containers=[container("a", cpu)], overhead={"cpu": "100m"})
    document["spec"]["resources"] = resources
    assert read_object(document).requests == (("cpu", millis),)


def test_only_a_new_pods_own_requests_must_cover_its_containers():
    document = a_pod("web", cpu="1")
    document["spec"]["resources"] = {"limits": {"cpu": "500m"}}
    with pytest.raises(InvalidInput, match="500m is less than the 1 that the containers request"):
        read_object(document)
    assert read_object(manifest("apps/v1", "DaemonSet", "d", spec={"template": {"spec": document["spec"]}})).pod


def test_swap_and_pids_are_limits_that_take_nothing():
    document = a_pod("web", resources={"swap": "1Gi"})
    document["spec"]["resources"] = {"limits": {"pids": "2048", "swap": "2Gi"}}
    assert read_object(document).requests == read().requests
    document["spec"]["resources"] = {"requests": {"pids": "2048"}}
    with pytest.raises(InvalidInput, match="'pids' is not a resource"):
        read_object(document)


def test_with_host_networking_a_sidecar_may_map_its_port():
    ports = [{"containerPort": 80, "hostPort": 8080}]
    assert read(initContainers=[sidecar("s", 1, ports=ports)], hostNetwork=True).ports == (HostPort(8080),)
    with pytest.raises(InvalidInput, match="8080 differs from containerPort 80"):
        read(containers=[container("a", ports=ports)], hostNetwork=True)


def test_an_old_pod_may_keep_an_invalid_spread_selector():
    selector = {"matchExpressions": [{"key": "bad key", "operator": "Is"}]}
    spread = [{"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": selector}]
    old = read(metadata={"creationTimestamp": "2022-01-01T00:00:00Z"}, topologySpreadConstraints=spread)
    assert old.unsupported == ("spec.topologySpreadConstraints[0].labelSelector",)
    with pytest.raises(InvalidInput, match="'bad key' is not a valid key"):
        read(topologySpreadConstraints=spread)


def test_requests_are_the_peak_of_a_simulated_start():
    rng = random.Random(3)
    for _ in range(200):
        starts = [(rng.randint(1, 9), rng.random() < 0.5) for _ in range(rng.randrange(5))]
        running, moments = [], []
        for cpu, stays in [*starts, (1, True)]:
            moments.append(sum(running) + cpu)
            running += [cpu] * stays
        init = [(sidecar if stays else container)(f"c{index}", cpu) for index, (cpu, stays) in enumerate(starts)]
        assert dict(read(initContainers=init).requests)["cpu"] == 1000 * max(moments)


def test_amounts_stop_at_64_bits():
    assert dict(read(memory="1e30").requests)["memory"] == 2**63 - 1


def test_extended_resources_are_listed_by_container():
    wanted = {"deviceclass.resource.kubernetes.io/gpu": 1, "example.com/gpu": 2}
    status = {
        "extendedResourceClaimStatus": {
            "resourceClaimName": "c",
            "requestMappings": [{"resourceName": "example.com/gpu"}],
        }
    }
    pod = read(status, resources={**wanted, "hugepages-2Mi": "2Mi"})
    assert pod.extended == (("main", tuple(wanted.items())),)
    assert (pod.extended_claim, pod.extended_by_claim) == ("c", {"example.com/gpu"})


def test_a_sidecars_port_is_a_host_port_and_so_is_any_with_host_networking():
    init = [
        container("i", ports=[{"containerPort": 1}]),
        sidecar("s", 1, ports=[{"containerPort": 2, "protocol": "UDP"}]),
    ]
    main = [container("a", ports=[{"containerPort": 3, "hostIP": "10.0.0.1"}])]
    assert read(initContainers=init, containers=main).ports == ()
    pod = read(initContainers=init, containers=main, hostNetwork=True)
    assert pod.ports == (HostPort(2, "UDP"), HostPort(3, "TCP", "10.0.0.1"))


@pytest.mark.parametrize(
    ("own", "added"),
    [
        ([], ["not-ready", "unreachable"]),
        ([{"key": "node.kubernetes.io/not-ready", "operator": "Exists"}], ["unreachable"]),
        ([{"operator": "Exists", "effect": "NoSchedule"}], ["not-ready", "unreachable"]),
        ([{"operator": "Exists"}], []),
    ],
)
def test_default_tolerations(own, added):
    defaults = read(tolerations=own).node_constraints.tolerations[len(own) :]
    assert [(each.key, each.seconds) for each in defaults] == [(f"node.kubernetes.io/{key}", 300) for key in added]


def test_label_keys_are_merged_for_each_pod():
    term = {
        "topologyKey": "zone",
        "labelSelector": {},
        "matchLabelKeys": ["app", "absent"],
        "mismatchLabelKeys": ["team"],
    }
    for app in ("a", "b"):
        pod = read(labels={"app": app, "team": "t"}, namespace=app, affinity={"podAffinity": {REQUIRED: [term]}})
        (found,) = pod.topology.affinity
        assert found.selector.expressions == (Expression("app", "In", (app,)), Expression("team", "NotIn", ("t",)))
        assert found.namespaces == {app}


def test_label_keys_that_the_api_server_merged_do_not_follow_a_changed_label():
    selector = {"matchExpressions": [{"key": "app", "operator": "In", "values": ["old"]}]}
    affinity = {
        "podAntiAffinity": {REQUIRED: [{"topologyKey": "zone", "labelSelector": selector, "matchLabelKeys": ["app"]}]}
    }
    pod = read(metadata={"creationTimestamp": "2025-01-01T00:00:00Z"}, labels={"app": "new"}, affinity=affinity)
    assert pod.topology.anti_affinity[0].selector.expressions == (Expression("app", "In", ("old",)),)


def test_claim_entries_take_generated_names_from_the_status():
    entries = [{"name": name, "resourceClaimTemplateName": "t"} for name in "abc"]
    status = {"resourceClaimStatuses": [{"name": "a", "resourceClaimName": "web-a"}, {"name": "b"}]}
    assert read(status, resourceClaims=entries).claims == (
        PodClaim("a", "", "t", "web-a"),
        PodClaim("b", "", "t", ""),
        PodClaim("c", "", "t"),
    )


def test_only_volumes_that_matter_are_kept():
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Ki"}}}
    volumes = [
        {"name": "a", "secret": {}},
        {"name": "b", "persistentVolumeClaim": {"claimName": "data"}},
        {"name": "c", "gcePersistentDisk": {"pdName": "d"}},
        {"name": "d", "ephemeral": {"volumeClaimTemplate": {"spec": claim}}},
    ]
    named, disk, ephemeral = read(volumes=volumes).volumes
    assert (named, disk) == (PodVolume("b", "data"), PodVolume("c", source="gcePersistentDisk", disk=b'{"pdName":"d"}'))
    assert (ephemeral.claim, ephemeral.template.size, ephemeral.template.storage_class) == ("web-d", 1024, None)


UNSUPPORTED = {
    "spec.nodeSelecter": {"nodeSelecter": {"a": "b"}},
    "spec.workloadRef.later": {"workloadRef": {"name": "w", "podGroup": "g", "later": 1}},
    "spec.podNetwork": {"podNetwork": "Later"},
    "spec.securityContext.later": {"securityContext": {"later": 1}},
    "spec.securityContext.seccompProfile.type": {"securityContext": {"seccompProfile": {"type": "Later"}}},
    "spec.initContainers[0].securityContext.ulimits": {
        "initContainers": [container("a", securityContext={"ulimits": []})]
    },
    "spec.containers[0].volumeMounts[1].later": {
        "containers": [container("a", volumeMounts=[{"name": "v"}, {"later": 1}])],
        "volumes": [{"name": "v", "emptyDir": {}}],
    },
    "spec.volumes[0].emptyDir.later": {"volumes": [{"name": "v", "emptyDir": {"later": 1}}]},
    "spec.volumes[0].projected.sources[0].later": {
        "volumes": [{"name": "v", "projected": {"sources": [{"later": {}}]}}]
    },
    "spec.volumes[0].persistentVolumeClaim.later": {
        "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c", "later": 1}}]
    },
    "spec.containers[0].resource": {"containers": [{"name": "a", "resource": {}}]},
    "spec.containers[0].resources.request": {"containers": [{"name": "a", "resources": {"request": {}}}]},
    "spec.containers[0].ports[0].hostport": {"containers": [container("a", ports=[{"hostport": 1}])]},
    "spec.containers[0].restartPolicyRules[0].action": {
        "containers": [container("a", restartPolicyRules=[{"action": "Later"}])]
    },
    "spec.affinity.podAntiaffinity": {"affinity": {"podAntiaffinity": {}}},
    "spec.affinity.nodeAffinity.required": {"affinity": {"nodeAffinity": {"required": {}}}},
    "spec.tolerations[0].efect": {"tolerations": [{"key": "a", "efect": "NoSchedule"}]},
    "spec.volumes[0].pvc": {"volumes": [{"name": "v", "pvc": {}}]},
    "spec['a\\nb']": {"a\nb": 1},
}


@pytest.mark.parametrize(("path", "spec"), UNSUPPORTED.items(), ids=UNSUPPORTED)
def test_an_unknown_field_is_listed_every_time(path, spec):
    assert read(**spec).unsupported == (path,)
    assert read(**spec, nodeName="n", schedulerName="another").unsupported == (path,)


def test_irrelevant_fields_change_nothing():
    fields = {name: "x" for name, treatment in POD_SPEC_FIELDS.items() if treatment is Treatment.IRRELEVANT}
    pod, plain = read(**fields), read()
    assert all(getattr(pod, name) == getattr(plain, name) for name in pod.__struct_fields__ if name != "packed")


def test_equal_parts_are_one_object():
    one, other = (read(nodeSelector={"a": "b"}, labels={"c": "d"}, subdomain=name) for name in "xy")
    assert one.node_constraints is other.node_constraints
    assert one.requests is other.requests
    assert one.meta.labels is other.meta.labels
