"""Kueue's rules for quota and preemption, summed afresh from manifests for every question. It shares no server code."""

from collections import Counter
from fractions import Fraction
from itertools import permutations
from math import inf
from typing import NamedTuple

from moorage_server.model.quantity import parse_quantity


class Job(NamedTuple):
    name: str
    queue: str
    priority: int
    usage: dict
    """By flavor and resource, in billionths."""
    created: int = 0


class Tree:
    def __init__(self, objects, strategies=()):
        self.strategies = strategies
        # A queue and a cohort may have the same name.
        prefixes = {"ClusterQueue": "", "Cohort": "cohort "}
        self.specs = {prefixes[o["kind"]] + o["metadata"]["name"]: o["spec"] for o in objects if o["kind"] in prefixes}
        parents = {name: spec.get("cohortName") or spec.get("parentName") for name, spec in self.specs.items()}
        self.parent = {name: f"cohort {parent}" for name, parent in parents.items() if parent}
        self.quotas = {
            (name, (flavor["name"], each["name"])): each
            for name, spec in self.specs.items()
            for group in spec.get("resourceGroups", ())
            for flavor in group["flavors"]
            for each in flavor["resources"]
        }

    def path(self, name):
        return [name, *self.path(self.parent[name])] if self.parent.get(name) else [name]

    def children(self, name):
        return [each for each, parent in self.parent.items() if parent == name]

    def limit(self, name, key, field, default):
        value = self.quotas.get((name, key), {}).get(field)
        return default if value is None else parse_quantity(str(value)).nanos

    def total(self, name, key):
        lent = sum(self.total(child, key) - self.kept(child, key) for child in self.children(name))
        return self.limit(name, key, "nominalQuota", 0) + lent

    def kept(self, name, key):
        return max(self.total(name, key) - self.limit(name, key, "lendingLimit", inf), 0)

    def used(self, name, key, jobs):
        below = sum(max(self.used(child, key, jobs) - self.kept(child, key), 0) for child in self.children(name))
        return below + sum(job.usage.get(key, 0) for job in jobs if job.queue == name)

    def free(self, name, key, jobs):
        total, used = self.total(name, key), self.used(name, key, jobs)
        if not self.parent.get(name):
            return total - used
        from_above = max(self.kept(name, key) - used, 0) + self.free(self.parent[name], key, jobs)
        return min(total + self.limit(name, key, "borrowingLimit", inf) - used, from_above)

    def has_quota(self, job, jobs):
        return all(amount <= self.free(job.queue, key, jobs) for key, amount in job.usage.items())

    def borrows(self, name, keys, jobs):
        return any(self.used(name, key, jobs) > self.total(name, key) for key in keys)

    def share(self, name, jobs):
        borrowed, lendable = Counter(), Counter()
        for key in {key for _, key in self.quotas}:
            borrowed[key[1]] += max(self.used(name, key, jobs) - self.total(name, key), 0)
            lendable[key[1]] += self.free(self.parent[name], key, [])
        part = max(Fraction(amount, lendable[each]) if lendable[each] else 0 for each, amount in borrowed.items())
        weight = parse_quantity(str(self.specs.get(name, {}).get("fairSharing", {}).get("weight", 1))).nanos
        return (False, part / weight) if weight else (part > 0, part)

    def allows(self, new, victims, running):
        """Whether `new` gets its quota, and the victims can be evicted one after another by the policies."""
        staying = [job for job in running if job not in victims]
        return self.has_quota(new, staying) and any(
            all(self._may_evict(new, victim, [*staying, *order[turn:]], staying) for turn, victim in enumerate(order))
            for order in permutations(victims)
        )

    def _may_evict(self, new, victim, present, staying):
        policies, is_lower = self.specs[new.queue].get("preemption", {}), victim.priority < new.priority
        if victim.queue == new.queue:
            is_newer = victim.priority == new.priority and victim.created > new.created
            covered = {"LowerPriority": is_lower, "LowerOrNewerEqualPriority": is_lower or is_newer}
            return covered.get(policies.get("withinClusterQueue"), False)
        ours, theirs, final = self.path(new.queue), self.path(victim.queue), [*staying, new]
        if ours[-1] != theirs[-1] or not {"Any": True, "LowerPriority": is_lower}.get(
            policies.get("reclaimWithinCohort")
        ):
            return False
        ours, theirs = [each for each in ours if each not in theirs], [each for each in theirs if each not in ours]
        if not all(self.borrows(name, [*new.usage, *victim.usage], present) for name in theirs):
            return False
        if not self.borrows(new.queue, new.usage, final):
            return True
        if self.strategies:
            own, before = self.share(ours[-1], final), self.share(theirs[-1], present)
            after = self.share(theirs[-1], [job for job in present if job != victim])
            return any(own < before if each == "LessThanInitialShare" else own <= after for each in self.strategies)
        borrowing = policies.get("borrowWithinCohort", {})
        threshold = borrowing.get("maxPriorityThreshold", inf)
        may_borrow = borrowing.get("policy") == "LowerPriority" and is_lower and victim.priority <= threshold
        return may_borrow or any(not self.borrows(name, new.usage, final) for name in ours)
