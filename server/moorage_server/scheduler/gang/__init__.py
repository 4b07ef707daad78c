"""Gang scheduling: placing a set of pods, the members, together or not at all.

Members are first placed greedily, one after another. If too few fit, a backtracking search finds a placement or proves
that there is none. A gang with a topology key must stay in one domain, which is the nodes that share a value of that
label.

- `spec`: what a gang must meet, from the request and its PodGroups.
- `placement`: the entry point, `place_gang`, and the wording of refusals.
- `topology`: chooses the domain, by running `attempts` (greedy) and `search` (backtracking) in each.
- `analysis`: what both know beforehand. It combines `members` (which pods are interchangeable), `relations` (which must
  be together or apart) and `resources` (what they use up).
- `bounds`: an upper bound on how many members fit, which prunes domains and branches.
- `joint_devices`: allocates the DRA devices of several members as one problem.
"""
