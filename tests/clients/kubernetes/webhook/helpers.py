"""Runs webhooks as the manifests configure them, and makes the writes that another scheduler would."""

import base64
import json
import ssl
import sys
import uuid
from contextlib import closing, contextmanager
from http.client import HTTPSConnection
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families

from moorage_kube.api.client import KubernetesError
from tests.clients.kubernetes.helpers import Sandbox, devices_of
from tests.support import objects
from tests.support.control_plane import path_of
from tests.support.servers import HOST, Process, free_port, program, wait_until


class WebhookProcess(Process):
    """`moorage webhook`, under the role that the manifests give it."""

    def __init__(self, plane, server, *flags, port=None):
        self._ca, self.metrics_port, port = plane.certificates.ca, free_port(), port or free_port()
        flags += (f"--listen={HOST}:{port}", f"--metrics-listen={HOST}:{self.metrics_port}", f"--server={server}")
        flags += (f"--tls-cert={plane.certificates.server_cert}", f"--tls-key={plane.certificates.server_key}")
        environment = {**plane.environment, "KUBECONFIG": str(plane.kubeconfig_of("moorage", "moorage-webhook"))}
        super().__init__(sys.executable, "-m", "moorage", "webhook", *flags, port=port, env=environment)

    def post(self, body):
        context = ssl.create_default_context(cafile=self._ca)
        with closing(HTTPSConnection(HOST, self.port, context=context, timeout=60)) as connection:
            connection.request("POST", "/admit?timeout=30s", body)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def review(self, request):
        """The answer to a write that is never made, as when the API server is slow or a later webhook denies it."""
        status, text = self.post(json.dumps({"request": {"uid": "1", **request}}))
        assert status == 200, text
        response = json.loads(text)["response"]
        return response | {"patch": json.loads(base64.b64decode(response.get("patch", "W10=")))}

    def counted(self, **labels):
        with urlopen(f"http://{HOST}:{self.metrics_port}/metrics") as page:
            samples = [
                each for family in text_string_to_metric_families(page.read().decode()) for each in family.samples
            ]
        (count,) = [each.value for each in samples if each.labels == labels]
        return count


@contextmanager
def configured(plane, manifests, prefix, port):
    """The shipped configuration, for a webhook on loopback. Other tests' namespaces are left out."""
    configuration = json.loads(json.dumps(manifests["MutatingWebhookConfiguration", "moorage"]))
    configuration["metadata"]["name"], (hook,) = prefix, configuration["webhooks"]
    hook["clientConfig"] = {"url": f"https://{HOST}:{port}/admit", "caBundle": hook["clientConfig"]["caBundle"]}
    hook["timeoutSeconds"] = 30
    scope = f'request.namespace.startsWith("{prefix}") || request.namespace in ["moorage", "kube-system"]'
    hook["matchConditions"].append({"name": "this-test", "expression": scope})
    plane.create(configuration)
    try:
        yield configuration
    finally:
        plane.kubectl("delete", "--ignore-not-found", "mutatingwebhookconfiguration", prefix)


def kube_scheduler(plane, folder, name):
    settings = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(plane.kubeconfig), "qps": 1000, "burst": 1000},
        "leaderElection": {"leaderElect": False},
        "podMaxBackoffSeconds": 1,
        "profiles": [{"schedulerName": name}],
    }
    (path := folder / "scheduler.json").write_text(json.dumps(settings))
    gates = "--feature-gates=DRAExtendedResource=true,DRAConsumableCapacity=true"
    return Process(program("kube-scheduler"), f"--config={path}", "--secure-port=0", gates, env=plane.environment)


class OtherScheduler(Sandbox):
    """A sandbox whose pods the test schedules by hand. A node's name is given without the sandbox's prefix."""

    def __init__(self, plane, prefix, installation=None):
        self.plane, self.installation = plane, installation
        self.name = self.scheduler = f"{prefix}-{uuid.uuid4().hex[:8]}"
        labels = {"resource.kubernetes.io/admin-access": "true"}
        plane.create(objects.manifest("v1", "Namespace", self.name, labels=labels))

    def create(self, *manifests):
        self.plane.create(*manifests)
        self.installation.wait_for(*manifests)
        self.installation.wait_until_ready()

    def park(self, node, *, gpus=0, cpu="0", **options):
        """Reserves room that only Moorage knows of."""
        name = f"parked-{uuid.uuid4().hex[:8]}"
        claims = [self.claim(name, objects.a_request(count=gpus))] if gpus else []
        pod = self.pod(name, cpu=cpu, claims=[name] * len(claims))
        reserved = self.installation.client.reserve([pod, *claims], nodes=f"{self.name}-{node}", **options)
        assert reserved.reservation_id, reserved.decisions[0].message
        return reserved

    def on(self, node, *devices):
        return objects.allocated(f"{self.name}-{node}", *devices)["allocation"]

    def allocate(self, claim, pod, allocation, **query):
        """Returns the names of the devices that were written."""
        claim = self._allocated(claim, pod, allocation)
        return [
            name for _, name in devices_of(self.plane.admin.send("PUT", f"{path_of(claim)}/status", claim, **query))
        ]

    def bind(self, pod, node, **query):
        self.plane.admin.send("POST", f"{path_of(pod)}/binding", self.binding(pod, node), **query)

    def binding(self, pod, node):
        metadata = {key: self.plane.get(pod)["metadata"][key] for key in ("name", "uid")}
        return {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"name": f"{self.name}-{node}"}}

    def binding_request(self, pod, node):
        target = {"resource": {"resource": "pods"}, "subResource": "binding", "namespace": self.name}
        return {**target, "object": self.binding(pod, node)}

    def allocation_request(self, claim, pod, allocation):
        target = {"resource": {"group": "resource.k8s.io", "resource": "resourceclaims"}, "subResource": "status"}
        versions = {"oldObject": self.plane.get(claim), "object": self._allocated(claim, pod, allocation)}
        return {**target, **versions, "namespace": self.name}

    def reservation_of(self, pod):
        return next(self.installation.client.list_reservations(pod=f"{self.name}/{pod['metadata']['name']}"), None)

    def wait_until_denied(self, pod, node):
        """A configuration takes a moment to come into force."""

        def is_denied():
            try:
                self.bind(pod, node, dryRun="All")
            except KubernetesError as error:
                return "webhook" in str(error)

        wait_until(is_denied, "the webhook to be called")

    def _allocated(self, claim, pod, allocation):
        metadata = pod and self.plane.get(pod)["metadata"]
        consumers = [{"resource": "pods", "name": metadata["name"], "uid": metadata["uid"]}] if pod else []
        return {**self.plane.get(claim), "status": {"allocation": allocation, "reservedFor": consumers}}
