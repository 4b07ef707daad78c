"""Parses the files that the CLI must understand itself: those of `delete -f` and `scale-up --templates`.

A dump is parsed too if it has a ComputeDomain. Other files go to the server as text. This module uses the server's
parser, so that every command accepts the same JSON and YAML. It is slow to import, so it is loaded only when needed.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from moorage import InvalidArgument
from moorage._batches import split_into_batches
from moorage._manifests import ManifestText
from moorage.v1.common_pb2 import ObjectRef, Skipped
from moorage_cli.output.text import escape_unprintable
from moorage_kube.api.kinds import stored_kind


def parse_file(file: ManifestText, fix: str = "") -> list[dict[str, Any]]:
    """The mappings in a file, with arrays and Kubernetes Lists flattened. `fix` replaces the advice in an error."""
    from moorage_server.manifests import InvalidInput, parse_text

    try:
        # The parser accepts no more than one request may hold, so a large file is split as `apply` splits it.
        pieces = [piece for batch in split_into_batches([file]) for piece in batch]
        return [document for piece in pieces for document in parse_text(str(piece))]
    except InvalidInput as error:
        # The advice for a repeated key says where a separator is missing, which suits every kind of file.
        if fix and "more than once" not in error.problem:
            error.fix = fix
        raise InvalidArgument(f"{file.name}: {error}") from error


def objects_in(file: ManifestText, default_namespace: str) -> Iterator[ObjectRef | Skipped]:
    """A reference to each of a file's objects, or a Skipped if Moorage does not store its kind."""
    for document in parse_file(file):
        kind = document.get("kind")
        if not isinstance(kind, str):
            raise InvalidArgument(f"{file.name}: a document has no kind; give Kubernetes objects")
        if stored := stored_kind(str(document.get("apiVersion")), kind):
            yield _object_ref(file, stored, document.get("metadata"), default_namespace)
        else:
            skipped = Skipped(object=ObjectRef(kind=escape_unprintable(kind)), reason="Moorage does not store its kind")
            if isinstance(metadata := document.get("metadata"), dict):
                skipped.object.namespace = escape_unprintable(str(metadata.get("namespace") or ""))
                skipped.object.name = escape_unprintable(str(metadata.get("name") or ""))
            yield skipped


def domain_templates(files: list[ManifestText]) -> dict[tuple[str, str], dict[str, Any]]:
    """The claim templates that a dump's ComputeDomains stand for and it lacks, by the domain's namespace and name."""
    from moorage_server.manifests import InvalidInput, describe, read_demand

    documents = [document for file in files for document in parse_file(file)]
    present = {describe(each) for each in documents if each.get("kind") == "ResourceClaimTemplate"}
    templates = {}
    for document in documents:
        if document.get("kind") != "ComputeDomain":
            continue
        try:
            (domain,) = read_demand([document])
        except InvalidInput:
            continue  # It stays among the skipped objects, since one bad object must not refuse a whole dump.
        if hasattr(domain, "template") and describe(template := domain.template.document()) not in present:
            metadata = document.get("metadata") or {}
            templates[metadata.get("namespace") or "", metadata.get("name") or ""] = template
    return templates


def _object_ref(file: ManifestText, kind: str, metadata: object, default_namespace: str) -> ObjectRef:
    fields = metadata if isinstance(metadata, dict) else {}
    name, namespace = fields.get("name"), fields.get("namespace") or default_namespace
    if not (name and isinstance(name, str) and isinstance(namespace, str) and (name + namespace).isprintable()):
        raise InvalidArgument(f"{file.name}: a {kind} has no metadata.name, or its name or namespace is not text")
    return ObjectRef(kind=kind, namespace=namespace, name=name)
