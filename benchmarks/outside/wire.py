"""A black-box Moorage client: it learns the API by server reflection and speaks proto3 JSON, as grpcurl does.

Needs grpcio, grpcio-reflection and protobuf, and imports nothing from the project.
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
from typing import Any, Self

import grpc
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.support.processes import free_port
from tests.support.programs import program

Json = dict[str, Any]


def manifests(objects: Sequence[Json]) -> list[Json]:
    return [{"text": json.dumps(obj)} for obj in objects]


def results(claims: Sequence[Json]) -> list[Json]:
    """The allocated devices of a decision's claims, or of ResourceClaim statuses."""
    return [result for claim in claims for result in claim.get("allocation", {}).get("devices", {}).get("results", [])]


def device_id(result: Json) -> str:
    return f"{result['driver']}/{result['pool']}/{result['device']}"


class Client:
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


class Server:
    """A program on loopback, in a process group of its own. It shows its log if it ends by itself."""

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

    def usage(self) -> tuple[float, float]:
        """CPU seconds and resident MiB of the whole group."""
        ticks = pages = 0
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                fields = path.read_text().rpartition(")")[2].split()
                if int(fields[2]) == self._process.pid:
                    ticks += sum(map(int, fields[11:15]))
                    pages += int(fields[21])
        return ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE") / 2**20


@contextlib.contextmanager
def redis(fsync: str = "everysec") -> Iterator[Server]:
    """A private Redis with the append-only file on."""
    port = free_port()
    with tempfile.TemporaryDirectory() as home:
        flags = [
            "--bind",
            "127.0.0.1",
            "--port",
            str(port),
            "--dir",
            home,
            "--appendonly",
            "yes",
            "--appendfsync",
            fsync,
            "--save",
            "",
        ]
        with Server([str(program("redis-server")), *flags], f"redis://127.0.0.1:{port}/0") as server:
            time.sleep(0.5)
            yield server


def worker(store: Server, *flags: str) -> Server:
    """One `moorage serve` on that store."""
    target = f"127.0.0.1:{free_port()}"
    return Server(
        [sys.executable, "-m", "moorage", "serve", "--store", store.address, "--listen", target, *flags], target
    )
