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
    "cq": "ClusterQueue.kueue.x-k8s.io",
    "lq": "LocalQueue.kueue.x-k8s.io",
    "rf": "ResourceFlavor.kueue.x-k8s.io",
    "hn": "HyperNode.topology.volcano.sh",
    "lws": "LeaderWorkerSet.leaderworkerset.x-k8s.io",
}


def _plural(kind: str) -> str:
    if kind.endswith("y"):
        return kind.removesuffix("y") + "ies"
    return kind + ("es" if kind.endswith("s") else "s")


def _parse_kind(text: str) -> str | None:
    """Accepts a kind in any case, in the singular or the plural, or by its short name.

    Its API group may follow a dot. Without one, the name means Kubernetes' own kind, or else the only one that has it.
    """
    name, _, group = text.lower().partition(".")
    matching = []
    for kind, its_group in KINDS.items():
        short = kind.partition(".")[0]
        if name in (short.lower(), _plural(short).lower()) and group in ("", its_group):
            if kind == short:
                return kind
            matching.append(kind)
    return matching[0] if len(matching) == 1 else _SHORT_NAMES.get(text.lower())


KIND = ParsedType("kind", _parse_kind, f"one of {KIND_NAMES}")


def split_name(text: str, namespace_option: str | None) -> tuple[str, str]:
    """Splits NAMESPACE/NAME. A bare NAME gets the namespace from --namespace, or else an empty one."""
    namespace, _, name = text.rpartition("/")
    if not name or "/" in namespace:
        raise click.UsageError(f"{text!r} is not valid; write NAMESPACE/NAME, or NAME alone.")
    if namespace and namespace_option and namespace != namespace_option:
        raise click.UsageError(f"{text!r} and --namespace name different namespaces.")
    return namespace or namespace_option or "", name
