"""Headroom: how many more copies of a pod fit, and how many GPUs are stranded, that is, free but unusable by it.

- `plan`: the entry point, which adds up the results by node and kind of GPU.
- `common_pods`: the pods to ask about when the caller gives none.
- `pending_pods`: how many GPUs the pending pods can use together.
- `fill`: counts the copies that each node takes. `single_devices` is its shortcut for the commonest claims.
- `leftovers`: measures the GPUs that are free afterwards, and says why each is stranded.
"""
