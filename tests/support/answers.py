"""Short forms of what the API answers, for comparing whole results."""

import json

from google.protobuf import json_format

from moorage.v1.decision_pb2 import Outcome, ReasonCode
from moorage.v1.hold_pb2 import HoldPhase


def outcome(decision):
    return Outcome.Name(decision.outcome).removeprefix("OUTCOME_")


def outcomes(response):
    return [outcome(decision) for decision in response.decisions]


def allocation(claim):
    return json.loads(claim.allocation_json) if claim.allocation_json else json_format.MessageToDict(claim.allocation)


def devices(decision):
    return [result["device"] for claim in decision.claims for result in allocation(claim)["devices"]["results"]]


def funnel(decision):
    return [(ReasonCode.Name(each.code).removeprefix("REASON_CODE_"), each.nodes) for each in decision.reasons]


def phases(client):
    """Each hold's phase, by pod name. A displaced hold gives its cause instead."""
    return {
        hold.pod.name: hold.displaced or HoldPhase.Name(hold.phase).removeprefix("HOLD_PHASE_")
        for hold in client.snapshot(sections="holds").holds
    }


def free(client, node, resource="cpu"):
    return client.snapshot(nodes=node, sections="nodes").nodes[0].free[resource]


def fits(client, *manifests):
    return set(outcomes(client.allocate(list(manifests)))) == {"PLACED"}
