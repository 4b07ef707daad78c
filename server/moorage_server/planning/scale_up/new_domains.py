"""The racks, blocks and other topology domains that a scale-up can create, as a template's `new_domains` ask.

A new domain is a label value that no node has, and a limit on the nodes that get it. A template has a variant for each
new domain that the pods could need, so the rest of scale-up treats those like any other choice of labels.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice

from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.label_names import suggest_label
from moorage_server.model.requirements import Requirements
from moorage_server.planning.scale_up.nodes.new_nodes import TemplateVariant
from moorage_server.planning.scale_up.nodes.templates import NewDomain, ResolvedTemplate
from moorage_server.planning.scale_up.shapes import PendingShape
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.volumes.matching import REGION, ZONE
from moorage_server.state.node_table import NodeTable

MAX_DOMAIN_VARIANTS = 1024


class NewDomains:
    """Names the new domains. `shapes` has every pending pod's shape, by pod key."""

    def __init__(self, shapes: Mapping[str, PendingShape], gangs: Sequence[Group], nodes: NodeTable) -> None:
        self._pods, self._nodes = len(shapes), nodes
        groups = [group for gang in gangs for group in gang.walk()]
        self._levels = {ZONE, REGION, *(level.name for group in groups for level in group.topology)}
        self._groups = len([group for group in groups if group.required or group.preferred])
        self._apart = Counter(
            key for shape in shapes.values() if shape.depends_on_others for key in shape.pinned_labels
        )
        self._requests = {shape.pod.requests for shape in shapes.values()}
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: count(1))
        self._series: dict[Hashable, list[dict[str, str]]] = {}

    def expand(self, variants: Sequence[TemplateVariant], max_variants: int) -> list[TemplateVariant]:
        """Replaces each variant of a template with new domains by one for each of the narrowest of those."""
        for template in dict.fromkeys(each.template for each in variants):
            self._check_keys(template)
        growing = {each for each in variants if each.template.spec.new_domains and self._may_hold_a_pod(each.template)}
        limit = max(min(MAX_DOMAIN_VARIANTS, max_variants - len(variants) + len(growing)) // max(len(growing), 1), 1)
        expanded = []
        for variant in variants:
            if not (domains := variant.template.spec.new_domains):
                expanded.append(variant)
                continue
            # Templates share their new domains, but a rack cannot be in two zones or two blocks.
            place = domains, frozenset(item for item in variant.labels.items() if item[0] in self._levels)
            if place not in self._series:
                self._series[place] = list(islice(self._paths(domains, self._pods), limit + 1))
            if variant in growing and len(self._series[place]) > limit:
                variant.max_domains = limit
            for path in self._series[place][: limit if variant in growing else 1]:
                choice = variant.choice.intersection(Requirements.of_labels(path.items()))
                expanded.append(
                    replace(variant, choice=choice, labels={**variant.labels, **path}, without_domains=variant)
                )
        return expanded

    def _check_keys(self, template: ResolvedTemplate) -> None:
        """With a misspelt key the nodes would join the original's rack, while the plan spoke of a new one."""
        keys = [domain.key for domain in template.spec.new_domains]
        for key in keys:
            if key in self._levels or self._nodes.label(key).ids.any():
                continue
            if close := suggest_label(key, {*self._levels, *template.labels} - {*keys}):
                problem = f"no node has the label {quote(key)}, and no gang has it as a level"
                raise InvalidInput("new_domains", problem, f"did you mean {close}?", f"template {template.spec.name}")

    def _may_hold_a_pod(self, template: ResolvedTemplate) -> bool:
        """A quick check of size. A DeviceClass may provide an extended resource from the node's slices."""
        has = template.node.allocatable
        return any(
            all(amount <= has.get(name, 0) or (template.slices and "/" in name) for name, amount in requests)
            for requests in self._requests
        )

    def _paths(self, domains: Sequence[NewDomain], most: int) -> Iterator[dict[str, str]]:
        """The labels of each narrowest domain, within at most `most` domains of the widest level."""
        level, narrower = domains[0], domains[1:]
        # At worst every pod needs a node, and every group and every pod with a rule about the level leaves a gap.
        needed = math.ceil(self._pods / level.max_nodes) + self._groups + sum(self._apart[each.key] for each in domains)
        for _ in range(min(needed, most)):
            own = {level.key: self._unused_value(level.key)}
            if narrower:
                inside = math.ceil(level.max_nodes / narrower[0].max_nodes)
                yield from (own | path for path in self._paths(narrower, inside))
            else:
                yield own

    def _unused_value(self, key: str) -> str:
        column, word = self._nodes.label(key), re.split(r"[/.]", key)[-1][:48]
        taken = {column.values[each] for each in set(column.ids.tolist())}
        return next(value for number in self._numbers[key] if (value := f"new-{word}-{number}") not in taken)
