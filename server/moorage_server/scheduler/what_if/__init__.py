"""Changes a request's pods, or their quota, for the length of one question. Nothing here is ever stored.

- `relaxation`: the base class for one thing that can be changed.
- `pods`, `claims`, `gangs` and `quota`: what can be changed of each.
- `changes`: lists them all, and applies a demand's `what_if`.
"""
