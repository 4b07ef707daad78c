"""Finds what would make a pod or a gang fit. Every remedy is checked by placing the pods with it on a fork.

A fork is a block of changes to the in-memory state that is undone afterwards. A demand is the pods and options of a
request. A relaxation is one thing that can be changed, such as a request for memory, and it goes in numbered steps.

- `find`: runs the searches below in turn, each for a part of the time, which `time_limit` keeps.
- `trials`: places the pods under some changes, and finds the fewest steps of those that are enough.
- `request`, `quota`: changes to the request, and quota to raise.
- `plans`: moves, victims and new nodes, from the other planners. `node_choice` picks the nodes to copy.
- `remedy`: the results.
"""
