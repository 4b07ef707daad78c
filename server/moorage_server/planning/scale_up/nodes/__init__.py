"""The nodes that a scale-up plan works with: those that it may add, and those that exist.

- `templates`: the nodes that can be bought, helped by `machine_state`, `node_storage` and `label_aliases`.
- `new_nodes`: builds a node from a template.
- `upcoming` and `late_labels`: nodes that are still starting.
- `daemon_sets` and `nominated`: pods that already have a node.
- `simulation`: puts such nodes and pods into the cluster's state.
"""
