"""MakeRoom: the moves that let pods fit or that empty nodes, disturbing the fewest GPUs and then the fewest pods.

An integer program proposes moves by counting resources. The real scheduler then tries them on a fork, which is a block
of changes to the in-memory state that is undone afterwards. Counting never understates what fits, so it also gives the
lower bound and the proof that there is no plan.

The words that these files share:

- A *member* is a pod that room is made for, and a *target* is a node that members may go to.
- A *mover* is a running pod that may be evicted. A *unit* is a gang, or a part of one, whose pods are evicted together.
- A *kind* is a set of pods that counting cannot tell apart.
- A *domain* is the nodes with one value of a topology label, such as a rack.
- A *row* is a node's position in the node table, and a *mask* has a boolean for each row.
- *Terms* are a weighted sum of the program's variables, as a weight for each variable's number.

The files, in an order to read them in:

- `plan`: the entry point. `goal` says what room is wanted, and checks whether it is there.
- `totals`: refuses at once if the whole cluster has too little free.
- `movers`: each node's movers, and what they free. `kinds`: what a pod needs there. `pod_rules`: the pods in its way.
- `bounds`: the least that making room costs on each node, wherever the movers go.
- `search`: tries ever larger parts of the cluster, which `neighbourhood` chooses.
- `program`: the integer program, with its variables in `arrivals`. `member_rules` adds gangs, affinity and spread.
- `trial`: tries a `proposal` of the program with the scheduler, and gives a plan or says what to rule out.
"""
