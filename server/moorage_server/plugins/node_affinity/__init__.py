"""The scheduling rules that read only the Node object: node name, cordon, taints, node selector and node affinity.

All of them are in `plugin`. The matching itself is in `model.node_selection` and `model.taints`.
"""
