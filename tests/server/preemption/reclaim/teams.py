"""Queues of one cohort, and their running pods."""

from tests.support.markings import bound
from tests.support.queues import a_queue, group, queued

RECLAIMS = {"reclaimWithinCohort": "Any", "withinClusterQueue": "LowerPriority"}


def teams(preemption=RECLAIMS, resource="cpu", weights=None, **quotas):
    """Each keyword is a queue, with its quota in flavor a."""
    return [
        each
        for name, quota in quotas.items()
        for each in a_queue(
            name,
            group(resource, a=quota),
            cohortName="all",
            preemption=preemption,
            fairSharing={"weight": (weights or {}).get(name, 1)},
        )
    ]


def on(node, name, cpu, queue, **fields):
    return bound(queued(name, str(cpu), queue, **fields), node)


def reasons(plan):
    return {victim.pod.name: victim.reason for victim in plan.victims}
