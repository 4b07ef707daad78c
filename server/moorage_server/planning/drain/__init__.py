"""Drain: whether nodes can be removed, and where their pods would move.

- `plan`: the entry points, for named nodes and for finding nodes that can go.
- `eviction_rules`: which pods need a new node, and which may not be evicted.
- `remove_nodes`: takes nodes out of the in-memory state, and makes replacements for their pods.
- `relocation`: finds nodes for all the replacements, or proves that there are none.
"""
