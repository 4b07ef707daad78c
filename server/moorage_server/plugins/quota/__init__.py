"""Quota, by Kueue's ClusterQueues, Cohorts, LocalQueues and ResourceFlavors. docs/concepts/quota.md has the rules.

- `accounts`: the arithmetic of quota, borrowing and lending in a tree of cohorts and queues.
- `shares`: how much a queue or cohort borrows for its weight, which fair sharing compares.
- `charges`: what a pod and its devices cost.
- `priority`: a queued pod's priority and age.
- `workloads`: which pods a running Kueue has admitted.
- `ledger`: what each placed pod is charged, and to which queue. `index` keeps it, and has the conflict keys.
- `admission`: a pending pod's queue, and the flavors that it may use.
- `plugin`: the rule for one pod. `scheduler/gang/quota.py` applies it to a gang as a whole.
- `shortages`: the words of a refusal.
"""
