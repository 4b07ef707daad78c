"""Makes a template of each Karpenter NodePool and each node *size* that the pool's requirements allow.

A size is a template of the request. It stands for an instance type, which Karpenter would get from its cloud provider.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from moorage_server.model.errors import InvalidInput
from moorage_server.model.node_pools import POOL_LABEL, NodePool
from moorage_server.model.nodes import Node
from moorage_server.model.requirements import Requirement, Requirements
from moorage_server.planning.scale_up.nodes.templates import MAX_NAME_LENGTH, ResolvedTemplate, Template

MAX_POOL_TEMPLATES = 1024

_ARCH, _OS, _INSTANCE_TYPE = "kubernetes.io/arch", "kubernetes.io/os", "node.kubernetes.io/instance-type"
_MACHINE_LABEL = re.compile(r"(karpenter\.(?!sh/)[^/]+|eks\.amazonaws\.com)/(instance-(?!tenancy)|sku-)")
"""The providers' labels that describe an instance type. A pool selects by these, and sets every other label."""
_AWS_PROVIDERS = ("karpenter.k8s.aws", "eks.amazonaws.com")
_AWS_NAME = re.compile(
    r"(?P<family>(?P<category>[a-z]+)(?:-[0-9]+tb)?(?P<generation>[0-9]+)(?P<options>[-a-z0-9]*))\.(?P<size>[-a-z0-9]+)"
)
_NVIDIA_GPU = "nvidia.com/gpu"
_MAX_REASONS = 3


@dataclass(frozen=True, slots=True)
class Unused:
    """A NodePool or a size from which no node can come."""

    kind: str
    name: str
    reason: str


class _NotAllowed(Exception):
    """Its text says why a pool cannot have nodes of a size."""


def pool_templates(pools: Sequence[NodePool], sizes: Sequence[ResolvedTemplate]) -> tuple[list[Template], list[Unused]]:
    """Raises InvalidInput if no pool allows any size."""
    templates: dict[str, Template] = {}
    unused: list[Unused] = []
    refusals: dict[ResolvedTemplate, list[str]] = {size: [] for size in sizes}
    active = [pool for pool in pools if not pool.inactive_because]
    unused += [Unused("NodePool", pool.name, pool.inactive_because) for pool in pools if pool.inactive_because]
    for pool in active:
        labels = {size: _size_labels(size, pool) for size in sizes}
        known = {key for size in sizes for key in (*labels[size], *(each.key for each in size.open))}
        reasons = Counter[str]()
        for number, size in enumerate(sizes):
            try:
                template = _combine(pool, size, labels[size], known)
            except _NotAllowed as reason:
                reasons[str(reason)] += 1
                refusals[size].append(f"NodePool {pool.name} {reason}")
                continue
            name = _unused_name(f"{pool.name.replace('.', '-')}-{size.spec.name}", templates)
            templates[name] = replace(template, name=name, size=number)
        if reasons.total() == len(sizes):
            common = "; ".join(f"it {reason}" for reason, _ in reasons.most_common(_MAX_REASONS))
            unused.append(Unused("NodePool", pool.name, f"it allows none of the sizes ({common})"))
        if len(templates) > MAX_POOL_TEMPLATES:
            problem = f"they allow more than {MAX_POOL_TEMPLATES:,} pairs of a pool and a size"
            raise InvalidInput("node_pools", problem, "give fewer pools or sizes")
    if not templates:
        fix = "give a pool that can grow, and a size whose labels meet its requirements"
        raise InvalidInput("", unused[0].reason, fix, f"NodePool {unused[0].name}")
    for size, problems in refusals.items():
        if len(problems) == len(active):
            unused.append(Unused("size", size.spec.name, "; ".join(problems[:_MAX_REASONS])))
    return list(templates.values()), unused


def _unused_name(wanted: str, taken: Collection[str]) -> str:
    name, number = wanted[:MAX_NAME_LENGTH].rstrip("-"), 1
    while name in taken:
        number += 1
        name = f"{wanted[: MAX_NAME_LENGTH - 6].rstrip('-')}-v{number}"
    return name


def _size_labels(size: ResolvedTemplate, pool: NodePool) -> dict[str, str]:
    """The labels that the size states, and on AWS those that follow from its instance type and capacity."""
    if size.spec.copy:
        return size.labels
    (node,) = (each for each in size.spec.objects if isinstance(each, Node))
    stated = size.aliases.standardised(node.meta.labels)
    labels = {_ARCH: size.labels[_ARCH]} if _ARCH in size.labels else {}
    required = (each.key.partition("/")[0] for each in pool.requirements)
    provider = next((each for each in (pool.provider, *required) if each in _AWS_PROVIDERS), None)
    if provider and (name := _AWS_NAME.fullmatch(stated.get(_INSTANCE_TYPE, ""))):
        labels |= {f"{provider}/instance-{part}": name[part] for part in ("category", "family", "generation", "size")}
        for part, resource, unit in (("cpu", "cpu", 1000), ("memory", "memory", 2**20), ("gpu-count", _NVIDIA_GPU, 1)):
            if amount := node.capacity.get(resource):
                labels[f"{provider}/instance-{part}"] = str(amount // unit)
        if node.capacity.get(_NVIDIA_GPU):
            labels[f"{provider}/instance-gpu-manufacturer"] = "nvidia"
        # Graviton, and NVIDIA's Grace as in p6e-gb200.
        if name["options"].startswith("g") or "-gb" in name["options"] or name["family"] == "a1":
            labels[_ARCH] = "arm64"
    return {key: value for key, value in (labels | stated).items() if not size.open.get(key)}


def _combine(pool: NodePool, size: ResolvedTemplate, labels: Mapping[str, str], known: Collection[str]) -> Template:
    """`labels` are the size's. `known` has the keys of all sizes' labels."""
    spec = size.spec
    # Such a node has its pool's labels and taints, which cannot be told from those of the machine.
    if labels.get(POOL_LABEL, pool.name) != pool.name:
        raise _NotAllowed(f"cannot copy a node of NodePool {labels[POOL_LABEL]}")
    wanted = pool.requirements.intersection(Requirements.of_labels(pool.labels.items()))
    fixed, still_open = dict(labels), list(spec.requirements)
    for requirement in wanted.normalised(size.aliases.standard):
        key = requirement.key
        of_machine = key in (_ARCH, _INSTANCE_TYPE) or _MACHINE_LABEL.match(key) is not None
        if any(domain.key == key for domain in spec.new_domains):
            if not requirement.complement or requirement.bounds:
                raise _NotAllowed(f"requires {requirement}, which rules out a new domain")
        elif offered := size.open.get(key):
            if (both := offered.intersection(requirement)).is_empty:
                raise _NotAllowed(f"requires {requirement}")
            if not both.has_enough_values:
                raise _min_values_error(pool, requirement)
            still_open.append(requirement)
        # A copy is not tied to its original's zone or capacity type, as a description that states them is.
        elif of_machine or (key in labels and (key == _OS or not spec.copy)):
            if requirement.min_values > 1:
                raise _min_values_error(pool, requirement)
            # If no size has the label, it was probably left out, so even NotIn cannot be checked.
            if key not in known and not spec.copy and (requirement.complement or requirement.values):
                raise _NotAllowed(f"requires {requirement}, and no size has that label")
            if not requirement.admits(labels.get(key)):
                raise _NotAllowed(f"requires {requirement}")
        elif len(requirement.finite_values or ()) == 1:
            (fixed[key],) = requirement.values
        else:
            still_open.append(requirement)
    return replace(
        spec,
        labels=fixed | dict(pool.labels),
        requirements=Requirements.all_of(still_open),
        taints=(*pool.taints, *spec.taints),
        startup_taints=spec.startup_taints | pool.startup_taints,
        pool=pool,
    )


def _min_values_error(pool: NodePool, requirement: Requirement) -> InvalidInput:
    problem = f"minValues {requirement.min_values} of {requirement.key} needs a choice of sizes for one node"
    fix = "a plan names one size for each node, so remove this minValues"
    return InvalidInput("spec.template.spec.requirements", problem, fix, f"NodePool {pool.name}")
