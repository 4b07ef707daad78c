"""The interface of a reader of gang markings, and what it is given.

A marking is a pod's label, annotation or field that makes it a member of a gang. A placeholder is a pod that is made
from a template, to hold room for a member that does not exist yet.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

from moorage_server.manifests.fields import Fields
from moorage_server.model.base import KubeObject, object_key
from moorage_server.model.pods import Pod
from moorage_server.model.policies import PriorityClass
from moorage_server.model.reasons import Unschedulable, missing_object
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.gangs.lookup import find_object
from moorage_server.plugins.gangs.members import NO_LEVELS, Member
from moorage_server.plugins.gangs.topology import GroupLevels, label_levels
from moorage_server.state.conflict_keys import pod_group_key


class Marking:
    """One convention for gangs. `read` and `placeholders` may raise InvalidInput, CannotEvaluate or Unschedulable."""

    noun: ClassVar[str]
    """What messages call such a gang, before its name."""
    key_prefix: ClassVar[str]
    """Keeps its conflict keys apart from those of other conventions. It is in the store's log, so it never changes."""
    labels: ClassVar[tuple[str, ...]] = ()
    annotations: ClassVar[tuple[str, ...]] = ()
    """A pod that has none of these labels and annotations is not shown to the reader."""
    built_in: ClassVar[bool] = False
    """It is part of Kubernetes' API, so a request cannot switch it off."""

    def gang_name(self, pod: Pod) -> str:
        """The name of the pod's gang within its namespace. Empty if it has none. It must not raise."""
        raise NotImplementedError

    def related(self, gang: GangId, context: Context) -> list[GangId]:
        """All the named groups that form one gang with this one. It must not raise."""
        return [gang]

    def read(self, gang: MarkedGang) -> Group | None:
        """The gang as a tree of groups, or None if the markings ask for nothing."""
        raise NotImplementedError

    def placeholders(self, gang: MarkedGang, groups: Sequence[Group]) -> list[Pod]:
        """Pods for the members that will be created only after the pending ones are placed.

        `groups` are all the request's gangs, as they are without placeholders.
        """
        return []

    def slot(self, pod: Pod) -> Hashable:
        """What a pod has in common with the placeholders of its gang that it may take over. None if there are none."""
        return None


class GangId(NamedTuple):
    marking: Marking
    namespace: str
    name: str

    @property
    def conflict_key(self) -> str:
        return pod_group_key(self.namespace, self.marking.key_prefix + self.name)


@dataclass(eq=False)
class MarkedGang:
    """The pods that one marking names as a gang."""

    ids: Sequence[GangId]
    """There is more than one only if the marking has `related` groups."""
    sample: Pod
    """The pod through which the gang was found."""
    context: Context
    find_counted: Callable[[], list[Member]]
    pending: list[Pod] = field(default_factory=list)
    """The request's members that need a place."""
    needs_levels: bool = True
    """False if only the minimums are of interest, which must not depend on a Topology that may be missing."""

    @property
    def marking(self) -> Marking:
        return self.ids[0].marking

    @property
    def key(self) -> str:
        return object_key(self.ids[0].namespace, self.ids[0].name)

    @property
    def title(self) -> str:
        return f"{self.marking.noun} {self.key}"

    @cached_property
    def members(self) -> list[Member]:
        """The pending members, and then those that are held or bound or have succeeded."""
        keys = {pod.meta.key for pod in self.pending}
        return [*map(Member, self.pending), *(each for each in self.find_counted() if each.pod.meta.key not in keys)]

    @property
    def declaring(self) -> Sequence[Pod]:
        """The pods whose annotations describe the gang. The newer ones decide, since a gang can be resized."""
        return self.pending or [self.sample]

    def declared(self, group: Group) -> Group:
        """Name a group as the whole of this gang."""
        group.name, group.pod_group = self.title, self.key
        return group

    def spec(self, kind: type[KubeObject], name: str = "") -> Fields:
        """The spec of the object that declares the gang. By default it has the gang's name."""
        key = object_key(self.ids[0].namespace, name) if name else self.key
        if (obj := find_object(self.context, kind, key)) is None:
            raise Unschedulable(missing_object(kind.kind, key))
        return Fields(obj.document()).child("spec")

    def label_levels(self, label: str) -> GroupLevels:
        """The levels for keeping to one value of a node label, if one is given."""
        return label_levels(self.context, label) if label and self.needs_levels else NO_LEVELS

    def priority_of_class(self, name: str) -> int | None:
        """None if there is no such class, which leaves each pod its own priority."""
        found = self.context.state.objects(PriorityClass).get(name)
        found_or_given = found or self.context.supplied.get((PriorityClass.kind, name))
        return found_or_given.value if isinstance(found_or_given, PriorityClass) else None
