"""Checks a history against the model.

1. Each commit must equal the model's result for some order of: the calls that were answered with its revision, calls
   whose outcome is unknown, and the expiry of leases that were due.
2. That order must respect real time: no call is answered from before an answer that had returned when it began.
3. Every refusal, retry and snapshot must be true of a state that the store was in while the call ran.
"""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from tests.e2e.faults import model
from tests.e2e.faults.history import UNKNOWN, Hold, Lease
from tests.e2e.faults.model import Impossible
from tests.e2e.faults.timeline import Timeline

_LATEST_EFFECT = 60_000_000
"""How long after it failed a call may still take effect, in microseconds."""
_NEEDS_ROOM = ("reserve", "apply node", "bind")


@dataclass
class Verdict:
    violations: list = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)
    """What the history held, to show that the checks had something to check."""


def check(history):
    return _Checker(history).verdict


class _Checker:
    def __init__(self, history):
        self.verdict = Verdict(list(history.audited))
        self.complain, self.counts = self.verdict.violations.append, self.verdict.counts
        self.timeline = Timeline(history, self.complain)
        self.by_subject, self.made = defaultdict(list), defaultdict(list)
        self.doubts = defaultdict(list)
        for call in history.calls:
            self.by_subject[call.subject].append(call)
            if call.status in UNKNOWN and call.kind not in ("reserve", "snapshot"):
                self.doubts[call.subject].append(call)
        self.lines = {point: line for line in self.timeline.lines for point in line.points}
        for point in self.timeline.points.values():
            if point.parent:
                self._check_commit(point)
        for call in history.calls:
            self._check_call(call)
        self.counts["commits"] = len(self.timeline.points) - 1
        self.counts["commits rolled back"] = sum(map(self.timeline.is_lost, self.timeline.points.values()))

    def _check_commit(self, point):
        before, after = point.parent.state, point.state
        writes = [call for call in point.answered if call.kind not in ("reserve", "snapshot")]
        needed = [partial(_acknowledged, call, after) for call in writes if call.invoked <= point.seen]
        for reservation in point.owners:
            if (Lease, reservation) not in before:
                needed += self._reserve_steps(point, reservation)
        due = [name for name in model.overdue(before, point.seen) if name in point.owners]
        search = _Search(before, after, [])
        named = {call.subject for call in writes}
        for name in due:
            if named & {name, *before[Lease, name].pods}:
                search.optional.append(partial(_expiry, name, point.seen))
            elif (Lease, name) not in after or not after[Lease, name].deadline:
                # After an outage many expire at once, and trying each order of them would never end.
                search.start |= model.expire(before, name)
        if not search.explains(needed):
            search.optional += [partial(_unacknowledged, call, after) for call in self._doubts_about(point)]
            if search.explains(needed):
                self.counts["failed calls that took effect"] += 1
            else:
                change = {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}
                self.complain(f"no order of calls explains {point.name}: {sorted(search.reasons)}; {change}; {writes}")
        point.midway = search.midway or [{}]
        self.counts["leases expired"] += sum(getattr(after.get((Lease, name)), "deadline", 0) == 0 for name in due)
        for call in writes:
            if call.invoked > point.seen and _attempt(_acknowledged, call, after, after) != {}:
                self.complain(f"{call} began after {point.name} was made, and is wrong there")

    def _reserve_steps(self, point, reservation):
        owner = point.owners[reservation]
        calls = [call for call in self.by_subject[owner] if call.invoked <= point.seen]
        if not any(call.reservation == reservation or call.status in UNKNOWN for call in calls):
            self.complain(f"{point.name} holds pods for {owner}, whose calls were all refused: {calls}")
            return []
        if any(earlier in self.lines[point] for earlier, _ in self.made[owner]):
            self.complain(f"{point.name} is the second reservation of one request: {calls}")
        self.made[owner].append((point, reservation))
        holds = model.holds_of(point.state, reservation)
        holds = {pod: replace(hold, displaced=False) for pod, hold in holds.items()}
        lease = point.state.get((Lease, reservation))
        if lease is None or lease.pods != tuple(pod for pod in calls[0].pods if pod in holds):
            self.complain(f"{point.name} made reservation {reservation} without all of its holds")
        self.counts["failed calls that took effect"] += calls[0].status in UNKNOWN
        return [lambda state: model.reserve(state, calls[0], reservation, lease, holds)]

    def _doubts_about(self, point):
        before, after = point.parent.state, point.state
        subjects = {key[1] for key in before | after if before.get(key) != after.get(key)}
        subjects |= {before[Hold, pod].reservation for pod in subjects if (Hold, pod) in before}
        # A commit that was rolled back before anybody saw it is dated by the end of its primary.
        made_by = min(point.seen, self.lines[point].ended)
        return [
            call
            for subject in sorted(subjects)
            for call in self.doubts[subject]
            if call.invoked <= made_by <= call.returned + _LATEST_EFFECT
        ]

    def _check_call(self, call):
        self.counts[f"{call.kind}: {call.status}"] += 1
        point = self.timeline.where.get(call)
        if point is not None:
            self._check_answer(call, point)
        elif call.status == "FAILED_PRECONDITION":
            self._check_failed_precondition(call)
        elif call.status == "RESOURCE_EXHAUSTED" and call.kind not in _NEEDS_ROOM:
            self.complain(f"a full store refused a call that needs no room: {call}")
        elif call.status not in ("OK", "ABORTED", "RESOURCE_EXHAUSTED", *UNKNOWN):
            self.complain(f"no call of this workload should end so: {call}")

    def _check_answer(self, call, point):
        lines = [line for line in self.timeline.during(call) if point in line]
        if not any(point.revision >= line.floor(call) for line in lines):
            # Only a retry is answered with an old revision: the one that made its holds.
            if call.reservation and call.repeatable:
                self._check_retry(call)
            else:
                self.complain(f"{call} was answered from before an answer that had already returned")
        if call.kind == "snapshot":
            self._check_snapshot(call, point.state)
        elif call.kind == "reserve":
            self._check_decisions(call, point)

    def _check_retry(self, call):
        self.counts["retries answered as the first time"] += 1
        views = (model.without_overdue(view, call.invoked) for view in self.timeline.views(call))
        if not any(model.is_intact(view, call.reservation) for view in views):
            self.complain(f"{call} was told of holds that no longer stood")

    def _check_snapshot(self, call, state):
        expected = {(name, fact) for (kind, name), fact in state.items() if kind is not Lease}
        if set(call.facts) != expected:
            self.complain(f"the snapshot at {call.position} differs by {set(call.facts) ^ expected}")
        if any(amount != 1000 * model.used(state, node)["cpu"] for node, amount in call.requested.items()):
            self.complain(f"the snapshot at {call.position} miscounts CPU: {call.requested}")
        if late := model.overdue(state, call.invoked):
            self.complain(f"the snapshot at {call.position} shows leases that had run out: {late}")

    def _check_decisions(self, call, point):
        placed = {each.pod: (each.node, each.device) for each in call.decisions if each.outcome == "PLACED"}
        held = (
            model.holds_of(point.state, call.reservation)
            if (point, call.reservation) in self.made[call.subject]
            else {}
        )
        if placed != {pod: (hold.node, hold.device) for pod, hold in held.items()}:
            self.complain(f"{point.name} holds {held} for {call}")
        if tuple(each.pod for each in call.decisions) != call.pods:
            self.complain(f"the decisions are not those of the pods: {call}")
        self.counts.update(f"{'gang member' if call.gang else 'pod'}s {each.outcome}" for each in call.decisions)
        if len(placed) == len(call.pods):
            return
        # A retry repeats the answer of an earlier attempt, unless a rollback lost that one.
        attempts = self.by_subject[call.subject] if call.reservation else [call]
        judged = self.timeline.find(call.judged_at, call)
        first = judged and next((each for each in attempts if self._is_current(judged, each)), None)
        if not first:
            self.complain(f"{call} was judged before an answer that had already returned")
            return
        # It saw the revision that it was judged at, and what came before it in its own commit.
        changes = [{}] if judged is point else point.midway
        views = [model.without_overdue(model.changed(judged.state, change), first.invoked) for change in changes]
        # "Undecided" claims nothing, but only a near deadline excuses it. A retry repeats the first answer.
        short_deadline = any(each.short_deadline for each in self.by_subject[call.subject])
        for decision in call.decisions:
            excused = decision.outcome == "PLACED" or (short_deadline and decision.outcome == "UNDECIDED")
            if not excused and not any(_is_right(call, decision, view) for view in views):
                self.complain(f"{decision} is wrong at {judged.name}: {call}")

    def _is_current(self, point, call):
        return any(point.revision >= line.floor(call) for line in self.timeline.during(call))

    def _check_failed_precondition(self, call):
        if call.kind == "reserve":
            made = [reservation for _, reservation in self.made[call.subject]]
            views = self.timeline.views(call)
            right = any(not model.is_intact(view, reservation) for view in views for reservation in made)
        else:
            views = self.timeline.views(call)
            right = call.kind in ("confirm", "renew") and any(_is_refused(call, view) for view in views)
            self.counts["confirms refused after a rollback"] += call.kind == "confirm" and "rollback" in call.details
        if not right:
            self.complain(f"nothing stood in the way of {call}")


class _Search:
    """Tries the orders of a few steps. A step gives the change that it makes to a state, or raises Impossible."""

    def __init__(self, before, after, optional):
        self._before, self._after, self.optional = before, after, optional
        self.start, self.reasons, self.midway = {}, set(), []

    def explains(self, needed):
        self._tried = {}
        return self._continue(self.start, frozenset(needed))

    def _continue(self, change, needed):
        key = (frozenset(change.items()), needed)
        if key in self._tried:
            return self._tried[key]
        self._tried[key] = False
        state = model.changed(self._before, change)
        results = {step: self._try(step, state) for step in needed}
        needed -= {step for step, result in results.items() if result == {}}
        found = not needed and state == self._after
        moves = [(results[step], needed - {step}) for step in needed]
        moves += [] if found else [(self._try(step, state), needed) for step in self.optional]
        for result, left in moves:
            found |= bool(result) and self._continue(change | result, left)
        if found:
            self.midway.append(change)
        self._tried[key] = found
        return found

    def _try(self, step, state):
        try:
            return step(state)
        except Impossible as error:
            self.reasons.add(str(error))
            return None


def _attempt(step, *arguments):
    with suppress(Impossible):
        return step(*arguments)
    return None


def _acknowledged(call, after, state):
    change, count = model.step(state, call, after)
    if count != call.count:
        raise Impossible(f"{call.kind} should have answered {count}")
    return change


def _unacknowledged(call, after, state):
    return model.step(state, call, after)[0]


def _expiry(reservation, time, state):
    return model.expire(state, reservation) if reservation in model.overdue(state, time) else {}


def _is_refused(call, state):
    return _attempt(model.step, state, call, state) is None


def _is_right(call, decision, state):
    node = model.pods_on_nodes(state).get(decision.pod)
    if node or decision.outcome == "ALREADY_PLACED":
        return (decision.outcome, decision.node) == ("ALREADY_PLACED", node)
    fits = model.gang_fits(state, call.pods) if call.gang else model.fit_together(state, [decision.pod], model.ZONES)
    return decision.outcome == "UNSCHEDULABLE" and not fits
