"""The one model of a gang: a tree of groups, each with a minimum and perhaps a level of a topology to stay within.

Every way of writing a gang is read into this model, and the search and the plans see nothing else. A row is a node's
index in the NumPy arrays. A pod is held while Reserve keeps room for it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from moorage_server.model.pods import Pod
from moorage_server.state.columns import Ids


@dataclass(frozen=True, slots=True, eq=False)
class Level:
    """One level of a topology, such as racks. It divides the nodes into domains, and is valid until a node changes."""

    name: str
    """The node label, or the tier of HyperNodes."""
    ids: Ids
    """The number of each row's domain, in order of their names. Zero for a row that is not in the topology."""
    domains: Sequence[str]
    """The name of each domain by its number, such as "block-1/rack-2". The first is empty."""


@dataclass(slots=True, eq=False)
class Group:
    """A gang, or a part of one such as a pod set, a subgroup or a slice.

    A group is met if it has `min_pods` pods and `min_subgroups` of its subgroups are met. A group that is not met gets
    no new pods. Beyond the minimums, as many pods are placed as fit.
    """

    name: str
    """What messages call it, such as "PodGroup ml/train" or "slice 2 of pod set workers"."""
    pods: list[Pod] = field(default_factory=list)
    """Its own pods that need a place. Those of its subgroups are not listed again."""
    subgroups: list[Group] = field(default_factory=list)
    min_pods: int = 0
    """Counts its subgroups' pods too, and those that are placed already or have succeeded."""
    min_subgroups: int = 0
    placed: dict[str, str] = field(default_factory=dict)
    """The node of each of its own pods that is held or bound, by pod key. They fix the domain of `required`."""
    succeeded: int = 0
    """How many of its own pods have succeeded."""
    ranked: bool = False
    """Its pods, and then its subgroups, are in order of rank. Consecutive ranks fill one domain before the next."""
    ranks: dict[str, int] = field(default_factory=dict)
    """The rank in their pod set of its own pods, placed or not, by pod key. A replacement joins its neighbours."""
    topology: tuple[Level, ...] = ()
    """All levels of its topology, widest first. Its pods use only the nodes that are in the topology.

    Each domain lies within one domain of the level before.
    """
    required: Level | None = None
    """All its pods, with those of its subgroups, are in one domain of this level. It is one of `topology`."""
    preferred: Level | None = None
    """The same, but optional. With either, a group takes the fewest domains of `topology`, widest level first."""
    domain: str | None = None
    """The domain of `required` that it must use, if the request joins an earlier reservation."""
    pod_group: str = ""
    """The namespace/name of the object or label value that declares it. Empty for a part without one of its own."""
    impossible_because: str = ""
    """Why no placement can meet it, such as too few members. Empty if one may."""
    priority: int | None = None
    """Stands for the priority of its pods in preemption. The outermost group that has one decides."""
    disrupted_together: bool = False
    """Evicting one of its pods evicts them all."""
    preemptible: bool = True
    """Whether its pods may be evicted to make room for others."""
    preempts: bool = True
    """Whether other pods may be evicted to make room for it."""

    def walk(self) -> Iterator[Group]:
        """This group and all below it, parents first."""
        yield self
        for subgroup in self.subgroups:
            yield from subgroup.walk()

    @property
    def all_pods(self) -> list[Pod]:
        """The pods that need a place, with those of its subgroups."""
        return [pod for group in self.walk() for pod in group.pods]

    @property
    def already_counted(self) -> int:
        """How many pods count toward `min_pods` before any more are placed."""
        return sum(len(group.placed) + group.succeeded for group in self.walk())
