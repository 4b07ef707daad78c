"""Every object in a command's files is used, or is named as skipped."""

import json
import uuid

import pytest

from tests.support.objects import a_class, a_device, a_node, a_pod, a_request, a_slice, a_template, gpus, manifest

CHANNELS = "compute-domain.nvidia.com"
CLUSTER = [
    a_node("n1"),
    a_slice("n1", gpus(2)),
    a_slice("n1", [a_device("channel-0")], name="channels", driver=CHANNELS),
    a_class("compute-domain-default-channel.nvidia.com", CHANNELS),
]
CLASS = a_class("small", extendedResourceName="example.com/small")
CLASS_USER = a_pod("a", resources={"example.com/small": "1"})
DOMAIN = manifest(
    "resource.nvidia.com/v1beta1",
    "ComputeDomain",
    "fabric",
    "ml",
    spec={"channel": {"resourceClaimTemplate": {"name": "t"}}},
)
DOMAIN_USER = a_pod("a", namespace="ml", resourceClaims=[{"name": "c", "resourceClaimTemplateName": "t"}])
SERVICE = manifest("v1", "Service", "web", "shop")
COMMANDS = ["why", "allocate", "reserve", "preempt", "headroom", "scale-up --copy n1"]


@pytest.fixture
def small(run, monkeypatch):
    """Switches from the example cluster to CLUSTER."""
    monkeypatch.setenv("MOORAGE_CLUSTER", uuid.uuid4().hex)
    run("apply -f -", objects=CLUSTER)


def a_job(**spec):
    return manifest("batch/v1", "Job", "j", spec={"template": {"spec": a_pod("p")["spec"]}, **spec})


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(("given", "pod"), [(CLASS, CLASS_USER), (DOMAIN, DOMAIN_USER)], ids=["class", "domain"])
def test_an_object_beside_a_pod_is_used_and_not_stored(run, data, small, command, given, pod):
    assert data(f"{command} -f -", objects=[pod, given])["skipped"] == []
    other = pod | {"metadata": pod["metadata"] | {"name": "b"}}
    run("allocate -f -", objects=other, code=1)


def test_a_hold_outlives_the_class_that_came_with_it(run, data, small):
    pods = [a_pod(name, resources={"example.com/small": "1"}) for name in "abc"]
    made = data("reserve -f -", objects=[CLASS, *pods[:2]])
    run("allocate -f -", objects=[CLASS, pods[2]], code=1)
    # A change to the node and its devices makes the server check the holds again.
    run("apply -f -", objects=[a_node("n1", cpu="7"), a_slice("n1", gpus(2), generation=2)])
    run("confirm", made["reservationId"])


@pytest.mark.parametrize("given", [CLASS, DOMAIN])
def test_a_retry_matches_a_request_that_was_stored_without_the_object(data, small, given):
    first = data("reserve -f - --request-id r", objects=[a_pod("a")])
    assert data("reserve -f - --request-id r", objects=[given, a_pod("a")])["reservationId"] == first["reservationId"]


def test_the_clusters_class_wins_and_the_other_is_named(run, data, small):
    run("apply -f -", objects=CLASS)
    assert data("allocate -f -", objects=[CLASS, CLASS_USER])["skipped"] == []
    other = a_class("small", "other.example.com", extendedResourceName="example.com/small")
    assert "DeviceClass small: the cluster has a different one" in run("why -f -", objects=[other, CLASS_USER]).stderr
    assert "twice" in run("why -f -", objects=[other, CLASS, CLASS_USER], code=2).stderr


def test_a_real_template_wins_over_that_of_a_compute_domain(run, small):
    real = a_template("t", a_request(device_class="absent"), namespace="ml")
    assert "absent" in run("why -f -", objects=[DOMAIN, real, DOMAIN_USER], code=1).stdout
    run("apply -f -", objects=real)
    assert "absent" in run("why -f -", objects=[DOMAIN, DOMAIN_USER], code=1).stdout


def test_a_bad_compute_domain_is_refused_by_its_own_field(run):
    domain = DOMAIN | {"spec": {"channel": {"resourceClaimTemplate": {"name": "No Name"}}}}
    error = run("why -f -", objects=[domain, DOMAIN_USER], code=2).stderr
    assert "fabric: spec.channel.resourceClaimTemplate.name: 'No Name'" in error


@pytest.mark.parametrize("command", [*COMMANDS, "apply"])
def test_an_unused_object_is_named_in_text_and_json(run, data, small, command):
    assert "Skipped Service shop/web: " in run(f"{command} -f -", objects=[SERVICE, a_pod("a")]).stderr
    (skipped,) = data(f"{command} -f -", objects=[SERVICE, a_pod("b")])["skipped"]
    assert skipped["object"] == {"kind": "Service", "namespace": "shop", "name": "web", "uid": ""}


@pytest.mark.parametrize("command", ["snapshot --cluster-file -", "delete -f -"])
def test_json_output_comes_with_every_skipped_name(run, command):
    services = [manifest("v1", "Service", f"web-{number}", "shop") for number in range(30)]
    assert "and 10 more" in run(command, objects=[a_node("n1"), *services]).stderr
    assert run(command, "-o", "json", objects=[a_node("n1"), *services]).stderr.count("shop/web-") == 30


def test_a_workload_without_pods_is_named(run):
    assert "Job j: it creates no pods" in run("why -f -", objects=[a_job(parallelism=0), a_pod("a")]).stderr


def test_a_workloads_own_scheduling_policy_makes_a_gang(run):
    job = a_job(scheduling={"schedulingPolicy": {"gang": {"minCount": 2}}})
    run("why -f -", objects=job, code=1)
    run("why -f -", objects=manifest("batch/v1", "CronJob", "c", spec={"jobTemplate": {"spec": job["spec"]}}), code=1)
    run("why -f -", objects=a_job(parallelism=2, scheduling={"schedulingPolicy": {"gang": {}}}))
    run("why -f -", objects=a_job(scheduling={"schedulingPolicy": {"basic": {}}}))


@pytest.mark.parametrize("name", ["kustomization.yaml", "kustomization.yml", "Kustomization"])
@pytest.mark.parametrize("command", ["why -f", "apply -f", "delete -f", "snapshot --cluster-file"])
def test_a_folder_may_hold_a_kustomization(run, tmp_path, name, command):
    (tmp_path / name).write_text("resources:\n- pod.json\n")
    (tmp_path / "pod.json").write_text(json.dumps(a_pod("a")))
    assert f"Skipped Kustomization {tmp_path / name}: " in run(command, tmp_path).stderr


def test_an_empty_file_among_others_is_named(run, tmp_path):
    (tmp_path / "nodes.json").write_text(json.dumps(a_node("n1")))
    (tmp_path / "pods.json").touch()
    assert run("why --cluster-file", tmp_path).stderr == f"Warning: {tmp_path / 'pods.json'} is empty.\n"


def test_a_class_cannot_take_an_extended_resource_from_the_clusters(run, data, small):
    run("apply -f -", objects=CLASS)
    other = a_class("aaa", CHANNELS, extendedResourceName="example.com/small")
    other["metadata"]["creationTimestamp"] = "2025-01-01T00:00:00Z"
    answer = data("reserve -f -", objects=[other, CLASS_USER])
    assert "gpu-0" in json.dumps(answer["decisions"])
    assert CHANNELS not in json.dumps(answer["decisions"])
    (skipped,) = answer["skipped"]
    assert skipped["object"]["name"] == "aaa"
    assert "the cluster's DeviceClass small" in skipped["reason"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("head", "indent"), [("kind: List\nitems:", ""), ("kind: List\nitems:", "  "), ("#\n#", "")])
def test_a_list_item_without_its_dash_is_refused(run, tmp_path, head, indent, newline):
    def write(dash):
        lines = ["- metadata: {name: a}", "  apiVersion: v1", "  kind: Node"]
        lines += [f"{dash} metadata: {{name: b}}", "  apiVersion: v1", "  kind: Node"]
        (tmp_path / "c.yaml").write_text("\n".join([head, *(indent + line for line in lines)]), newline=newline)

    write(" ")
    error = run("get nodes --cluster-file", tmp_path, code=2).stderr
    assert "an item of a list has the key 'metadata' more than once" in error
    assert "line 6, put '- ' before it" in error
    write("-")
    run("get nodes --cluster-file", tmp_path)


def test_a_copy_that_a_different_one_replaces_is_named(run, data, small):
    def copy(cpu, version):
        node = a_node("twice", cpu=cpu)
        return node | {"metadata": node["metadata"] | {"resourceVersion": version}}

    result = run("apply -f -", objects=[copy("4", "1"), copy("8", "2")])
    assert "Skipped Node twice: a later copy" in result.stderr
    assert result.stdout.startswith("2 objects")
    assert data("apply -f -", objects=[copy("8", "3"), copy("8", "4")])["skipped"] == []
    (older,) = data("apply -f -", objects=[copy("8", "6"), copy("4", "5")])["skipped"]
    assert "older" in older["reason"]


def test_an_applied_compute_domain_points_to_its_template(run, small):
    error = run("apply -f -", objects=DOMAIN).stderr
    assert "ComputeDomain ml/fabric: Moorage reads the ResourceClaimTemplate" in error


def test_a_compute_domain_in_a_dump_stands_for_a_template_that_the_dump_lacks(run):
    dump = [*CLUSTER, DOMAIN, DOMAIN_USER]
    assert "Skipped" not in run("why ml/a --cluster-file -", objects=dump).stderr
    real = a_template("t", a_request(device_class="absent"), namespace="ml")
    assert "absent" in run("why ml/a --cluster-file -", objects=[real, *dump], code=1).stdout


def test_appended_node_templates_get_the_hint_about_separators(run, tmp_path):
    (tmp_path / "t.yaml").write_text("name: a\ncopy: n1\nname: b\ncopy: n1\n")
    assert "put a line ---" in run("scale-up -t", tmp_path / "t.yaml", code=2).stderr
