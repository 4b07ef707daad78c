"""`moorage apply`, `delete` and `get`. They work like kubectl's, on Moorage's own copy of a cluster's objects."""

from __future__ import annotations

import json

import click

from moorage import Client, InvalidArgument, NotFound
from moorage._manifests import ManifestText
from moorage.v1.common_pb2 import ObjectRef, Skipped
from moorage_cli.connection import with_client, with_client_or_dump
from moorage_cli.manifest_files import objects_in
from moorage_cli.object_names import KIND, KIND_NAMES, split_name
from moorage_cli.options import NAME, TEXT, files_option, output_option
from moorage_cli.output.decisions import show_skipped
from moorage_cli.output.screen import Screen, print_json, progress_bar
from moorage_cli.output.text import pluralize

_MAX_DELETES_PER_CALL = 20_000


@click.command()
@files_option("-f", "--filename", "manifests", help="Kubernetes objects, as YAML or JSON", required=True)
@output_option
@with_client
def apply(client: Client, manifests: list[ManifestText], as_json: bool) -> None:
    """Create or replace Kubernetes objects. Up to 16 MiB, all are applied or none."""
    with progress_bar("Applying") as progress:
        answer = client.apply(manifests, progress=progress)
    # A copy that a later one replaced was applied first, so it is also counted as written or unchanged.
    total = answer.written + answer.unchanged + sum("a later copy" not in each.reason for each in answer.skipped)
    if not total:
        raise InvalidArgument(f"{manifests[0].name}: there is no object to apply")
    if as_json:
        print_json(answer)
        return
    counts = f"{answer.written:,} written, {answer.unchanged:,} unchanged, {len(answer.skipped):,} skipped"
    Screen().line(f"{pluralize(total, 'object')}: {counts}. Now at revision {answer.revision}.")
    show_skipped(answer.skipped)


@click.command()
@click.argument("kind", type=KIND, required=False)
@click.argument("names", type=NAME, nargs=-1, metavar="[[NAMESPACE/]NAME]...")
@click.option("-n", "--namespace", type=NAME, help="The namespace of names that have none.")
@click.option("--uid", type=NAME, help="Delete the one named object only if it has this UID.")
@files_option("-f", "--filename", "manifests", help="Delete the objects named in here")
@output_option
@with_client
def delete(
    client: Client,
    kind: str | None,
    names: tuple[str, ...],
    namespace: str | None,
    uid: str | None,
    manifests: list[ManifestText],
    as_json: bool,
) -> None:
    """Delete objects. A missing object is not an error. Deleting a pod also frees what is reserved for it.

    \b
      moorage delete pod ml/trainer-0 ml/trainer-1
      moorage delete -f nodes.yaml
    """
    # Exactly one of names and -f is needed, and a KIND goes only with names.
    if bool(names) == bool(manifests) or (kind and manifests):
        raise click.UsageError("Give a KIND and names, or -f.")
    if uid and len(names) != 1:
        raise click.UsageError("--uid goes with exactly one name.")
    found = [each for file in manifests for each in objects_in(file, namespace or "")]
    refs = [each for each in found if isinstance(each, ObjectRef)]
    show_skipped([each for each in found if isinstance(each, Skipped)], in_full=as_json)
    for name in names:
        ref_namespace, ref_name = split_name(name, namespace)
        refs.append(ObjectRef(kind=kind or "", namespace=ref_namespace, name=ref_name, uid=uid or ""))
    answer = client.delete(refs[:_MAX_DELETES_PER_CALL])
    for start in range(_MAX_DELETES_PER_CALL, len(refs), _MAX_DELETES_PER_CALL):
        deleted_so_far = answer.deleted
        answer = client.delete(refs[start : start + _MAX_DELETES_PER_CALL])
        answer.deleted += deleted_so_far
    if as_json:
        print_json(answer)
    else:
        Screen().line(
            f"Deleted {answer.deleted:,} of {pluralize(len(refs), 'object')}. Now at revision {answer.revision}."
        )


@click.command(epilog=f"KIND is one of {KIND_NAMES}; in any case, singular or plural, or by kubectl's short name.")
@click.argument("kind", type=KIND)
@click.argument("name", type=NAME, required=False, metavar="[[NAMESPACE/]NAME]")
@click.option("-n", "--namespace", type=NAME, help="Only this namespace. Default: all, or `default` for a NAME.")
@click.option("-l", "--selector", type=TEXT, default="", help="By label, as in kubectl: 'app=web,tier in (a,b)'.")
@output_option
@with_client_or_dump
def get(client: Client, kind: str, name: str | None, namespace: str | None, selector: str, as_json: bool) -> None:
    """List stored objects of a kind. With -o json they come as a Kubernetes List, which `apply` takes."""
    ref_namespace, ref_name = split_name(name, namespace) if name else (namespace or "", "")
    items = [
        json.loads(stored.text)
        for stored in client.list_objects(kind, namespace=ref_namespace, name=ref_name, label_selector=selector)
    ]
    if name and not items:
        raise NotFound(f"there is no {kind} {name!r}")
    if as_json:
        print_json(items[0] if name else {"apiVersion": "v1", "kind": "List", "items": items})
        return
    rows = []
    for item in items:
        metadata, node = item["metadata"], (item.get("spec") or {}).get("nodeName")
        labels = ",".join(f"{key}={value}" for key, value in sorted((metadata.get("labels") or {}).items()))
        rows.append([str(value or "") for value in (metadata.get("namespace"), metadata["name"], node, labels)])
    Screen().table(["NAMESPACE", "NAME", "NODE", "LABELS"], rows)
    if not items:
        Screen(stderr=True).line(f"No {kind} objects.")
