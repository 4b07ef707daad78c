"""Pending pods that are nominated to a node, and the terminating victims that they wait for."""

from tests.support.topology import pod


def with_status(document, **fields):
    return {**document, "status": {**document.get("status", {}), **fields}}


def nominated(name, node, cpu="4", priority=100, **more):
    return with_status(pod(name, cpu=cpu, priority=priority, **more), nominatedNodeName=node)


def terminating(name, node, cpu="4", reason="PreemptionByScheduler", **more):
    condition = {"type": "DisruptionTarget", "status": "True", "reason": reason}
    return with_status(pod(name, node, cpu=cpu, deleting=True, **more), conditions=[condition])
