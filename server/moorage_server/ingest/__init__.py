"""Apply, Delete and Sync: how Kubernetes objects get into a cluster, and what they do to its holds.

A hold is the room that Reserve keeps for one pod until it is bound.
"""
