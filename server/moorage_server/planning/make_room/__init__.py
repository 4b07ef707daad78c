"""MakeRoom: the moves that let pods fit or that empty nodes, disturbing the fewest GPUs and then the fewest pods.

An integer program proposes moves by counting, and the real scheduler then carries them out on a fork. Counting never
understates what fits, so it also gives the lower bound and the proof that there is no plan. A mover is a pod that may
be evicted, a kind is a set of pods that counting cannot tell apart, and a member is a pod that room is made for.

- `plan`: the entry point. `goal` says what room is wanted, and checks whether it is there.
- `movers`: each node's movers, and what they free. `kinds`: what a pod needs there. `pod_rules`: the pods in its way.
- `bounds`: the least that making room costs on each node, wherever the movers go.
- `search`: tries ever larger parts of the cluster, which `neighbourhood` chooses.
- `program`: the integer program. `member_rules` adds the members' gangs, affinity and spread to it.
- `carry_out`: makes the moves, or says what the program has to learn.
"""
