"""ScaleUp: which nodes to add so that pending pods fit, at the lowest cost that can be found.

A numeric model proposes a cheap mix of nodes, and the scheduler's plugins then decide every placement, in the in-memory
cluster state, whose changes are undone afterwards. Start reading at `plan`, which runs these steps:

1. Inputs: `nodes` (the templates, and the nodes that are still starting), `open_labels` (a template's labels that have
   a choice of values), `shapes` (groups of equivalent pods) and `planned_placements` (what an earlier plan intended).
   `new_domains` names the racks and blocks that can be added, and `shared_limits` has limits that span templates.
2. Measuring: `node_types` and `device_sizes` measure the pods on a new node of each template.
3. The model: `solver` chooses the mix of nodes, and limits what a better plan could save.
4. Placing, in the order that `placing` sets: `draft` is the plan so far. `growth` adds nodes to it for single pods,
   `gangs` for gangs, and `together` for pods that must share a host or a zone. `replay` checks that the result still
   works when all the nodes are created first.
5. The answer: `refusals` explains the pods that got no node.
"""
