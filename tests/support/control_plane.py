"""A real etcd, API server and controller manager on loopback, for tests and benchmarks.

There is no kubelet, so nodes are plain API objects and bound pods stay Pending.
"""

import asyncio
import json
import secrets
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPSConnection
from pathlib import Path
from urllib.parse import urlencode

import urllib3

from moorage_kube.api.client import Kubernetes, KubernetesError
from tests.support.servers import HOST, Certificates, Process, free_port, program

_DRA_FEATURE_GATES = ",".join(
    f"DRA{name}=true"
    for name in (
        "ConsumableCapacity",
        "DeviceBindingConditions",
        "DeviceTaints",
        "ExtendedResource",
        "PartitionableDevices",
    )
)


def plural(kind):
    name = kind.lower()
    return name[:-1] + "ies" if name.endswith("y") else name + ("es" if name.endswith("s") else "s")


def path_of(obj, named=True):
    """The REST path of an object or, if not `named`, of the collection that it belongs to."""
    version, kind, metadata = obj["apiVersion"], obj["kind"].lower(), obj["metadata"]
    root = f"/apis/{version}" if "/" in version else f"/api/{version}"
    scope = f"/namespaces/{metadata['namespace']}" if "namespace" in metadata else ""
    collection = f"{root}{scope}/{plural(kind)}"
    return f"{collection}/{metadata['name']}" if named else collection


def with_kubernetes(kubeconfig, use):
    """Runs `use`, a coroutine function that takes the product's own client of the API server."""

    async def run():
        async with Kubernetes(kubeconfig) as kube:
            return await use(kube)

    return asyncio.run(run())


class ApiClient:
    """A blocking client for a test's own requests, with a kubeconfig that ControlPlane wrote. It never retries."""

    def __init__(self, kubeconfig):
        settings = json.loads(kubeconfig.read_text())
        cluster, token = settings["clusters"][0]["cluster"], settings["users"][0]["user"]["token"]
        self._server, self._authorization = cluster["server"], f"Bearer {token}"
        self._pool = urllib3.PoolManager(
            maxsize=8, ca_certs=cluster["certificate-authority"], retries=False, timeout=60
        )

    def send(self, method, path, body=None, **query):
        content_type = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": self._authorization, "Content-Type": content_type}
        url, data = f"{self._server}{path}?{urlencode(query)}", None if body is None else json.dumps(body).encode()
        try:
            response = self._pool.request(method, url, body=data, headers=headers)
        except urllib3.exceptions.HTTPError as error:
            raise KubernetesError(0, str(error)) from error
        if response.status >= 300:
            is_json = response.data.startswith(b"{")
            raise KubernetesError(response.status, response.json()["message"] if is_json else response.data.decode())
        return response.json()

    def get(self, path, **query):
        return self.send("GET", path, **query)

    def find(self, path):
        try:
            return self.get(path)
        except KubernetesError as error:
            if error.code != 404:
                raise
        return None


class ControlPlane:
    """Runs inside a `with` block, and keeps its files in `folder`.

    `admin` is an API client with every permission. `environment` is for child processes, and keeps them from finding
    any other kubeconfig. `controllers` says whether to run the ResourceClaim and PersistentVolume controllers.
    """

    def __init__(self, folder, feature_gates=_DRA_FEATURE_GATES, controllers=True):
        self._gates_flag = f"--feature-gates={feature_gates}"
        self._with_controllers = controllers
        self._folder, self._port = Path(folder), free_port()
        self.certificates = Certificates(self._folder / "tls")
        self._token = secrets.token_hex(16)
        self.kubeconfig = self._kubeconfig("admin", self._token)
        self.environment = {"KUBECONFIG": str(self.kubeconfig), "HOME": str(self._folder), "no_proxy": HOST}
        self.admin = ApiClient(self.kubeconfig)

    def __enter__(self):
        with ExitStack() as stack:
            client, peer = (f"http://{HOST}:{free_port()}" for _ in range(2))
            etcd = Process(
                program("etcd"),
                f"--data-dir={self._folder / 'etcd'}",
                f"--listen-client-urls={client}",
                f"--advertise-client-urls={client}",
                f"--listen-peer-urls={peer}",
                f"--initial-advertise-peer-urls={peer}",
                f"--initial-cluster=default={peer}",
                "--unsafe-no-fsync",
                port=int(client.rpartition(":")[2]),
            )
            self.etcd = stack.enter_context(etcd)
            self.api_server = stack.enter_context(self._api_server(client))
            self._wait_until_ready()
            if self._with_controllers:
                self._controllers = stack.enter_context(self._controller_manager())
            self._running = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._running.close()

    def restart(self, *flags):
        """Kills the API server, if it runs, and starts it with these flags added."""
        self.api_server.command += flags
        self.api_server.restart()
        self._wait_until_ready()
        if self._with_controllers:
            # This is quicker than waiting for the controller manager to reconnect.
            self._controllers.restart()

    def create(self, *objects):
        """Creates the objects concurrently, in no particular order, and returns the first as it was stored."""
        with ThreadPoolExecutor(4) as pool:
            created = list(pool.map(lambda obj: self.admin.send("POST", path_of(obj, named=False), obj), objects))
        return created[0]

    def get(self, obj):
        return self.admin.find(path_of(obj))

    def patch(self, obj, change, subresource=""):
        return self.admin.send("PATCH", path_of(obj) + subresource, change)

    def delete(self, *objects):
        for obj in objects:
            self.admin.send("DELETE", path_of(obj), {"gracePeriodSeconds": 0})

    def kubectl(self, *arguments):
        command = [program("kubectl"), f"--kubeconfig={self.kubeconfig}", *map(str, arguments)]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done

    def kubeconfig_of(self, namespace, service_account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{service_account}/token"
        token = self.admin.send("POST", path, {"spec": {}})["status"]["token"]
        return self._kubeconfig(f"{namespace}.{service_account}", token)

    def https_get(self, port, path, headers=None):
        """The status and text of a response from a local server that uses this control plane's certificates."""
        context = ssl.create_default_context(cafile=self.certificates.ca)
        with closing(HTTPSConnection(HOST, port, context=context, timeout=120)) as connection:
            connection.request("GET", path, headers=headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def _kubeconfig(self, user, token):
        cluster = {"server": f"https://{HOST}:{self._port}", "certificate-authority": self.certificates.ca}
        settings = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
        }
        path = self._folder / f"{user}.kubeconfig"
        path.write_text(json.dumps(settings))
        return path

    def _api_server(self, etcd):
        tokens, (_, key) = self._folder / "tokens.csv", self.certificates.issue("accounts")
        tokens.write_text(f"{self._token},admin,admin,system:masters\n")
        return Process(
            program("kube-apiserver"),
            f"--etcd-servers={etcd}",
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            f"--secure-port={self._port}",
            f"--tls-cert-file={self.certificates.server_cert}",
            f"--tls-private-key-file={self.certificates.server_key}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--service-account-issuer=https://{HOST}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            # Each of these needs a controller that does not run here.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition,StorageObjectInUseProtection",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--enable-priority-and-fairness=false",
            self._gates_flag,
            env=self.environment,
        )

    def _controller_manager(self):
        return Process(
            program("kube-controller-manager"),
            f"--kubeconfig={self.kubeconfig}",
            "--controllers=resourceclaim-controller,persistentvolume-binder-controller",
            # A claim that the controller sees before its volume waits for the next pass, by default for 15 seconds.
            "--pvclaimbinder-sync-period=1s",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=5000",
            "--kube-api-burst=5000",
            f"--flex-volume-plugin-dir={self._folder / 'plugins'}",
            self._gates_flag,
            env=self.environment,
        )

    def _wait_until_ready(self):
        def ready():
            status, _ = self.https_get(self._port, "/readyz", {"Authorization": f"Bearer {self._token}"})
            return status == 200

        self.api_server.wait_until(ready, "the API server", seconds=120, ignoring=OSError)
