"""Chooses victims for a pod whose shared ResourceClaim is full, and evicts them from the in-memory state.

Kubernetes limits how many consumers a claim's `status.reservedFor` may list. A full claim rules out every node, so
`preempt.py` evicts some of its consumers before it looks for a node.

A candidate is a pod that may be evicted, and a victim is one that is chosen. A consumer is listed in the claim, or has
a hold on it (a reservation in Moorage that the claim may not show yet).
"""

from __future__ import annotations

from collections.abc import Sequence

from moorage_server.model.base import object_key
from moorage_server.model.pods import Pod
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.dra.pod_claims import is_full_for, observed_claims
from moorage_server.preemption.disruption_cost import Candidate, disruption_cost_of
from moorage_server.preemption.victim_search import Preemptor


def full_claims(pod: Pod, context: Context) -> list[str]:
    """The keys of the claims that the pod names and that can take no further consumer."""
    named = (object_key(pod.meta.namespace, entry.claim) for entry in pod.claims if entry.claim)
    return [key for key in named if is_full_for(pod, key, context)]


def evict_claim_consumers(pods: Sequence[Pod], preemptor: Preemptor) -> list[Candidate]:
    """Evict consumers of each full claim of these pods, cheapest first, until it takes one more. Returns them."""
    context, evicted = preemptor.context, list[Candidate]()
    for pod in pods:
        for key in full_claims(pod, context):
            with context.state.fork() as fork:
                victims: list[Candidate] = []
                for candidate in _consumers(key, evicted, preemptor):
                    preemptor.evict([candidate])
                    victims.append(candidate)
                    if not is_full_for(pod, key, context):
                        fork.keep()
                        evicted += victims
                        break
    return evicted


def _consumers(key: str, earlier_victims: Sequence[Candidate], preemptor: Preemptor) -> list[Candidate]:
    """The claim's consumers that may be evicted, lowest disruption cost first."""
    state = preemptor.context.state
    claim = state.index(ClaimIndex).observed.get(key)
    listed = {each.name for each in claim.reserved_for} if claim else set()

    def is_consumer(pod: Pod) -> bool:
        hold = state.holds.of_pod(pod.meta.key, pod.meta.uid)
        if hold is not None and any(held.key == key for held in hold.claims):
            return True
        return pod.meta.name in listed and any(each is claim for each in observed_claims(state, pod))

    pod_infos = (each for node in state.nodes.by_name.values() for each in node.pods.values())
    found = (
        preemptor.candidates.of(each)
        for each in pod_infos
        if each.pod.claims and preemptor.candidates.may_evict(each) and is_consumer(each.pod)
    )
    costs = {candidate: disruption_cost_of([*earlier_victims, candidate]) for candidate in found}
    ranked = sorted(costs, key=lambda candidate: (costs[candidate], candidate.importance))
    return [candidate for candidate in ranked if preemptor.accepts([*earlier_victims, candidate], preemptor.cost_limit)]
