"""Gang scheduling: placing a set of pods, the members, together or not at all.

A gang is a tree of groups (`plugins/gangs/groups.py`). A domain is a part of the topology, such as one rack. A quick
method proposes a placement first. If that falls short, a backtracking search finds one or proves that there is none.

- `placement`: the entry point, `place_gang`. `report` words its result.
- `quota`: charges the gang to its queue as a whole, and chooses the flavors of its `pod_sets`.
- `cheapest_devices`: the nodes on which a member's devices cost the least quota.
- `tree`: the rules that the groups set, and which of two placements is better.
- `flat`: for a gang with one minimum and at most one level. It makes greedy `attempts` in each domain.
- `nested`: for every other gang. It chooses domains by counting.
- `search`: the backtracking search, on which both fall back.
- `analysis`: what all know beforehand. It combines `members` (which pods are interchangeable), `relations` (which must
  be together or apart) and `resources` (what they use up).
- `bounds`: an upper bound on how many members fit, which prunes domains and branches.
- `joint_devices`: allocates the DRA devices of several members as one problem.
"""
