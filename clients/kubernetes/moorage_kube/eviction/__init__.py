"""Carries out a held plan on a live cluster, for `moorage make-room --evict`.

- `eviction_api`: the request that evicts one pod.
- `checks`: whether the plan can be carried out, before anything is evicted.
- `moves`: evicts the pods in the plan's order, and waits for their replacements.
"""
