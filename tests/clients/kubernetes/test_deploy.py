"""The manifests in deploy/kubernetes, as a real API server stores and enforces them."""

import base64
import json
from pathlib import Path

import pytest
import yaml

from moorage_cli import main
from moorage_kube.api.client import KubernetesError
from moorage_kube.api.kinds import KINDS
from tests.clients.kubernetes.components import rendered
from tests.clients.kubernetes.helpers import DEPLOY, ONE_PLANE
from tests.support.control_plane import ApiClient
from tests.support.servers import wait_until

pytestmark = ONE_PLANE

DRA = "resource.k8s.io"
SCHEDULER_RIGHTS = {
    ("", "pods"): {"get", "list", "watch"},
    ("", "pods/binding"): {"create"},
    ("", "pods/status"): {"patch"},
    ("", "pods/finalizers"): {"update"},
    ("", "persistentvolumeclaims"): {"get", "patch"},
    ("", "persistentvolumes"): {"get", "patch"},
    ("events.k8s.io", "events"): {"create"},
    (DRA, "resourceclaims"): {"get", "patch", "create", "delete"},
    (DRA, "resourceclaims/status"): {"patch"},
    (DRA, "resourceclaims/binding"): {"patch"},
}


@pytest.fixture(scope="module")
def stored(plane):
    """Every object of the manifests, read back from the API server, by kind and then by name."""
    by_kind = {}
    for obj in json.loads(plane.kubectl("get", "-k", DEPLOY, "-o", "json").stdout)["items"]:
        by_kind.setdefault(obj["kind"], {})[obj["metadata"]["name"]] = obj
    return by_kind


@pytest.fixture(scope="module")
def pods(stored):
    """The pod template of each workload."""
    return {name: obj["spec"]["template"] for name, obj in (stored["Deployment"] | stored["StatefulSet"]).items()}


def selected(pods, labels):
    return [name for name, pod in pods.items() if labels.items() <= pod["metadata"]["labels"].items()]


def settings_of(pod):
    """The container's command, and its flags as the command line parses them."""
    (container,) = pod["spec"]["containers"]
    name, *flags = container["args"]
    return name, main.get_command(None, name).make_context(name, flags).params


def rights_of(plane, account):
    """What the API server lets the service account do, beyond what it lets any account of the namespace do."""

    def allowed(name):
        kube = ApiClient(plane.kubeconfig_of("moorage", name))
        path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
        status = kube.send("POST", path, {"spec": {"namespace": "default"}})["status"]
        return {
            (group, resource, verb)
            for rule in status["resourceRules"]
            for group in rule["apiGroups"]
            for resource in rule["resources"]
            for verb in rule["verbs"]
        }

    unprivileged = {"metadata": {"generateName": "unprivileged-"}}
    baseline = plane.admin.send("POST", "/api/v1/namespaces/moorage/serviceaccounts", unprivileged)["metadata"]["name"]
    rights = {}
    for group, resource, verb in allowed(account) - allowed(baseline):
        rights.setdefault((group, resource), set()).add(verb)
    return rights


def test_the_api_server_accepts_every_object(stored):
    accounts = {"moorage-schedule", "moorage-sync"}
    assert {kind: set(objects) for kind, objects in stored.items()} == {
        "Namespace": {"moorage"},
        "ServiceAccount": accounts,
        "ClusterRole": accounts,
        "ClusterRoleBinding": accounts,
        "Deployment": {"moorage-worker", *accounts},
        "StatefulSet": {"redis"},
        "Service": {"moorage", "redis"},
        "NetworkPolicy": {"moorage-worker", "redis"},
        "PodDisruptionBudget": {"moorage-worker"},
    }


def test_every_pod_is_admitted_under_the_restricted_pod_security_standard(plane, stored, pods):
    assert stored["Namespace"]["moorage"]["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] == "restricted"

    def admit(spec):
        pod = {"metadata": {"name": "trial"}, "spec": spec}
        return plane.admin.send("POST", "/api/v1/namespaces/moorage/pods", pod, dryRun="All")

    for pod in pods.values():
        # A StatefulSet's controller would add the volumes of its claim templates.
        mounts = [mount for container in pod["spec"]["containers"] for mount in container.get("volumeMounts", ())]
        spec = pod["spec"] | {"volumes": [{"name": mount["name"], "emptyDir": {}} for mount in mounts]}
        assert admit(spec)["kind"] == "Pod"
        with pytest.raises(KubernetesError) as raised:
            admit(spec | {"securityContext": {}})
        assert raised.value.code == 403


def test_each_command_is_pointed_at_a_service_that_selects_the_right_pods(stored, pods):
    services = {name: obj["spec"] for name, obj in stored["Service"].items()}
    backends = {
        f"{name}:{spec['ports'][0]['port']}": (selected(pods, spec["selector"]), spec["ports"][0]["targetPort"])
        for name, spec in services.items()
    }
    assert backends == {"moorage:50051": (["moorage-worker"], 50051), "redis:6379": (["redis"], 6379)}
    # Only a headless service lets a client spread its calls over the workers.
    assert services["moorage"]["clusterIP"] == "None"

    command, settings = settings_of(pods["moorage-worker"])
    assert (command, settings["store"], settings["listen"]) == ("serve", "redis://redis:6379", "0.0.0.0:50051")
    assert settings["grace_seconds"] < pods["moorage-worker"]["spec"]["terminationGracePeriodSeconds"]
    for name in ("sync", "schedule"):
        command, settings = settings_of(pods[f"moorage-{name}"])
        assert command == name
        assert "moorage:50051" in settings.values()


def test_only_one_mirror_runs_at_a_time_and_redis_keeps_every_commit(stored, pods):
    mirror = stored["Deployment"]["moorage-sync"]["spec"]
    assert (mirror["replicas"], mirror["strategy"]["type"]) == (1, "Recreate")
    _, *flags = pods["redis"]["spec"]["containers"][0]["args"]
    durable = {"--appendonly": "yes", "--appendfsync": "always", "--maxmemory-policy": "noeviction"}
    assert durable.items() <= dict(zip(flags[::2], flags[1::2], strict=True)).items()


def test_only_the_workers_reach_redis_and_only_the_namespace_reaches_the_workers(stored, pods):
    sources = {}
    for policy in stored["NetworkPolicy"].values():
        (target,) = selected(pods, policy["spec"]["podSelector"]["matchLabels"])
        for rule in policy["spec"]["ingress"]:
            for port in rule["ports"]:
                sources.setdefault((target, port["port"]), []).extend(rule.get("from", ["anyone"]))
    assert sources == {
        ("redis", 6379): [{"podSelector": {"matchLabels": pods["moorage-worker"]["metadata"]["labels"]}}],
        ("moorage-worker", 50051): [{"podSelector": {}}],
        ("moorage-worker", 9464): ["anyone"],
    }


def test_only_the_mirror_and_the_scheduler_get_a_service_account_token(pods):
    accounts = {
        name: pod["spec"].get("serviceAccountName")
        for name, pod in pods.items()
        if pod["spec"].get("automountServiceAccountToken", True)
    }
    assert accounts == {"moorage-sync": "moorage-sync", "moorage-schedule": "moorage-schedule"}


def test_the_mirror_may_only_list_and_watch_the_kinds_that_moorage_stores(plane):
    def plural(kind):
        if kind.endswith("y"):
            return f"{kind[:-1]}ies"
        return f"{kind}es" if kind.endswith("s") else f"{kind}s"

    expected = {(group, plural(kind.partition(".")[0].lower())): {"list", "watch"} for kind, group in KINDS.items()}
    assert rights_of(plane, "moorage-sync") == expected


def test_the_scheduler_has_only_the_rights_that_binding_needs(plane):
    assert rights_of(plane, "moorage-schedule") == SCHEDULER_RIGHTS


DENIED = {
    "the mirror writes": ("sync", "PATCH", "/api/v1/namespaces/default/pods/p/status"),
    "the mirror reads secrets": ("sync", "GET", "/api/v1/secrets"),
    "the scheduler reads secrets": ("schedule", "GET", "/api/v1/secrets"),
    "the scheduler changes a pod's spec": ("schedule", "PATCH", "/api/v1/namespaces/default/pods/p"),
    "the scheduler deletes a pod": ("schedule", "DELETE", "/api/v1/namespaces/default/pods/p"),
}


@pytest.mark.parametrize(("role", "method", "path"), DENIED.values(), ids=DENIED.keys())
def test_the_roles_allow_nothing_more(plane, role, method, path):
    with pytest.raises(KubernetesError) as raised:
        ApiClient(plane.kubeconfig_of("moorage", f"moorage-{role}")).send(method, path, {})
    assert raised.value.code == 403


@pytest.mark.slow
def test_the_components_change_only_what_they_are_for(plane, tmp_path):
    plain = rendered(plane, tmp_path, "webhook")
    full = rendered(plane, tmp_path, "webhook-audit", "preemption", "queues")
    (tmp_path / "all.yaml").write_text(yaml.safe_dump_all([*plain.values()]))
    applied = plane.kubectl("apply", "--validate=strict", "--dry-run=server", "-f", tmp_path / "all.yaml")
    assert "PodSecurity" not in applied.stderr
    assert {name for _, name in plain.keys() ^ full.keys()} == {"moorage-queue-label"}
    assert {key for key in plain if plain[key] != full[key]} == {
        ("Deployment", "moorage-webhook"),
        ("MutatingWebhookConfiguration", "moorage"),
        ("Deployment", "moorage-schedule"),
        ("ClusterRole", "moorage-schedule"),
        ("Deployment", "moorage-sync"),
    }
    added_flags = ["--audit", "--preempt", "--enforce-queues"]
    for manifests, policy, added in ((plain, "Fail", []), (full, "Ignore", added_flags)):
        (hook,) = manifests["MutatingWebhookConfiguration", "moorage"]["webhooks"]
        assert hook["failurePolicy"] == policy
        assert base64.b64decode(hook["clientConfig"]["caBundle"]) == Path(plane.certificates.ca).read_bytes()
        flags = [flag for name in ("webhook", "schedule", "sync") for flag in container_of(manifests, name)["args"][1:]]
        assert [flag for flag in flags if "=" not in flag] == added
    eviction = {"apiGroups": [""], "resources": ["pods"], "verbs": ["delete", "patch"]}
    role = "ClusterRole", "moorage-schedule"
    assert full[role]["rules"] == [*plain[role]["rules"], eviction]

    for name in ("sync", "schedule", "webhook"):
        container = container_of(full, name)
        flags = [flag for flag in container["args"][1:] if not flag.startswith("--tls")]
        settings = main.get_command(None, name).make_context(name, flags, resilient_parsing=True).params
        served = {"metrics": settings["metrics_listen"], "https": settings.get("listen")}
        assert all(served[port["name"]] == ("", port["containerPort"]) for port in container["ports"])
        probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
        assert probes == [{"path": path, "port": "metrics"} for path in ("/livez", "/livez", "/readyz")]


@pytest.mark.slow
def test_a_bound_pod_cannot_be_relabelled_out_of_its_queue(plane):
    label, policy = "kueue.x-k8s.io/queue-name", DEPLOY / "components/queues/queue-label.yaml"
    pods = "/api/v1/namespaces/default/pods"

    def refusal(pod, labels):
        try:
            plane.admin.send("PATCH", f"{pods}/{pod}", {"metadata": {"labels": labels}}, dryRun="All")
        except KubernetesError as error:
            return str(error)
        return ""

    for name, spec in (("waits", {}), ("runs", {"nodeName": "n"})):
        pod = {"metadata": {"name": name, "labels": {label: "a"}}, "spec": spec | {"schedulerName": "none"}}
        pod["spec"]["containers"] = [{"name": "main", "image": "pause"}]
        plane.admin.send("POST", pods, pod)
    plane.kubectl("apply", "-f", policy)
    try:
        wait_until(lambda: "cannot change once the pod has a node" in refusal("runs", {label: "b"}))
        assert "cannot change" in refusal("runs", {label: None})
        assert (refusal("runs", {"other": "b"}), refusal("waits", {label: "b"})) == ("", "")
    finally:
        plane.kubectl("delete", "-f", policy)
        plane.kubectl("delete", "pod", "waits", "runs", "--force")


def container_of(manifests, name):
    return manifests["Deployment", f"moorage-{name}"]["spec"]["template"]["spec"]["containers"][0]
