"""The order of commits, which branches at each rollback, and where in it each call must lie by the clock."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from itertools import accumulate

from tests.e2e.faults import model
from tests.e2e.faults.history import Bound, Hold, Lease, Node

_TYPES = {kind.__name__: kind for kind in (Node, Bound, Hold, Lease)}


class Point:
    """A commit, with the state after it."""

    def __init__(self, commit=None, parent=None):
        self.parent, self.revision = parent, commit.revision if commit else 0
        self.owners = commit.owners if commit else {}
        self.state = {}
        if commit:
            self.state = model.changed(parent.state, {(_TYPES[kind], name): fact for kind, name, fact in commit.writes})
        self.name = f"revision {self.revision} ({commit.mark.strip() if commit else 'the start'})"
        self.answered = []
        self.seen = math.inf
        """By this time it had been made."""
        self.midway = [{}]
        """The changes after each part of the calls that it holds, in each order that explains it."""

    def views(self):
        return [self.state, *(model.changed(self.parent.state, change) for change in self.midway if change)]


class Line:
    """The commits that one primary had, from the first on."""

    def __init__(self, points, began, ended):
        self.points, self.began, self.ended = points, began, ended

    def __contains__(self, point):
        return point.revision < len(self.points) and self.points[point.revision] is point

    def note(self, sightings):
        sightings = [(call, point.revision) for call, point in sightings if point in self]
        by_return = sorted((call.returned, revision) for call, revision in sightings)
        self._returns = [time for time, _ in by_return]
        self._floors = [0, *accumulate((revision for _, revision in by_return), max)]
        by_start = sorted(
            (call.invoked, revision)
            for call, revision in sightings
            if call.returned < self.ended and not (call.reservation and call.repeatable)
        )
        self._starts = [time for time, _ in by_start]
        self._ceilings = [*accumulate([len(self.points) - 1, *(rev for _, rev in reversed(by_start))], min)][::-1]

    def floor(self, call):
        """The newest revision that any caller had been told before this call began."""
        return self._floors[bisect_left(self._returns, call.invoked)]

    def window(self, call):
        return self.points[self.floor(call) : self._ceilings[bisect_right(self._starts, call.returned)] + 1]


class Timeline:
    def __init__(self, history, complain):
        self.points, self.lines = {(0, "\n"): Point()}, []
        self._named = defaultdict(list)
        for term in history.terms:
            self._add(term, complain)
        self.where = {}
        for call in history.calls:
            if call.status != "OK":
                continue
            if (point := self.find(call.position, call)) is None:
                complain(f"no primary of its time had the revision of {call}")
                continue
            self.where[call] = point
            point.answered.append(call)
            point.seen = min(point.seen, call.returned)
        for point in reversed(self.points.values()):
            if point.parent:
                point.parent.seen = min(point.parent.seen, point.seen)
        for line in self.lines:
            line.note(self.where.items())

    def _add(self, term, complain):
        point = None
        for commit in term.commits:
            parent = self.points.get((commit.revision - 1, commit.previous))
            if parent is None or point not in (None, parent):
                complain(f"the store lost commits before revision {commit.revision}, with no failover")
                break
            if (point := self.points.get((commit.revision, commit.mark))) is None:
                point = self.points[commit.revision, commit.mark] = Point(commit, parent)
                identity, _, lineage = commit.mark.partition("\n")
                for history in {identity, f"{identity}.{lineage}"}:
                    self._named[commit.revision, history].append(point)
        points = []
        while point:
            points.append(point)
            point = point.parent
        self.lines.append(Line(points[::-1], self.lines[-1].ended if self.lines else 0, term.ended))

    def during(self, call):
        return [line for line in self.lines if line.began <= call.returned and call.invoked <= line.ended]

    def find(self, position, call):
        named, lines = self._named[position.revision, position.history], self.during(call)
        return next((point for line in lines for point in named if point in line), None)

    def views(self, call):
        """Every state that the store was in, or passed through inside a commit, while the call ran."""
        for line in self.during(call):
            for index, point in enumerate(line.window(call)):
                yield from point.views() if index else [point.state]

    def is_lost(self, point):
        return point not in self.lines[-1]
