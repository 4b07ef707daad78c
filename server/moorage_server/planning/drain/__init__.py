"""Drain: whether nodes can be removed, and where their pods would move.

- `plan`: the entry points, for named nodes and for finding nodes that can go.
- `node_drain`: the result for one node. `node_pods` says which pods are on it, and which of them need a new one.
- `moving_out`: plans the `moves` for a set of nodes. `destinations` keeps them off empty and dead nodes.
- `eviction_rules`: which pods may not be evicted. `annotations` reads the annotations that protect them.
- `remove_nodes`: takes nodes out of the in-memory state, and makes replacements for their pods.
- `relocation`: finds nodes for all the replacements, or proves that there are none. `gang_moves` adds gangs' rules.
"""
