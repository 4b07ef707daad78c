"""Finds what would make a pod or a gang fit. Every remedy is checked by placing the pods with it on a fork.

- `find`: runs the searches below in turn, each for a part of the time.
- `trials`: places the pods under some changes, and finds the fewest steps of those that are enough.
- `request`, `quota`: changes to the request, and quota to raise.
- `plans`: moves, victims and new nodes, from the other planners. `node_choice` picks the nodes to copy.
"""
