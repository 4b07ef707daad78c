"""Plans to make room that are written by hand, and the pods that controllers create when they are carried out."""

import copy
import json

from moorage.v1.common_pb2 import ObjectRef
from moorage.v1.decision_pb2 import OUTCOME_PLACED, ClaimAllocation, Decision
from moorage.v1.drain_pb2 import Move
from moorage.v1.make_room_pb2 import MakeRoomResponse
from tests.support.objects import allocated


def at(name, node, *devices, gang=""):
    text = json.dumps(allocated(node, *devices)["allocation"])
    claims = [ClaimAllocation(pod_claim_name="gpu", allocation_json=text)] if devices else []
    return Decision(pod=ObjectRef(name=name), outcome=OUTCOME_PLACED, node=node, claims=claims, gang=gang)


def move(name, from_node, *place, **options):
    return Move(pod=ObjectRef(name=name, uid=f"uid-{name}"), from_node=from_node, decision=at(name, *place, **options))


def a_plan(*steps, empty_nodes=()):
    """`steps` are moves, and the places of the demand's pods."""
    moves, places = ([each for each in steps if isinstance(each, kind)] for kind in (Move, Decision))
    return MakeRoomResponse(moves=moves, decisions=places, empty_nodes=empty_nodes)


def replacement(pod, name=None):
    """Pending. Without a name it has that of the pod, as in a StatefulSet."""
    new = copy.deepcopy(pod)
    new["metadata"] |= {"name": name or pod["metadata"]["name"], "uid": f"uid-{name or 'again'}"}
    new["spec"].pop("nodeName", None)
    new.pop("status", None)
    return new


def terminating(pod):
    return pod | {"metadata": pod["metadata"] | {"deletionTimestamp": "2026-01-01T00:00:00Z"}}
