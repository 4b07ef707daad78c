"""What the pods of a gang ask of their queues. Each pod set gets one flavor in each resource group that it uses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping

from moorage_server.model.pods import Pod
from moorage_server.model.queues import ResourceGroup
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.plugins.base import Context, Plugin
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.markings.kueue import pod_set_name
from moorage_server.plugins.quota.accounts import Entry, QueueAccount
from moorage_server.plugins.quota.admission import Request, request_of
from moorage_server.plugins.quota.charges import Charge
from moorage_server.plugins.quota.ledger import entries_of
from moorage_server.plugins.quota.plugin import CheapestNodes, FlavorNodes
from moorage_server.plugins.quota.shortages import refusal
from moorage_server.scheduler.cycle import admitted, failed
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.gang.tree import GangTree
from moorage_server.state.columns import Mask

Slot = tuple[Hashable, QueueAccount, ResourceGroup]
"""What gets one flavor: a pod set, in one resource group of its queue."""
FlavorChoice = Mapping[Slot, str]


class PodSets:
    def __init__(self, pods: Iterable[Pod], groups: Iterable[Group], context: Context) -> None:
        """A pod set keeps the flavor that its placed members in `groups` have."""
        self._state = context.state
        self.pods = {pod.meta.key: pod for pod in pods}
        self.requests: dict[str, Request] = {}
        self.pod_set_of: dict[str, Hashable] = {}
        self.refused: dict[str, Decision] = {}
        """The members that no queue takes. This and the three above are by pod key."""
        self.members: dict[Slot, list[str]] = {}
        earlier: Counter[str] = Counter()
        for key, given in self.pods.items():
            try:
                pod = admitted(given, context)
                request = request_of(pod, context, earlier)
            except (Unschedulable, CannotEvaluate) as error:
                self.refused[key] = failed(given, error)
                continue
            if request is not None:
                self.requests[key], self.pod_set_of[key] = request, _pod_set(pod)
                for group in request.flavors:
                    self.members.setdefault((self.pod_set_of[key], request.queue, group), []).append(key)
        placed = self._placed_nodes(groups) if self.members else {}
        self.flavors = {slot: self._usable_flavors(slot, placed) for slot in self.members}
        """The flavors that suit all members of each slot, in their queue's order."""

    def entries(
        self, members: Iterable[str], choice: FlavorChoice, charge: Charge | None = None
    ) -> dict[QueueAccount, list[Entry]]:
        """What these members cost in these flavors: `charge` each, or else a lower bound, as no devices are chosen."""
        by_queue: dict[QueueAccount, list[Entry]] = {}
        for key in members:
            request = self.requests[key]
            entries = entries_of(charge or request.charge, request.queue, self._chosen(key, choice))
            by_queue.setdefault(request.queue, []).extend(entries)
        return by_queue

    def rules(self, choice: FlavorChoice, cheapest: Mapping[str, Mask] = {}) -> dict[str, Plugin | None]:
        """For `Context.gang_flavors`: they keep each member to its flavors' nodes, whatever quota is left.

        `cheapest` keeps some members to fewer nodes still.
        """
        rules: dict[str, Plugin | None] = dict.fromkeys(self.pods.keys() - self.refused.keys())
        # Members with the same flavors share one rule, so that the search sees that they are interchangeable.
        shared: dict[Hashable, Plugin] = {}
        for key, request in self.requests.items():
            flavors, nodes = self._chosen(key, choice), cheapest.get(key)
            if (same := (request.queue, *flavors.values(), nodes is not None and nodes.tobytes())) not in shared:
                rule = request, {group: [name] for group, name in flavors.items()}, self._state
                shared[same] = FlavorNodes(*rule) if nodes is None else CheapestNodes(*rule, nodes)
            rules[key] = shared[same]
        return rules

    def _chosen(self, key: str, choice: FlavorChoice) -> dict[ResourceGroup, str]:
        request = self.requests[key]
        slots = ((self.pod_set_of[key], request.queue, group) for group in request.flavors)
        return {slot[2]: choice[slot] for slot in slots if slot in choice}

    def _usable_flavors(self, slot: Slot, placed: Mapping[Hashable, str]) -> list[str]:
        """If there is none, it refuses the members."""
        pod_set, queue, group = slot
        requests = [self.requests[key] for key in self.members[slot]]
        names = [name for name in group.flavors if all(name in each.flavors[group] for each in requests)]
        if pod_set in placed and (settled := requests[0].ledger.flavor_on(placed[pod_set], group)):
            names = [settled] if settled in names else []
        if not names:
            text = f"no quota: no one flavor of {queue.title} suits all members of the pod's pod set"
            self.refused |= {key: failed(self.pods[key], refusal(queue.name, text)) for key in self.members[slot]}
        return names or [group.flavors[0]]

    def _placed_nodes(self, groups: Iterable[Group]) -> dict[Hashable, str]:
        """For each pod set that has members which are held or bound, the node of one of them."""
        state, nodes = self._state, dict[Hashable, str]()
        for key, node in sorted(each for group in groups for each in group.placed.items()):
            pods = (*(hold.pod for hold in state.holds.named(key)), state.objects(Pod).get(key))
            if pod := next(filter(None, pods), None):
                nodes.setdefault(_pod_set(pod), node)
        return nodes


def required_members(tree: GangTree, absent: Collection[str]) -> set[str]:
    """The keys of as few members as meet the gang. The quota goes to these first."""

    def fewest(group: Group) -> set[str]:
        cheapest = sorted(group.subgroups, key=tree.needed.__getitem__)[: group.min_subgroups]
        chosen = set[str]().union(*map(fewest, cheapest))
        others = [key for pod in group.all_pods if (key := pod.meta.key) not in chosen and key not in absent]
        return chosen.union(others[: max(tree.needed[group] - len(chosen), 0)])

    return fewest(tree.root)


def _pod_set(pod: Pod) -> Hashable:
    """The name that Kueue gave the pod's set, or else what the pod asks for."""
    nodes = pod.node_constraints
    return pod_set_name(pod) or (pod.requests, nodes.selector, nodes.required, tuple(each.name for each in pod.claims))
