"""Drain: whether nodes can be removed, and where their pods would move.

- `plan`: the entry points, for named nodes and for finding nodes that can go.
- `node_pods`: which pods are on a node, and which of them need a new one.
- `eviction_rules`: which pods may not be evicted. `annotations` reads the annotations that protect them.
- `remove_nodes`: takes nodes out of the in-memory state, and makes replacements for their pods.
- `relocation`: finds nodes for all the replacements, or proves that there are none.
"""
