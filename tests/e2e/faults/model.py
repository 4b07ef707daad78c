"""A small cluster, and what each call means in it when calls run one at a time. It shares no code with the server.

A pod's name says its shape: "gpu-17" wants a GPU. The model chooses no node: it is told the choice, and judges it.
"""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from tests.e2e.faults.history import Bound, Hold, Lease, Node

ZONES = {f"n{index}": f"zone-{index // 2}" for index in range(6)}
ROOM = Counter(
    {"cpu": 8, "port": 1, "gpu-0": 1, "gpu-1": 1, "nic": 8, "whole": 1, "half-0": 1, "half-1": 1, "cores": 2}
)
DEVICES = {
    "gpu-0": {"gpu-0": 1},
    "gpu-1": {"gpu-1": 1},
    "nic": {"nic": 3},
    "whole": {"whole": 1, "cores": 2},
    "half-0": {"half-0": 1, "cores": 1},
    "half-1": {"half-1": 1, "cores": 1},
}
"""What one claim takes of a node with each device. The NIC is shared, and the partitions draw on one counter."""


class Shape(NamedTuple):
    takes: dict
    devices: tuple = ("",)
    shared: bool = False
    """All pods of the shape use one claim."""
    repels: str = ""
    """No pod of that shape may be in its zone."""


SHAPES = {
    "small": Shape({"cpu": 1}),
    "large": Shape({"cpu": 3}),
    "web": Shape({"cpu": 1, "port": 1}),
    "solo": Shape({"cpu": 1}, repels="solo"),
    "shy": Shape({"cpu": 1}, repels="web"),
    "gpu": Shape({"cpu": 1}, ("gpu-0", "gpu-1")),
    "share": Shape({"cpu": 1}, ("nic",)),
    "whole": Shape({"cpu": 1}, ("whole",)),
    "half": Shape({"cpu": 1}, ("half-0", "half-1")),
    "red": Shape({"cpu": 1}, ("gpu-0", "gpu-1"), shared=True),
    "blue": Shape({"cpu": 2}, ("gpu-0", "gpu-1"), shared=True),
}


class Impossible(Exception):
    """The call could not have had this result in this state."""


def shape_name(pod):
    return pod.partition("-")[0]


def shape_of(pod):
    return SHAPES[shape_name(pod)]


def facts(state, kind):
    return {name: fact for (_, name), fact in state.items() if type(fact) is kind}


def changed(state, change):
    return {key: fact for key, fact in (state | change).items() if fact is not None}


def pods_on_nodes(state):
    """The node of each pod that takes room. A displaced hold still does."""
    held = {pod: hold.node for pod, hold in facts(state, Hold).items()}
    return held | {pod: bound.node for pod, bound in facts(state, Bound).items()}


def used(state, node):
    total = Counter()
    for pod, where in pods_on_nodes(state).items():
        if where == node:
            total.update(shape_of(pod).takes)
    holds = facts(state, Hold).items()
    claims = {shape_name(pod) if shape_of(pod).shared else pod: hold for pod, hold in holds if hold.node == node}
    for hold in claims.values():
        total.update(DEVICES.get(hold.device, {}))
    return total


def why_not_fit(state, pod, node, device):
    """Why the pod cannot be given this node and device, if it cannot."""
    shape, placed = shape_of(pod), pods_on_nodes(state)
    if pod in placed:
        return f"{pod} is on {placed[pod]} already"
    if state.get((Node, node)) != Node():
        return f"{node} is absent or cordoned"
    if device not in shape.devices:
        return f"{pod} did not ask for {device!r}"
    wanted = shape.takes | DEVICES.get(device, {})
    for other, hold in facts(state, Hold).items():
        if shape.shared and shape_of(other) is shape:
            if (hold.node, hold.device) != (node, device):
                return f"the claim of {other} has {hold.device} on {hold.node}"
            wanted = shape.takes
    taken = used(state, node)
    for resource, amount in wanted.items():
        if taken[resource] + amount > ROOM[resource]:
            return f"{resource} on {node} is given twice"
    for other, where in placed.items():
        repelled = shape.repels == shape_name(other) or shape_of(other).repels == shape_name(pod)
        if repelled and ZONES[where] == ZONES[node] and (Node, where) in state:
            return f"{pod} and {other} may not share a zone"
    return None


def fit_together(state, pods, nodes):
    """By trying every node and device for each."""
    return not pods or any(
        fit_together(state | {(Hold, pods[0]): Hold(node, "", device)}, pods[1:], nodes)
        for node in nodes
        for device in shape_of(pods[0]).devices
        if why_not_fit(state, pods[0], node, device) is None
    )


def gang_fits(state, pods):
    return any(
        fit_together(state, pods, [node for node in ZONES if ZONES[node] == zone]) for zone in set(ZONES.values())
    )


def holds_of(state, reservation):
    return {pod: hold for pod, hold in facts(state, Hold).items() if hold.reservation == reservation}


def overdue(state, time):
    return [name for name, lease in facts(state, Lease).items() if 0 < lease.deadline < time]


def without_overdue(state, time):
    for reservation in overdue(state, time):
        state = changed(state, expire(state, reservation))
    return state


def is_intact(state, reservation):
    """Whether a retry may be told "placed"."""
    lease, holds = state.get((Lease, reservation)), holds_of(state, reservation)
    whole = lease is not None and not lease.expired and len(holds) == len(lease.pods)
    return whole and not any(hold.displaced for hold in holds.values())


def reserve(state, call, reservation, lease, holds):
    change = {(Lease, reservation): lease}
    if not set(holds) <= set(call.pods):
        raise Impossible(f"{sorted(holds)} were not all asked for")
    if call.gang and (len(holds) < len(call.pods) or len({ZONES[hold.node] for hold in holds.values()}) > 1):
        raise Impossible(f"the gang is split: {holds}")
    for pod, hold in holds.items():
        if why := why_not_fit(state | change, pod, hold.node, hold.device):
            raise Impossible(why)
        change[Hold, pod] = hold
    return change


def expire(state, reservation):
    leased = [pod for pod, hold in holds_of(state, reservation).items() if hold.phase == "LEASED"]
    lease = replace(state[Lease, reservation], deadline=0, expired=bool(leased))
    return {(Lease, reservation): lease} | _end(state, leased)


def step(state, call, chosen):
    """The change that any other write makes, and its count. Raises Impossible if it must be refused.

    `chosen` is the state after the commit, from which free choices are read: a deadline, and whom to displace.
    """
    change, count = _STEPS[call.kind](state, call, chosen)
    return {key: fact for key, fact in change.items() if state.get(key) != fact}, count


def _confirm(state, call, _):
    lease, holds = _live_reservation(state, call)
    if not set(call.pods) <= set(holds) or ((lease.expired or lease.given_up) and not call.pods):
        raise Impossible("a hold has ended")
    named = {pod: holds[pod] for pod in call.pods or holds}
    leased = {pod: hold for pod, hold in named.items() if hold.phase == "LEASED"}
    _require_live(lease, named, leased, call)
    return {(Hold, pod): replace(hold, phase="CONFIRMED") for pod, hold in leased.items()}, 0


def _renew(state, call, chosen):
    lease, holds = _live_reservation(state, call)
    leased = {pod: hold for pod, hold in holds.items() if hold.phase == "LEASED"}
    if lease.expired or lease.given_up:
        raise Impossible("a hold has ended")
    _require_live(lease, leased, leased, call)
    if not leased:
        return {}, 0
    deadline = max(lease.deadline, call.count or chosen.get((Lease, call.subject), lease).deadline)
    if call.count and deadline > max(lease.deadline, call.returned + call.ttl):
        raise Impossible("the lease is longer than was asked for")
    return {(Lease, call.subject): replace(lease, deadline=deadline)}, deadline


def _release(state, call, _):
    holds = holds_of(state, call.subject)
    unbound = [pod for pod in call.pods or holds if pod in holds and holds[pod].phase != "BOUND"]
    change = _end(state, unbound)
    if not call.pods and 0 < len(unbound) < len(holds):
        change[Lease, call.subject] = replace(state[Lease, call.subject], given_up=True)
    return change, 0


def _apply_node(state, call, _):
    key, node = (Node, call.subject), Node(call.cordoned)
    return {key: node}, int(state.get(key) != node)


def _delete_node(state, call, _):
    if (Node, call.subject) not in state:
        return {}, 0
    return {(Node, call.subject): None} | _displace(_promises(state, call.subject)), 1


def _bind(state, call, chosen):
    pod, bound = call.subject, Bound(call.node)
    if state.get((Bound, pod)) == bound:
        return {}, 0
    change = {(Bound, pod): bound}
    if hold := state.get((Hold, pod)):
        change[Hold, pod] = replace(hold, phase="BOUND", displaced=False)
    if _overfull(state | change, call.node):
        promises = _promises(state | change, call.node)
        change |= _displace({pod: hold for pod, hold in promises.items() if chosen.get((Hold, pod), hold).displaced})
        if _overfull(state | change, call.node):
            raise Impossible(f"{call.node} is overfull, and its holds are not displaced")
    return change, 1


def _delete_pod(state, call, _):
    held = [call.subject] if (Hold, call.subject) in state else []
    return {(Bound, call.subject): None} | _end(state, held), int(bool(held) or (Bound, call.subject) in state)


_STEPS = {
    "confirm": _confirm,
    "renew": _renew,
    "release": _release,
    "apply node": _apply_node,
    "delete node": _delete_node,
    "bind": _bind,
    "delete pod": _delete_pod,
}


def _live_reservation(state, call):
    if (Lease, call.subject) not in state:
        raise Impossible("the reservation has ended, or was lost")
    return state[Lease, call.subject], holds_of(state, call.subject)


def _require_live(lease, holds, leased, call):
    if any(hold.displaced for hold in holds.values()):
        raise Impossible("a hold is displaced")
    if leased and lease.deadline < call.invoked:
        raise Impossible("the lease ran out before the call began")


def _end(state, pods):
    change = {(Hold, pod): None for pod in pods}
    for reservation in {state[Hold, pod].reservation for pod in pods}:
        if set(holds_of(state, reservation)) <= set(pods):
            change[Lease, reservation] = None
    return change


def _promises(state, node):
    holds = facts(state, Hold).items()
    return {pod: hold for pod, hold in holds if hold.node == node and hold.phase != "BOUND" and not hold.displaced}


def _displace(holds):
    return {(Hold, pod): replace(hold, displaced=True) for pod, hold in holds.items()}


def _overfull(state, node):
    """Whether a hold that is not displaced relies on room that is not there."""
    taken = used({key: fact for key, fact in state.items() if not (type(fact) is Hold and fact.displaced)}, node)
    return any(taken[resource] > ROOM[resource] for pod in _promises(state, node) for resource in shape_of(pod).takes)
