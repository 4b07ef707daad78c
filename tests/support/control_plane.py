"""A real etcd, API server and controller manager on loopback. There is no kubelet, so bound pods stay Pending."""

import json
import secrets
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPSConnection
from pathlib import Path

from moorage_kube.api.client import Kubernetes
from tests.support.servers import HOST, Certificates, Process, free_port, program

_GATES = "--feature-gates=" + ",".join(
    f"DRA{name}=true"
    for name in (
        "ConsumableCapacity",
        "DeviceBindingConditions",
        "DeviceTaints",
        "ExtendedResource",
        "PartitionableDevices",
    )
)


def path_of(obj, named=True):
    version, kind, metadata = obj["apiVersion"], obj["kind"].lower(), obj["metadata"]
    root = f"/apis/{version}" if "/" in version else f"/api/{version}"
    scope = f"/namespaces/{metadata['namespace']}" if "namespace" in metadata else ""
    return f"{root}{scope}/{kind}{'es' if kind.endswith('s') else 's'}" + f"/{metadata['name']}" * named


class ControlPlane:
    """`admin` may do anything. `environment` keeps a child process away from any kubeconfig but this plane's."""

    def __init__(self, folder):
        self._folder, self._port = Path(folder), free_port()
        self._certificates = Certificates(self._folder / "tls")
        self._token = secrets.token_hex(16)
        self.kubeconfig = self._kubeconfig("admin", self._token)
        self.environment = {"KUBECONFIG": str(self.kubeconfig), "HOME": str(self._folder), "no_proxy": HOST}
        self.admin = Kubernetes(self.kubeconfig)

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
            stack.enter_context(etcd)
            self.api_server = stack.enter_context(self._api_server(client))
            self._wait_until_ready()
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
        # Its own reconnection would take longer.
        self._controllers.restart()

    def create(self, *objects):
        """Several are created at once, in no order. Returns the first."""
        with ThreadPoolExecutor(4) as pool:
            return next(iter(list(pool.map(lambda obj: self.admin.send("POST", path_of(obj, False), obj), objects))))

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

    def _kubeconfig(self, user, token):
        cluster = {"server": f"https://{HOST}:{self._port}", "certificate-authority": self._certificates.ca}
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
        tokens, (_, key) = self._folder / "tokens.csv", self._certificates.issue("accounts")
        tokens.write_text(f"{self._token},admin,admin,system:masters\n")
        return Process(
            program("kube-apiserver"),
            f"--etcd-servers={etcd}",
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            f"--secure-port={self._port}",
            f"--tls-cert-file={self._certificates.server_cert}",
            f"--tls-private-key-file={self._certificates.server_key}",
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
            _GATES,
            env=self.environment,
        )

    def _controller_manager(self):
        return Process(
            program("kube-controller-manager"),
            f"--kubeconfig={self.kubeconfig}",
            "--controllers=resourceclaim-controller,persistentvolume-binder-controller",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=5000",
            "--kube-api-burst=5000",
            f"--flex-volume-plugin-dir={self._folder / 'plugins'}",
            _GATES,
            env=self.environment,
        )

    def _wait_until_ready(self):
        context = ssl.create_default_context(cafile=self._certificates.ca)

        def ready():
            with closing(HTTPSConnection(HOST, self._port, context=context, timeout=10)) as connection:
                connection.request("GET", "/readyz", headers={"Authorization": f"Bearer {self._token}"})
                return connection.getresponse().status == 200

        self.api_server.wait_until(ready, "the API server", seconds=120, ignoring=OSError)
