"""ScaleUp: which nodes to add so that pending pods fit, at the lowest cost that can be found.

A numeric model proposes a cheap mix of nodes, and the scheduler's plugins then decide every placement, in the in-memory
cluster state, whose changes are undone afterwards. Start reading at `plan`, which runs these steps:

1. Inputs: `templates` (the nodes that can be bought, helped by `machine_state`, `node_storage` and `label_aliases`),
   `open_labels` (their labels that have a choice of values), `upcoming` and `late_labels` (nodes that are still
   starting), `daemon_sets` and `nominated` (pods that already have a node), `shapes` (groups of equivalent pods) and
   `planned_placements` (what an earlier plan intended). `simulation` puts such nodes and pods into the state.
2. Measuring: `new_nodes` builds a node from a template, and `node_types` and `device_sizes` measure the pods on it.
3. The model: `bin_packing` defines it, and `node_mix` solves it with `first_fit`, `local_search` and `linear_program`.
4. Placing, in the order that `placing` sets: `draft` is the plan so far. `growth` adds nodes to it for single pods,
   `gangs` for gangs, and `together` for pods that must share a host or a zone. `replay` checks that the result still
   works when all the nodes are created first.
5. The answer: `refusals` explains the pods that got no node, and `lower_bound` limits what a better plan could save.
"""
