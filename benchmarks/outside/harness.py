"""Starts Redis and Moorage workers for the benchmarks, measures their CPU and memory, and calls the workers.

The client does not use Moorage's client library. It learns the API by gRPC server reflection, as grpcurl does.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import grpc
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.support.processes import free_port
from tests.support.programs import program

Json = dict[str, Any]


def manifests(objects: Sequence[Json]) -> list[Json]:
    return [{"text": json.dumps(obj)} for obj in objects]


def device_results(claims: Sequence[Json]) -> list[Json]:
    """The allocated devices of a decision's claims, or of ResourceClaim statuses."""
    return [result for claim in claims for result in claim.get("allocation", {}).get("devices", {}).get("results", [])]


def device_id(result: Json) -> str:
    return f"{result['driver']}/{result['pool']}/{result['device']}"


def cpu_seconds(pid: int) -> float:
    """The user and system CPU time that one process has used."""
    user, system = _stat_fields(Path(f"/proc/{pid}/stat"))[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _stat_fields(path: Path) -> list[str]:
    """The fields of /proc/PID/stat that follow the command's name. See proc_pid_stat(5)."""
    return path.read_text().rpartition(")")[2].split()


class ReflectionClient:
    """Calls a worker's RPCs by name. `message` and `stub` let a benchmark build requests before the clock starts."""

    def __init__(self, target: str) -> None:
        self.channel = grpc.insecure_channel(
            target,
            [
                ("grpc.use_local_subchannel_pool", 1),
                ("grpc.initial_reconnect_backoff_ms", 100),
                ("grpc.max_reconnect_backoff_ms", 200),
            ],
        )
        grpc.channel_ready_future(self.channel).result(timeout=30)
        pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(self.channel))
        services = [pool.FindServiceByName(f"moorage.v1.{name}Service") for name in ("Cluster", "Placement")]
        self._methods = {method.name: method for service in services for method in service.methods}

    def message(self, name: str, **fields: Any) -> Any:
        return json_format.ParseDict(fields, message_factory.GetMessageClass(self._methods[name].input_type)())

    def stub(self, name: str) -> Any:
        method = self._methods[name]
        kind = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        return kind(
            f"/{method.containing_service.full_name}/{name}",
            request_serializer=lambda message: message.SerializeToString(),
            response_deserializer=message_factory.GetMessageClass(method.output_type).FromString,
        )

    def call(self, name: str, **fields: Any) -> Json:
        return json_format.MessageToDict(self.stub(name)(self.message(name, **fields), timeout=60))

    def apply(self, cluster: str, objects: Sequence[Json]) -> None:
        for start in range(0, len(objects), 200):
            self.call("Apply", cluster=cluster, manifests=manifests(objects[start : start + 200]))

    def placed_pods(self, cluster: str) -> dict[str, str]:
        parts = self.stub("Snapshot")(self.message("Snapshot", cluster=cluster), timeout=60)
        return {pod.name: pod.node for part in parts for pod in part.pods if pod.node}


class ProcessUsage(NamedTuple):
    cpu_seconds: float
    resident_mib: float


class ServerProcess:
    """Runs a server inside a `with` block, in a process group of its own. Prints its log if it exited by itself."""

    def __init__(self, command: list[str], address: str) -> None:
        self.command, self.address = command, address

    def __enter__(self) -> Self:
        self._log = tempfile.TemporaryFile()
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.poll() not in (None, -signal.SIGKILL):
            self._log.seek(0)
            print(self._log.read().decode(errors="replace")[-2000:])
        self.kill()
        self._log.close()

    def start(self) -> None:
        self._process = subprocess.Popen(self.command, stdout=self._log, stderr=self._log, start_new_session=True)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def usage(self) -> ProcessUsage:
        """Summed over the server and its child processes."""
        ticks = pages = 0
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                fields = _stat_fields(path)
                process_group, cpu_times, resident_pages = fields[2], fields[11:15], fields[21]
                if int(process_group) == self._process.pid:
                    ticks += sum(map(int, cpu_times))
                    pages += int(resident_pages)
        return ProcessUsage(ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE") / 2**20)


@contextlib.contextmanager
def redis() -> Iterator[ServerProcess]:
    """A private Redis whose append-only file is synced every second."""
    port = free_port()
    with tempfile.TemporaryDirectory() as home:
        flags = ["--bind", "127.0.0.1", "--port", str(port), "--dir", home]
        flags += ["--appendonly", "yes", "--appendfsync", "everysec", "--save", ""]
        with ServerProcess([str(program("redis-server")), *flags], f"redis://127.0.0.1:{port}/0") as server:
            time.sleep(0.5)
            yield server


def worker(store: ServerProcess, *flags: str) -> ServerProcess:
    """One `moorage serve` on that store."""
    target = f"127.0.0.1:{free_port()}"
    return ServerProcess(
        [sys.executable, "-m", "moorage", "serve", "--store", store.address, "--listen", target, *flags], target
    )
