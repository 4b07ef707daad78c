"""A real Kubernetes control plane on loopback: etcd, kube-apiserver, kube-scheduler.

There is no kubelet, so nodes are plain API objects and pods stay Pending once bound.
"""

from __future__ import annotations

import http.client
import json
import os
import secrets
import shutil
import ssl
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Self

from tests.support import programs
from tests.support.processes import free_port

Json = dict[str, Any]

FEATURE_GATES = ",".join(
    f"DRA{name}=true"
    for name in ("ConsumableCapacity", "DeviceBindingConditions", "DeviceTaints", "PartitionableDevices")
)
NAMESPACED = {"Pod", "ResourceClaim", "ResourceClaimTemplate", "PersistentVolumeClaim", "PodDisruptionBudget"}


def collection(obj: Json) -> str:
    """The REST path of the collection that holds `obj`."""
    version, kind = obj["apiVersion"], obj["kind"]
    path = f"/apis/{version}" if "/" in version else f"/api/{version}"
    if kind in NAMESPACED:
        path += "/namespaces/" + obj["metadata"].get("namespace", "default")
    return f"{path}/{kind.lower()}{'es' if kind.endswith('s') else 's'}"


class ApiError(Exception):
    """The API server refused a request."""


class ControlPlane:
    """Owns the processes it starts; leaving the `with` block stops them."""

    def __init__(self, gates: str = FEATURE_GATES) -> None:
        self.gates = gates
        self.home = Path(tempfile.mkdtemp(prefix="kube-", dir="/dev/shm" if os.path.isdir("/dev/shm") else None))
        self.kubeconfig = self.home / "kubeconfig"
        self.port = free_port()
        self.scheduler_port = 0
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._token = secrets.token_hex(16)
        self._connections = threading.local()

    def __enter__(self) -> Self:
        try:
            self._start_api_server()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for program in reversed(list(self.processes)):
            self.stop(program)
        shutil.rmtree(self.home, ignore_errors=True)

    def start_scheduler(self, **config: Any) -> None:
        """Start kube-scheduler; `config` overrides fields of its KubeSchedulerConfiguration."""
        path = self.home / "scheduler.json"
        path.write_text(
            json.dumps(
                {
                    "apiVersion": "kubescheduler.config.k8s.io/v1",
                    "kind": "KubeSchedulerConfiguration",
                    "clientConnection": {"kubeconfig": str(self.kubeconfig), "qps": 10000, "burst": 10000},
                    "leaderElection": {"leaderElect": False},
                    **config,
                }
            )
        )
        self.scheduler_port = free_port()
        self._spawn(
            "kube-scheduler",
            f"--config={path}",
            f"--feature-gates={self.gates}",
            "--bind-address=127.0.0.1",
            f"--secure-port={self.scheduler_port}",
            "--authorization-always-allow-paths=/healthz,/readyz,/metrics",
        )
        self._await("kube-scheduler", self.scheduler_port)

    def stop(self, program: str) -> None:
        process = self.processes.pop(program)
        process.kill()
        process.wait()

    def request(self, method: str, path: str, body: Any = None) -> Json:
        status, text = self._send(self.port, method, path, body)
        if status >= 300:
            raise ApiError(f"{method} {path}: {status} {text[:600]}")
        return dict(json.loads(text))

    def create(self, obj: Json) -> Json:
        """Create `obj`, with its status where the API server drops that on create."""
        created = self.request("POST", collection(obj), obj)
        if obj.get("status") and obj["kind"] != "Node":
            path = f"{collection(obj)}/{created['metadata']['name']}/status"
            created = self.request("PATCH", path, {"status": obj["status"]})
        return created

    def scheduler_metrics(self) -> str:
        return self._send(self.scheduler_port, "GET", "/metrics", None, token=False)[1]

    def _start_api_server(self) -> None:
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._spawn(
            "etcd",
            f"--data-dir={self.home / 'etcd'}",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        key, tokens = self.home / "service-account.key", self.home / "tokens.csv"
        subprocess.run(["openssl", "genrsa", "-out", str(key), "2048"], check=True, capture_output=True)
        tokens.write_text(f"{self._token},admin,admin,system:masters\n")
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--cert-dir={self.home}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://127.0.0.1",
            "--allow-privileged=true",
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition,StorageObjectInUseProtection",
            "--runtime-config=resource.k8s.io/v1alpha3=true,resource.k8s.io/v1beta1=true,resource.k8s.io/v1beta2=true",
            f"--feature-gates={self.gates}",
            "--enable-priority-and-fairness=false",
        )
        self._await("kube-apiserver", self.port)
        self.kubeconfig.write_text(
            json.dumps(
                {
                    "apiVersion": "v1",
                    "kind": "Config",
                    "current-context": "local",
                    "clusters": [
                        {
                            "name": "local",
                            "cluster": {
                                "server": f"https://127.0.0.1:{self.port}",
                                "certificate-authority": str(self.home / "apiserver.crt"),
                            },
                        }
                    ],
                    "users": [{"name": "admin", "user": {"token": self._token}}],
                    "contexts": [{"name": "local", "context": {"cluster": "local", "user": "admin"}}],
                }
            )
        )

    def _spawn(self, program: str, *flags: str) -> None:
        path = programs.program(program)
        with open(self.home / f"{program}.log", "wb") as log:
            self.processes[program] = subprocess.Popen([path, *flags], stdout=log, stderr=log)

    def _await(self, program: str, port: int) -> None:
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and self.processes[program].poll() is None:
            try:
                if self._send(port, "GET", "/readyz", None, token=port == self.port)[0] == 200:
                    return
            except OSError:
                pass
            time.sleep(0.1)
        raise SystemExit(f"{program} did not start:\n{(self.home / f'{program}.log').read_text()[-2000:]}")

    def _send(self, port: int, method: str, path: str, body: Any, token: bool = True) -> tuple[int, str]:
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        if token:
            headers["Authorization"] = f"Bearer {self._token}"
        pool = self._connections.__dict__
        # Both servers are our own children on loopback, with throw-away certificates.
        connection = pool.pop(str(port), None) or http.client.HTTPSConnection(
            "127.0.0.1", port, context=ssl._create_unverified_context(), timeout=120
        )
        connection.request(method, path, None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        text = response.read().decode()
        pool[str(port)] = connection
        return response.status, text
