"""What the tests of a live cluster share. They use one control plane, each with a namespace and nodes of its own."""

import json
import sys
import uuid
from contextlib import ExitStack
from functools import partial

import pytest

from moorage import Client, MoorageError
from moorage_kube.api.kinds import discover
from moorage_server.manifests import NAMESPACED, kind_of
from tests.support import objects
from tests.support.control_plane import path_of, plural, with_kubernetes
from tests.support.paths import ROOT
from tests.support.servers import Process, wait_until
from tests.support.workers import WorkerProcess

DEPLOY = ROOT / "deploy" / "kubernetes"
ONE_PLANE = pytest.mark.xdist_group("control-plane")
SILENCE = 3
CLAIMS = f"/apis/{objects.DRA}/namespaces/{{}}/resourceclaims"


def command(plane, name, address, *flags, kubeconfig=None):
    """`moorage sync` or `moorage schedule`, under the role that the manifests give it."""
    kubeconfig = kubeconfig or plane.kubeconfig_of("moorage", f"moorage-{name}")
    flags += (f"--silence-limit={SILENCE}s",) if name == "sync" else ()
    environment = {**plane.environment, "KUBECONFIG": str(kubeconfig), "MOORAGE_CLUSTER": "default"}
    return Process(sys.executable, "-m", "moorage", name, f"--server={address}", *flags, env=environment)


def as_listed(plane, kind):
    """The objects of a kind as the mirror sends them. None if the cluster does not serve the kind."""

    async def list_kind(kube):
        resource = await discover(kube, kind)
        return resource and [obj async for _, page in resource.pages(kube) for obj in page]

    return with_kubernetes(plane.kubeconfig, list_kind)


def install_crd(plane, obj):
    """Defines the object's kind, without a schema, unless the cluster has it. Returns the definition."""
    (group, version), kind = obj["apiVersion"].split("/"), obj["kind"]
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced" if kind_of(obj) in NAMESPACED else "Cluster",
        "names": {"kind": kind, "plural": plural(kind)},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    # Kubernetes requires this of an API group under k8s.io.
    approval = {"api-approved.kubernetes.io": "unapproved, for a test"} if group.endswith(".k8s.io") else None
    name = f"{plural(kind)}.{group}"
    crd = objects.manifest("apiextensions.k8s.io/v1", "CustomResourceDefinition", name, annotations=approval, spec=spec)
    if not plane.get(crd):
        plane.create(crd)
    wait_until(lambda: plane.admin.find(path_of(obj, named=False)), f"{name} to be served")
    return crd


class Installation(ExitStack):
    """A worker and a mirror that is ready."""

    def __init__(self, plane, store="memory", kubeconfig=None, ready=True, flags=()):
        super().__init__()
        with ExitStack() as stack:
            self.worker = stack.enter_context(WorkerProcess(store))
            self.client = stack.enter_context(Client(self.worker.address))
            self.sync = stack.enter_context(command(plane, "sync", self.worker.address, *flags, kubeconfig=kubeconfig))
            if ready:
                self.wait_until_ready()
            self.enter_context(stack.pop_all())

    def wait_until_ready(self):
        self.wait_until(lambda: (found := self.client.describe()).mirror.enabled and not found.not_ready)

    def wait_until(self, condition):
        try:
            return self.sync.wait_until(condition, ignoring=MoorageError)
        except TimeoutError as error:
            error.add_note(self.sync.output()[-3000:])
            raise

    def stored(self, obj):
        metadata = obj["metadata"]
        found = self.client.list_objects(kind_of(obj), namespace=metadata.get("namespace", ""), name=metadata["name"])
        return next((json.loads(each.text) for each in found), None)

    def wait_for(self, *wanted):
        self.wait_until(lambda: all(map(self.stored, wanted)))


class Sandbox:
    """Builds one test's objects. It has a namespace of its own, and its pods select only its own nodes."""

    def __init__(self, plane):
        self.plane, self.name, self.scheduler = plane, f"t{uuid.uuid4().hex[:8]}", "moorage"
        plane.create(objects.manifest("v1", "Namespace", self.name))

    def node(self, name, gpus=0, *, labels=None, **options):
        """The node and its slice."""
        name = f"{self.name}-{name}"
        node = objects.a_node(name, labels={"sandbox": self.name, **(labels or {})}, **options)
        return [node, objects.a_slice(name, objects.gpus(gpus) if isinstance(gpus, int) else gpus)]

    def pod(self, name, *, template=None, **options):
        if template:
            options["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": template}]
        options = {"schedulerName": self.scheduler, "nodeSelector": {"sandbox": self.name}, **options}
        return objects.a_pod(name, namespace=self.name, **options)

    def member(self, name, size, *, topology="", **options):
        annotations = {"moorage/gang-size": str(size), "moorage/gang-topology": topology}
        return self.pod(name, labels={"moorage/gang": "team"}, annotations=annotations, **options)

    def priority_class(self, value, **fields):
        """Creates one, and returns its name once the API server admits pods that have it."""
        name = f"{self.name}-{value}"
        self.plane.create(objects.manifest("scheduling.k8s.io/v1", "PriorityClass", name, value=value, **fields))
        pod = self.pod("probe", priorityClassName=name)
        probe = partial(self.plane.admin.send, "POST", path_of(pod, named=False), pod, dryRun="All")
        wait_until(probe, ignoring=MoorageError)
        return name

    def claim(self, name, *requests):
        return objects.a_claim(name, *requests, namespace=self.name)

    def template(self, name, *requests):
        return objects.a_template(name, *requests, namespace=self.name)

    def node_of(self, pod):
        """Without the sandbox's prefix. Empty while it is pending."""
        return self.plane.get(pod)["spec"].get("nodeName", "").removeprefix(f"{self.name}-")

    def refusal_of(self, pod):
        conditions = self.plane.get(pod)["status"].get("conditions", ())
        return next((f"{each['reason']}: {each['message']}" for each in conditions if each["status"] == "False"), "")

    def claims(self):
        return self.plane.admin.get(CLAIMS.format(self.name))["items"]

    def events(self, reason="FailedScheduling"):
        found = self.plane.admin.get(f"/api/v1/namespaces/{self.name}/events")["items"]
        return [each for each in found if each["reason"] == reason]


def bound(sandbox, *pods):
    """Waits until the pods are bound, and returns their nodes."""
    wait_until(lambda: all(map(sandbox.node_of, pods)), "the pods to be bound")
    return [sandbox.node_of(pod) for pod in pods]


def devices_of(claim):
    results = claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ())
    return [(each["pool"], each["device"]) for each in results]
