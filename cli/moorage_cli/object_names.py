"""Reads the kinds and names of objects from the command line, in the spellings that kubectl accepts."""

from __future__ import annotations

import click

from moorage_cli.options import ParsedType
from moorage_kube.api.kinds import KINDS

KIND_NAMES = ", ".join(sorted(KINDS))
"""The kinds that Moorage stores, for help texts and errors."""

_SHORT_NAMES = {
    "no": "Node",
    "po": "Pod",
    "ns": "Namespace",
    "pv": "PersistentVolume",
    "pvc": "PersistentVolumeClaim",
    "ds": "DaemonSet",
    "pdb": "PodDisruptionBudget",
    "pc": "PriorityClass",
    "sc": "StorageClass",
}


def _plural(kind: str) -> str:
    if kind.endswith("y"):
        return kind.removesuffix("y") + "ies"
    return kind + ("es" if kind.endswith("s") else "s")


def _parse_kind(text: str) -> str | None:
    """Accepts a kind in any case, in the singular or the plural, or by its short name."""
    for kind in KINDS:
        if text.lower() in (kind.lower(), _plural(kind).lower()):
            return kind
    return _SHORT_NAMES.get(text.lower())


KIND = ParsedType("kind", _parse_kind, f"one of {KIND_NAMES}")


def split_name(text: str, namespace_option: str | None) -> tuple[str, str]:
    """Splits NAMESPACE/NAME. A bare NAME gets the namespace from --namespace, or else an empty one."""
    namespace, _, name = text.rpartition("/")
    if not name or "/" in namespace:
        raise click.UsageError(f"{text!r} is not valid; write NAMESPACE/NAME, or NAME alone.")
    if namespace and namespace_option and namespace != namespace_option:
        raise click.UsageError(f"{text!r} and --namespace name different namespaces.")
    return namespace or namespace_option or "", name
