"""Gangs: which pods must be placed together, and how close to each other. `scheduler/gang` finds their places.

- `groups`: the one model of a gang.
- `markings`: a reader for each way of writing one, such as Kueue's labels or Volcano's PodGroup.
- `reading`: the entry points, which run those readers.
- `index` and `members`: the pods of each gang.
- `nesting`: makes one tree of the gangs that share pods.
- `topology`: the levels that a gang can keep to.
"""
