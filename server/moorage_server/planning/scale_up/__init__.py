"""ScaleUp: which nodes to add so that pending pods fit, at the lowest cost that can be found.

A numeric model proposes a cheap mix of nodes, and the scheduler's plugins then decide every placement, in the in-memory
cluster state, whose changes are undone afterwards. Start reading at `plan`, which runs these steps:

1. Inputs: `templates` (the nodes that can be bought), `open_labels` (their labels that have a choice of values),
   `upcoming` (nodes that are still starting), `shapes` (groups of equivalent pods) and `planned_placements` (what an
   earlier plan intended).
2. Measuring: `new_nodes` builds a node from a template, and `node_types` and `device_sizes` measure the pods on it.
3. The model: `bin_packing` defines it, and `node_mix` solves it with `first_fit`, `local_search` and `linear_program`.
4. Placing: `draft` is the plan so far. `growth` adds nodes to it for single pods, and `gangs` does so for gangs.
   `replay` checks that the result still works when all the nodes are created first.
5. The answer: `refusals` explains the pods that got no node, and `lower_bound` limits what a better plan could save.
"""
