"""Places a gang, and answers for each of its members."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from moorage_server.model.budget import OutOfTime
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate, Cause, Code, Unschedulable
from moorage_server.plugins.base import Context
from moorage_server.scheduler.cycle import failed
from moorage_server.scheduler.decision import Decision
from moorage_server.scheduler.gang.attempts import Attempt
from moorage_server.scheduler.gang.members import Member, MemberError
from moorage_server.scheduler.gang.spec import GangSpec
from moorage_server.scheduler.gang.survey import Survey
from moorage_server.scheduler.gang.topology import Choice, Chooser
from moorage_server.state import keys
from moorage_server.state.columns import Mask
from moorage_server.state.records import GangOutcome, Outcome

_OUT_OF_TIME = "the search ran out of time"
_NOT_REVISITED = "the search does not try every way to share out volumes, group resources or admin access"


@dataclass(slots=True)
class Placed:
    decisions: dict[str, Decision] = field(default_factory=dict)
    """For each of the terms' pods, by key."""
    outcomes: list[GangOutcome] = field(default_factory=list)


def place_gang(terms: GangSpec, context: Context, considered: Mask | None, candidates: int) -> Placed:
    """Leaves the holds in the state, if enough members fit."""
    context.budget.next_search()
    return _Gang(terms, context, considered, candidates).place()


class _Gang:
    def __init__(self, terms: GangSpec, context: Context, considered: Mask | None, candidates: int) -> None:
        self._terms, self._context, self._candidates = terms, context, candidates
        # A PodGroup that has all the members lends the gang its key, and so gets the tightest domain.
        whole = (part for part in terms.parts if len(part.pods) == len(terms.pods) and not terms.topology_key)
        self._keyed = next(whole, terms)
        self._key = self._keyed.topology_key
        nodes = context.state.nodes
        self._considered = nodes.alive.copy() if considered is None else nodes.alive & considered
        if self._key:
            label, domain = nodes.label(self._key), self._keyed.domain
            self._considered &= label.ids != 0 if domain is None else label.ids == label.id_of.get(domain, -1)
        self._hopeless: dict[str, Decision] = {}
        """The members that fit nowhere, or cannot be judged, whatever the others do."""

    def place(self) -> Placed:
        terms = self._terms
        try:
            choice = self._choose() if terms.pods and not terms.obstacle else None
        except OutOfTime:
            choice = Choice(Attempt(), None, proven=False, timed_out=True)
        choice = choice or Choice(Attempt(), None, proven=True, timed_out=False)
        if choice.domain is None:
            choice.domain = self._keyed.domain
        best = choice.best
        fits = not terms.obstacle and len(best.placed) >= terms.lacking and bool(best.placed or terms.settled)
        result = Placed(dict(self._hopeless), self._outcomes(choice, fits))
        if fits:
            self._context.reads.update(best.reads)
            for decision in best.placed.values():
                assert decision.hold is not None
                self._context.state.put(keys.hold_key(decision.hold), decision.hold)
                result.decisions[decision.key] = decision
        if left := [pod for pod in terms.pods if pod.meta.key not in result.decisions]:
            result.decisions.update(self._refusals(left, choice, fits))
        return result

    def _choose(self) -> Choice | None:
        members, needed = self._members(), max(self._terms.lacking, 1)
        while len(members) >= needed:
            try:
                survey = Survey(members, self._considered, self._context)
                key = self._key if self._keyed.domain is None else ""
                return Chooser(survey, self._considered, key, needed, self._candidates).choose()
            except MemberError as error:
                self._hopeless[error.pod.meta.key] = failed(error.pod, CannotEvaluate(str(error)))
                members = [member for member in members if member.pod is not error.pod]
        return None

    def _members(self) -> list[Member]:
        parts = (part for part in self._terms.parts if part.topology_key and part is not self._keyed)
        part_of = {pod.meta.key: part for part in parts for pod in part.pods}
        members = []
        for pod in self._terms.pods:
            self._context.budget.check()
            try:
                members.append(Member(pod, part_of.get(pod.meta.key), self._context))
            except (Unschedulable, CannotEvaluate) as error:
                self._hopeless[pod.meta.key] = failed(pod, error)
        return members

    def _outcomes(self, choice: Choice, fits: bool) -> list[GangOutcome]:
        placed, outcomes = {member.pod.meta.key for member in choice.best.placed}, []
        for terms in (self._terms, *self._terms.parts):
            fitted = terms.settled + sum(pod.meta.key in placed for pod in terms.pods)
            domain = choice.domain if terms is self._keyed else choice.best.domains.get(terms, terms.domain)
            enough = fits and fitted >= max(terms.needed, 1)
            outcomes.append(
                GangOutcome(terms.pod_group, enough, terms.needed, fitted, domain or "", terms.topology_key)
            )
        return outcomes

    def _refusals(self, pods: list[Pod], choice: Choice, fits: bool) -> dict[str, Decision]:
        own = {member.pod.meta.key: refusal for member, refusal in choice.best.refused.items()}
        first = next((own[pod.meta.key] for pod in pods if pod.meta.key in own), None)
        first = first or next(iter(self._hopeless.values()), None)
        summary = self._summary(choice, fits)
        cause = Cause(Code.GANG, self._terms.pod_group, summary)
        outcome = Outcome.UNSCHEDULABLE if choice.proven else Outcome.UNDECIDED
        decisions = {}
        for pod in pods:
            key, uid = pod.meta.key, pod.meta.uid
            decisions[key] = decision = Decision(key, uid, outcome, message=summary, funnel=[(cause, 0)])
            if (why := own.get(key, first)) is not None:
                verb = "cannot be judged" if why.outcome is Outcome.ERROR else "does not fit"
                message = f"{summary}. {why.key} {verb}: {why.message}"
                funnel = [(cause, 0), *why.funnel]
                decisions[key] = replace(decision, message=message, funnel=funnel, near_misses=why.near_misses)
        return decisions

    def _summary(self, choice: Choice, fits: bool) -> str:
        terms, key = self._terms, self._key
        if terms.obstacle:
            return terms.obstacle
        needed, fitted = terms.settled + terms.lacking, terms.settled + len(choice.best.placed)
        if len(terms.pods) - len(self._hopeless) < terms.lacking:
            return f"{terms.name} needs {needed} members, and {len(self._hopeless)} cannot be placed anywhere"
        where = "" if not key else f" in any {key}" if choice.domain is None else f" in {key}={choice.domain}"
        text = f"{fitted} of {terms.settled + len(terms.pods)} members of {terms.name} fit{where}"
        if not fits and needed:
            text += f", and it needs {needed}"
        if key and not self._considered.any():
            text += f"; no node to consider has label {key}" + (f"={choice.domain}" if choice.domain else "")
        if not choice.proven:
            limit = (
                _OUT_OF_TIME if choice.timed_out else "the search for more was cut short" if fits else _NOT_REVISITED
            )
            text += f"; more may fit, but {limit}"
        return text
