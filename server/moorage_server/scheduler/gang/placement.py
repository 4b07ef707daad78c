"""The entry point of gang scheduling: places enough members of a gang or none, and gives each a decision.

`topology.py` finds the placement. This module puts its holds in the cluster state, or words the refusal. A refusal is
UNSCHEDULABLE only if it is proven that no placement exists, and UNDECIDED otherwise.

A gang is a set of pods, its members, that must be placed together. A hold is Moorage's record that a node and devices
are reserved for a pod. A topology domain is the nodes that share a value of the gang's topology label.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Cause, CauseCode, Unschedulable
from moorage_server.model.search_budget import OutOfTime
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.nominated_pods.index import NominationIndex
from moorage_server.scheduler.cycle import CycleState, failed, nominated_node
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.gang.analysis import GangAnalysis
from moorage_server.scheduler.gang.attempts import GangAttempt
from moorage_server.scheduler.gang.members import Member, MemberError
from moorage_server.scheduler.gang.spec import GangSpec, _set_domain
from moorage_server.scheduler.gang.topology import DomainChoice, DomainChooser
from moorage_server.state import keys
from moorage_server.state.columns import Mask
from moorage_server.state.records import GangOutcome, Outcome

_OUT_OF_TIME = "the search ran out of time"
_SEARCH_INCOMPLETE = "the search does not try every way to share out volumes, group resources or admin access"


@dataclass(slots=True)
class GangPlacement:
    decisions: dict[str, Decision] = field(default_factory=dict)
    """A decision for each pod of the spec, by pod key."""
    outcomes: list[GangOutcome] = field(default_factory=list)
    """An outcome for the gang, and then for each PodGroup within it."""


def place_gang(gang: Group | GangSpec, context: Context, considered: Mask | None, candidates: int) -> GangPlacement:
    """Place a gang on the `considered` nodes (None: all). Leaves the holds in the state if enough members fit.

    `candidates` is how many scored nodes each decision lists.
    """
    context.budget.next_search()
    spec = _spec_of(gang, context) if isinstance(gang, Group) else gang
    return _GangPlacer(spec, context, considered, candidates).place()


def _spec_of(group: Group, context: Context) -> GangSpec:
    pods, level = group.all_pods, group.required
    spec = GangSpec(group.pod_group, pods, group.min_pods, group.already_counted, level.name if level else "")
    spec.domain = group.domain
    spec.subgroups = [_spec_of(each, context) for each in group.subgroups]
    _set_domain(spec, {key: node for each in group.walk() for key, node in each.placed.items()}, context)
    reasons = (each.impossible_because for each in (group, spec, *spec.subgroups))
    spec.impossible_because = next(filter(None, reasons), "")
    return spec


class _GangPlacer:
    def __init__(self, spec: GangSpec, context: Context, considered: Mask | None, candidates: int) -> None:
        self._spec, self._context, self._candidates = spec, context, candidates
        # If one PodGroup has all the members, the gang uses its topology key, so that it gets the tightest domain.
        covering_all = (
            subgroup for subgroup in spec.subgroups if len(subgroup.pods) == len(spec.pods) and not spec.topology_key
        )
        self._topology_spec = next(covering_all, spec)
        self._topology_key = self._topology_spec.topology_key
        nodes = context.state.nodes
        self._considered = nodes.alive.copy() if considered is None else nodes.alive & considered
        if self._topology_key:
            label, domain = nodes.label(self._topology_key), self._topology_spec.domain
            # A label id of 0 means that the node lacks the label. No node has id -1, so an unknown value matches none.
            self._considered &= label.ids != 0 if domain is None else label.ids == label.id_of.get(domain, -1)
        self._unplaceable: dict[str, Decision] = {}
        """The decisions of members that fit nowhere, or cannot be evaluated, wherever the others go."""
        self._left_out: dict[Member, Decision] = {}
        """The refusals of nominated members without which the gang reached its minimum."""

    def place(self) -> GangPlacement:
        spec = self._spec
        try:
            choice = self._choose() if spec.pods and not spec.impossible_because else None
        except OutOfTime:
            choice = DomainChoice(GangAttempt(), None, proven=False, timed_out=True)
        choice = choice or DomainChoice(GangAttempt(), None, proven=True, timed_out=False)
        if choice.domain is None:
            choice.domain = self._topology_spec.domain
        best = choice.best
        fits = (
            not spec.impossible_because
            and len(best.placed) >= spec.still_needed
            and bool(best.placed or spec.already_placed)
        )
        result = GangPlacement(dict(self._unplaceable), self._outcomes(choice, fits))
        if fits:
            self._context.reads.update(best.reads)
            for decision in best.placed.values():
                assert decision.hold is not None
                self._context.state.put(keys.hold_key(decision.hold), decision.hold)
                result.decisions[decision.key] = decision
        if unplaced := [pod for pod in spec.pods if pod.meta.key not in result.decisions]:
            result.decisions.update(self._refusals(unplaced, choice, fits))
        return result

    def _choose(self) -> DomainChoice | None:
        """The best placement, or None if too few members can be placed at all.

        Members keep no nominated room from each other. If enough fit without some of the nominated ones, those do keep
        theirs, so the others are placed again.
        """
        nominated = self._context.state.index(NominationIndex).keys_among(self._spec.pods)
        while True:
            context = replace(self._context, ignored_nominations=self._context.ignored_nominations | nominated)
            if (choice := self._choose_among(self._members(context), context)) is None:
                return None
            best = choice.best
            left_out = nominated.difference(member.pod.meta.key for member in best.placed)
            if not left_out or len(best.placed) < max(self._spec.still_needed, 1):
                # A member that was left out although it has a feasible node might have been part of a better placement.
                cycles = (CycleState(member.pod, member.cycle.context) for member in self._left_out)
                choice.proven &= not any(cycle.feasible(self._considered).any() for cycle in cycles)
                best.refused |= self._left_out
                return choice
            nominated -= left_out
            self._left_out |= {member: why for member, why in best.refused.items() if member.pod.meta.key in left_out}

    def _choose_among(self, members: list[Member], context: Context) -> DomainChoice | None:
        needed = max(self._spec.still_needed, 1)
        while len(members) >= needed:
            try:
                analysis = GangAnalysis(members, self._considered, context)
                key = self._topology_key if self._topology_spec.domain is None else ""
                return DomainChooser(analysis, self._considered, key, needed, self._candidates).choose()
            except MemberError as error:
                self._unplaceable[error.pod.meta.key] = failed(error.pod, CannotEvaluate(str(error)))
                members = [member for member in members if member.pod is not error.pod]
        return None

    def _members(self, context: Context) -> list[Member]:
        """The members that may still be placed. Nominated ones come first, so that they get their own nodes."""
        subgroups = (
            subgroup
            for subgroup in self._spec.subgroups
            if subgroup.topology_key and subgroup is not self._topology_spec
        )
        subgroup_of = {pod.meta.key: subgroup for subgroup in subgroups for pod in subgroup.pods}
        members, excluded = [], {*self._unplaceable, *(member.pod.meta.key for member in self._left_out)}
        for pod in sorted(self._spec.pods, key=lambda pod: nominated_node(pod, context.state) is None):
            if pod.meta.key in excluded:
                continue
            context.budget.check()
            try:
                members.append(Member(pod, subgroup_of.get(pod.meta.key), context))
            except (Unschedulable, CannotEvaluate) as error:
                self._unplaceable[pod.meta.key] = failed(pod, error)
        return members

    def _outcomes(self, choice: DomainChoice, fits: bool) -> list[GangOutcome]:
        placed, outcomes = {member.pod.meta.key for member in choice.best.placed}, []
        for spec in (self._spec, *self._spec.subgroups):
            fitted = spec.already_placed + sum(pod.meta.key in placed for pod in spec.pods)
            domain = choice.domain if spec is self._topology_spec else choice.best.domains.get(spec, spec.domain)
            enough = fits and fitted >= max(spec.needed, 1)
            outcomes.append(GangOutcome(spec.pod_group, enough, spec.needed, fitted, domain or "", spec.topology_key))
        return outcomes

    def _refusals(self, pods: list[Pod], choice: DomainChoice, fits: bool) -> dict[str, Decision]:
        """Decisions for the pods that were not placed. One without a refusal of its own cites another member's."""
        own_refusals = {member.pod.meta.key: refusal for member, refusal in choice.best.refused.items()}
        first = next((own_refusals[pod.meta.key] for pod in pods if pod.meta.key in own_refusals), None)
        first = first or next(iter(self._unplaceable.values()), None)
        summary = self._summary(choice, fits)
        cause = Cause(CauseCode.GANG, self._spec.pod_group, summary)
        outcome = Outcome.UNSCHEDULABLE if choice.proven else Outcome.UNDECIDED
        decisions = {}
        for pod in pods:
            key, uid = pod.meta.key, pod.meta.uid
            decisions[key] = decision = Decision(key, uid, outcome, message=summary, funnel=[(cause, 0)])
            if (refusal := own_refusals.get(key, first)) is not None:
                verb = "cannot be judged" if refusal.outcome is Outcome.ERROR else "does not fit"
                message = f"{summary}. {refusal.key} {verb}: {refusal.message}"
                funnel = [(cause, 0), *refusal.funnel]
                decisions[key] = replace(decision, message=message, funnel=funnel, near_misses=refusal.near_misses)
        return decisions

    def _summary(self, choice: DomainChoice, fits: bool) -> str:
        """The sentence that begins each refusal. `fits` says that the gang reached its minimum without these pods."""
        spec, key = self._spec, self._topology_key
        if spec.impossible_because:
            return spec.impossible_because
        needed, fitted = spec.already_placed + spec.still_needed, spec.already_placed + len(choice.best.placed)
        if len(spec.pods) - len(self._unplaceable) < spec.still_needed:
            return f"{spec.name} needs {needed} members, and {len(self._unplaceable)} cannot be placed anywhere"
        where = ""
        if key:
            where = f" in any {key}" if choice.domain is None else f" in {key}={choice.domain}"
        text = f"{fitted} of {spec.already_placed + len(spec.pods)} members of {spec.name} fit{where}"
        if not fits and needed:
            text += f", and it needs {needed}"
        if key and not self._considered.any():
            text += f"; no node to consider has label {key}" + (f"={choice.domain}" if choice.domain else "")
        if not choice.proven:
            if choice.timed_out:
                limit = _OUT_OF_TIME
            elif fits or self._left_out:
                limit = "the search for more was cut short"
            else:
                limit = _SEARCH_INCOMPLETE
            text += f"; more may fit, but {limit}"
        return text
