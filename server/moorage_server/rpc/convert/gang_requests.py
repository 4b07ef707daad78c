"""Parses and validates the gang that a request declares, with its subgroups and slices.

Slices are a short way to write many equal subgroups, so they are expanded here and the scheduler never sees them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from moorage.v1 import decision_pb2
from moorage_server.manifests.names import LABEL_KEY, SUBDOMAIN
from moorage_server.model.base import object_key
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.pods import Pod
from moorage_server.scheduler.demand import INVALID_ID_FIX, Gang, Subgroup, TopologyRequest, is_valid_id

MAX_DEPTH = 8
"""How deep subgroups and slices may nest."""
MAX_SUBGROUPS = 10_000
"""How many subgroups and slices a gang may have in all."""

_FIELD = "demand.gang"
_GroupMessage = decision_pb2.Gang | decision_pb2.Subgroup


def gang(message: decision_pb2.Gang, pods: Sequence[Pod]) -> Gang:
    """Parses the options of a gang: pods that are placed together or not at all."""
    key = message.topology_key
    if not is_valid_id(key):
        raise InvalidInput(f"{_FIELD}.topology_key", f"{quote(key)} cannot be used", INVALID_ID_FIX)
    if key and message.topology.ListFields():
        problem = f"{quote(key)} is given together with `topology`"
        raise InvalidInput(f"{_FIELD}.topology_key", problem, "give it as topology.required_level instead")
    keys = tuple(pod.meta.key for pod in pods)
    parser = _TreeParser(keys)
    root = parser.group(message, _FIELD, "", () if message.subgroups else keys, "", 0)
    if message.subgroups and (left_out := next((key for key in keys if key not in parser.listed), None)):
        raise InvalidInput(f"{_FIELD}.subgroups", f"pod {left_out} is in none of them", "list every pod in a subgroup")
    return Gang(key, root.min_count, message.join_reservation_id, root.topology, root.subgroups, root.min_subgroups)


class _TreeParser:
    """Parses one gang's tree, and keeps track of the pods and subgroups that it has met."""

    def __init__(self, pods: Sequence[str]) -> None:
        self._pods = frozenset(pods)
        self._subgroup_count = 0
        self.listed: set[str] = set()

    def group(
        self, message: _GroupMessage, field: str, name: str, pods: tuple[str, ...], topology_name: str, depth: int
    ) -> Subgroup:
        """`pods` are the group's own, and `topology_name` is that of the enclosing group."""
        topology = _topology(message.topology, f"{field}.topology", topology_name)
        topology_name = message.topology.name or topology_name
        listed_before = len(self.listed)
        if message.subgroups and message.slices:
            raise InvalidInput(
                f"{field}.slices", "it is given together with `subgroups`", "slice each subgroup instead"
            )
        if message.slices:
            subgroups = self._slices(message.slices, 0, field, name, pods, topology_name, depth + 1)
        else:
            subgroups = self._subgroups(message.subgroups, f"{field}.subgroups", topology_name, depth + 1)

        if message.topology.name and not _has_level(topology, subgroups):
            problem = f"{quote(message.topology.name)} is given without a level"
            raise InvalidInput(f"{field}.topology.name", problem, "give a required or preferred level of that Topology")

        size = len(pods) + len(self.listed) - listed_before
        if message.min_count > size:
            problem = f"{message.min_count} is more than the {'subgroup' if depth else 'demand'}'s {size} pods"
            raise InvalidInput(f"{field}.min_count", problem, "lower it, or leave it out to ask for all")
        min_count, min_subgroups = message.min_count, None
        if message.HasField("min_subgroups"):
            min_subgroups = message.min_subgroups
            if min_subgroups > len(subgroups):
                problem = f"{min_subgroups} is more than its {len(subgroups)} subgroups or slices"
                raise InvalidInput(f"{field}.min_subgroups", problem, "lower it, or leave it out to ask for all")
        elif message.slices and min_count:
            min_subgroups = math.ceil(min_count / message.slices[0].size)
        if subgroups and not min_count and (message.subgroups or min_subgroups is not None):
            # Zero would ask for every pod, and so override the minimums that the caller gave for the parts.
            min_count = 1
        return Subgroup(
            name, () if subgroups else pods, min_count, topology, subgroups, min_subgroups if subgroups else None
        )

    def _subgroups(
        self, messages: Sequence[decision_pb2.Subgroup], field: str, topology_name: str, depth: int
    ) -> tuple[Subgroup, ...]:
        self._check_limits(len(messages), field, depth)
        subgroups: dict[str, Subgroup] = {}
        for index, message in enumerate(messages):
            at, name = f"{field}[{index}]", message.name
            if not name or not is_valid_id(name):
                raise InvalidInput(f"{at}.name", f"{quote(name)} is not a name", INVALID_ID_FIX)
            if name in subgroups:
                raise InvalidInput(f"{at}.name", f"{quote(name)} is the name of an earlier subgroup", "rename one")
            if bool(message.pods) == bool(message.subgroups):
                problem = f"{quote(name)} has {'both pods and' if message.pods else 'neither pods nor'} subgroups"
                raise InvalidInput(at, problem, "give one of the two")
            subgroups[name] = self.group(message, at, name, self._own_pods(message, at), topology_name, depth)
        return tuple(subgroups.values())

    def _own_pods(self, message: decision_pb2.Subgroup, field: str) -> tuple[str, ...]:
        keys = tuple(object_key(ref.namespace or "default", ref.name) for ref in message.pods)
        for index, key in enumerate(keys):
            if key not in self._pods:
                raise InvalidInput(
                    f"{field}.pods[{index}]", f"{quote(key)} is not in the demand", "name one of its pods"
                )
            if key in self.listed:
                raise InvalidInput(f"{field}.pods[{index}]", f"{quote(key)} is listed twice", "list each pod once")
            self.listed.add(key)
        return keys

    def _slices(
        self,
        messages: Sequence[decision_pb2.Slices],
        index: int,
        field: str,
        parent: str,
        pods: tuple[str, ...],
        topology_name: str,
        depth: int,
    ) -> tuple[Subgroup, ...]:
        """Divides the pods as `messages[index]` says, and each slice as the later messages say."""
        if index == len(messages):
            return ()
        message, at = messages[index], f"{field}.slices[{index}]"
        if not message.size or len(pods) % message.size:
            problem = f"{message.size} does not divide {len(pods)} pods into equal slices"
            raise InvalidInput(f"{at}.size", problem, f"use a divisor of {len(pods)}")
        self._check_limits(len(pods) // message.size, at, depth)
        topology = _topology(message.topology, f"{at}.topology", topology_name)
        topology_name = message.topology.name or topology_name
        slices = []
        for number, start in enumerate(range(0, len(pods), message.size)):
            name = f"slice {number} of {parent}" if parent else f"slice {number}"
            own = pods[start : start + message.size]
            inner = self._slices(messages, index + 1, field, name, own, topology_name, depth + 1)
            slices.append(Subgroup(name, () if inner else own, topology=topology, subgroups=inner))
        return tuple(slices)

    def _check_limits(self, more: int, field: str, depth: int) -> None:
        if more and depth > MAX_DEPTH:
            raise InvalidInput(field, f"subgroups and slices nest more than {MAX_DEPTH} deep", "flatten them")
        self._subgroup_count += more
        if self._subgroup_count > MAX_SUBGROUPS:
            problem = f"the gang has more than {MAX_SUBGROUPS:,} subgroups and slices"
            raise InvalidInput(field, problem, "use fewer and larger ones")


def _has_level(topology: TopologyRequest, subgroups: Sequence[Subgroup]) -> bool:
    if topology.required_level or topology.preferred_level:
        return True
    return any(_has_level(each.topology, each.subgroups) for each in subgroups)


def _topology(message: decision_pb2.TopologyRequest, field: str, inherited_name: str) -> TopologyRequest:
    for part, syntax in (("name", SUBDOMAIN), ("required_level", LABEL_KEY), ("preferred_level", LABEL_KEY)):
        if (text := getattr(message, part)) and not syntax.matches(text):
            raise InvalidInput(f"{field}.{part}", f"{quote(text)} is not a valid {syntax.noun}", syntax.fix)
    has_level = message.required_level or message.preferred_level
    name = message.name or (inherited_name if has_level else "")
    return TopologyRequest(name, message.required_level, message.preferred_level)
