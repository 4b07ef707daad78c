"""The numeric model that proposes a cheap mix of nodes for a scale-up.

- `bin_packing`: defines the model.
- `node_mix`: solves it, with `first_fit`, `local_search` and `linear_program`.
- `lower_bound`: limits what a better plan could save.
"""
