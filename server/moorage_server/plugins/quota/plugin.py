"""The quota plugin: a pod goes only to the nodes of a flavor in which its queue has quota left.

A row is a node's index in the NumPy arrays, and a mask has one boolean for each row. An equivalence class is a set of
rows on which allocating has the same result.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from moorage_server.model.pods import Pod
from moorage_server.model.queues import ResourceGroup
from moorage_server.model.reasons import Cause, CauseCode, Reason
from moorage_server.plugins.base import Assignment, Context, Plugin
from moorage_server.plugins.dra.extended_resources import backing_classes
from moorage_server.plugins.dra.plugin import DynamicResources
from moorage_server.plugins.quota.accounts import Entry, Shortage
from moorage_server.plugins.quota.admission import Request, nodes_by_flavor, request_of
from moorage_server.plugins.quota.charges import charge_of_assignment
from moorage_server.plugins.quota.index import QuotaIndex, keys_read
from moorage_server.plugins.quota.ledger import entries_of
from moorage_server.plugins.quota.shortages import describe, describe_all, refusal
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.columns import Ids, Mask, Scores
from moorage_server.state.index import Index
from moorage_server.state.node_table import NodeState

_FLAVOR_STEP = 2000
"""More than all other parts of a score together, so that a later flavor is used only if the pod fits in no earlier."""


class FlavorNodes(Plugin):
    """Keeps a pod on the nodes of some flavors. This is all of the rule that a member of a gang sees."""

    modelled = True  # Like a node selector, it rules out the same nodes wherever other pods are placed.

    def __init__(self, request: Request, flavors: Mapping[ResourceGroup, Sequence[str]], state: ClusterState) -> None:
        self._request, self._flavors = request, flavors
        self._nodes = {group: nodes_by_flavor(group, request.ledger, state) for group in flavors}

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        for group, names in self._flavors.items():
            phrase = f"are not in flavor {' or '.join(names)} of {self._request.queue.title}"
            yield Cause(CauseCode.NODE_SELECTOR, names[0], phrase), self._nodes_of(group, names)

    def explain(self, node: NodeState) -> list[Reason]:
        reasons = []
        for (cause, passes), group in zip(FlavorNodes.checks(self), self._flavors, strict=True):
            if not passes[node.row]:
                own = self._request.ledger.flavor_on(node.name, group)
                has = f"it is in flavor {own}" if own else "it has the labels of no flavor"
                reasons.append(Reason(cause, f"wants flavor {' or '.join(self._flavors[group])}, and {has}"))
        return reasons

    def _nodes_of(self, group: ResourceGroup, names: Iterable[str]) -> Mask:
        mask, *others = (self._nodes[group][name] for name in names)
        for other in others:
            mask = mask | other
        return mask


class CheapestNodes(FlavorNodes):
    """Also keeps a member of a gang on the nodes where its devices cost the least quota."""

    def __init__(
        self, request: Request, flavors: Mapping[ResourceGroup, Sequence[str]], state: ClusterState, cheapest: Mask
    ) -> None:
        super().__init__(request, flavors, state)
        self._cheapest = cheapest
        self._cause = Cause(CauseCode.QUOTA, request.queue.name, "have devices that cost more quota")

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        yield from super().checks()
        yield self._cause, self._cheapest

    def explain(self, node: NodeState) -> list[Reason]:
        costs_more = [] if self._cheapest[node.row] else [Reason(self._cause, "its devices cost more quota")]
        return super().explain(node) or costs_more


class Quota(FlavorNodes):
    modelled = False  # What one pod takes of a quota, a pod on any other node lacks.

    @classmethod
    def prepare(cls, pod: Pod, context: Context) -> Plugin | None:
        if context.gang_flavors is not None and pod.meta.key in context.gang_flavors:
            return context.gang_flavors[pod.meta.key]
        if (request := request_of(pod, context)) is None:
            return None
        has_devices = pod.claims or (pod.extended and backing_classes(pod, context.state))
        return (DeviceQuota if has_devices else Quota)(pod, request, context)

    @staticmethod
    def indexes(state: ClusterState) -> list[Index]:
        return [QuotaIndex(state)]

    def __init__(self, pod: Pod, request: Request, context: Context) -> None:
        super().__init__(request, request.flavors, context.state)
        self._pod, self._context, queue = pod, context, request.queue
        self._short: list[tuple[ResourceGroup, Shortage]] = []
        self._open: dict[ResourceGroup, list[str]] = {}
        """The flavors that have the quota, best first."""
        for group, names in request.flavors.items():
            within, borrowing = list[str](), list[str]()
            for name in names:
                entries = entries_of(request.charge, queue, {group: name})
                if shortage := queue.shortage(entries):
                    self._short.append((group, shortage))
                elif queue.spec.fungibility.next_before_borrowing and queue.would_borrow(entries):
                    borrowing.append(name)
                else:
                    within.append(name)
            if not (within or borrowing):
                raise refusal(
                    queue.name, describe_all([each for _, each in self._short[-len(names) :]], request.ledger)
                )
            self._open[group] = within + borrowing

    def filter(self, mask: Mask) -> None:
        for group, names in self._open.items():
            mask &= self._nodes_of(group, names)

    def checks(self) -> Iterator[tuple[Cause, Mask]]:
        yield from super().checks()
        for group, shortage in self._short:
            yield self._reason(shortage).cause, ~self._nodes[group][shortage.flavor]

    def explain(self, node: NodeState) -> list[Reason]:
        here = (shortage for group, shortage in self._short if self._nodes[group][shortage.flavor][node.row])
        return [*super().explain(node), *map(self._reason, here)]

    def scores(self, feasible: Mask) -> Iterator[tuple[str, Scores]]:
        if any(len(names) > 1 for names in self._open.values()):
            scores = np.zeros(len(feasible), np.float32)
            for group, names in self._open.items():
                for rank, name in enumerate(names[1:], 1):
                    scores -= self._nodes[group][name] * np.float32(rank * _FLAVOR_STEP)
            yield "flavor", scores

    def conflict_keys(self, assignment: Assignment) -> Iterable[str]:
        return keys_read(self._request.queue, self._entries(assignment))

    def _entries(self, assignment: Assignment) -> list[Entry]:
        ledger, queue = self._request.ledger, self._request.queue
        charge = charge_of_assignment(self._pod, assignment, self._context.state)
        return entries_of(charge, queue, ledger.flavors_on(assignment.node.name, queue))

    def _reason(self, shortage: Shortage) -> Reason:
        detail = describe(shortage, self._request.ledger)
        return Reason(Cause(CauseCode.QUOTA, shortage.queue.name, f"cannot be used, because {detail}"), detail)


class DeviceQuota(Quota):
    """The rule for a pod with DRA devices, whose charge is known only once they have been chosen on a node."""

    searches = True

    def allocate(self, assignment: Assignment) -> Cause | None:
        shortage = self._shortage(assignment)
        return self._reason(shortage).cause if shortage else None

    def equivalence_classes(self) -> Ids | None:
        if (classes := self._devices.equivalence_classes()) is None:
            return None
        for by_flavor in self._nodes.values():
            combined = classes.astype(np.int64) * (len(by_flavor) + 1)
            for number, mask in enumerate(by_flavor.values(), 1):
                combined += number * mask
            classes = np.unique(combined, return_inverse=True)[1].astype(np.int32)
        return classes

    def explain(self, node: NodeState) -> list[Reason]:
        if reasons := super().explain(node):
            return reasons
        shortage = self._shortage(Assignment(node))
        return [self._reason(shortage)] if shortage else []

    @cached_property
    def _devices(self) -> DynamicResources:
        plugin = DynamicResources.prepare(self._pod, self._context)
        assert plugin is not None
        return plugin

    def _shortage(self, assignment: Assignment) -> Shortage | None:
        """An explanation asks about a node without having chosen devices there, so they may have to be chosen here."""
        if not assignment.claims:
            assignment = Assignment(assignment.node)
            if self._devices.allocate(assignment) is not None:
                return None
        return self._request.queue.shortage(self._entries(assignment))
