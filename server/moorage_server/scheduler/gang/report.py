"""Words the result for a gang: an outcome for each group that is declared, and a decision for each member left out.

A refusal is UNSCHEDULABLE only if it is proven that no placement exists, and UNDECIDED otherwise. A domain is a part of
the topology, such as one rack.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from moorage_server.model.reasons import Cause, CauseCode
from moorage_server.plugins.gangs.groups import Group
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.explanation import describe
from moorage_server.scheduler.gang.attempts import GangChoice, Shortfall
from moorage_server.scheduler.gang.tree import GangTree, domain_ids
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeTable
from moorage_server.state.records import DomainFit, GangOutcome, Outcome

_OUT_OF_TIME = "the search ran out of time"
_CUT_SHORT = "the search for more was cut short"
_SEARCH_INCOMPLETE = "the search does not try every way to share out volumes, group resources or admin access"


@dataclass(slots=True)
class GangPlacement:
    decisions: dict[str, Decision] = field(default_factory=dict)
    """A decision for each pod that needed a place, by pod key."""
    outcomes: list[GangOutcome] = field(default_factory=list)
    """An outcome for the gang, and then for each group within it that has a `pod_group`."""


@dataclass
class GangReport:
    tree: GangTree
    choice: GangChoice
    fits: bool
    """The gang is met, with the members of the choice's best attempt."""
    unplaceable: Mapping[str, Decision]
    """The decisions of members that fit nowhere, or cannot be evaluated, wherever the others go."""
    left_out_nominated: bool
    considered: Mask
    nodes: NodeTable

    def outcomes(self) -> list[GangOutcome]:
        """One for the gang, and then one for each group within it that an object or a label declares."""
        tree, choice = self.tree, self.choice
        places = choice.best.places(self.nodes)
        rows, counts = tree.rows_by_group(places), tree.counts(pod for pod, _ in places)
        totals, met = tree.totals(counts), tree.met(counts)
        outcomes = []
        for group in (each for each in tree.groups if each is tree.root or each.pod_group):
            fitted = tree.already_counted[group] + totals[group]
            placed = self.fits and fitted > 0 and all(each in met for each in tree.path[group])
            # A group that only wraps another has that one's topology.
            shown = next(
                (each for each in group.walk() if each.topology and tree.size[each] == tree.size[group]), group
            )
            level, domain = shown.required, tree.domain.get(shown, "")
            if level and rows[shown] and not domain:
                domain = level.domains[level.ids[rows[shown][0]]]
            explained = not self.fits and group in tree.path[self._short_group]
            if explained and choice.closest:
                fitted = tree.already_counted[group] + choice.closest[0].fitted
                domain = domain or (choice.closest[0].domain if shown is self._short_group else "") or ""
            is_own = shown is group or not shown.pod_group
            outcomes.append(
                GangOutcome(
                    group.pod_group,
                    placed,
                    group.min_pods or (tree.needed[group] and tree.already_counted[group] + tree.needed[group]),
                    fitted,
                    domain if is_own else "",
                    level.name if level and is_own else "",
                    name=group.name,
                    message="" if placed else self._message(self._first_refusal),
                    domains_used=self._domains_used(group, rows[group]) if placed else (),
                    proven_best=placed and choice.proven and choice.fewest_domains,
                    closest=tuple(map(self._domain_fit, self._named_closest)) if explained else (),
                )
            )
        return outcomes

    def refusals(self) -> dict[str, Decision]:
        """Decisions for the pods that were not placed. One without a refusal of its own cites another member's."""
        placed = {member.pod.meta.key for member in self.choice.best.placed} if self.fits else set()
        pods = [pod for pod in self.tree.pods if pod.meta.key not in placed and pod.meta.key not in self.unplaceable]
        own_refusals = {member.pod.meta.key: refusal for member, refusal in self.choice.best.refused.items()}
        outcome = Outcome.UNSCHEDULABLE if self.choice.proven else Outcome.UNDECIDED
        decisions = {}
        for pod in pods:
            key, cause = pod.meta.key, Cause(CauseCode.GANG, self.tree.root.pod_group, self._summary)
            decision = Decision(key, pod.meta.uid, outcome, message=self._summary, funnel=[(cause, 0)])
            if (refusal := own_refusals.get(key, self._first_refusal)) is not None:
                funnel = [(cause, 0), *refusal.funnel]
                decision = replace(
                    decision, message=self._message(refusal), funnel=funnel, near_misses=refusal.near_misses
                )
            elif self.fits:
                decision.message += f". {self._unmet(self.tree.group_of(pod))}"
            decisions[key] = decision
        return decisions

    def _domains_used(self, group: Group, rows: list[int]) -> tuple[tuple[str, int], ...]:
        """By the group's own topology, or else by the one that its subgroups agree on."""
        topologies = {group.topology} if group.topology else {each.topology for each in group.walk() if each.topology}
        levels = topologies.pop() if len(topologies) == 1 else ()
        return tuple((level.name, len(domain_ids(level, rows))) for level in levels)

    @cached_property
    def _short_group(self) -> Group:
        return self.choice.short_group or self.tree.root

    @cached_property
    def _named_closest(self) -> list[Shortfall]:
        return [each for each in self.choice.closest if each.domain is not None]

    @cached_property
    def _first_refusal(self) -> Decision | None:
        refusals = (*self.choice.best.refused.values(), *(each.refusal for each in self.choice.closest[:1]))
        return next(filter(None, (*refusals, *self.unplaceable.values())), None)

    def _domain_fit(self, shortfall: Shortfall) -> DomainFit:
        lacking = self._subgroups_lack(self._short_group)
        if shortfall.refusal is not None:
            lacking = _within_domain(replace(shortfall.refusal, near_misses=())).rstrip(".")
        if shortfall.subgroup:
            lacking = f"{self._next_subgroup(*shortfall.subgroup)}; {lacking}"
        return DomainFit(
            shortfall.domain or "", self.tree.already_counted[self._short_group] + shortfall.fitted, lacking
        )

    def _next_subgroup(self, group: Group, shortfall: Shortfall) -> str:
        fitted = self.tree.already_counted[group] + shortfall.fitted
        return f"{shortfall.domain} has room for {fitted} of the next {self.tree.members(group)}"

    def _subgroups_lack(self, group: Group) -> str:
        """What is missing where single members would still fit."""
        tree = self.tree
        sizes: dict[str, set[int]] = {}
        kept_anyway = tree.levels_around(group.required)
        for each in group.walk():
            if each.required and each.required not in kept_anyway and tree.needed[each] > 1:
                sizes.setdefault(each.required.name, set()).add(tree.needed[each])
        wanted = [
            f"{min(each)}{f' to {max(each)}' if len(each) > 1 else ''} members in one {level}"
            for level, each in sizes.items()
        ]
        if wanted:
            return f"there is no room for another subgroup of {' or of '.join(wanted)}"
        return "there is no room for the minimum of another subgroup"

    def _unmet(self, group: Group) -> str:
        """Why a member was left out of a gang that fits, although a node has room for it."""
        tree = self.tree
        path = tree.path[group]
        if reason := next((tree.impossible[each] for each in path if each in tree.impossible), None):
            return reason
        short = next((each for each in reversed(path[1:]) if tree.needed[each]), None)
        if short is None:
            return f"No place was found for more of {group.name}"
        where = f" in one {short.required.name}" if short.required else ""
        return f"No place was found for {short.name}, which needs {tree.needed[short]} members{where}"

    def _message(self, refusal: Decision | None) -> str:
        if refusal is not None:
            verb = "cannot be judged" if refusal.outcome is Outcome.ERROR else "does not fit"
            return f"{self._summary}. {refusal.key} {verb}: {_within_domain(refusal)}"
        return self._summary

    @cached_property
    def _summary(self) -> str:
        """The sentence that begins each refusal."""
        tree, choice, root = self.tree, self.choice, self.tree.root
        if tree.impossible and not self.fits and root not in tree.met(tree.counts(tree.pods)):
            return next(tree.impossible[group] for group in tree.groups if group in tree.impossible)
        placeable = (pod for pod in tree.pods if pod.meta.key not in self.unplaceable)
        if not self.fits and self.unplaceable and root not in tree.met(tree.counts(placeable)):
            needed = tree.already_counted[root] + tree.needed[root]
            return f"{root.name} needs {needed} members, and {len(self.unplaceable)} cannot be placed anywhere"
        text = self._how_many_fit()
        if choice.proven:
            return text
        if choice.timed_out:
            return f"{text}; more may fit, but {_OUT_OF_TIME}"
        return f"{text}; more may fit, but {_CUT_SHORT if self.fits or self.left_out_nominated else _SEARCH_INCOMPLETE}"

    def _how_many_fit(self) -> str:
        tree, group, closest = self.tree, self._short_group, self.choice.closest
        # A group that only wraps another goes by the name of the whole gang.
        named = next(each for each in tree.path[group] if tree.members(each) == tree.members(group))
        name = named.name if named is tree.root else f"{named.name} in {tree.root.name}"
        already, level = tree.already_counted[named], group.required
        fitted = already + (closest[0].fitted if closest and not self.fits else len(self.choice.best.placed))
        domain = tree.domain.get(group, closest[0].domain if closest else None)
        text = f"{fitted} of {tree.members(named)} members of {name} fit"
        if self.choice.proven and not self.fits and not closest:
            # The members that fit were not counted, for lack of time or because nobody reads this.
            text = f"Too few of the {tree.members(named)} members of {name} fit"
        if level and (domain is not None or not self.fits):
            text += f" in any {level.name}" if domain is None else f" in {level.name}={domain}"
        if self.fits:
            return text
        if (needed := already + tree.needed[named]) > fitted:
            text += f", and it needs {needed}"
        elif group.min_subgroups:
            text += f", and it needs {group.min_subgroups} of its subgroups"
        if group.topology and not (self.considered & tree.mask(group)).any():
            labels = level.name if level and domain else " and ".join(each.name for each in group.topology)
            text += f"; no node to consider has label {labels}" + (f"={domain}" if domain else "")
        elif closest and closest[0].subgroup:
            text += f"; {self._subgroups_lack(group)} ({self._next_subgroup(*closest[0].subgroup)})"
        elif closest and closest[0].refusal is None and group.subgroups:
            text += f"; {self._subgroups_lack(group)}"
        return text


def _within_domain(refusal: Decision) -> str:
    """A member's refusal, without counting the nodes that are outside its domain."""
    funnel = [step for step in refusal.funnel if step[0].code is not CauseCode.NOT_CONSIDERED]
    count = sum(nodes for _, nodes in funnel)
    return describe(count, funnel, refusal.near_misses) if count else refusal.message
