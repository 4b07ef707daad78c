"""Preemption: chooses the lower-priority pods to evict, the victims, so that some pending pods fit.

It only plans. Victims are taken out of the in-memory cluster state, and the ordinary scheduler says whether the pods
then fit. Of the sets of victims that work, it looks for the one with the lowest disruption cost.

- `preempt`: the entry point.
- `disruption_cost`: how sets of victims are compared, and the cheapest set that frees given amounts.
- `candidates`: which pods may be evicted. `victim_search` is the search among them.
- `running_gangs`: what gangs lose when members are evicted, which Drain uses too.
- `reclaim`: victims for the pods of a queue, by its policies, that free quota as well as room.
- `room_victims`: victims that make room on nodes, which it gets from `pod_victims` or `whole_demand`.
- `pod_victims`: victims for one pod. `victim_bounds` tells it which nodes to try first.
- `whole_demand`: victims for several pods. It starts from `gang_victims`, which is greedy and reads `gang_needs`.
- `awaited_victims`: the terminating victims of a nominated pod, which gets no new ones until they are gone.
- `consumer_limit`: victims among the users of a ResourceClaim that can take no more.
- `budgets`: PodDisruptionBudgets, which Drain uses too.
"""
