"""Claims that have all the consumers that they may, so that one must go before another pod can use them."""

from __future__ import annotations

from collections.abc import Sequence

from moorage_server.model.base import object_key
from moorage_server.model.pods import Pod
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.index.claims import ClaimIndex
from moorage_server.plugins.dra.pod_claims import is_full_for
from moorage_server.preemption.disruption_cost import Candidate, disruption_cost_of
from moorage_server.preemption.victim_search import Preemptor
from moorage_server.scheduler.eviction import observed_claims


def full_claims(pod: Pod, context: Context) -> list[str]:
    named = (object_key(pod.meta.namespace, entry.claim) for entry in pod.claims if entry.claim)
    return [key for key in named if is_full_for(pod, key, context)]


def make_way(pods: Sequence[Pod], hunt: Preemptor) -> list[Candidate]:
    """Evict the least harmful consumers that leave room for one more in each full claim of these pods."""
    context, evicted = hunt.context, list[Candidate]()
    for pod in pods:
        for key in full_claims(pod, context):
            with context.state.fork() as fork:
                going: list[Candidate] = []
                for prey in _consumers(key, evicted, hunt):
                    hunt.evict([prey])
                    going.append(prey)
                    if not is_full_for(pod, key, context):
                        fork.keep()
                        evicted += going
                        break
    return evicted


def _consumers(key: str, before: Sequence[Candidate], hunt: Preemptor) -> list[Candidate]:
    """Those that may be evicted and that the claim counts, least harmful first."""
    state = hunt.context.state
    claim = state.index(ClaimIndex).observed.get(key)
    listed = {each.name for each in claim.reserved_for} if claim else set()

    def counts(pod: Pod) -> bool:
        hold = state.holds.of_pod(pod.meta.key, pod.meta.uid)
        if hold is not None and any(held.key == key for held in hold.claims):
            return True
        return pod.meta.name in listed and any(each is claim for each in observed_claims(state, pod))

    residents = (each for node in state.nodes.by_name.values() for each in node.pods.values())
    found = (hunt.prey(each) for each in residents if each.pod.claims and hunt.may_evict(each.pod) and counts(each.pod))
    ranked = sorted(
        ((disruption_cost_of([*before, prey]), prey.importance, prey) for prey in found), key=lambda each: each[:2]
    )
    return [prey for harm, _, prey in ranked if hunt.ceiling is None or harm < hunt.ceiling]
