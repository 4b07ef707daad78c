"""Reclaim: preemption for the pods of a queue, by the queue's policies. docs/concepts/reclaim.md has the rules.

It evicts whole workloads, and only if that gives the pending pods both their quota and their nodes. A charge is
what a workload counts against its queue's quota, and an entry is its part in one flavor and resource.

- `search`: the entry point. It tries the flavors, and joins the victims for quota with those for room.
- `pending`: the pending pods as one workload of one queue.
- `running`: the workloads that could be victims.
- `policy`: which sets of victims the queue's policies allow, and for what reasons.
- `quota_victims`: Kueue's choice of victims that free enough quota.
- `node_victims`: victims that make room on nodes.
- `chains`: the count of evictions in a row, which ends the loops that the policies allow.
- `objections`: the words for why the policies allow no more victims.
"""
