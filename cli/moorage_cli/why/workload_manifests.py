"""Finds the manifest of a workload that has no pods, such as a suspended Job, in a dump or in a live cluster."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import quote

from moorage import Client
from moorage_cli.manifest_files import parse_file
from moorage_cli.why.subjects import POD_GROUP, RUNTIMES, TRAIN_JOB, WORKLOADS, NamedKind, Subject
from moorage_kube.api.kinds import APIResource, stored_kind

Json = dict[str, Any]


class WorkloadManifests:
    """Looks wherever the command got its cluster from. `options` are the values of the command's options."""

    def __init__(self, client: Client, options: Mapping[str, Any]) -> None:
        self._client, self._options = client, options
        self._is_live = any(options[name] for name in ("live", "kubeconfig", "context"))

    @property
    def has_all_kinds(self) -> bool:
        """False for a server, which stores only a few kinds of workload."""
        return self._is_live or bool(self._options["cluster_file"])

    def of(self, workload: Subject) -> list[Json]:
        """The workload's manifest, with its runtime if it has one. Empty if it is not found."""
        # A name without a kind is most often a mistyped pod, which is not worth a call to the API server for each kind.
        if workload.kind is POD_GROUP or (workload.kind is None and self._is_live):
            return []
        for kind in (workload.kind,) if workload.kind else WORKLOADS:
            if found := self._find(kind, workload.namespace, workload.name):
                runtime = self._runtime(found, workload.namespace) if kind is TRAIN_JOB else None
                return [found, runtime] if runtime else [found]
        return []

    def _runtime(self, train_job: Json, namespace: str) -> Json | None:
        """None if it is missing or badly named, which the server then reports."""
        match train_job:
            case {"spec": {"runtimeRef": {"name": str(name), "kind": "TrainingRuntime"}}}:
                return self._find(RUNTIMES[1], namespace, name)
            case {"spec": {"runtimeRef": {"name": str(name)}}}:
                return self._find(RUNTIMES[0], "", name)
        return None

    def _find(self, kind: NamedKind, namespace: str, name: str) -> Json | None:
        if stored := stored_kind(kind.api_version, kind.kind):
            found = self._client.list_objects(stored, namespace=namespace, name=name)
            return next((json.loads(each.text) for each in found), None)
        if self._is_live:
            path = APIResource(kind.kind, kind.api_version, kind.plural).path(quote(namespace), quote(name))
            return asyncio.run(self._find_live(path))
        for document in reversed(self._dump):
            if kind.is_kind_of(document) and isinstance(metadata := document.get("metadata"), dict):
                in_namespace = namespace in ("", metadata.get("namespace") or "default")
                if in_namespace and metadata.get("name") == name:
                    return document
        return None

    async def _find_live(self, path: str) -> Json | None:
        from moorage_kube.api.client import Kubernetes

        async with Kubernetes(self._options["kubeconfig"], self._options["context"]) as kube:
            return await kube.find(path)

    @cached_property
    def _dump(self) -> list[Json]:
        return [document for file in self._options["cluster_file"] for document in parse_file(file)]
