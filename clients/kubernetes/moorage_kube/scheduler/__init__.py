"""`moorage schedule`: a Kubernetes scheduler that asks Moorage where pods go, and binds them there.

- `scheduler`: the main loop, and the parts that it starts.
- `attempts`: reserves room for a batch of pods, and acts on each decision.
- `pod_watch`: follows the pods that name this scheduler.
- `queue`: which pods are tried next, and which nodes are kept for those ahead of them.
- `waiting_line`: admits the pods of Kueue's queues. `turns` says which of them are tried, and which wait.
- `wake_ups`: finds the refused pods that a change in the cluster may help.
- `bindings`: starts the binding of each reservation, and handles how it ends.
- `preemption`: reserves the room of lower-priority pods for a refused pod or gang.
- `take_overs`: continues the bindings of a copy of this scheduler that has stopped.
- `starting_gangs`: evicts a gang that stays half bound.
- `reports`: writes pods' conditions and events.
- `metrics`: the Prometheus metrics.
"""
